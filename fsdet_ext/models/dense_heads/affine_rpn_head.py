"""The RPN of DeFRCN (Qiao et al., ICCV 2021)."""

from collections.abc import Sequence
from typing import Any

from mmdet.models.dense_heads import RPNHead
from mmdet.registry import MODELS
from torch import Tensor

from fsdet_ext.models.layers.channel_affine import ChannelAffine


@MODELS.register_module()
class AffineRPNHead(RPNHead):
    """An `RPNHead` with a per-channel affine layer on its input, after `GradientControlHook`'s scaling."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.affine = ChannelAffine(self.in_channels)

    def forward(self, x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        return super().forward(self.affine(x))
