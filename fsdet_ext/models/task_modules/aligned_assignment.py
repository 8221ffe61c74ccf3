"""Task-aligned assignment (Feng et al., 2021, "TOOD", equation 9 and section 3.2.2) for a whole batch.

mmdet's `TaskAlignedAssigner` loops over the images and their boxes, with a host sync for each. Departures: the
candidates are chosen among the points inside a box, and a box that is narrower than the stride still has some.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fsdet_ext.structures import grid

_SCORE_EXPONENT = 0.5
_IOU_EXPONENT = 4
_MIN_ALIGNMENT = 1e-12  # ranks the points inside a box above those outside, whatever they predict


class Assignment(NamedTuple):
    """Per image and point: the index of its box, and its target quality, which is 0 for the background."""

    box_indices: Tensor
    qualities: Tensor


def find_points_inside(points: Tensor, bboxes: Tensor, min_half_size: float = 0.0) -> Tensor:
    """Return (images, boxes, points) for `points` (points, 2) and `bboxes` (images, boxes, 4)."""
    half_sizes = (grid.get_sizes(bboxes) / 2).clamp(min=min_half_size)
    offsets = (points - grid.get_centers(bboxes)[:, :, None]).abs()
    return (offsets[..., 0] < half_sizes[..., :1]) & (offsets[..., 1] < half_sizes[..., 1:])


@torch.no_grad()
def assign_points(
    scores: Tensor, bboxes: Tensor, gt_scores: Tensor, gt_bboxes: Tensor, is_inside: Tensor, topk: int
) -> Assignment:
    """Assign to each box the `topk` points that predict it best. A point in demand goes to the box of the higher IoU.

    Args:
        scores, bboxes: The predictions, (images, points, classes) and (images, points, 4).
        gt_scores: (images, boxes, classes) class probabilities, which are all 0 for padding.
        is_inside: (images, boxes, points).
    """
    ious, _ = grid.compute_overlaps(gt_bboxes[:, :, None], bboxes[:, None])  # (images, boxes, points)
    class_scores = grid.normalize_weights(gt_scores) @ scores.transpose(1, 2)
    is_candidate = is_inside & (gt_scores.amax(2, keepdim=True) > 0)
    alignments = (class_scores**_SCORE_EXPONENT * ious**_IOU_EXPONENT + _MIN_ALIGNMENT) * is_candidate
    top_indices = alignments.topk(min(topk, alignments.shape[2]), 2).indices
    is_positive = torch.zeros_like(is_candidate).scatter_(2, top_indices, True) & is_candidate
    box_indices = ious.masked_fill(~is_positive, -1).max(1, keepdim=True).indices
    is_positive &= torch.zeros_like(is_positive).scatter_(1, box_indices, True)
    alignments = alignments * is_positive
    best_ious = (ious * is_positive).amax(2, keepdim=True)
    qualities = alignments / alignments.amax(2, keepdim=True).clamp(min=_MIN_ALIGNMENT) * best_ious
    return Assignment(box_indices[:, 0], qualities.sum(1))
