"""One class per object at the model's thresholds, except for the class pairs that may label one object."""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsdet_ext.structures.detections import DetectionArrays
from fsdet_ext.structures.overlaps import compute_broadcast_iou

_SAME_OBJECT_IOU = 0.7
_CHUNK_SIZE = 512  # rows of the IoU matrix; a tiled image can have many thousands of detections
_MAX_DEMOTED_FRACTION = 0.99


def build_exclusion_array(
    classes: Sequence[str], overlapping_pairs: Iterable[Sequence[str]], group_sizes: Sequence[int] | None = None
) -> NDArray[np.bool_]:
    """Return which pairs of classes exclude each other.

    Classes of different groups never do, so that `fsdet add` leaves the old classes' results unchanged.
    """
    group_sizes = group_sizes or [len(classes)]
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    is_exclusive = groups[:, None] == groups
    np.fill_diagonal(is_exclusive, False)
    indices = {name: index for index, name in enumerate(classes)}
    for first, second in overlapping_pairs:
        is_exclusive[indices[first], indices[second]] = is_exclusive[indices[second], indices[first]] = False
    return is_exclusive


def find_repeats(bboxes: Any, labels: Any, is_exclusive: Any, rows: slice, xp: ModuleType = np) -> Any:
    """Return which `rows` of detections sorted by descending score repeat an earlier object under an exclusive class.

    `xp` is `numpy` for arrays, and `torch` for the tensors of an export.
    """
    ranks = xp.ones_like(labels).cumsum(0)
    ious = compute_broadcast_iou(bboxes[rows, None], bboxes, xp)
    is_repeat = (ious > _SAME_OBJECT_IOU) & is_exclusive[labels[rows]][:, labels] & (ranks < ranks[rows, None])
    return is_repeat.sum(1) > 0


def demote_repeats(
    detections: DetectionArrays, thresholds: Sequence[float], is_exclusive: NDArray[np.bool_]
) -> DetectionArrays:
    """Scale the scores of the repeats to below their thresholds. Removing them would cost recall."""
    class_thresholds = np.array(thresholds, detections.scores.dtype)[detections.labels]
    indices = np.flatnonzero(detections.scores >= class_thresholds)
    reported = detections[indices]
    scores = detections.scores.copy()
    for start in range(0, len(indices), _CHUNK_SIZE):
        rows = slice(start, start + _CHUNK_SIZE)
        repeats = indices[rows][find_repeats(reported.bboxes, reported.labels, is_exclusive, rows)]
        scores[repeats] = class_thresholds[repeats] * scores[repeats].clip(max=_MAX_DEMOTED_FRACTION)
    return DetectionArrays(detections.bboxes, scores, detections.labels).sort_by_score()
