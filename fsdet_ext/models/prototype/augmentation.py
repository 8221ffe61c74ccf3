"""Augments feature maps of different sizes into one training batch, without running the encoder again."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fsdet_ext.models.prototype import geometry
from fsdet_ext.structures import grid

NO_CLASS = -1  # the label of padding, and of a box that holds none of the head's classes
_MIN_VISIBLE_FRACTION = 0.3
_MAX_ZOOM_DRAW = 1.3  # draws above 1 are clamped, so that many batches keep their scale
_CROP_MARGIN = 0.15  # a crop keeps one box's center at least this fraction of its size from its border
_SAME_OBJECT_IOU = 0.5


@dataclass(frozen=True)
class FeatureBatch:
    features: Tensor  # (images, rows, columns, channels)
    gt_bboxes: Tensor  # (images, boxes, 4) on that grid, padded with zeros
    gt_labels: Tensor  # (images, boxes)
    aspect_scale: float = 1.0  # the factor that augmentation applied to every aspect ratio

    @classmethod
    def from_crops(cls, features: Tensor, gt_bboxes: Tensor, gt_labels: Tensor, aspect_scale: float = 1.0) -> Self:
        """Clip the boxes to the grid, and replace those that are mostly outside it by padding."""
        shape = features.shape[1:3]
        visible_areas = grid.get_sizes(gt_bboxes.clamp(min=0).minimum(grid.get_extent(shape, gt_bboxes).tile(2)))
        is_visible = visible_areas.prod(2) > _MIN_VISIBLE_FRACTION * grid.get_sizes(gt_bboxes).prod(2)
        clipped = grid.clip_boxes(gt_bboxes, shape) * is_visible[..., None]
        return cls(features, clipped, gt_labels.masked_fill(~is_visible, NO_CLASS), aspect_scale)

    def select_boxes(self, classes: Tensor) -> Tensor:
        """Return (images, classes, boxes, 4): each image's boxes of its `classes`, padded with zeros."""
        is_member = self.gt_labels[:, None] == classes[..., None]
        max_count = max(1, int(is_member.sum(2).max()))
        order = (~is_member).byte().argsort(dim=2, stable=True)[..., :max_count]
        return (self.gt_bboxes[:, None] * is_member[..., None]).take_along_dim(order[..., None], 2)

    def find_unlabeled(self, bboxes: Tensor, class_bboxes: Tensor) -> Tensor:
        """Return which `bboxes` (images, classes, n, 4) may be unlabeled objects.

        They match no labeled box, and their center lies in none of `class_bboxes`, the result of `select_boxes`.
        """
        ious, _ = grid.compute_overlaps(bboxes[..., None, :], self.gt_bboxes[:, None, None])
        centers = grid.get_centers(bboxes)[..., None, :]
        is_inside = (class_bboxes[:, :, None, :, :2] < centers) & (centers < class_bboxes[:, :, None, :, 2:])
        return ~(ious.amax(3) > _SAME_OBJECT_IOU) & ~is_inside.all(4).any(3)


def zoom_and_mirror(features: Sequence[Tensor], gt_bboxes: Tensor, gt_labels: Tensor, min_zoom: float) -> FeatureBatch:
    """Scale each axis by a factor from `min_zoom` to 1, crop to one grid, and mirror half of the images.

    Rows and columns are dropped, not interpolated: interpolated patches are more similar than any real ones.
    """
    scale_y, scale_x = torch.empty(2).uniform_(min_zoom, _MAX_ZOOM_DRAW).clamp(max=1).tolist()
    rows = max(grid.MIN_GRID_SIZE, int(min(x.shape[0] for x in features) * scale_y / 2) * 2)
    columns = max(grid.MIN_GRID_SIZE, int(min(x.shape[1] for x in features) * scale_x / 2) * 2)
    patch_indices, origins, mirror_flags = [], [], []
    for image_features in features:
        y, top = _sample_axis(image_features.shape[0], rows, scale_y)
        x, left = _sample_axis(image_features.shape[1], columns, scale_x)
        mirror_flags.append(bool(torch.rand(()) < 0.5))
        patch_indices.append(y[:, None] * image_features.shape[1] + (x.flip(0) if mirror_flags[-1] else x))
        origins.append((left, top))

    device = gt_bboxes.device
    is_mirrored = torch.tensor(mirror_flags).to(device, non_blocking=True)
    indices = torch.stack(patch_indices).flatten(1).to(device, non_blocking=True)
    crops = [x.flatten(0, 1).index_select(0, x_indices) for x, x_indices in zip(features, indices, strict=True)]
    batch = torch.stack(crops).unflatten(1, (rows, columns))
    batch[..., -geometry.CHANNELS :] = geometry.transform_geometry(
        batch[..., -geometry.CHANNELS :], scale_x, scale_y, is_mirrored
    )
    scales = torch.tensor([scale_x, scale_y] * 2).to(gt_bboxes, non_blocking=True)
    bboxes = _translate_boxes(gt_bboxes, origins) * scales
    x1, y1, x2, y2 = bboxes.unbind(2)
    bboxes = torch.stack([columns - x2, y1, columns - x1, y2], 2).where(is_mirrored[:, None, None], bboxes)
    return FeatureBatch.from_crops(batch, bboxes, gt_labels, scale_x / scale_y)


def _sample_axis(size: int, count: int, scale: float) -> tuple[Tensor, int]:
    """Return `count` indices below `size` that are 1 / `scale` apart, and their random start."""
    start = int(torch.randint(max(0, int(size - count / scale)) + 1, ()))
    return ((torch.arange(count) + 0.5) / scale + start).long().clamp(max=size - 1), start


def crop_around_objects(
    features: Sequence[Tensor], gt_bboxes: Tensor, gt_labels: Tensor, min_fraction: float
) -> FeatureBatch:
    """Crop to one grid, of `min_fraction` to 1 times the smallest map's size. Each crop holds one box's center."""
    map_sizes = torch.tensor([x.shape[1::-1] for x in features])  # (images, 2): columns, rows
    crop_size = (map_sizes.amin(0) * torch.empty(2).uniform_(min_fraction, 1.0)).round().clamp(min=grid.MIN_GRID_SIZE)
    columns, rows = crop_size.long().tolist()
    crops, origins = [], []
    for image_features, map_size, bboxes in zip(features, map_sizes, gt_bboxes.cpu(), strict=True):
        min_origin = torch.zeros(2)
        max_origin = map_size - crop_size
        bboxes = bboxes[bboxes.any(1)]
        if len(bboxes):
            center = grid.get_centers(bboxes[torch.randint(len(bboxes), ())])
            min_origin = (center - crop_size * (1 - _CROP_MARGIN)).clamp(min=0).minimum(max_origin)
            max_origin = (center - crop_size * _CROP_MARGIN).clamp(min=0).minimum(max_origin)
        left, top = (min_origin + torch.rand(2) * (max_origin - min_origin)).round().long().tolist()
        crops.append(image_features[top : top + rows, left : left + columns])
        origins.append((left, top))
    return FeatureBatch.from_crops(torch.stack(crops), _translate_boxes(gt_bboxes, origins), gt_labels)


def _translate_boxes(bboxes: Tensor, origins: Sequence[tuple[int, int]]) -> Tensor:
    return bboxes - torch.tensor(origins).tile(2)[:, None].to(bboxes, non_blocking=True)
