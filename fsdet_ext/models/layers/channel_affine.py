"""The affine transformation of DeFRCN's gradient decoupled layer (Qiao et al., ICCV 2021)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class ChannelAffine(nn.Module):
    """Applies a learned scale and bias per channel to each feature map. Starts as the identity."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, feature_maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(x * self.weight[:, None, None] + self.bias[:, None, None] for x in feature_maps)
