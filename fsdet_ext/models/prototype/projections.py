"""Two fixed linear projections of the encoder's patches, fitted once on the base images.

The semantic projection separates classes: it is whitened by the within-class variation. That also blends an object
into its background, so the lightly whitened localization projection separates an object from the rest of its image.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.models.prototype import geometry
from fsdet_ext.structures.grid import Shape

_SEMANTIC_CHANNELS = 256
_LOCALIZATION_CHANNELS = 384
_CLASS_SIZE_EXPONENT = -0.35  # keeps the most frequent class from dominating the within-class covariance
# Regularizers, as multiples of the mean variance.
_WITHIN_CLASS_RIDGE = 1
_SEMANTIC_SHRINKAGE = 3
_LOCALIZATION_RIDGE = 5


@dataclass(frozen=True)
class PatchFeatures:
    """A batch of images on one grid. Each tensor is (images, patches, channels)."""

    shape: Shape
    semantic: Tensor
    localization: Tensor
    centered: tuple[Tensor, Tensor]  # of the two maps; these separate adjacent objects of one class
    geometry: Tensor


class Projection(nn.Module):
    origin: Tensor
    axes: Tensor

    def __init__(self, in_channels: int, max_out_channels: int) -> None:
        super().__init__()
        self.out_channels = min(max_out_channels, in_channels)
        self.register_buffer("origin", torch.zeros(in_channels))
        self.register_buffer("axes", torch.zeros(in_channels, self.out_channels))

    def set_basis(self, origin: Tensor, axes: Tensor) -> None:
        """Keep the last columns of `axes`, which are in ascending order of variance."""
        self.origin.copy_(origin)
        self.axes.copy_(axes[:, -self.out_channels :])

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize((features - self.origin.to(features)) @ self.axes.to(features), dim=-1, eps=1e-6)


class Projections(nn.Module):
    """An image's features start with two maps of `map_channels`, and end with the geometry."""

    def __init__(self, map_channels: Sequence[int]) -> None:
        super().__init__()
        self.map_channels = list(map_channels)
        self.semantic = Projection(sum(map_channels), _SEMANTIC_CHANNELS)
        self.localization = Projection(map_channels[1], _LOCALIZATION_CHANNELS)

    @property
    def is_fitted(self) -> bool:
        return bool(self.semantic.axes.any())

    def select_both_maps(self, features: Tensor) -> Tensor:
        return features[..., : sum(self.map_channels)]

    def select_last_map(self, features: Tensor) -> Tensor:
        return features[..., self.map_channels[0] : sum(self.map_channels)]

    def forward(self, features: Tensor) -> PatchFeatures:
        """`features` is (images, rows, columns, channels)."""
        patches = features.flatten(1, 2)
        localization = self.localization(self.select_last_map(patches))
        first_map = patches[..., : self.map_channels[0]]
        return PatchFeatures(
            shape=features.shape[1:3],
            semantic=self.semantic(self.select_both_maps(patches)),
            localization=localization,
            centered=(geometry.center_features(first_map), geometry.center_features(localization)),
            geometry=patches[..., -geometry.CHANNELS :],
        )

    def fit(self, patches: Tensor, box_features: Tensor, labels: Tensor) -> None:
        """Fit on a sample of `patches` and on the labeled boxes' mean patches. Both have the channels of both maps."""
        counts = labels.bincount()
        sums = box_features.new_zeros(len(counts), box_features.shape[1]).index_add_(0, labels, box_features)
        class_means = sums / counts.clamp(min=1)[:, None]
        residuals = (box_features - class_means[labels]) * counts[labels, None] ** _CLASS_SIZE_EXPONENT
        variances, axes = compute_principal_axes(residuals)
        whitening = axes * (variances + _WITHIN_CLASS_RIDGE).rsqrt()
        origin = patches.mean(0)
        # Along directions in which images hardly vary, a few shots are mostly noise.
        variances, axes = compute_principal_axes((patches - origin) @ whitening)
        self.semantic.set_basis(origin, whitening @ axes * (variances / (variances + _SEMANTIC_SHRINKAGE)).sqrt())

        last_map = self.select_last_map(patches)
        variances, axes = compute_principal_axes(last_map - last_map.mean(0))
        self.localization.set_basis(last_map.mean(0), axes * (variances + _LOCALIZATION_RIDGE).rsqrt())


def compute_principal_axes(centered: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances, ascending and as multiples of their mean, and their axes as columns."""
    variances, axes = torch.linalg.eigh((centered.T @ centered).double())
    return (variances.clamp(min=0) / variances.mean().clamp(min=1e-12)).float(), axes.float()


def compute_half_whitening(patches: Tensor, axis_count: int, ridge: float) -> tuple[Tensor, Tensor]:
    """Return the mean of `patches` and their largest principal axes, half whitened and scaled to a unit deviation.

    `ridge` is added to each variance, as a multiple of the mean variance.
    """
    origin = patches.mean(0)
    centered = patches - origin
    variances, axes = compute_principal_axes(centered)
    axes = (axes * (variances + ridge) ** -0.25)[:, -axis_count:]
    return origin, axes / (centered @ axes).std().clamp(min=1e-6)
