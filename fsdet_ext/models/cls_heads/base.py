"""The interface of few-shot heads. A head maps a support set to query logits, and keeps no state between calls."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.errors import validate_choice

DISTANCES = ("squared", "euclidean", "manhattan", "cosine")
_MIN_SQUARED_DISTANCE = 1e-12  # the square root has no finite gradient at 0


@dataclass(frozen=True)
class EpisodeBatch:
    """The images of one training step, supports first. A non-episodic head gets no supports."""

    features: Tensor  # (images, channels), or (images, channels, height, width)
    class_indices: Tensor  # (images,): among all training classes
    labels: Tensor  # (images,): among the `way` classes of this episode
    way: int
    support_count: int

    @property
    def support(self) -> Tensor:
        """(1, supports, channels)."""
        return self.features[None, : self.support_count]

    @property
    def support_targets(self) -> Tensor:
        return encode_one_hot(self.labels[: self.support_count], self.way).to(self.features)


class FewShotHead[Adapted](nn.Module):
    """A method overrides `adapt` and `score`, and `loss` unless it trains on the queries' cross-entropy.

    Args:
        channels: The feature width. The classifier passes it.
        num_classes: The number of training classes. The classifier passes it.
    """

    uses_feature_maps: ClassVar[bool] = False  # features are (channels, height, width), not pooled
    episodic: ClassVar[bool] = True  # it trains on episodes, not on plain batches
    adapts_iteratively: ClassVar[bool] = False  # `adapt` takes many small steps, so it gets larger episode batches
    uses_base_features: ClassVar[bool] = False  # `fit_base_features` is called after training

    def __init__(self, channels: int, num_classes: int) -> None:
        super().__init__()
        self.channels = channels
        self.num_classes = num_classes

    def adapt(self, support: Tensor, targets: Tensor) -> Adapted:
        """Return the input of `score`. support: (episodes, supports, channels). targets: (supports, ways), one-hot."""
        raise NotImplementedError

    def score(self, adapted: Adapted, query: Tensor) -> Tensor:
        """Map (episodes, queries, channels) to logits (episodes, queries, ways). No query may affect another."""
        raise NotImplementedError

    def score_in_distribution(self, adapted: Adapted, query: Tensor) -> Tensor:
        """Return the probability that each query belongs to any of the classes, as (episodes, queries)."""
        return query.new_ones(query.shape[:2])

    def fit_base_features(self, features: Tensor) -> None:
        """Estimate statistics from the `features` of the training images."""

    def get_learned_weights(self) -> dict[str, float]:
        """Return the interpretable scalar weights by name, for `metrics.json`."""
        return {}

    def predict(self, adapted: Adapted, query: Tensor) -> Tensor:
        """Return the softmax of `score` times `score_in_distribution`, as (episodes, queries, ways)."""
        # At exactly 0 all classes would tie, and the argmax would no longer be the top class.
        in_distribution = self.score_in_distribution(adapted, query).clamp(min=1e-20)
        return self.score(adapted, query).softmax(2) * in_distribution[..., None]

    def forward(self, support: Tensor, labels: Tensor, query: Tensor) -> Tensor:
        """Return the query logits. labels: (supports,), the same in every episode."""
        return self.score(self.adapt(support, F.one_hot(labels).to(support)), query)

    def loss(self, batch: EpisodeBatch) -> dict[str, Tensor]:
        adapted = self.adapt(batch.support, batch.support_targets)
        logits = self.score(adapted, batch.features[None, batch.support_count :])
        return compute_classification_loss(logits[0], batch.labels[batch.support_count :])


def encode_one_hot(labels: Tensor, class_count: int) -> Tensor:
    """Return (labels, class_count) in float32. Unlike `F.one_hot`, this never reads the labels on the host."""
    return (labels[:, None] == torch.arange(class_count, device=labels.device)).float()


def compute_classification_loss(logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
    return {"loss_class": F.cross_entropy(logits, labels), "accuracy": (logits.argmax(1) == labels).float().mean()}


def compute_class_means(support: Tensor, targets: Tensor) -> Tensor:
    """Map (episodes, supports, ...) and one-hot (supports, ways) to (episodes, ways, ...)."""
    return ((targets / targets.sum(0)).T @ support.flatten(2)).unflatten(2, support.shape[2:])


def compute_distances(points: Tensor, centers: Tensor, distance: str) -> Tensor:
    """Map (episodes, points, channels) and (episodes, centers, channels) to (episodes, points, centers)."""
    validate_choice("distance", distance, DISTANCES)
    if distance == "manhattan":
        return torch.cdist(points, centers, p=1)
    if distance == "cosine":
        return 1 - F.normalize(points, dim=2) @ F.normalize(centers, dim=2).mT
    squared_norms = points.norm(dim=2).square()[:, :, None] + centers.square().sum(2)[:, None]
    squared = torch.baddbmm(squared_norms, points, centers.mT, alpha=-2)
    return squared if distance == "squared" else squared.clamp(min=_MIN_SQUARED_DISTANCE).sqrt()
