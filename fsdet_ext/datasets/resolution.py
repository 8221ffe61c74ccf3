"""The input resolution that `fit` derives from box sizes, and the boxes that distort it."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fsdet_ext.errors import format_list
from fsdet_ext.structures.annotations import Box, ImageRecord

SMALL_BOX_QUANTILE = 0.35
TARGET_BOX_PATCHES = 2.8  # the size of a small box, in patches
MIN_BOX_PATCHES = 1.2  # a smaller box needs tiles
TILED_BOX_PATCHES = 2.5
DEFAULT_PATCH_COUNT = 750
MIN_PATCH_COUNT = 350
MAX_PATCH_COUNT = 1200
TILE_PATCH_COUNT = 900
MIN_PATCH_PIXELS = 9.7  # a patch's size in the source image; further upscaling adds no information
MIN_TILED_PATCH_PIXELS = 11
# For the pixel branch: the sizes of the median box and of a small one, and the range of `image_size`.
MEDIAN_BOX_PIXELS = 60
SMALL_BOX_PIXELS = 24
PIXEL_SIZE_RANGE = 160, 1024
# The same for the real-time detector.
REALTIME_MEDIAN_BOX_PIXELS = 34
REALTIME_SMALL_BOX_PIXELS = 24
REALTIME_SIZE_RANGE = 192, 640
REALTIME_MIN_BOX_PIXELS = 10  # a smaller box needs tiles
REALTIME_TILE_INPUT_SIZE = 512
REALTIME_MAX_UPSCALING = 1.15

OUTLIER_SIZE_RATIO = 4  # an outlier is at least this many times smaller than its class's median box
MAX_OUTLIERS_PER_CLASS = 3
MIN_REPORTED_CHANGE = 1.2  # ratio between two patch counts or tile sizes


class _BoxSize(NamedTuple):
    pixels: float
    relative: float  # to the size of the tile, or of the image


class _BoxStatistics(NamedTuple):
    small: _BoxSize  # the smallest among the classes' SMALL_BOX_QUANTILE
    median: _BoxSize


def choose_resolution(records: Sequence[ImageRecord]) -> tuple[int, int]:
    """Return the patch count per input and the tile size in pixels (0: no tiling).

    They are chosen so that the smaller boxes of every class span enough patches. `records` must hold a box.
    """
    pixel_size, relative_size = _measure_boxes(records, 0).small
    native_patch_count = np.median([record.width * record.height for record in records]) / MIN_PATCH_PIXELS**2
    if min((MIN_BOX_PATCHES / relative_size) ** 2, native_patch_count / 2) > MAX_PATCH_COUNT:
        patch_pixels = max(pixel_size / TILED_BOX_PATCHES, MIN_TILED_PATCH_PIXELS)
        return TILE_PATCH_COUNT, round(math.sqrt(TILE_PATCH_COUNT) * patch_pixels)
    patch_count = np.clip((TARGET_BOX_PATCHES / relative_size) ** 2, DEFAULT_PATCH_COUNT, MAX_PATCH_COUNT)
    return round(max(min(patch_count, native_patch_count), MIN_PATCH_COUNT)), 0


def choose_pixel_size(records: Sequence[ImageRecord], tile_size: int) -> int:
    """Return the pixel branch's `image_size`: one that does not alias the median box, unless small ones need more."""
    sizes = _measure_boxes(records, tile_size)
    image_size = max(MEDIAN_BOX_PIXELS / sizes.median.relative, SMALL_BOX_PIXELS / sizes.small.relative)
    return round(np.clip(image_size, *PIXEL_SIZE_RANGE))


def choose_realtime_resolution(records: Sequence[ImageRecord], tile_size: int | None) -> tuple[int, int]:
    """Return the real-time detector's `image_size`, and its tile size unless `tile_size` is given.

    The input is as small as the boxes permit. Images are tiled only if they have the pixels that small boxes lack.
    """
    min_size, max_size = REALTIME_SIZE_RANGE
    native_size = math.sqrt(np.median([record.width * record.height for record in records]))
    if tile_size is None:
        small = _measure_boxes(records, 0).small
        needs_tiles = small.relative * max_size < REALTIME_MIN_BOX_PIXELS and native_size > 1.5 * max_size
        tile_size = round(REALTIME_TILE_INPUT_SIZE * max(1, small.pixels / REALTIME_SMALL_BOX_PIXELS)) * needs_tiles
    sizes = _measure_boxes(records, tile_size)
    image_size = max(
        REALTIME_MEDIAN_BOX_PIXELS / sizes.median.relative, REALTIME_SMALL_BOX_PIXELS / sizes.small.relative
    )
    image_size = min(image_size, max_size, REALTIME_MAX_UPSCALING * (tile_size or native_size))
    return round(max(image_size, min_size)), tile_size


def _measure_boxes(records: Sequence[ImageRecord], tile_size: int) -> _BoxStatistics:
    sizes = defaultdict(list)
    for record in records:
        for box in record.boxes:
            if not box.crowd:
                size = _compute_box_size(box)
                sizes[box.label].append((size, size / (tile_size or math.sqrt(record.width * record.height))))
    small = np.min([np.quantile(class_sizes, SMALL_BOX_QUANTILE, axis=0) for class_sizes in sizes.values()], axis=0)
    return _BoxStatistics(_BoxSize(*small), _BoxSize(*np.median(np.concatenate(list(sizes.values())), axis=0)))


def describe_outlier_boxes(records: Sequence[ImageRecord]) -> str | None:
    """Return a warning if a few unusually small boxes change the result of `choose_resolution`."""
    outliers = _find_outliers(records)
    if not outliers:
        return None
    filtered = [
        record.replace_boxes(box for box in record.boxes if (record.path, box) not in outliers) for record in records
    ]
    actual = choose_resolution(records)
    without_outliers = choose_resolution(filtered)
    if all(max(pair) <= MIN_REPORTED_CHANGE * min(pair) for pair in zip(actual, without_outliers, strict=True)):
        return None
    descriptions = [
        f"{box.label!r} of {box.xyxy[2] - box.xyxy[0]:.3g}x{box.xyxy[3] - box.xyxy[1]:.3g} px in {path}"
        for path, box in outliers
    ]
    return (
        f"Outlier boxes change the input resolution from {_format_resolution(*without_outliers)} to "
        f"{_format_resolution(*actual)}: {format_list(descriptions)}. Delete any that is a labeling mistake."
    )


def _find_outliers(records: Sequence[ImageRecord]) -> list[tuple[str, Box]]:
    """Return (image path, box) pairs. The only box of a class is compared with the boxes of all classes."""
    boxes = [(record.path, box) for record in records for box in record.boxes if not box.crowd]
    boxes.sort(key=lambda item: _compute_box_size(item[1]))
    boxes_by_class = defaultdict(list)
    for path, box in boxes:
        boxes_by_class[box.label].append((path, box))
    outliers = []
    for class_boxes in boxes_by_class.values():
        reference_boxes = class_boxes if len(class_boxes) > 1 else boxes
        _, median_box = reference_boxes[len(reference_boxes) // 2]
        max_size = _compute_box_size(median_box) / OUTLIER_SIZE_RATIO
        outliers += [item for item in class_boxes[:MAX_OUTLIERS_PER_CLASS] if _compute_box_size(item[1]) <= max_size]
    return outliers


def _compute_box_size(box: Box) -> float:
    x1, y1, x2, y2 = box.xyxy
    return math.sqrt((x2 - x1) * (y2 - y1))


def _format_resolution(patch_count: int, tile_size: int) -> str:
    return f"tiles of {tile_size} px" if tile_size else f"{patch_count} patches per image"
