"""The layers and the input statistics that the pixel branch shares with the real-time detector."""

from typing import Any

import torch
from mmcv.cnn import ConvModule
from torch import Tensor, nn

PIXEL_MEAN = 115
PIXEL_STD = 58
# The largest changes in training, of the normalized pixels.
_MAX_LOG_CONTRAST = 0.4
_MAX_BRIGHTNESS_SHIFT = 0.5
_MAX_COLOR_SHIFT = 0.12


def build_conv(in_channels: int, out_channels: int, kernel_size: int, **options: Any) -> nn.Module:
    module = ConvModule(in_channels, out_channels, kernel_size, norm_cfg=dict(type="BN"), **options)
    module.conv.reset_parameters()  # PyTorch's smaller initial weights, for which the learning rate is tuned
    return module


def build_residual_branch(channels: int, dilation: int) -> nn.Module:
    """Return `f` of the pre-activation block `x + f(relu(x))`."""
    return nn.Sequential(
        build_conv(channels, channels, 3, padding=dilation, dilation=dilation),
        build_conv(channels, channels, 1, act_cfg=None),
    )


def distort_colors(pixels: Tensor) -> Tensor:
    """Return the normalized images (images, 3, height, width), each with a random contrast, brightness and tint."""

    def draw_uniform(limit: float, channel_count: int) -> Tensor:
        return pixels.new_empty(len(pixels), channel_count, 1, 1).uniform_(-limit, limit)

    means = pixels.mean((1, 2, 3), keepdim=True)
    gains = draw_uniform(_MAX_LOG_CONTRAST, 1).exp()
    shifts = draw_uniform(_MAX_BRIGHTNESS_SHIFT, 1) + draw_uniform(_MAX_COLOR_SHIFT, 3)
    return torch.addcmul(means * (1 - gains) + shifts, pixels, gains)
