"""Merges a backbone's maps into one at stride 8, by way of one at stride 16.

It is FPN's top-down path (Lin et al., 2017) with a single output for the head. As in YOLOF (Chen et al., 2021),
dilated residual blocks give that output the receptive field that large objects need.
"""

from collections.abc import Sequence

from mmdet.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.models.pixel.layers import build_conv, build_residual_branch


@MODELS.register_module()
class TopDownNeck(nn.Module):
    """`in_channels` holds the widths of the maps at strides 4, 8 and so on.

    Args:
        dilations: Those of the residual blocks at stride 8, at stride 16 and so on.
    """

    def __init__(self, in_channels: Sequence[int], channels: int, dilations: Sequence[Sequence[int]]) -> None:
        super().__init__()
        self.downsample = build_conv(in_channels[0], channels, 2, stride=2, act_cfg=None)
        self.laterals = nn.ModuleList(build_conv(width, channels, 1, act_cfg=None) for width in in_channels[1:])
        self.levels = nn.ModuleList(
            nn.ModuleList(build_residual_branch(channels, dilation) for dilation in level_dilations)
            for level_dilations, _ in zip(dilations, in_channels[1:], strict=True)
        )

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, ...]:
        inputs = [lateral(x) for lateral, x in zip(self.laterals, maps[1:], strict=True)]
        inputs[0] = inputs[0] + self.downsample(maps[0])
        outputs: list[Tensor] = []
        for x, branches in reversed(list(zip(inputs, self.levels, strict=True))):
            if outputs:
                x = x + F.interpolate(outputs[0], scale_factor=2.0)
            for branch in branches.children():
                x = x + branch(F.relu(x))
            outputs.insert(0, x)
        return F.relu(outputs[0]), outputs[1]
