"""The RPN of `MCNN`."""

from typing import Any

from mmdet.models.dense_heads import RPNHead
from mmdet.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class PReLURPNHead(RPNHead):
    """An `RPNHead` with PReLU. mmdet's calls `F.relu`, which `MCNN` cannot replace."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.prelu = nn.PReLU(init=0.0)

    def forward_single(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.prelu(self.rpn_conv(x))
        return self.rpn_cls(x), self.rpn_reg(x)
