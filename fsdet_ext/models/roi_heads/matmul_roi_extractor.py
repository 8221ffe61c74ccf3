"""RoIAlign (He et al., "Mask R-CNN", ICCV 2017) as a dense or sparse matrix product, for a CPU.

torchvision's CPU kernel has a slow backward pass, and supports neither bf16 nor channels-last.
"""

from collections.abc import Sequence

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import roi_align


@MODELS.register_module()
class MatmulRoIExtractor(nn.Module):
    """Aligned average RoIAlign with adaptive sampling, on one small feature map.

    On a CPU it multiplies the map by a (RoIs x bins, positions) matrix. That matrix grows with the map: above a few
    thousand positions, use mmdet's `SingleRoIExtractor`. Other devices run torchvision's kernel.
    """

    num_inputs = 1

    def __init__(self, output_size: int = 7, stride: int = 16) -> None:
        super().__init__()
        self.output_size = output_size
        self.stride = stride

    def forward(self, feats: Sequence[Tensor], rois: Tensor) -> Tensor:
        """Pool `rois`, (RoIs, 5) as image index, x1, y1, x2, y2 sorted by image, to (RoIs, channels, bins, bins)."""
        feature_map = feats[0]
        if feature_map.device.type != "cpu":
            return roi_align(feature_map, rois, self.output_size, 1 / self.stride, aligned=True)
        batch_size, channels, height, width = feature_map.shape
        row_weights, column_weights = compute_bin_weights(rois, self.output_size, self.stride, (height, width))
        roi_counts = rois[:, 0].long().bincount(minlength=batch_size).tolist()
        pooled = [
            (rows[:, :, None, :, None] * columns[:, None, :, None, :]).flatten(3).flatten(0, 2) @ features
            for rows, columns, features in zip(
                row_weights.split(roi_counts), column_weights.split(roi_counts), feature_map.flatten(2).mT, strict=True
            )
        ]
        return torch.cat(pooled).view(len(rois), self.output_size, self.output_size, channels).permute(0, 3, 1, 2)

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, stride={self.stride}"


def compute_bin_weights(rois: Tensor, bin_count: int, stride: int, map_size: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Return RoIAlign's separable weights on a map of (height, width): (RoIs, bins, height) and (RoIs, bins, width)."""
    x1, y1, x2, y2 = (rois[:, 1:] / stride - 0.5).unbind(1)
    return _compute_axis_weights(y1, y2, bin_count, map_size[0]), _compute_axis_weights(x1, x2, bin_count, map_size[1])


def _compute_axis_weights(start: Tensor, end: Tensor, bin_count: int, length: int) -> Tensor:
    """Return the weight of each position in each bin along one axis: the mean over the bin's bilinear samples."""
    bin_size = ((end - start) / bin_count)[:, None, None]
    sample_counts = bin_size.ceil().clamp(min=0)  # per bin
    sample_indices = torch.arange(int(sample_counts.max()) if len(start) else 0, device=start.device)
    bin_indices = torch.arange(bin_count, device=start.device)[:, None]
    offsets = bin_indices + (sample_indices + 0.5) / sample_counts.clamp(min=1)
    coordinates = start[:, None, None] + bin_size * offsets  # (RoIs, bins, samples)
    is_valid = (sample_indices < sample_counts) & (coordinates >= -1) & (coordinates <= length)
    distances = (coordinates.clamp(0, length - 1)[..., None] - torch.arange(length, device=start.device)).abs()
    return ((1 - distances).clamp(min=0) * (is_valid / sample_counts.clamp(min=1))[..., None]).sum(2)


def pool_sparsely(feature_map: Tensor, image_indices: Tensor, row_weights: Tensor, column_weights: Tensor) -> Tensor:
    """Pool a (batch, height, width, channels) map of any size to (RoIs, bins, bins, channels)."""
    _, height, width, channels = feature_map.shape
    roi_count, bin_count, _ = row_weights.shape
    row_weights, rows = _select_nonzero_weights(row_weights)
    column_weights, columns = _select_nonzero_weights(column_weights)
    weights = (row_weights[:, :, None, :, None] * column_weights[:, None, :, None]).flatten()
    row_starts = ((image_indices[:, None, None] * height + rows) * width).int()
    positions = (row_starts[:, :, None, :, None] + columns.int()[:, None, :, None]).flatten()
    nonzero = weights.nonzero()[:, 0]
    bin_starts = torch.arange(roi_count * bin_count**2, device=weights.device) * rows.shape[2] * columns.shape[2]
    pooled = F.embedding_bag(
        positions[nonzero],
        feature_map.reshape(-1, channels),
        torch.searchsorted(nonzero, bin_starts).int(),
        mode="sum",
        per_sample_weights=weights[nonzero].to(feature_map.dtype),
    )
    return pooled.view(roi_count, bin_count, bin_count, channels)


def _select_nonzero_weights(weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each bin's nonzero weights and their positions, padded to the count of the largest bin."""
    return weights.topk(max(1, int((weights > 0).sum(2).max())))
