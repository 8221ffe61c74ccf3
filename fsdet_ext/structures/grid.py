"""Box operations on a grid of patches.

A box is (x1, y1, x2, y2) in patch units: the top left patch spans 0 to 1 on both axes.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import nms

from fsdet_ext.errors import FsdetError

Shape = Sequence[int]  # (rows, columns), or (height, width)

MIN_GRID_SIZE = 4  # rows or columns
MAX_PATCHES = 10_000
_MIN_BOX_SIZE = 0.3
_NMS_LAYOUT_COLUMNS = 32  # groups are laid out in two dimensions, which keeps their offsets precise in fp32
_NMS_CHUNK_SIZES = {"cpu": 512, "cuda": 8192}  # in boxes; the cost of one NMS call is quadratic


def validate_patch_count(patch_count: int) -> int:
    if not MIN_GRID_SIZE**2 <= patch_count <= MAX_PATCHES:
        raise FsdetError(f"`patches` must be from {MIN_GRID_SIZE**2} to {MAX_PATCHES}, not {patch_count}.")
    return patch_count


def choose_grid_shape(image_shape: Tensor, patch_count: int) -> Tensor:
    """Return (rows, columns) with about `patch_count` patches and the aspect ratio of (height, width)."""
    sizes = image_shape.double()
    scale = (patch_count / (sizes[0] * sizes[1])).sqrt()
    return (sizes * scale).round().clamp(MIN_GRID_SIZE, patch_count // MIN_GRID_SIZE).long()


def limit_shape(image_shape: Tensor, max_size: int) -> Tensor:
    """Return (height, width), reduced at its aspect ratio to an area of about `max_size` squared if it is larger."""
    sizes = image_shape.double()
    scale = (max_size / (sizes[0] * sizes[1]).sqrt()).clamp(max=1)
    return (sizes * scale).round().clamp(min=2).long()


def get_sizes(boxes: Tensor) -> Tensor:
    return boxes[..., 2:] - boxes[..., :2]


def get_centers(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def get_patch_centers(shape: Shape, device: torch.device) -> Tensor:
    """Return (patches, 2): x and y, in row-major order."""
    y, x = (torch.arange(size, device=device) + 0.5 for size in shape)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), 2).flatten(0, 1)


def get_extent(shape: Shape, like: Tensor) -> Tensor:
    """Return (width, height) with the dtype and device of `like`. `new_tensor` would make them constants in ONNX."""
    return torch.tensor([shape[1], shape[0]]).to(like, non_blocking=True)


def to_grid(boxes: Tensor, image_shape: Shape, grid_shape: Shape) -> Tensor:
    return boxes * (get_extent(grid_shape, boxes) / get_extent(image_shape, boxes)).repeat(2)


def to_pixels(boxes: Tensor, grid_shape: Shape, image_shape: Shape) -> Tensor:
    return scale_to_extent(boxes, grid_shape, get_extent(image_shape, boxes))


def scale_to_extent(boxes: Tensor, grid_shape: Shape, extent: Tensor) -> Tensor:
    """Convert to the pixels of an image whose (width, height) is `extent`. Rounding never crosses its border."""
    return (boxes * (extent / get_extent(grid_shape, boxes)).tile(2)).minimum(extent.tile(2))


def clip_boxes(boxes: Tensor, shape: Shape) -> Tensor:
    """Return boxes that lie inside the grid and are not empty."""
    extent = get_extent(shape, boxes)
    top_left = boxes[..., :2].clamp(min=0).minimum(extent - _MIN_BOX_SIZE)
    bottom_right = boxes[..., 2:].maximum(top_left + _MIN_BOX_SIZE).minimum(extent)
    return torch.cat([top_left, bottom_right], -1)


def apply_group_nms(
    boxes: Tensor, scores: Tensor, groups: Tensor, iou_threshold: float, max_count: int | None = None
) -> Tensor:
    """Return up to `max_count` indices, as torchvision's `batched_nms` does, but in a form that can be exported."""
    group_spacing = 2 * F.pad(boxes.abs().flatten(), (0, 1)).max() + 1  # the padding allows for no boxes
    kept = nms(boxes + group_spacing * groups[:, None], scores, iou_threshold)
    return kept if max_count is None else kept[torch.ones_like(kept).cumsum(0) <= max_count]


