"""Boxes and detections as NumPy arrays on the host. A box is (x1, y1, x2, y2) in pixel edges."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsdet_ext.structures.detections import Instances

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]


def compute_iou(first: FloatArray, second: FloatArray, is_crowd: BoolArray | bool = False) -> FloatArray:
    """Return the (n, m) IoU matrix of (n, 4) and (m, 4) boxes. Pixel edges already include the VOC devkit's +1.

    Where `is_crowd` marks a box of `second`, the value is the intersection over the area of the box of `first`.
    """
    sizes = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    intersections = sizes.clip(0).prod(2)
    unions = compute_areas(first)[:, None] + np.where(is_crowd, 0, compute_areas(second) - intersections)
    return intersections / np.maximum(unions, 1e-12)


def compute_areas(bboxes: FloatArray) -> FloatArray:
    return (bboxes[:, 2:] - bboxes[:, :2]).prod(1)


def copy_to_host(detections: Sequence[Instances]) -> list[Any]:
    """Return each image's `bboxes`, `scores` and `labels` as float64 and int64 arrays, in one device-to-host copy.

    The fields of all items are either tensors on one device, or arrays, which are returned unchanged.
    """
    if not detections or isinstance(detections[0].bboxes, np.ndarray):
        return list(detections)
    import torch  # not at the top, because ONNX models are evaluated without it
    from mmengine.structures import InstanceData

    rows = torch.cat([torch.column_stack([item.bboxes, item.scores, item.labels.float()]) for item in detections])
    offsets = np.cumsum([len(item.scores) for item in detections])[:-1]
    return [
        InstanceData(bboxes=image_rows[:, :4], scores=image_rows[:, 4], labels=image_rows[:, 5].astype(np.int64))
        for image_rows in np.split(rows.detach().cpu().double().numpy(), offsets)
    ]
