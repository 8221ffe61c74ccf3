"""Class prototypes: the weighted mean embedding of each class's boxes.

A box's embedding holds its semantic vector, five layout vectors in the localization projection, and its log aspect
ratio. The layouts are the object itself and four contrasts: object against image, box against its border, top against
bottom, and center against the whole box.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.errors import FsdetError
from fsdet_ext.models.layers.prototypes import ResizableBuffers, compute_ridge_residuals
from fsdet_ext.models.prototype.geometry import center_features
from fsdet_ext.models.prototype.projections import Projections
from fsdet_ext.structures import grid

LAYOUT_COUNT = 5
_RIDGE = 0.5
_PRIOR_SHOTS = 2  # the base classes' mean layout counts as this many shots of each class
_MAX_SHOTS = 50
_SAME_IMAGE_EXPONENT = -0.7  # n boxes of one image count as n ** 0.3 shots
_FULL_WEIGHT_SIZE = 8  # in patches; smaller boxes are blurred by their background
_ATTENTION_SCALE = 10
# Regions of a box as (x1, y1, x2, y2) fractions: top, bottom, center and the whole.
_REGIONS = (0, 0, 1, 0.35), (0, 0.65, 1, 1), (0.25, 0.25, 0.75, 0.75), (0, 0, 1, 1)


@dataclass(frozen=True)
class BoxEmbeddings:
    """Labeled boxes. Each tensor has one row per box."""

    embeddings: Tensor
    labels: Tensor
    image_indices: Tensor
    sizes: Tensor  # the square root of the area, in patches
    weights: Tensor  # 1 for a labeled box, less for a pseudo-label

    @classmethod
    def concatenate(cls, items: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*(vars(item).values() for item in items), strict=True)))

    def __getitem__(self, indices: Tensor) -> Self:
        return type(self)(*(values[indices] for values in vars(self).values()))

    def to(self, device: torch.device | str) -> Self:
        return type(self)(*(values.to(device) for values in vars(self).values()))

    def average_by_class(self, num_classes: int) -> tuple[Tensor, Tensor]:
        """Return each class's mean embedding and its effective number of independent shots."""
        image_classes = self.image_indices * num_classes + self.labels
        _, groups, group_sizes = image_classes.unique(return_inverse=True, return_counts=True)
        is_member = self.labels == torch.arange(num_classes, device=self.labels.device)[:, None]  # (classes, boxes)
        shots = is_member * group_sizes[groups] ** _SAME_IMAGE_EXPONENT * self.weights
        mean_weights = grid.normalize_weights(shots * self.sizes.clamp(max=_FULL_WEIGHT_SIZE).sqrt())
        return mean_weights @ self.embeddings, shots.sum(1).clamp(max=_MAX_SHOTS)


@dataclass(frozen=True)
class Templates:
    """The prototypes as the heads use them. Each tensor has one row per class."""

    semantic: Tensor
    layouts: Tensor  # (classes, LAYOUT_COUNT, channels)
    uncertainty: Tensor  # 1 / sqrt(shots)
    log_aspect_ratio: Tensor

    def shift_aspect_ratio(self, log_ratio: float) -> Self:
        return replace(self, log_aspect_ratio=self.log_aspect_ratio + log_ratio)


def pool_objects(projections: Projections, features: Tensor, boxes: Tensor) -> Tensor:
    """Return each box's mean over both maps, weighted toward its center and patches whose similar patches it holds."""
    shape = features.shape[:2]
    patches = features.flatten(0, 1)
    centered = center_features(projections.select_last_map(patches))
    attention = (_ATTENTION_SCALE * centered @ centered.T).softmax(1)
    attention_inside = grid.compute_coverage(boxes, shape) @ attention.T
    weights = grid.normalize_weights(grid.compute_coverage(boxes, shape, sigma=0.3) * attention_inside.square())
    return weights @ projections.select_both_maps(patches)


