"""Samples whose boxes have class probabilities: 1 for a user's label, and less for a teacher's detection."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from mmengine.structures import InstanceData
from numpy.typing import NDArray
from torchvision.ops import nms

from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.engine.tensor_store import TensorLoader
from fsdet_ext.evaluation.boxes import FloatArray, compute_iou
from fsdet_ext.structures.annotations import Box
from fsdet_ext.structures.metadata import ModelMetadata

_SHARPNESS = 3  # of the mapping from a score's ratio to its threshold to a probability
_MIN_PROBABILITY = 0.1
_MIN_THRESHOLD = 1e-3
_SAME_BOX_IOU = 0.85
_LABELED_OBJECT_IOU = 0.4


@dataclass(frozen=True)
class SoftSample:
    """A box whose `scores` are all 0 is known to hold no object."""

    sample: Sample
    bboxes: FloatArray
    scores: FloatArray  # (boxes, classes)
    is_unlabeled: NDArray[np.bool_]  # per class: whether the image may hold further objects of it
    load_features: TensorLoader | None = None  # the teacher's, (channels, rows, columns)
    weight: float = 1.0  # in sampling


def add_detections(
    sample: Sample, detections: InstanceData, classes: Sequence[str], thresholds: Sequence[float]
) -> Sample:
    """Return `sample` with the detections of objects that it has no box for.

    Their `weight` is a probability, which is 0.5 for a score at its class's threshold.
    """
    detections = detections.cpu()
    odds = (detections.scores / torch.tensor(thresholds).clamp(min=_MIN_THRESHOLD)[detections.labels]) ** _SHARPNESS
    ious = compute_iou(detections.bboxes.numpy(), _stack_boxes(sample.boxes)).max(1, initial=0)
    rows = zip(detections.bboxes.tolist(), detections.labels.tolist(), (odds / (1 + odds)).tolist(), ious, strict=True)
    boxes = [
        Box(classes[label], tuple(xyxy), weight=probability)
        for xyxy, label, probability, iou in rows
        if probability >= _MIN_PROBABILITY and iou < _LABELED_OBJECT_IOU and xyxy[0] < xyxy[2] and xyxy[1] < xyxy[3]
    ]
    return replace(sample, boxes=(*sample.boxes, *boxes))


def build_soft_sample(
    sample: Sample,
    classes: Sequence[str],
    unlabeled_classes: Collection[str] = (),
    load_features: TensorLoader | None = None,
) -> SoftSample:
    """Merge the boxes that cover one object into one, with each class's highest `Box.weight` as its probability."""
    bboxes = _stack_boxes(sample.boxes)
    weights = np.array([box.weight for box in sample.boxes], float)
    kept = nms(torch.from_numpy(bboxes), torch.from_numpy(weights), _SAME_BOX_IOU).numpy()
    scores = np.zeros((len(kept), len(classes)))
    for box, ious in zip(sample.boxes, compute_iou(bboxes, bboxes[kept]), strict=True):
        if box.label in classes:
            index = ious.argmax(), classes.index(box.label)
            scores[index] = max(scores[index], box.weight)
    return SoftSample(sample, bboxes[kept], scores, np.isin(classes, list(unlabeled_classes)), load_features)


def list_unlabeled_classes(sample: Sample, metadata: ModelMetadata) -> set[str]:
    """A sample with boxes is labeled only for the groups of classes, from `fit` and each `add`, that they belong to."""
    groups = metadata["run"]["training"].get("distillation", {}).get("class_groups", [metadata["classes"]])
    labels = {box.label for box in sample.boxes}
    return {name for group in groups if sample.partial or (labels and labels.isdisjoint(group)) for name in group}


def mix_samples(first: Sequence[SoftSample], second: Sequence[SoftSample], min_fraction: float) -> list[SoftSample]:
    """Return both, weighted so that `first` fills at least `min_fraction` of the views."""
    weight = max(1, min_fraction / (1 - min_fraction) * len(second) / max(1, len(first)))
    return [*(replace(sample, weight=weight) for sample in first), *second]


def _stack_boxes(boxes: Sequence[Box]) -> FloatArray:
    return np.array([box.xyxy for box in boxes], float).reshape(-1, 4)
