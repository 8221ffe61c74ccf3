"""The standard few-shot backbones: Conv-4 (Vinyals et al., 2016) and ResNet-12 (Oreshkin et al., 2018)."""

from collections.abc import Sequence
from itertools import pairwise

from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

_NEGATIVE_SLOPE = 0.1


def build_conv_bn(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, kernel_size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class SequentialBackbone(nn.Sequential):
    """Returns its output in a tuple, as mmpretrain's backbones do."""

    def forward(self, x: Tensor) -> tuple[Tensor]:
        return (super().forward(x),)


@MODELS.register_module()
class Conv4(SequentialBackbone):
    def __init__(self, widths: Sequence[int] = (64, 64, 64, 64)) -> None:
        super().__init__()
        for in_channels, out_channels in pairwise([3, *widths]):
            self.append(nn.Sequential(build_conv_bn(in_channels, out_channels), nn.MaxPool2d(2), nn.ReLU()))


class _ResNet12Block(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            build_conv_bn(in_channels, out_channels),
            nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True),
            build_conv_bn(out_channels, out_channels),
            nn.LeakyReLU(_NEGATIVE_SLOPE, inplace=True),
            build_conv_bn(out_channels, out_channels),
        )
        self.shortcut = build_conv_bn(in_channels, out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(F.max_pool2d(self.body(x) + self.shortcut(x), 2), _NEGATIVE_SLOPE)


@MODELS.register_module()
class ResNet12(SequentialBackbone):
    def __init__(self, widths: Sequence[int] = (64, 128, 256, 512)) -> None:
        super().__init__(*(_ResNet12Block(*channels) for channels in pairwise([3, *widths])))
