"""Winograd's F(4x4, 3x3) convolution, which needs a quarter of the multiplications.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks", CVPR 2016. PyTorch has no such kernel for a CPU.
It equals the direct convolution to about 1e-6 in fp32, and is too inaccurate in 16 bits.
"""

from functools import cache

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_OUTPUT_TILE = 4
_INPUT_TILE = 6
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)  # and infinity; these have less rounding error than the usual integers
# Below these sizes, the transforms cost more than they save.
_MIN_CHANNELS = 128
_MIN_TILE_COUNT = 32


def supports_layer(conv: nn.Conv2d) -> bool:
    geometry = (conv.kernel_size, conv.stride, conv.padding, conv.dilation, conv.groups, conv.padding_mode)
    is_wide = min(conv.in_channels, conv.out_channels) >= _MIN_CHANNELS
    return is_wide and geometry == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")


def supports_input(x: Tensor) -> bool:
    if x.device.type != "cpu" or x.dtype != torch.float32 or x.ndim != 4:
        return False
    batch_size, _, height, width = x.shape
    return min(height, width) >= _OUTPUT_TILE and batch_size * height * width >= _MIN_TILE_COUNT * _OUTPUT_TILE**2


def transform_weight(weight: Tensor) -> Tensor:
    """Map (out_channels, in_channels, 3, 3) to (36, in_channels, out_channels)."""
    kernel_transform, _, _ = _compute_transforms()
    return (kernel_transform @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(_INPUT_TILE**2, weight.shape[1], -1)


def convolve(x: Tensor, transformed_weight: Tensor, bias: Tensor) -> Tensor:
    """Convolve `x`, (batch, channels, height, width), with zero padding of 1. The result is channels-last."""
    batch_size, channels, height, width = x.shape
    _, input_transform, output_transform = _compute_transforms()
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % _OUTPUT_TILE, 1, 1 + -height % _OUTPUT_TILE))
    indices = torch.arange(padded.shape[:3].numel()).view(padded.shape[:3])
    indices = indices.unfold(1, _INPUT_TILE, _OUTPUT_TILE).unfold(2, _INPUT_TILE, _OUTPUT_TILE)
    _, tile_rows, tile_columns, _, _ = indices.shape
    tiles = padded.reshape(-1, channels).index_select(0, indices.permute(3, 4, 0, 1, 2).flatten())
    tiles = (input_transform @ tiles.view(_INPUT_TILE**2, -1)).view(_INPUT_TILE**2, -1, channels)
    products = tiles @ transformed_weight  # (36, tiles, out_channels)
    output = output_transform @ products.flatten(1)
    output = output.view(_OUTPUT_TILE, _OUTPUT_TILE, batch_size, tile_rows, tile_columns, -1).permute(2, 3, 0, 4, 1, 5)
    output = output.reshape(batch_size, tile_rows * _OUTPUT_TILE, tile_columns * _OUTPUT_TILE, -1)
    return (output[:, :height, :width] + bias).permute(0, 3, 1, 2)


@cache
@torch.inference_mode(False)  # training cannot use a tensor that was created in inference mode
def _compute_transforms() -> tuple[Tensor, Tensor, Tensor]:
    """Return the transforms of a flattened kernel, input tile and product: (36, 9), (36, 36) and (16, 36)."""

    def build_vandermonde(coefficient_count: int) -> Tensor:
        finite_rows = torch.vander(torch.tensor(_POINTS).double(), coefficient_count, increasing=True)
        return torch.cat([finite_rows, torch.eye(coefficient_count)[-1:]])

    def extend_to_2d(matrix: Tensor) -> Tensor:
        return torch.kron(matrix.contiguous(), matrix.contiguous()).float()

    return (
        extend_to_2d(build_vandermonde(3)),
        extend_to_2d(build_vandermonde(_INPUT_TILE).inverse().T),
        extend_to_2d(build_vandermonde(_OUTPUT_TILE).T),
    )
