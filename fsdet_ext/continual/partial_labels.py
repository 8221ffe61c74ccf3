"""Training an anchor-based detector on partially labeled images, in which not every object has a box."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from mmdet.models.task_modules import AssignResult, MaxIoUAssigner
from mmdet.registry import TASK_UTILS
from mmdet.structures.bbox import bbox_overlaps
from mmengine.structures import InstanceData

from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.structures import grid
from fsdet_ext.structures.annotations import Box

_SAME_OBJECT_IOU = 0.3


def select_training_boxes(sample: Sample, classes: Sequence[str]) -> tuple[Box, ...]:
    """Return the boxes for `PartialAssigner`.

    A partially labeled image also gets ignored boxes: first the whole image, as a marker, and then known background.
    """
    objects = tuple(box for box in sample.boxes if box.label in classes)
    if not sample.partial:
        return objects
    regions = [Box("", (0, 0, *sample.image.size)), *(box for box in sample.boxes if box.label not in classes)]
    return objects + tuple(replace(box, label=classes[0], crowd=True) for box in regions)


@TASK_UTILS.register_module()
class PartialAssigner(MaxIoUAssigner):
    """In a partially labeled image, background is only what overlaps, or is centered in, a box whose content is known.

    With `ignore_nested`, being centered in an object's box is not enough: a missed object of another class may lie
    inside it, as a helmet does in a person's box.
    """

    def __init__(self, ignore_nested: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.ignore_nested = ignore_nested

    def assign(
        self,
        pred_instances: InstanceData,
        gt_instances: InstanceData,
        gt_instances_ignore: InstanceData | None = None,
        **kwargs: Any,
    ) -> AssignResult:
        result = super().assign(pred_instances, gt_instances, **kwargs)
        if gt_instances_ignore:
            boxes = pred_instances.priors
            background = gt_instances_ignore.bboxes[1:]
            known = torch.cat([gt_instances.bboxes, background])
            enclosing = background if self.ignore_nested else known
            centers = grid.get_centers(boxes)[:, None]
            is_inside = ((enclosing[:, :2] < centers) & (centers < enclosing[:, 2:])).all(2).any(1)
            is_overlapping = (bbox_overlaps(boxes, known) > _SAME_OBJECT_IOU).any(1)
            result.gt_inds.masked_fill_((result.gt_inds == 0) & ~is_inside & ~is_overlapping, -1)
        return result
