"""Square crops around boxes. Here a box is (x1, y1, x2, y2) as fractions of its image's width and height."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.structures import grid

CONTEXT = 1.6  # a crop's size, as a multiple of its box's
MIN_BOX_SIZE = 1e-3


def crop_maps(maps: Tensor, bboxes: Tensor, signs: Tensor, size: int, context: float = CONTEXT) -> Tensor:
    """Return (boxes, channels, size, size), sampled bilinearly from `maps` (channels, height, width), with 0 outside.

    `signs` (boxes, 2) is -1 on an axis that is flipped, x first, and 1 otherwise.
    """
    offsets = (torch.arange(size, device=maps.device) + 0.5) * (2 / size) - 1
    half_extents = grid.get_sizes(bboxes) * context * signs  # in grid_sample's units, in which the image is 2 wide
    x, y = ((2 * grid.get_centers(bboxes) - 1)[..., None] + half_extents[..., None] * offsets).unbind(1)
    points = torch.stack([x[:, None].expand(-1, size, -1), y[..., None].expand(-1, -1, size)], 3)
    crops = F.grid_sample(maps[None], points.flatten(1, 2)[None], align_corners=False)[0]
    return crops.transpose(0, 1).unflatten(2, (size, size))


def encode_edges(targets: Tensor, bboxes: Tensor, signs: Tensor) -> Tensor:
    """Return `targets` in the frames of the crops of `bboxes`, in which each of those spans -0.5 to 0.5."""
    corners = targets.unflatten(1, (2, 2)) - grid.get_centers(bboxes)[:, None]
    return _order_corners(corners * (signs / grid.get_sizes(bboxes))[:, None])


def decode_edges(edges: Tensor, bboxes: Tensor, signs: Tensor) -> Tensor:
    """Invert `encode_edges`, and clip the result to the image."""
    offsets = edges.unflatten(1, (2, 2)) * (signs * grid.get_sizes(bboxes))[:, None]
    return clip_boxes((grid.get_centers(bboxes)[:, None] + offsets).flatten(1))


def clip_boxes(bboxes: Tensor) -> Tensor:
    """Return boxes that lie inside the image, with ordered corners and a positive size."""
    ordered = _order_corners(bboxes.unflatten(1, (2, 2)))
    top_left = ordered[:, :2].clamp(0.0, 1 - MIN_BOX_SIZE)
    return torch.cat([top_left, ordered[:, 2:].maximum(top_left + MIN_BOX_SIZE).clamp(max=1.0)], 1)


def _order_corners(corners: Tensor) -> Tensor:
    first, second = corners.unbind(1)
    return torch.cat([first.minimum(second), first.maximum(second)], 1)
