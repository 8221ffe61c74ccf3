"""The box head of DeFRCN (Qiao et al., ICCV 2021)."""

from typing import Any

from mmdet.models.roi_heads import BBoxHead
from mmdet.registry import MODELS
from torch import Tensor
from torch.nn import functional as F


@MODELS.register_module()
class DropoutBBoxHead(BBoxHead):
    """The C4 box head, with dropout on the classifier's input but not on the regressor's."""

    def __init__(self, dropout: float = 0.0, **kwargs: Any) -> None:
        super().__init__(with_avg_pool=True, **kwargs)
        self.dropout = dropout

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pooled = x.permute(0, 2, 3, 1).mean((1, 2))  # permuted, so that the gradient of `x` is channels-last
        return self.fc_cls(F.dropout(pooled, self.dropout, self.training)), self.fc_reg(pooled)
