"""The geometry of tiled inference: overlapping windows at several scales, and the merging of their detections.

It follows slicing-aided hyper inference (Akyon, Altinuc and Temizel, 2022). Departures: the windows form a pyramid,
and a box that touches a window's inner edge is dropped rather than merged, since a larger window contains it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.detections import DetectionArrays
from fsdet_ext.structures.overlaps import suppress_non_maxima

MIN_TILE = 64
MAX_WINDOWS = 5000
MAX_ASPECT_RATIO = 100  # a longer image is a strip, which shrinks to a few pixels unless it is tiled
OVERLAP = 0.25
_STRIP_WINDOW_ASPECT_RATIO = 2
_MIN_TILED_AREA = 1.5  # in tiles; a smaller image is one window
_SCALE_STEP = 3
_OVERLAP_SAFETY_FACTOR = 0.8
_EDGE_MARGIN = 0.005  # as a fraction of a window's size: a box this close to an edge is truncated by it
_NMS_IOU_THRESHOLD = 0.45
_TILE_GROWTH_STEP = 0.02
_TILE_GROWTH_STEP_COUNT = 10


@dataclass(frozen=True)
class Window:
    box: tuple[int, int, int, int]
    min_box_size: float  # the minimum box size (longer edge); a smaller box lies entirely in a window of a finer scale

    @property
    def size(self) -> tuple[int, int]:
        x1, y1, x2, y2 = self.box
        return x2 - x1, y2 - y1

    @property
    def crop_size(self) -> tuple[int, int]:
        """A strip's coarsest windows are compressed along their length, or a pipeline would resize them to no rows."""
        width, height = self.size
        return min(width, MAX_ASPECT_RATIO * height), min(height, MAX_ASPECT_RATIO * width)

    def get_inner_bounds(self, image_size: tuple[int, int]) -> tuple[float, float, float, float]:
        """Return the bounds within which a box is not truncated. The edges of the image truncate none."""
        x1, y1, x2, y2 = self.box
        image_width, image_height = image_size
        margin = _EDGE_MARGIN * max(self.size)
        return (
            x1 + margin if x1 > 0 else -math.inf,
            y1 + margin if y1 > 0 else -math.inf,
            x2 - margin if x2 < image_width else math.inf,
            y2 - margin if y2 < image_height else math.inf,
        )


def choose_strip_tile(size: tuple[int, int]) -> int:
    """Return the tile size for a line-scan strip, or 0 if `size` is within MAX_ASPECT_RATIO."""
    if max(size) <= MAX_ASPECT_RATIO * min(size):
        return 0
    return max(MIN_TILE, round(min(size) * math.sqrt(_STRIP_WINDOW_ASPECT_RATIO)))


def plan_windows(size: tuple[int, int], tile: int) -> list[Window]:
    """Return squares of `tile` pixels, then of three times that and so on, and last the whole image.

    A `tile` of 0 gives only the whole image, unless it is a strip: a strip is always tiled.
    """
    if tile and tile < MIN_TILE:
        raise FsdetError(f"The tile size must be 0 or at least {MIN_TILE} pixels, not {tile}.")
    width, height = size
    if not _is_tiled(size, tile):
        tile = choose_strip_tile(size)
    windows: list[Window] = []
    min_box_size = 0.0
    while _is_tiled(size, tile):
        # In an image that is narrower than a tile, a window is longer, so that it has the same area.
        window_width = min(width, max(tile, tile**2 // height))
        window_height = min(height, max(tile, tile**2 // width))
        lefts = _compute_offsets(width, window_width)
        tops = _compute_offsets(height, window_height)
        if len(lefts) * len(tops) > MAX_WINDOWS:
            raise FsdetError(f"{width}x{height} makes over {MAX_WINDOWS} tiles of {tile} pixels. Use a larger --tile.")
        windows += [Window((x, y, x + window_width, y + window_height), min_box_size) for y in tops for x in lefts]
        min_box_size = _OVERLAP_SAFETY_FACTOR * OVERLAP * tile
        tile *= _SCALE_STEP
    return [*windows, Window((0, 0, width, height), min_box_size)]


def enlarge_tile(image_sizes: Sequence[tuple[int, int]], tile: int) -> int:
    """Return the size from `tile` to a fifth more that minimizes the window count of the image of median area."""
    if not tile:
        return 0
    size = sorted(image_sizes, key=math.prod)[len(image_sizes) // 2]
    candidates = (round(tile * (1 + step * _TILE_GROWTH_STEP)) for step in range(_TILE_GROWTH_STEP_COUNT + 1))
    return min(candidates, key=lambda candidate: len(plan_windows(size, candidate)))


def _is_tiled(size: tuple[int, int], tile: int) -> bool:
    return 0 < _MIN_TILED_AREA * tile**2 < size[0] * size[1]


def _compute_offsets(image_length: int, window_length: int) -> list[int]:
    step_count = math.ceil((image_length - window_length) / (window_length * (1 - OVERLAP)))
    return [round((image_length - window_length) * step / max(1, step_count)) for step in range(step_count + 1)]


def merge_detections(detections: Sequence[DetectionArrays], windows: Sequence[Window]) -> DetectionArrays:
    """Merge the detections of the result of `plan_windows` into image coordinates, by descending score.

    A window's boxes are in the coordinates of its crop, of `crop_size`.
    """
    if len(windows) == 1 and windows[0].crop_size == windows[0].size:
        return detections[0]
    image_size = windows[-1].size
    candidates = []
    for instances, window in zip(detections, windows, strict=True):
        scale = np.array(window.size * 2, np.float32) / np.array(window.crop_size * 2, np.float32)
        boxes = instances.bboxes * scale + np.array(window.box[:2] * 2, np.float32)
        bounds = window.get_inner_bounds(image_size)
        is_complete = (boxes[:, :2] > bounds[:2]).all(1) & (boxes[:, 2:] < bounds[2:]).all(1)
        keep = is_complete & ((boxes[:, 2:] - boxes[:, :2]).max(1) >= window.min_box_size)
        candidates.append(DetectionArrays(boxes, instances.scores, instances.labels)[keep])
    return suppress_non_maxima(DetectionArrays.concatenate(candidates), _NMS_IOU_THRESHOLD)
