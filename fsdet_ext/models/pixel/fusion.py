"""Combines the prototype head's detections of one image with the pixel branch's view of them."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from fsdet_ext.structures import grid

_SAME_OBJECT_IOU = 0.65
_BASE_CANDIDATE_COUNT = 24
_LIKELY_SCORE_RATIO = 0.1  # of the image's best score; each such box adds a candidate
_MIN_SCORE = 0.005  # also the prototype score of a class that the head did not report on a box
_NMS_IOU = 0.5


class Candidates(NamedTuple):
    """One row per distinct box, with a score for every class."""

    bboxes: Tensor
    scores: Tensor


def select_candidates(bboxes: Tensor, scores: Tensor, labels: Tensor, num_classes: int) -> Candidates:
    """Merge the detections that cover one object, and keep the best boxes: more in a crowded image."""
    indices = nms(bboxes, scores, _SAME_OBJECT_IOU)  # by descending score
    kept_scores = scores[indices]
    likely_count = (kept_scores > _LIKELY_SCORE_RATIO * kept_scores.max()).sum()
    indices = indices[torch.ones_like(indices).cumsum(0) <= _BASE_CANDIDATE_COUNT + likely_count]
    ious, _ = grid.compute_overlaps(bboxes[indices][:, None], bboxes)
    matched_scores = (ious > _SAME_OBJECT_IOU) * scores  # (candidates, detections)
    class_scores = matched_scores.new_zeros(indices.shape[0], num_classes)
    return Candidates(
        bboxes[indices], class_scores.scatter_reduce(1, labels.expand_as(matched_scores), matched_scores, "amax")
    )


def fuse_candidates(
    prototype: Candidates, pixel: Candidates, box_weight: Tensor | float, score_weight: Tensor | float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `bboxes`, `scores` and `labels`, unordered. The weights are the pixel branch's, from 0 to 1.

    Boxes are combined by an arithmetic mean and scores by a geometric mean, so either branch can reject a class.
    """
    bboxes = prototype.bboxes + box_weight * (pixel.bboxes - prototype.bboxes)
    scores = prototype.scores.clamp(min=_MIN_SCORE) ** (1 - score_weight) * pixel.scores**score_weight
    scores = (scores * (prototype.scores.amax(1, keepdim=True) > 0)).T  # (classes, candidates)
    is_kept = grid.compute_nms_mask(bboxes.expand(len(scores), -1, -1), scores, scores > _MIN_SCORE, _NMS_IOU)
    labels, indices = is_kept.nonzero().unbind(1)
    return bboxes[indices], scores[labels, indices], labels


def pad_detections(bboxes: Tensor, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Append a box of the whole image with a score of 0, so that no later step gets an empty batch."""
    whole_image = torch.tensor([[0.0, 0.0, 1.0, 1.0]]).to(bboxes, non_blocking=True)
    return torch.cat([bboxes, whole_image]), F.pad(scores, (0, 1)), F.pad(labels, (0, 1))
