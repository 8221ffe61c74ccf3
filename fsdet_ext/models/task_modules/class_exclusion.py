"""Which classes exclude each other on one object, and `structures.class_exclusion` for tensors."""

from collections.abc import Iterable, Sequence

import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import box_iou

from fsdet_ext.models.task_modules.batched_inference import convert_to_instances
from fsdet_ext.structures.annotations import Box
from fsdet_ext.structures.class_exclusion import build_exclusion_array, demote_repeats, find_repeats
from fsdet_ext.structures.detections import DetectionArrays
from fsdet_ext.structures.metadata import ModelMetadata

_LABELED_OVERLAP_IOU = 0.6  # lower, since two detections overlap more or less than their labels do


def find_overlapping_classes(boxes_by_image: Iterable[Sequence[Box]]) -> list[list[str]]:
    """Return the sorted pairs of classes that label one object in some image."""
    pairs = set()
    for boxes in boxes_by_image:
        bboxes = torch.tensor([box.xyxy for box in boxes]).view(-1, 4)
        for first, second in (box_iou(bboxes, bboxes) > _LABELED_OVERLAP_IOU).nonzero().tolist():
            if boxes[first].label < boxes[second].label:
                pairs.add((boxes[first].label, boxes[second].label))
    return [list(pair) for pair in sorted(pairs)]


def read_exclusion_matrix(metadata: ModelMetadata) -> Tensor | None:
    """Return None for a model without the rule."""
    if "overlapping_classes" not in metadata:
        return None
    return build_exclusion_matrix(metadata["classes"], metadata["overlapping_classes"], metadata["model"].get("groups"))


def build_exclusion_matrix(
    classes: Sequence[str], overlapping_pairs: Iterable[Sequence[str]], group_sizes: Sequence[int] | None = None
) -> Tensor:
    return torch.from_numpy(build_exclusion_array(classes, overlapping_pairs, group_sizes))


def find_excluded(bboxes: Tensor, labels: Tensor, is_exclusive: Tensor) -> Tensor:
    """`find_repeats` for all detections, as exportable tensor code."""
    return find_repeats(bboxes, labels, is_exclusive, slice(None), torch)


def demote_excluded(instances: InstanceData, thresholds: Tensor, is_exclusive: Tensor) -> InstanceData:
    """`demote_repeats` for tensors on the CPU."""
    detections = DetectionArrays(instances.bboxes.numpy(), instances.scores.numpy(), instances.labels.numpy())
    return convert_to_instances(demote_repeats(detections, thresholds.tolist(), is_exclusive.numpy()))
