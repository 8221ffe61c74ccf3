"""Pillow's, OpenCV's and NumPy's image operations as tensor code that exports to ONNX.

An image is a (height, width, channels) tensor from 0 to 255. Results are float.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from fsdet_ext.datasets.media.intensity import MAX_LEVEL, IntensityMapping
from fsdet_ext.structures import grid

_BLOCK_SIZE = 8  # in output rows; a larger one copies fewer input rows, and multiplies more zeros
_LUMA_WEIGHTS = 19595 / 65536, 38470 / 65536, 7471 / 65536  # ITU-R BT.601, in Pillow's fixed-point form
_FIXED_POINT_ONE = 2048  # OpenCV's INTER_RESIZE_COEF_SCALE


def resize_image(image: Tensor, height: int, width: int, cubic: bool = True, crop: bool = False) -> Tensor:
    """Resize with Pillow's bicubic or bilinear filter. With `crop`, resize the central square.

    Pillow rounds and clips after each axis. Without that, a bicubic result would differ by up to 22 levels at edges.
    """

    def round_to_bytes(levels: Tensor) -> Tensor:
        return (levels.clamp(0, MAX_LEVEL) + 0.5 if cubic else levels + 0.5).byte()  # only bicubic results overshoot

    extent: Any = torch.sym_min(*image.shape[:2]) if crop else None
    columns = image.flatten(1).T.reshape(image.shape[1], -1)  # onnxruntime transposes a matrix of bytes fastest
    planes = round_to_bytes(_resize_rows(columns, width, cubic, extent)).T.unflatten(0, (image.shape[2], -1))
    return round_to_bytes(_resize_rows(planes, height, cubic, extent)).float().permute(1, 2, 0)


class PortableAntialiasing(TorchFunctionMode):
    """Replaces antialiased `F.interpolate` by matrix products. OpenVINO ignores the `antialias` attribute of Resize."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.interpolate or not kwargs.get("antialias") or kwargs.get("size") is None:
            return func(*args, **kwargs)
        height, width = kwargs["size"]
        cubic = kwargs["mode"] == "bicubic"
        return _resize_rows(_resize_rows(args[0].mT, width, cubic).mT, height, cubic)


def _resize_rows(matrix: Tensor, row_count: int, cubic: bool, extent: int | None = None) -> Tensor:
    """Resize (..., rows, columns) to `row_count` rows, with antialiasing. `extent` selects that many central rows.

    The filter is a banded matrix, so each block of output rows is a small matrix product with a span of input rows.
    """
    input_count = matrix.shape[-2]
    extent = input_count if extent is None else extent
    support = 2 if cubic else 1
    fills_blocks = statically_known_true(row_count % _BLOCK_SIZE == 0)
    block_count = row_count // _BLOCK_SIZE + (0 if fills_blocks else 2)  # tracing would make a count of 1 a constant
    span = ((_BLOCK_SIZE - 1) * extent + 2 * support * torch.sym_max(extent, row_count)) // row_count + 2

    counts = torch.tensor([input_count, extent, row_count]).float()
    scale = counts[1] / counts[2]
    filter_scale = scale.clamp(min=1)
    output_rows = torch.arange(block_count)[:, None, None] * _BLOCK_SIZE + torch.arange(_BLOCK_SIZE)[:, None]
    centers = (output_rows + 0.5) * scale + (counts[0] - counts[1] - 1) / 2  # (blocks, block size, 1), as indices
    input_rows = (centers[:, :1] - support * filter_scale).ceil().clamp(min=0) + torch.arange(span)  # (blocks, 1, span)
    distances = (input_rows - centers).abs() / filter_scale
    weights = _evaluate_cubic_kernel(distances) if cubic else (1 - distances).relu()
    weights = grid.normalize_weights(weights * (input_rows < counts[0]))

    spans = matrix.index_select(-2, input_rows.minimum(counts[0] - 1).long().flatten()).float()
    blocks = weights @ spans.unflatten(-2, (block_count, span))
    rows = blocks.flatten(-3, -2)
    return rows if fills_blocks else rows.narrow(-2, 0, row_count)


def _evaluate_cubic_kernel(x: Tensor) -> Tensor:
    """Keys's kernel with a = -0.5, for x >= 0."""
    return torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((5 - x) * x - 8) * x + 4) * 0.5 * (x < 2))


def _round_levels(image: Tensor) -> Tensor:
    return (image + 0.5).floor().clamp(0, MAX_LEVEL)


def resize_as_opencv(image: Tensor, height: int, width: int) -> Tensor:
    """Resize with OpenCV's fixed-point bilinear filter. One gray level can change which proposals survive NMS."""
    left, right, weight = _compute_filter_taps(image.shape[1], width)
    rows = image[:, left] * (_FIXED_POINT_ONE - weight[:, None]) + image[:, right] * weight[:, None]
    rows = (rows / 16).floor().double()  # the divisions are OpenCV's right shifts by 4, 16 and 2 bits
    top, bottom, weight = _compute_filter_taps(image.shape[0], height)
    top_term = (rows[top] * (_FIXED_POINT_ONE - weight[:, None, None]) / 65536).floor()
    bottom_term = (rows[bottom] * weight[:, None, None] / 65536).floor()
    return ((top_term + bottom_term + 2) / 4).floor().float()


def _compute_filter_taps(source_length: int, target_length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return each target pixel's two source indices, and the fixed-point weight of the second."""
    lengths = torch.tensor([source_length, target_length]).double()
    coordinates = ((torch.arange(target_length).double() + 0.5) * (lengths[0] / lengths[1]) - 0.5).float()
    first, second = ((coordinates.floor() + step).clamp(min=0).minimum(lengths[0].float() - 1) for step in (0, 1))
    return first.long(), second.long(), ((coordinates - coordinates.floor()) * _FIXED_POINT_ONE).round()


def to_grayscale(image: Tensor) -> Tensor:
    """Convert RGB to Pillow's mode L, with one channel."""
    return _round_levels(image @ torch.tensor(_LUMA_WEIGHTS)[:, None])


def map_intensity(samples: Tensor, intensity: IntensityMapping) -> Tensor:
    """`IntensityMapping.apply` on float32 samples. The result is float32 too."""
    low, high = intensity.get_stretched_range()
    clipped = torch.where(samples.isnan(), intensity.black, samples).clamp(intensity.black, intensity.white)
    stretched = ((clipped - intensity.center) / intensity.scale).asinh()
    return ((stretched - low) * (MAX_LEVEL / (high - low))).round().clamp(0, MAX_LEVEL)
