"""IoU and non-maximum suppression (NMS) without PyTorch. A box is (x1, y1, x2, y2)."""

from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsdet_ext.structures.detections import DetectionArrays


def compute_broadcast_iou(first: Any, second: Any, xp: ModuleType = np) -> Any:
    """Return the IoU of boxes that broadcast together. `xp` is `numpy` for arrays and `torch` for tensors."""

    def compute_area(sizes: Any) -> Any:
        return sizes[..., 0] * sizes[..., 1]

    inner_sizes = xp.minimum(first[..., 2:], second[..., 2:]) - xp.maximum(first[..., :2], second[..., :2])
    intersection = compute_area(inner_sizes.clip(min=0))
    areas = compute_area(first[..., 2:] - first[..., :2]) + compute_area(second[..., 2:] - second[..., :2])
    return intersection / (areas - intersection).clip(min=1e-12)


def suppress_non_maxima(detections: DetectionArrays, iou_threshold: float) -> DetectionArrays:
    """Return the result of greedy NMS within each class, by descending score.

    A box is compared only with those that start near it along one axis, so the cost for a large tiled image is far
    below quadratic.
    """
    detections = detections.sort_by_score()
    keep = np.zeros(len(detections), bool)
    for label in set(detections.labels.tolist()):
        is_member = detections.labels == label
        keep[is_member] = _find_maxima(detections.bboxes[is_member], iou_threshold)
    return detections[keep]


def _find_maxima(bboxes: NDArray[np.floating], iou_threshold: float) -> NDArray[np.bool_]:
    axis = np.ptp(bboxes[:, :2], axis=0).argmax()
    starts = bboxes[:, axis]
    ends = bboxes[:, axis + 2]
    order = starts.argsort()
    # A box whose IoU with this one exceeds the threshold is at most 1 / iou_threshold times as long.
    first_neighbors = np.searchsorted(starts[order], starts - (ends - starts) / iou_threshold)
    last_neighbors = np.searchsorted(starts[order], ends)
    keep = np.ones(len(bboxes), bool)
    for index, box in enumerate(bboxes):
        if keep[index]:
            neighbors = order[first_neighbors[index] : last_neighbors[index]]
            neighbors = neighbors[neighbors > index]
            keep[neighbors[compute_broadcast_iou(box, bboxes[neighbors]) > iou_threshold]] = False
    return keep
