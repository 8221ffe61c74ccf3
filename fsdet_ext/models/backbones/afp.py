"""ResNet-10 with adaptive feature processing (AFP; Xu et al., 2022, section 2.3): blocks of four weighted branches.

Departures: the formulas were not available, so the weights are assumed to be normalized by softmax. Where a block
changes stride or width, the three parameter-free branches share the shortcut's projection.
"""

from collections.abc import Sequence
from itertools import pairwise

import torch
from mmpretrain.registry import MODELS
from timm.layers import SEModule
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.errors import validate_choice
from fsdet_ext.models.backbones.few_shot_backbones import SequentialBackbone, build_conv_bn

BRANCHES = ("identity", "convolution", "max pooling", "average pooling")
WEIGHTINGS = ("softmax", "fixed", "unnormalised")


def _build_shortcut(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    if in_channels == out_channels and stride == 1:
        return nn.Identity()
    return build_conv_bn(in_channels, out_channels, 1, stride)


class _BasicBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, with_se: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(
            build_conv_bn(in_channels, out_channels, 3, stride),
            nn.ReLU(inplace=True),
            build_conv_bn(out_channels, out_channels),
        )
        if with_se:
            self.body.append(SEModule(out_channels))
        self.shortcut = _build_shortcut(in_channels, out_channels, stride)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x))


class _AFPBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int, stride: int, weighting: str) -> None:
        super().__init__()
        half_channels = out_channels // 2
        self.single_conv = nn.Sequential(
            build_conv_bn(in_channels, half_channels, 1),
            nn.ReLU(inplace=True),
            build_conv_bn(half_channels, half_channels, 3, stride),
        )
        self.double_conv = nn.Sequential(
            build_conv_bn(in_channels, half_channels, 1),
            nn.ReLU(inplace=True),
            build_conv_bn(half_channels, half_channels, 3, stride),
            nn.ReLU(inplace=True),
            build_conv_bn(half_channels, out_channels - half_channels),
        )
        self.se = SEModule(out_channels)
        self.shortcut = _build_shortcut(in_channels, out_channels, stride)
        self.weighting = weighting
        self.weights = nn.Parameter(torch.ones(len(BRANCHES)), requires_grad=weighting != "fixed")

    def compute_branch_weights(self) -> Tensor:
        return self.weights if self.weighting == "unnormalised" else self.weights.softmax(0)

    def forward(self, x: Tensor) -> Tensor:
        identity = self.shortcut(x)
        convolved = self.se(torch.cat([self.single_conv(x), self.double_conv(x)], 1))
        averaged = F.avg_pool2d(identity, 2, 1, 1, count_include_pad=False)[..., 1:, 1:]
        branches = identity, convolved, F.max_pool2d(identity, 3, 1, 1), averaged
        first, *others = map(torch.mul, self.compute_branch_weights(), branches)
        return F.relu(sum(others, first))


@MODELS.register_module()
class AFPResNet10(SequentialBackbone):
    """ResNet-10 with one block per entry of `widths`.

    Args:
        block: "afp", or for the ablation "basic" or "se" (basic with squeeze-and-excitation).
        weighting: The branch weights: "softmax", "fixed" at 0.25 each, or "unnormalised".
        stem_stride: 4 for ResNet's 7x7 stem, or 2 for a 3x3 stem that suits small images.
    """

    def __init__(
        self,
        widths: Sequence[int] = (64, 128, 256, 512),
        block: str = "afp",
        weighting: str = "softmax",
        stem_stride: int = 4,
    ) -> None:
        validate_choice("block", block, ("afp", "basic", "se"))
        validate_choice("weighting", weighting, WEIGHTINGS)
        validate_choice("stem_stride", stem_stride, (2, 4))
        stem = build_conv_bn(3, widths[0], kernel_size=7 if stem_stride == 4 else 3, stride=stem_stride // 2)
        super().__init__(nn.Sequential(stem, nn.MaxPool2d(3, 2, 1), nn.ReLU()))
        for index, (in_channels, out_channels) in enumerate(pairwise([widths[0], *widths])):
            stride = 2 if index else 1
            if block == "afp":
                self.append(_AFPBlock(in_channels, out_channels, stride, weighting))
            else:
                self.append(_BasicBlock(in_channels, out_channels, stride, with_se=block == "se"))

    def get_learned_weights(self) -> dict[str, float]:
        return {
            f"block {index} {name}": weight
            for index, block in enumerate(self)
            if isinstance(block, _AFPBlock)
            for name, weight in zip(BRANCHES, block.compute_branch_weights().tolist(), strict=True)
        }
