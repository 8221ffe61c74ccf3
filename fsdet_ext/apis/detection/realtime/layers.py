"""Composes a training view from layers: scaled and flipped windows of samples, each covering the earlier ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from mmengine.structures import InstanceData
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.apis.detection.realtime.soft_labels import SoftSample
from fsdet_ext.evaluation.boxes import FloatArray, compute_areas
from fsdet_ext.models.pixel.layers import PIXEL_MEAN
from fsdet_ext.structures import grid

_MIN_VISIBLE_FRACTION = 0.4  # of a box, for it to be a target; a less visible one is ignored
_MIN_IGNORED_FRACTION = 0.05  # a less visible box is background


class Layer(NamedTuple):
    """The view shows `source` within `bounds`, with the source's point p at `matrix @ p + offset`."""

    source: SoftSample
    bounds: FloatArray
    matrix: FloatArray  # (2, 2), with one non-zero entry per row
    offset: FloatArray

    def transform_boxes(self, bboxes: FloatArray) -> FloatArray:
        return _order_corners(bboxes.reshape(-1, 2, 2) @ self.matrix.T + self.offset)

    def to_source_points(self, points: FloatArray) -> FloatArray:
        return (points - self.offset) @ np.linalg.inv(self.matrix).T

    def get_extent(self) -> FloatArray:
        """Return the box of the whole source image, in the view."""
        return self.transform_boxes(np.array([0, 0, *self.source.sample.size], float))[0]

    def get_covered_bounds(self) -> FloatArray:
        """Return the whole pixels of `bounds` that the source image covers."""
        extent = self.get_extent()
        return _clip_boxes(np.r_[np.ceil(extent[:2]), np.floor(extent[2:])], self.bounds)


def compose_image(layers: Sequence[Layer], size: int) -> Image.Image:
    view = Image.new("RGB", (size, size), (PIXEL_MEAN,) * 3)
    for layer in layers:
        bounds = layer.get_covered_bounds()
        width, height = (bounds[2:] - bounds[:2]).astype(int).tolist()
        if min(width, height) < 1:
            continue
        sample = layer.source.sample
        (window,) = _order_corners(layer.to_source_points(bounds.reshape(1, 2, 2)))
        is_transposed = not layer.matrix[0, 0]
        image = sample.image.resize(
            (height, width) if is_transposed else (width, height),
            Image.Resampling.BILINEAR,
            tuple(window.clip(0, np.tile(sample.size, 2)).tolist()),
        )
        is_flipped = layer.matrix.sum(1) < 0
        operations = Image.Transpose.TRANSPOSE, Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM
        for operation, is_applied in zip(operations, (is_transposed, *is_flipped), strict=True):
            image = image.transpose(operation) if is_applied else image
        view.paste(image, (int(bounds[0]), int(bounds[1])))
    return view


def compose_labels(layers: Sequence[Layer]) -> tuple[InstanceData, InstanceData]:
    """Return the view's targets and its ignored regions, each with `bboxes` and per-class `scores`."""
    all_bounds = np.array([layer.get_covered_bounds() for layer in layers])
    targets, ignored = [], []
    for index, layer in enumerate(layers):
        source = layer.source
        whole = layer.transform_boxes(source.bboxes)
        clipped = _clip_boxes(whole, all_bounds[index])
        covered_areas = sum(compute_areas(_clip_boxes(clipped, bounds)) for bounds in all_bounds[index + 1 :])
        visible_fractions = (compute_areas(clipped) - covered_areas) / compute_areas(whole)
        is_target = visible_fractions > _MIN_VISIBLE_FRACTION
        targets.append(np.c_[clipped, source.scores][is_target])
        ignored.append(np.c_[clipped, source.scores > 0][~is_target & (visible_fractions > _MIN_IGNORED_FRACTION)])
        if source.is_unlabeled.any():
            ignored.append(np.r_[all_bounds[index], source.is_unlabeled][None])
    gt_table, ignored_table = (torch.from_numpy(np.concatenate(rows)).float() for rows in (targets, ignored))
    return (
        InstanceData(bboxes=gt_table[:, :4], scores=gt_table[:, 4:]),
        InstanceData(bboxes=ignored_table[:, :4], scores=ignored_table[:, 4:]),
    )


def compose_features(layers: Sequence[Layer], size: int, stride: int, channel_count: int) -> Tensor:
    """Return the teacher's features (channels, size / stride, size / stride), with 0 where there are none."""
    shape = (size // stride,) * 2
    points = grid.get_patch_centers(shape, torch.device("cpu")).numpy() * stride
    features = torch.zeros(channel_count, len(points))
    for layer in layers:
        bounds = layer.get_covered_bounds()
        is_covered = ((points > bounds[:2]) & (points < bounds[2:])).all(1)
        if layer.source.load_features is None or not is_covered.any():
            features[:, is_covered] = 0
            continue
        coordinates = torch.from_numpy(layer.to_source_points(points[is_covered]) / layer.source.sample.size * 2 - 1)
        source = layer.source.load_features()[None]
        sampled = F.grid_sample(source, coordinates.float()[None, None], padding_mode="border", align_corners=False)
        features[:, is_covered] = sampled[0, :, 0]
    return features.unflatten(1, shape)


def _order_corners(corners: FloatArray) -> FloatArray:
    return np.concatenate([corners.min(1), corners.max(1)], 1)


def _clip_boxes(bboxes: FloatArray, bounds: FloatArray) -> FloatArray:
    return np.clip(bboxes, np.tile(bounds[..., :2], 2), np.tile(bounds[..., 2:], 2))
