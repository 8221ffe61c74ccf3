"""Layers of the proposal and refinement heads. They have no normalization, which would hide the strength of a match."""

from torch import Tensor, nn
from torch.nn import functional as F

_OUTPUT_WEIGHT_SCALE = 0.1


def build_conv(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1, dilation: int = 1
) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, dilation * (kernel_size // 2), dilation)


class ResidualConv(nn.Module):
    def __init__(self, channels: int, dilation: int = 1) -> None:
        super().__init__()
        self.conv = build_conv(channels, channels, dilation=dilation)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.conv(F.relu(x))


def init_output_layer(layer: nn.Conv2d | nn.Linear, prior_logit: float) -> None:
    """Initialize a layer whose first output channel is a score logit, and whose others are box offsets."""
    assert layer.bias is not None
    layer.weight.data *= _OUTPUT_WEIGHT_SCALE
    layer.bias.data.zero_()
    layer.bias.data[0] = prior_logit
