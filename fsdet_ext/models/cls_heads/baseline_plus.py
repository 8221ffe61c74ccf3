"""Baseline++ from Chen et al., "A Closer Look at Few-shot Classification" (2019), section 3.2.

A cosine classifier is trained on the base classes, and a new one is fitted to each episode's supports.
Departure: the new one starts at the class means, not at random, so that a test is deterministic.
"""

from typing import Any

from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.models.cls_heads.base import (
    EpisodeBatch,
    FewShotHead,
    compute_class_means,
    compute_classification_loss,
    compute_distances,
)
from fsdet_ext.models.cls_heads.tuning import Tuning


@MODELS.register_module()
class BaselinePlusHead(FewShotHead[Tensor]):
    """`scale` multiplies the cosine similarities. `test_cfg` takes the fields of `Tuning`."""

    episodic = False
    adapts_iteratively = True

    def __init__(self, scale: float = 10.0, test_cfg: dict[str, Any] | None = None, **kwargs: int) -> None:
        super().__init__(**kwargs)
        self.scale = scale
        self.tuning = Tuning(**{"lr": 0.01, "weight_decay": 0.001, **(test_cfg or {})})
        self.classifier = nn.Linear(self.channels, max(1, self.num_classes), bias=False)

    def adapt(self, support: Tensor, targets: Tensor) -> Tensor:
        initial = F.normalize(compute_class_means(support, targets), dim=2)
        return self.tuning.fit_vectors_in_span(initial, support, targets, self.score)

    def score(self, adapted: Tensor, query: Tensor) -> Tensor:
        return -self.scale * compute_distances(query, adapted, "cosine")

    def loss(self, batch: EpisodeBatch) -> dict[str, Tensor]:
        logits = self.score(self.classifier.weight[None], batch.features[None])
        return compute_classification_loss(logits[0], batch.class_indices)
