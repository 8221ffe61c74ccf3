"""Recognizes an image again after resizing or recompression, by its grayscale thumbnail."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

THUMBNAIL_SIZE = 64
MAX_MEAN_DIFFERENCE = 0.75  # gray levels; resampling and recompression stay below these
_MAX_PIXEL_DIFFERENCE = 6
_GRID_SIZE = 8


def make_thumbnail(image: Image.Image, size: int = THUMBNAIL_SIZE) -> NDArray[np.float32]:
    return np.asarray(image.convert("L").convert("F").resize((size, size), Image.Resampling.BILINEAR))


def is_same_image(first: NDArray[np.number], second: NDArray[np.number]) -> NDArray[np.bool_]:
    """Compare thumbnails, whose leading axes broadcast."""
    difference = np.abs(np.subtract(first, second, dtype=np.float32))
    return (difference.max((-2, -1)) <= _MAX_PIXEL_DIFFERENCE) & (difference.mean((-2, -1)) <= MAX_MEAN_DIFFERENCE)


class ThumbnailSet:
    """Up to `capacity` thumbnails. Block means, which differ no more than the pixels do, rule out most comparisons."""

    def __init__(self, capacity: int) -> None:
        self._thumbnails: list[NDArray[np.uint8]] = []
        self._block_means = np.empty((capacity, _GRID_SIZE, _GRID_SIZE), np.float32)

    def add(self, thumbnail: NDArray[np.uint8]) -> None:
        self._block_means[len(self._thumbnails)] = average_blocks(thumbnail)
        self._thumbnails.append(thumbnail)

    def __contains__(self, thumbnail: NDArray[np.uint8]) -> bool:
        is_similar = is_same_image(self._block_means[: len(self._thumbnails)], average_blocks(thumbnail))
        return any(is_same_image(self._thumbnails[index], thumbnail) for index in np.flatnonzero(is_similar)[::-1])


def average_blocks(values: NDArray[np.number]) -> NDArray[np.float32]:
    """Return the means over an 8x8 grid of (..., size, size) values. `size` is a multiple of 8."""
    block_size = values.shape[-1] // _GRID_SIZE
    blocks = values.reshape(*values.shape[:-2], _GRID_SIZE, block_size, _GRID_SIZE, block_size)
    return blocks.mean((-3, -1), dtype=np.float32)