def embed_boxes(projections: Projections, features: Tensor, boxes: Tensor) -> Tensor:
    """Return one embedding per box, for fp32 `features` (rows, columns, channels) and `boxes` on that grid."""
    shape = features.shape[:2]
    sizes = grid.get_sizes(boxes)
    localization = projections.localization(projections.select_last_map(features.flatten(0, 1)))
    centered = center_features(localization)

    inside = grid.compute_coverage(boxes, shape)  # (boxes, patches), as are the weights below
    center = grid.normalize_weights(grid.compute_coverage(boxes, shape, sigma=0.35))
    appearance = center @ centered
    similarity = (appearance @ centered.T / appearance.square().sum(1, keepdim=True).clamp(min=1e-6)).clamp(0, 1)
    outside = (1 - inside) * (1 - 0.8 * similarity)  # similar patches may be unlabeled objects of the class
    margins = sizes / 4 + 1
    border = outside * grid.compute_coverage(boxes + torch.cat([-margins, margins], 1), shape)
    regions = boxes[:, :2].tile(2) + sizes.tile(2) * torch.tensor(_REGIONS).to(boxes, non_blocking=True)[:, None]
    top, bottom, core, whole = grid.normalize_weights(
        inside * (similarity + 0.1) * grid.compute_coverage(regions, shape)
    )
    layout_weights = [
        center,
        center - grid.normalize_weights(outside),
        grid.normalize_weights(inside) - grid.normalize_weights(border),
        top - bottom,
        core - whole,
    ]
    semantic = projections.semantic(pool_objects(projections, features, boxes))
    layouts = (torch.stack(layout_weights, 1) @ localization).flatten(1)
    return torch.cat([semantic, layouts, (sizes[:, :1] / sizes[:, 1:]).log()], 1)


class ClassPrototypes(ResizableBuffers):
    """One row per class of the head. Any further rows are base classes that serve only as negative classes.

    Change the rows only through the methods, which discard the cached templates.
    """

    means: Tensor
    shots: Tensor  # 0 for a class without boxes
    base_mean: Tensor  # the mean of the base classes' rows

    def __init__(self, projections: Projections, num_classes: int) -> None:
        super().__init__()
        self.widths = [projections.semantic.out_channels, LAYOUT_COUNT * projections.localization.out_channels, 1]
        self.register_buffer("means", torch.zeros(num_classes, sum(self.widths)))
        self.register_buffer("shots", torch.zeros(num_classes))
        self.register_buffer("base_mean", torch.zeros(sum(self.widths)))
        self._templates: Templates | None = None

    def set_rows(self, means: Tensor, shots: Tensor) -> None:
        self.means = means
        self.shots = shots
        self._templates = None

    def fit(self, boxes: BoxEmbeddings, overwrite: bool = False) -> None:
        """Set the classes in `boxes` that have no prototype yet, or all of them with `overwrite`."""
        means, shots = boxes.average_by_class(len(self.shots))
        if not self.shots.any():
            self.base_mean = means[shots > 0].mean(0)
        is_updated = (shots > 0) & ((self.shots == 0) | overwrite)
        self.set_rows(means.where(is_updated[:, None], self.means), shots.where(is_updated, self.shots))

    def absorb_pseudo_labels(self, boxes: BoxEmbeddings, weight: float) -> None:
        """Move the semantic prototypes toward the pseudo-labeled `boxes`, each worth `weight` of a labeled box.

        The layouts stay: they contrast a box with its surroundings, so they would take every missed object for
        background and every truncated box for the object's extent.
        """
        means, shots = boxes.average_by_class(len(self.shots))
        fraction = weight * shots / (self.shots + weight * shots).clamp(min=1e-6)
        width = self.widths[0]
        semantic = self.means[:, :width].lerp(means[:, :width], fraction[:, None])
        self.set_rows(torch.cat([semantic, self.means[:, width:]], 1), self.shots)

    def get_templates(self) -> Templates:
        if self._templates is None:
            if not self.shots.any():
                raise FsdetError("FrozenDetector has no prototypes. Load a trained model.")
            self._templates = self._compute_templates(self.means, self.shots)
        return self._templates

    def compute_episode_templates(self, support: BoxEmbeddings) -> Templates:
        """Return templates in which the classes of `support` are known from those boxes alone."""
        means, shots = support.average_by_class(len(self.shots))
        is_supported = shots > 0
        return self._compute_templates(
            means.where(is_supported[:, None], self.means), shots.where(is_supported, self.shots)
        )

    def _compute_templates(self, means: Tensor, shots: Tensor) -> Templates:
        shots = shots.clamp(min=1)
        semantic, layouts, log_aspect_ratio = means.split(self.widths, 1)
        prior = self.base_mean.split(self.widths)[1].view(LAYOUT_COUNT, -1).clone()
        prior[0].zero_()  # an object's appearance has no prior; only the contrasts do
        layouts = layouts.unflatten(1, prior.shape) + _PRIOR_SHOTS / shots[:, None, None] * prior
        return Templates(
            compute_ridge_residuals(semantic, _RIDGE),
            F.normalize(layouts, dim=2),
            shots.rsqrt(),
            log_aspect_ratio[:, 0],
        )

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._templates = None
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._templates = None  # the device or dtype changes
        return super()._apply(fn, recurse)
