"""Finds the classes that have no canonical orientation, as in microscopy or aerial images.

Rotated copies of their examples are as good as new examples. Rotated copies of upright objects degrade a prototype.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from statistics import fmean

import torch
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.apis.detection.fit.encoded_samples import EncodedSample, encode_samples, rotate_sample
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.structures import grid

_MAX_SAMPLES_PER_CLASS = 4
# Agreement is near 0 for randomly oriented objects, and from 0.2 to 0.6 for VOC's classes and for rolled steel.
_MAX_AGREEMENT = 0.15
_PAIR_STD = 0.2  # of the agreement of one pair of samples


@torch.no_grad()
def compute_rotation_shifts(
    detector: FrozenDetector, encoded: Sequence[EncodedSample], axes: Tensor, batch_size: int | None = None
) -> dict[str, Tensor]:
    """Return per class (samples, axes): the mean direction in which a quarter turn moves its boxes' features."""

    def pool_boxes(item: EncodedSample) -> Tensor:
        features = item.features[..., : len(axes)].float()
        weights = grid.normalize_weights(grid.compute_coverage(item.bboxes, features.shape[:2])).to(features)
        return (weights @ features.flatten(0, 1) @ axes.to(features)).cpu()

    sample_counts = Counter(name for item in encoded for name in set(item.class_names))
    indices_by_class = {
        name: [index for index, item in enumerate(encoded) if name in item.class_names][:_MAX_SAMPLES_PER_CLASS]
        for name in sorted(sample_counts)
        if sample_counts[name] > 1
    }
    indices = sorted(set().union(*indices_by_class.values()))
    pairs = [(encoded[index].sample, rotate_sample(encoded[index].sample, 1)) for index in indices]
    box_shifts = {
        index: F.normalize(pool_boxes(rotated) - pool_boxes(encoded[index]), dim=1)
        for index, rotated in zip(indices, encode_samples(detector, pairs, batch_size), strict=True)
    }
    return {
        name: torch.stack([box_shifts[index][encoded[index].get_labels([name]) == 0].mean(0) for index in indices])
        for name, indices in indices_by_class.items()
    }


def select_unoriented_classes(shifts: Mapping[str, Tensor]) -> list[str]:
    """Return the classes whose samples shift in unrelated directions, if the classes as a whole clearly do.

    One image gives no evidence, and two give little, so an uncertain class stays upright.
    """
    pair_agreements = {
        name: (directions @ directions.T)[tuple(torch.triu_indices(len(directions), len(directions), 1))]
        for name, directions in shifts.items()
    }
    pair_count = sum(map(len, pair_agreements.values()))
    agreements = {name: float(values.mean()) for name, values in pair_agreements.items()}
    if not pair_count or fmean(agreements.values()) + _PAIR_STD / math.sqrt(pair_count) >= _MAX_AGREEMENT:
        return []
    return [name for name, agreement in agreements.items() if agreement < _MAX_AGREEMENT]
