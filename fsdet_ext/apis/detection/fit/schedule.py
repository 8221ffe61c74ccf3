"""Chooses how long `fit` trains.

On in-distribution objects that the untrained head already detects, training on a few examples only overfits. Under a
domain shift it gains much.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from fsdet_ext.models.prototype.projections import Projections

MAX_ITERATIONS = 300
REFERENCE_PATCH_COUNT = 600
# The values at which the domain shift is 0 and 1.
_UNTRAINED_AP50_RANGE = 80, 50
_FEATURE_SHIFT_RANGE = 0.2, 0.4  # VOC has up to 0.2, line drawings of it 0.3, steel 0.55 and handwriting 0.75
_MAX_COLOR_TERM = 0.75
_MIN_DOMAIN_SHIFT = 0.2  # no measure detects every shift, such as inverted colors, and so little training is harmless
_PHOTOGRAPH_SATURATION_RANGE = 0.02, 0.7  # of an image's mean
_BASE_ITERATIONS = 40
_ITERATIONS_PER_BOX = 4
_FEW_SHOT_BOX_COUNT = 5  # per class; each further box adds an iteration, in any domain
_MAX_COUNTED_BOXES = 3
_REFERENCE_SAMPLE_COUNT = 100
PIXEL_ITERATIONS_PER_HEAD_ITERATION = 3
_PIXEL_ITERATIONS_PER_ROOT_BOX = 60
_PIXEL_ITERATIONS_PER_CLASS = 15
_MAX_PIXEL_ITERATIONS = 6000
_LEARNING_RATE_BY_ITERATIONS = {30: 0.002, 300: 0.008}


@dataclass(frozen=True)
class Schedule:
    iterations: int
    learning_rate: float
    update_fraction: float = 1.0  # the final weights lie this far from the initial toward the trained ones
    pixel_iterations: int = 0
    pixel_step_cost: float = 0.2  # the duration of a step of the pixel branch, in steps of the prototype head

    def get_cost(self) -> float:
        return self.iterations + self.pixel_iterations * self.pixel_step_cost


def scale_schedule(schedule: Schedule, scale: float, learning_rate: float | None) -> Schedule:
    """Multiply both iteration counts. A `learning_rate` of None is chosen for the new count."""
    iterations = round(schedule.iterations * scale)
    return replace(
        schedule,
        iterations=iterations,
        learning_rate=learning_rate or choose_learning_rate(iterations),
        pixel_iterations=round(schedule.pixel_iterations * scale),
    )


def count_boxes(class_names_by_sample: Iterable[Sequence[str]], classes: Sequence[str]) -> int:
    """Count the boxes of `classes`, but only a few per sample: further ones add little variety."""
    return sum(min(_MAX_COUNTED_BOXES, sum(name in classes for name in names)) for names in class_names_by_sample)


def compute_pixel_iteration_count(box_count: int, class_count: int) -> int:
    iterations = _PIXEL_ITERATIONS_PER_ROOT_BOX * math.sqrt(box_count) + _PIXEL_ITERATIONS_PER_CLASS * class_count
    return round(min(_MAX_PIXEL_ITERATIONS, iterations))


def extend_for_large_sets(iterations: int, sample_count: int, batch_size: int) -> int:
    """Lengthen the schedule with the square root of the sample count, and to at least one pass over the samples."""
    if sample_count <= _REFERENCE_SAMPLE_COUNT:
        return iterations
    return round(max(iterations * math.sqrt(sample_count / _REFERENCE_SAMPLE_COUNT), sample_count / batch_size))


def compute_domain_shift(
    untrained_ap50: float, feature_shift: float, color_shift: float, partial_labels: bool
) -> float:
    """Return a value up to 1, which is lowest for in-distribution data.

    `untrained_ap50` alone would miss unusual objects that are easy to detect again from their own prototypes.
    """
    ap50_term = np.interp(untrained_ap50, _UNTRAINED_AP50_RANGE[::-1], (1, 0))
    feature_term = np.interp(feature_shift, _FEATURE_SHIFT_RANGE, (0, 1))
    domain_shift = float(max(ap50_term, feature_term, _MAX_COLOR_TERM * color_shift, _MIN_DOMAIN_SHIFT))
    # Detections of unlabeled objects lower the AP50, and long training would turn those objects into background.
    return domain_shift / 2 if partial_labels else domain_shift


def compute_iteration_count(domain_shift: float, box_count: int, class_count: int, patch_count: int) -> int:
    adaptation_iterations = domain_shift * (_BASE_ITERATIONS + _ITERATIONS_PER_BOX * box_count)
    extra_box_count = max(0, box_count - _FEW_SHOT_BOX_COUNT * class_count)
    return round(min(scale_iterations(MAX_ITERATIONS, patch_count), adaptation_iterations + extra_box_count))


def scale_iterations(iterations: float, patch_count: int) -> float:
    """Shorten a schedule for larger inputs, so that it trains on the same number of patches."""
    return iterations * min(1, REFERENCE_PATCH_COUNT / patch_count)


def choose_learning_rate(iterations: int) -> float:
    return interpolate_table(iterations, _LEARNING_RATE_BY_ITERATIONS)


def interpolate_table(key: float, table: Mapping[int, float]) -> float:
    """Interpolate linearly between the table's ascending keys. Beyond them, return the nearest value."""
    return float(np.interp(key, list(table), list(table.values())))


def compute_color_shift(images: Iterable[Image.Image]) -> float:
    """Return the fraction of the images that are monochrome or in false color, as a thermal camera's are.

    The encoder was trained to ignore color, so its features hardly show this shift.
    """
    low, high = _PHOTOGRAPH_SATURATION_RANGE
    return fmean(not low < np.asarray(image.convert("HSV"))[..., 1].mean() / 255 < high for image in images)


def compute_feature_shift(projections: Projections, features: Sequence[Tensor]) -> float:
    """Return the distance from the mean patch to the base images' mean patch, relative to the patches' spread.

    It uses the middle map, which reflects the kind of image more than its content.
    """
    channels = projections.map_channels[0]
    patches = torch.cat([x[..., :channels].flatten(0, 1) for x in features]).float()
    mean = patches.mean(0)
    spread = (patches - mean).norm(dim=1).mean().clamp(min=1e-6)
    return float((mean - projections.semantic.origin[:channels]).norm() / spread)
