"""The RoI extractor of DeFRCN (Qiao et al., ICCV 2021)."""

from collections.abc import Sequence
from typing import Any

from mmdet.models.roi_heads import SingleRoIExtractor
from mmdet.registry import MODELS
from torch import Tensor

from fsdet_ext.models.layers.channel_affine import ChannelAffine


@MODELS.register_module()
class AffineRoIExtractor(SingleRoIExtractor):
    """A `SingleRoIExtractor` with a per-channel affine layer on its input, after `GradientControlHook`'s scaling."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.affine = ChannelAffine(self.out_channels)

    def forward(self, feats: Sequence[Tensor], rois: Tensor, roi_scale_factor: float | None = None) -> Tensor:
        return super().forward(self.affine(feats), rois, roi_scale_factor)
