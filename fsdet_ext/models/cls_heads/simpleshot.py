"""Wang et al., "SimpleShot: Revisiting Nearest-Neighbor Classification for Few-Shot Learning" (2019).

Supervised training, then the nearest class mean of centered, L2-normalized features (CL2N).
"""

from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.models.cls_heads.base import EpisodeBatch
from fsdet_ext.models.cls_heads.linear import PretrainHead

_MEAN_MOMENTUM = 0.1  # as in batch normalization


class CenteredL2Norm(nn.Module):
    """Subtracts the mean base feature, and normalizes to unit length."""

    mean: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(channels))

    def update_mean(self, features: Tensor) -> None:
        """Update the running mean. The first batch initializes it."""
        self.mean.lerp_(features.detach().mean(0), torch.where(self.mean.any(), _MEAN_MOMENTUM, 1.0))

    def forward(self, features: Tensor) -> Tensor:
        return F.normalize(features - self.mean, dim=-1)


@MODELS.register_module()
class SimpleShotHead(PretrainHead):
    uses_base_features = True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cl2n = CenteredL2Norm(self.channels)

    def fit_base_features(self, features: Tensor) -> None:
        self.cl2n.mean.copy_(features.mean(0))

    def adapt(self, support: Tensor, targets: Tensor) -> Tensor:
        return super().adapt(self.cl2n(support), targets)

    def score(self, adapted: Tensor, query: Tensor) -> Tensor:
        return super().score(adapted, self.cl2n(query))

    def loss(self, batch: EpisodeBatch) -> dict[str, Tensor]:
        self.cl2n.update_mean(batch.features)
        return super().loss(batch)
