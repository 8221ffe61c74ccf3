"""Class-agnostic self-similarity features: the edges and extents of the regions in an image.

Nothing here is learned. A learned version memorizes the appearance of the base classes and misses other objects.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.structures.grid import get_patch_centers

# Per encoder map: the similarity to the patches above, below, left and right, at each of _NEIGHBOR_DISTANCES; then the
# mean offset (x, y), the log spread (x, y) and the log mass of all similar patches.
_CHANNELS_PER_MAP = 13
_MAP_COUNT = 3
CHANNELS = _MAP_COUNT * _CHANNELS_PER_MAP
_NEIGHBOR_DISTANCES = 1, 3
_MIRRORED_CHANNELS = 0, 1, 3, 2, 4, 5, 7, 6, 8, 9, 10, 11, 12  # left and right swap
_X_OFFSET_CHANNEL = 8
_MIN_SIMILARITY = 0.25


def center_features(features: Tensor) -> Tensor:
    """Return `features` (..., patches, channels) minus their image's mean, at unit length."""
    return F.normalize(features - features.mean(-2, keepdim=True), dim=-1, eps=1e-6)


def compute_geometry(maps: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Return (images, rows, columns, CHANNELS) for three maps on that grid. Similarities are computed in `dtype`."""
    return torch.cat([_compute_map_geometry(features, dtype) for features in maps], 3)


def _compute_map_geometry(features: Tensor, dtype: torch.dtype) -> Tensor:
    image_count, rows, columns, _ = features.shape
    centered = center_features(features.flatten(1, 2)).to(dtype)
    similarity = centered @ centered.mT  # (images, patches, patches)
    grid_similarity = similarity.view(image_count, rows, columns, rows, columns)
    neighbors: list[Tensor] = []
    for distance in _NEIGHBOR_DISTANCES:
        vertical = F.pad(grid_similarity.diagonal(distance, 1, 3).diagonal(0, 1, 2), (0, 0, distance, distance))
        horizontal = F.pad(grid_similarity.diagonal(0, 1, 3).diagonal(distance, 1, 2), (distance, distance))
        neighbors += vertical[:, :rows], vertical[:, distance:], horizontal[..., :columns], horizontal[..., distance:]

    centers = get_patch_centers((rows, columns), features.device)
    weights = similarity.sub_(_MIN_SIMILARITY).relu_().square_().float()
    moments = weights @ torch.cat([centers, centers.square(), torch.ones_like(centers[:, :1])], 1)
    mass = moments[..., 4:].clamp(min=1e-3)  # 0 in a uniform image
    mean, mean_square = (moments[..., :4] / mass).split(2, 2)
    spread = ((mean_square - mean.square()).clamp(min=0) + 0.1).sqrt()
    extents = torch.cat([(mean - centers) / 3, spread.log() - 1, mass.log() - 2.5], 2)  # each of about unit scale
    return torch.cat([2 * torch.stack(neighbors, 3).float() - 1, extents.view(image_count, rows, columns, -1)], 3)


def transform_geometry(geometry: Tensor, scale_x: float, scale_y: float, is_mirrored: Tensor) -> Tensor:
    """Return the values (images, rows, columns, CHANNELS) of scaled and mirrored images, at unchanged positions."""
    values = geometry.unflatten(-1, (_MAP_COUNT, _CHANNELS_PER_MAP))
    mirrored = values[..., torch.tensor(_MIRRORED_CHANNELS).to(values.device, non_blocking=True)]
    mirrored[..., _X_OFFSET_CHANNEL].neg_()
    factors = torch.tensor([1] * 8 + [scale_x, scale_y, 1, 1, 1]).to(values, non_blocking=True)
    log_factors = torch.tensor([1] * 10 + [scale_x, scale_y, scale_x * scale_y]).to(values, non_blocking=True).log()
    return (mirrored.where(is_mirrored.view(-1, 1, 1, 1, 1), values) * factors + log_factors).flatten(-2)