def compute_nms_mask(boxes: Tensor, scores: Tensor, is_valid: Tensor, iou_threshold: float) -> Tensor:
    """Return which valid `boxes` (..., n, 4) survive non-maximum suppression among the n of their group.

    torchvision's `batched_nms` branches on the box count, which cannot be exported, and loops over large groups.
    """
    flat_boxes = boxes.flatten(0, -2)
    flat_scores = scores.flatten()
    group_size = scores.shape[-1]
    group_spacing = 2 * flat_boxes.abs().max() + 1
    keep = torch.zeros_like(flat_scores)
    for indices in _split_valid_indices(is_valid):
        groups = indices // group_size
        offsets = group_spacing * torch.stack([groups % _NMS_LAYOUT_COLUMNS, groups // _NMS_LAYOUT_COLUMNS] * 2, 1)
        kept_indices = indices[nms(flat_boxes[indices] + offsets, flat_scores[indices], iou_threshold)]
        keep = keep.scatter(0, kept_indices, torch.ones_like(kept_indices, dtype=keep.dtype))
    return keep.view_as(scores) > 0


def _split_valid_indices(is_valid: Tensor) -> Sequence[Tensor]:
    """Return the flat indices of the valid boxes, in chunks of whole groups."""
    indices = is_valid.flatten().nonzero()[:, 0]
    chunk_size = _NMS_CHUNK_SIZES.get(indices.device.type)
    if torch.compiler.is_compiling() or chunk_size is None or len(indices) <= chunk_size:
        return [indices]
    group_chunks = (is_valid.sum(-1).flatten().cumsum(0) - 1) // chunk_size
    _, chunk_sizes = group_chunks[indices // is_valid.shape[-1]].unique_consecutive(return_counts=True)
    return indices.split(chunk_sizes.tolist())


def compute_overlaps(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return the IoU and the generalized IoU (Rezatofighi et al., 2019) of boxes that broadcast together."""
    # Per coordinate, since broadcasting over a last axis of length 2 is many times slower in onnxruntime.
    ax1, ay1, ax2, ay2 = first.unbind(-1)
    bx1, by1, bx2, by2 = second.unbind(-1)
    inner_width = (ax2.minimum(bx2) - ax1.maximum(bx1)).clamp(min=0)
    intersection = inner_width * (ay2.minimum(by2) - ay1.maximum(by1)).clamp(min=0)
    union = (ax2 - ax1) * (ay2 - ay1) + (bx2 - bx1) * (by2 - by1) - intersection
    enclosing_area = (ax2.maximum(bx2) - ax1.minimum(bx1)) * (ay2.maximum(by2) - ay1.minimum(by1))
    iou = intersection / union
    return iou, iou + union / enclosing_area - 1


def compute_coverage(boxes: Tensor, shape: Shape, sigma: float | None = None) -> Tensor:
    """Return (..., patches) for `boxes` (..., 4): the fraction of each patch that lies in the box.

    With `sigma`, it is weighted by a Gaussian on the box center, whose deviation is that fraction of the box size.
    """
    axis_weights = []
    for axis, size in enumerate(shape[::-1]):
        start, end = boxes[..., axis, None], boxes[..., axis + 2, None]
        weights = _compute_interval_coverage(start, end, size)
        if sigma:
            offsets = torch.arange(size, device=boxes.device) + 0.5 - (start + end) / 2
            weights = weights * torch.exp(-0.5 * (offsets / ((end - start).clamp(min=1) * sigma)) ** 2)
        axis_weights.append(weights)
    x_weights, y_weights = axis_weights
    return (y_weights[..., :, None] * x_weights[..., None, :]).flatten(-2)


def compute_bin_weights(boxes: Tensor, shape: Shape, bin_count: int) -> tuple[Tensor, Tensor]:
    """Return the matrices (..., bins, rows) and (..., bins, columns) that average-pool a map over each box.

    A bin is at least one patch wide, so small bins interpolate bilinearly. The map is 0 outside the grid.
    """
    bin_offsets = torch.arange(bin_count, device=boxes.device)[:, None] + 0.5
    axis_weights = []
    for axis, size in enumerate(shape[::-1]):
        step = get_sizes(boxes)[..., axis, None, None] / bin_count
        centers = boxes[..., axis, None, None] + step * bin_offsets
        width = step.clamp(min=1)
        axis_weights.append(_compute_interval_coverage(centers - width / 2, centers + width / 2, size) / width)
    x_weights, y_weights = axis_weights
    return y_weights, x_weights


def normalize_weights(weights: Tensor) -> Tensor:
    """Scale non-negative `weights` to sum to 1 along the last axis, unless they are all 0."""
    return weights / weights.sum(-1, keepdim=True).clamp(min=1e-12)


def _compute_interval_coverage(start: Tensor, end: Tensor, size: int) -> Tensor:
    patch_starts = torch.arange(size, device=start.device)
    return F.relu(end.minimum(patch_starts + 1) - start.maximum(patch_starts))
