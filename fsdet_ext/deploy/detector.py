"""A detector as exportable tensor code, from an image to its detections, and the comparison of its results."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from mmdet.models.dense_heads import RetinaHead
from mmdet.models.detectors import TwoStageDetector
from mmengine.structures import InstanceData
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.deploy import agreement
from fsdet_ext.deploy.anchor_based import ExportableRetinaNet
from fsdet_ext.deploy.onnx_export import ExportSpec
from fsdet_ext.deploy.prototype_detector import ExportableFrozenDetector
from fsdet_ext.deploy.realtime_detector import ExportableRealtimeDetector
from fsdet_ext.deploy.two_stage import ExportableTwoStageDetector
from fsdet_ext.errors import FsdetError
from fsdet_ext.evaluation.boxes import compute_areas, copy_to_host
from fsdet_ext.evaluation.matcher import match_detections
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.models.detectors.realtime_detector import RealtimeDetector
from fsdet_ext.models.task_modules.class_exclusion import find_excluded, read_exclusion_matrix
from fsdet_ext.structures.annotations import Box, ImageRecord

_MIN_THRESHOLD = 1e-9  # padding rows have a score of 0
_BORDERLINE_FRACTION = 0.15  # of its threshold: rounding may move a score that is this close across it
_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10).tolist()


class ExportableDetector(Protocol):
    """The parts of an `ExportSpec`."""

    size_divisor: int

    def compute_sizes(self, image_shape: Tensor) -> Tensor: ...

    def preprocess(self, image: Tensor, *sizes: int) -> Tensor: ...

    def run_network(self, inputs: Tensor) -> Sequence[Tensor]: ...

    def detect(self, image: Tensor, features: Sequence[Tensor], *sizes: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return boxes in the image's pixels, scores and labels, after NMS and by descending score."""


class Reference(NamedTuple):
    """PyTorch's detections as ground truth. A borderline one is `difficult`, so it may be reported or not."""

    images: list[ImageRecord]
    classes: list[str]
    scores: NDArray[np.float64]  # of the other detections, in order


def build_export_spec(predictor: Detector) -> ExportSpec:
    """The outputs are the detections that reach their class's threshold. Do not use `predictor` afterward."""
    detector = _make_exportable(predictor)
    thresholds = torch.tensor(predictor.thresholds).clamp(min=_MIN_THRESHOLD)
    is_exclusive = read_exclusion_matrix(predictor.stored.info)

    def postprocess(image: Tensor, features: Sequence[Tensor], *sizes: int) -> tuple[Tensor, ...]:
        boxes, scores, labels = candidates = detector.detect(image, features, *sizes)
        keep = scores >= thresholds[labels]
        boxes, scores, labels = boxes[keep], scores[keep], labels[keep]
        if is_exclusive is not None:
            keep = ~find_excluded(boxes, labels, is_exclusive)
            boxes, scores, labels = boxes[keep], scores[keep], labels[keep]
        return boxes, scores, labels, *candidates

    return ExportSpec(
        predictor.model,
        detector.preprocess,
        detector.run_network,
        postprocess,
        ("boxes", "scores", "labels"),
        detector.compute_sizes,
        detector.size_divisor,
    )


def _make_exportable(predictor: Detector) -> ExportableDetector:
    model = predictor.model
    if isinstance(model, FrozenDetector):
        return ExportableFrozenDetector(model)
    if isinstance(model, RealtimeDetector):
        return ExportableRealtimeDetector(model)
    if isinstance(model, TwoStageDetector):
        return ExportableTwoStageDetector(model, predictor.pipeline.transforms)
    if isinstance(getattr(model, "bbox_head", None), RetinaHead):
        return ExportableRetinaNet(model, predictor.pipeline.transforms)
    raise FsdetError(
        f"The detectors of `fsdet fit`, Faster R-CNN and RetinaNet can be exported, not a {type(model).__name__}."
    )


def compute_reference(predictor: Detector, images: Sequence[Image.Image]) -> Reference:
    records = []
    scores = []
    for image, instances in zip(images, copy_to_host(list(predictor.detect_images(images))), strict=True):
        thresholds = np.array(predictor.thresholds)[instances.labels]
        is_borderline = np.abs(instances.scores - thresholds) < _BORDERLINE_FRACTION * thresholds
        is_kept = (is_borderline | (instances.scores >= thresholds)) & (compute_areas(instances.bboxes) > 0)
        boxes = tuple(
            Box(predictor.classes[instances.labels[index]], tuple(instances.bboxes[index]), bool(is_borderline[index]))
            for index in np.flatnonzero(is_kept)
        )
        records.append(ImageRecord("", *image.size, boxes))
        scores.append(instances.scores[is_kept & ~is_borderline])
    return Reference(records, predictor.classes, np.concatenate(scores))


def measure_agreement(reference: Reference, outputs: Sequence[Sequence[NDArray[Any]]]) -> dict[str, float]:
    """Return no figures if neither side detects anything.

    AP is pooled over the classes, since a few images hold few objects of each. F1 also counts the false positives with
    the lowest scores, which AP ignores.
    """
    detections = []
    for boxes, scores, labels in outputs:
        keep = ~(compute_areas(boxes) <= 0)  # padding, and boxes that would not even match themselves
        detections.append(InstanceData(bboxes=boxes[keep].astype(float), scores=scores[keep], labels=labels[keep]))
    matches = [match_detections(reference.images, detections, reference.classes, iou) for iou in _IOU_THRESHOLDS]
    if not len(reference.scores) and not len(matches[0].compute_curve(None).scores):
        return {}
    aps = [100 * (results.compute_ap(None) or 0) for results in matches]
    score_errors = np.abs(matches[0].gt_scores - reference.scores)[matches[0].gt_scores > 0]
    return {
        agreement.AP: float(np.mean(aps)),
        agreement.AP50: aps[0],
        agreement.F1: 100 * matches[0].compute_f1([0] * len(reference.classes)),
        agreement.SCORE_ERROR: float(score_errors.sum() / max(1, len(score_errors))),
    }
