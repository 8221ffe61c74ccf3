"""The default head: ridge regression on the supports, with a nearest-neighbor out-of-distribution test.

It has no trained parameters. Distances are the tangents of the angles between L2-normalized features.
"""

from dataclasses import dataclass
from functools import cached_property

import torch
from mmpretrain.registry import MODELS
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.models.cls_heads.base import FewShotHead, compute_class_means

_LOGIT_SCALE = 12  # the regression outputs lie in about 0 to 1
_MIN_PENALTY = 1e-9  # keeps the system regular if all supports are equal
_REJECTION_SLOPE = 40  # of the sigmoid from in-distribution to unknown
_PRIOR_SHOTS = 3  # the weight, in supports, of the pooled radius in each class's radius
_ONE_SHOT_RADIUS_RATIO = 0.87  # the radius over the distance between classes, if no class has two supports
_MIN_RADIUS = 0.1  # near-duplicate supports underestimate the radius
_DUPLICATE_DISTANCE = 0.02
_MIN_COSINE = 0.01  # bounds the tangent
_CHUNK_SIZE = 1024  # rows of the supports' distance matrix, to bound memory


@dataclass(frozen=True)
class RidgeSolution:
    origin: Tensor  # (episodes, 1, channels)
    weights: Tensor  # (episodes, channels, ways)
    support: Tensor  # (episodes, supports, channels), L2-normalized
    targets: Tensor  # (supports, ways)

    @cached_property
    def radii(self) -> Tensor:
        """Computed on demand, because episodic tests do not reject queries."""
        return _estimate_class_radii(self.support, self.targets)


@MODELS.register_module()
class RidgeHead(FewShotHead[RidgeSolution]):
    """Every class has the same total weight, whatever its number of supports.

    Args:
        ridge: The L2 penalty, in units of the supports' variance over their count.
        tolerance: A query is out of distribution beyond this many class radii from every support.
    """

    def __init__(self, ridge: float = 0.3, tolerance: float = 1.25, **kwargs: int) -> None:
        super().__init__(**kwargs)
        self.ridge = ridge
        self.tolerance = tolerance

    def adapt(self, support: Tensor, targets: Tensor) -> RidgeSolution:
        support_count, way = targets.shape
        support = F.normalize(support, dim=2)
        origin = compute_class_means(support, targets).mean(1, keepdim=True)
        sample_weights = targets @ (1 / targets.sum(0)) / way  # they sum to 1
        row_scales = sample_weights.sqrt()[:, None]
        x = (support - origin) * row_scales
        y = (targets * row_scales).expand(len(support), -1, -1)
        use_dual = support_count <= support.shape[2]  # the smaller system
        gram = x @ x.mT if use_dual else x.mT @ x
        diagonal = gram.diagonal(0, 1, 2)
        diagonal += self.ridge * diagonal.sum(1, keepdim=True) / support_count + _MIN_PENALTY
        # `solve` would synchronize with the host to check for a singular matrix, which the penalty excludes.
        solution = torch.linalg.solve_ex(gram, y if use_dual else x.mT @ y).result
        return RidgeSolution(origin, x.mT @ solution if use_dual else solution, support, targets)

    def score(self, adapted: RidgeSolution, query: Tensor) -> Tensor:
        return _LOGIT_SCALE * (F.normalize(query, dim=2) - adapted.origin) @ adapted.weights

    def score_in_distribution(self, adapted: RidgeSolution, query: Tensor) -> Tensor:
        distances = _compute_tangents(F.normalize(query, dim=2), adapted.support)
        relative_distances = (distances / adapted.radii[:, None]).amin(2)
        return (_REJECTION_SLOPE * (self.tolerance - relative_distances)).sigmoid()


def _compute_tangents(first: Tensor, second: Tensor) -> Tensor:
    """Return the pairwise tangents of the angles between unit vectors. Unlike their distance, it does not saturate."""
    return ((first @ second.mT).clamp(min=_MIN_COSINE).clamp(max=1) ** -2 - 1).sqrt()


def _estimate_class_radii(support: Tensor, targets: Tensor) -> Tensor:
    """Return the mean nearest-neighbor distance within each support's class, as (episodes, supports)."""
    labels = targets.argmax(1)
    intra_class_chunks = []
    inter_class_chunks = []
    for features, chunk_labels in zip(support.split(_CHUNK_SIZE, 1), labels.split(_CHUNK_SIZE), strict=True):
        distances = _compute_tangents(features, support)
        is_same_class = chunk_labels[:, None] == labels
        is_duplicate = distances < _DUPLICATE_DISTANCE
        intra_class_chunks.append(distances.masked_fill(~is_same_class | is_duplicate, torch.inf).amin(2))
        inter_class_chunks.append(distances.masked_fill(is_same_class, torch.inf).amin(2))
    intra_class = torch.cat(intra_class_chunks, 1)  # (episodes, supports)
    has_neighbor = intra_class.isfinite().to(support)
    intra_class = intra_class.nan_to_num(posinf=0)
    neighbor_count = has_neighbor.sum(1, keepdim=True)
    one_shot_radius = _ONE_SHOT_RADIUS_RATIO * torch.cat(inter_class_chunks, 1).mean(1, keepdim=True)
    mean_radius = intra_class.sum(1, keepdim=True) / neighbor_count.clamp(min=1)
    pooled_radius = torch.where(neighbor_count > 0, mean_radius, one_shot_radius)
    radii = (intra_class @ targets + _PRIOR_SHOTS * pooled_radius) / (has_neighbor @ targets + _PRIOR_SHOTS)
    # Supports from one recording are more similar than their class, so the inter-class distance gives a lower bound.
    return radii.maximum((radii * one_shot_radius).sqrt()).clamp(min=_MIN_RADIUS)[:, labels]
