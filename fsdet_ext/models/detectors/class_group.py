"""A group of the frozen detector's classes, and the detections of several groups."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from mmengine.structures import InstanceData
from torch import Tensor

from fsdet_ext.models.pixel.branch import PixelBranch
from fsdet_ext.models.prototype.batching import detect_in_features
from fsdet_ext.models.prototype.head import PrototypeHead
from fsdet_ext.structures import grid

UNIT_SHAPE = 1, 1  # on which a box is a fraction of its image's size


class ClassGroup(NamedTuple):
    """The modules that detect a group's classes. Either all groups of a detector have a `branch`, or none has."""

    head: PrototypeHead
    branch: PixelBranch | None = None


@torch.no_grad()
def detect_with_groups(
    groups: Sequence[ClassGroup], features: Sequence[Tensor], images: Sequence[Tensor], shapes: Sequence[grid.Shape]
) -> list[InstanceData]:
    """Return each image's detections by descending score, in the pixels of its (height, width) in `shapes`.

    `images` are the inputs of the pixel branches, and are not read without those.
    """
    if groups[0].branch is None:
        return detect_in_features([group.head for group in groups], features, shapes)
    by_group = [detect_in_features([group.head], features, [UNIT_SHAPE] * len(features)) for group in groups]
    results = []
    for image_features, image, shape, *proposals in zip(features, images, shapes, *by_group, strict=True):
        columns = [(item.bboxes, item.scores, item.labels) for item in proposals]
        results.append(build_detections(*refine_by_group(groups, image, image_features, columns), shape))
    return results


def refine_by_group(
    groups: Sequence[ClassGroup], image: Tensor, features: Tensor, proposals: Sequence[tuple[Tensor, Tensor, Tensor]]
) -> tuple[Tensor, Tensor, Tensor]:
    """Refine each group's `bboxes`, `scores` and `labels` in one image. Its labels then follow the previous group's."""
    results = []
    first_label = 0
    for (head, branch), detections in zip(groups, proposals, strict=True):
        assert branch is not None
        bboxes, scores, labels = branch.refine_detections(image, features, *detections)
        torch._check(scores.shape[0] < 1 << 24)  # in ONNX, a sum of unbounded counts overflows
        results.append((bboxes, scores, labels + first_label))
        first_label += head.num_classes
    bboxes, scores, labels = map(torch.cat, zip(*results, strict=True))
    return bboxes, scores, labels


def build_detections(bboxes: Tensor, scores: Tensor, labels: Tensor, shape: grid.Shape) -> InstanceData:
    """Sort by descending score, and scale `bboxes` from fractions to the pixels of (height, width)."""
    order = scores.argsort(descending=True, stable=True)
    return InstanceData(
        bboxes=grid.to_pixels(bboxes[order], UNIT_SHAPE, shape), scores=scores[order], labels=labels[order]
    )
