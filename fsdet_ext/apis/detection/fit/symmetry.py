"""Finds the classes that a flip or a rotation turns into another class, such as a left and a right arrow.

The encoder was trained to ignore mirroring, so the test uses the orientations of the boxes' edges.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.apis.detection.fit.samples import Sample

type Transform = Callable[[Tensor], Tensor]  # of (crops, 1, size, size)

_CROP_SIZE = 32
_CELL_SIZE = 4
_MAX_CROPS_PER_CLASS = 30
# A transform that brings a class this much closer to another one, as a ratio of distances, is evidence of a pair.
# The mean of few crops is noisy, which hides a pair. Missing one costs far more than omitting an augmentation.
_MAX_DISTANCE_RATIO_BY_CROP_COUNT = {1: 0.9, 5: 0.75}


def mirror_crops(crops: Tensor) -> Tensor:
    return crops.flip(3)


ROTATIONS: tuple[Transform, ...] = (
    lambda crops: crops.rot90(1, (2, 3)),
    lambda crops: crops.rot90(2, (2, 3)),
    lambda crops: crops.flip(2),
)


def collect_crops(samples: Iterable[Sample]) -> dict[str, Tensor]:
    """Return the gray levels (crops, 1, size, size) of the first boxes of each class."""
    crops: dict[str, list[np.ndarray]] = defaultdict(list)
    for sample in samples:
        image = None
        for box in sample.boxes:
            if len(crops[box.label]) < _MAX_CROPS_PER_CLASS:
                image = image or sample.image.convert("L")
                region = np.clip(box.xyxy, 0, np.tile(image.size, 2)).tolist()
                crop = image.resize((_CROP_SIZE, _CROP_SIZE), Image.Resampling.BILINEAR, tuple(region))
                crops[box.label].append(np.asarray(crop))
    return {name: torch.from_numpy(np.stack(arrays))[:, None].float() for name, arrays in crops.items()}


def compute_distance_ratios(crops_by_class: dict[str, Tensor], transform: Transform) -> Tensor:
    """Return (classes, classes): the distance from each transformed class to each class.

    It is relative to the smaller of two others: between the two classes, and from a transformed class to its original.
    """
    means = torch.stack([_embed_crops(crops) for crops in crops_by_class.values()])
    transformed = torch.stack([_embed_crops(transform(crops)) for crops in crops_by_class.values()])
    distances = (transformed[:, None] - means).norm(dim=2)
    references = (means[:, None] - means).norm(dim=2).minimum(distances.diagonal()[:, None])
    return (distances + 1e-6) / references


def find_confusable_classes(crops_by_class: dict[str, Tensor], transforms: Iterable[Transform]) -> set[str]:
    """Return both classes of every pair in which one of `transforms` maps one class onto the other."""
    names = list(crops_by_class)
    if len(names) < 2:
        return set()
    limits = _MAX_DISTANCE_RATIO_BY_CROP_COUNT
    crop_counts = np.array([len(crops) for crops in crops_by_class.values()])
    max_ratios = torch.from_numpy(np.interp(np.minimum.outer(crop_counts, crop_counts), [*limits], [*limits.values()]))
    pairs = [(compute_distance_ratios(crops_by_class, item) < max_ratios).nonzero() for item in transforms]
    return {names[index] for index in torch.cat(pairs).flatten().tolist()}


def _embed_crops(crops: Tensor) -> Tensor:
    """Return the mean histogram of unsigned gradient orientations, which ignores color and contrast."""
    x = F.avg_pool2d(crops.diff(dim=3), (2, 1), 1)
    y = F.avg_pool2d(crops.diff(dim=2), (1, 2), 1)
    responses = torch.cat([x, y, (x + y) * 0.5**0.5, (x - y) * 0.5**0.5], 1).abs()
    cells = F.adaptive_avg_pool2d(responses, _CROP_SIZE // _CELL_SIZE).flatten(1)
    return F.normalize(cells, dim=1).mean(0)
