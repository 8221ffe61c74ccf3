"""Greedy selection by uncertainty, class rarity and diversity.

An image's gain is the sum over classes of log(1 + u / n), where u is the value of its predicted objects of the class
and n is the class's label count, including the images chosen so far. The gain is scaled by the image's distance from
the nearest known or chosen image. That factor saturates, so that outliers get no bonus.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsdet_ext.datasets.duplicates import average_blocks
from fsdet_ext.evaluation.boxes import FloatArray, IntArray

_DESCRIPTOR_IMAGE_SIZE = (128, 128)
_MIN_CONFIDENCE = 0.2  # the many weaker detections would add up to objects of every class
_CERTAIN_OBJECT_VALUE = 0.5  # of an object with a confidence of 1; the uncertainty adds up to 1
_BASE_GAIN_FRACTION = 0.25  # of the mean gain: an image without detections may show objects that the model misses
_NOVELTY_SCALE = 0.1  # a squared distance, as a fraction of the candidates' variance
_EPSILON = 1e-9


@dataclass(frozen=True)
class ImageSummary:
    """`object_counts` and `values` have one entry per class."""

    descriptor: NDArray[np.float32]
    object_counts: FloatArray  # expected
    values: FloatArray
    uncertainty: float


def compute_descriptor(image: Image.Image) -> NDArray[np.float32]:
    """Return (4, 8, 8) means on a grid: of red, green, blue, and the gradient magnitude. It needs no model."""
    resized = image.resize(_DESCRIPTOR_IMAGE_SIZE, Image.Resampling.BOX)
    channels = np.asarray(resized, np.float32).transpose(2, 0, 1)
    gradient_magnitudes = np.hypot(*np.gradient(channels.mean(0)))
    return average_blocks(np.concatenate([channels, gradient_magnitudes[None]]))


def summarize_objects(
    descriptor: NDArray[np.float32], confidences: FloatArray, labels: IntArray, class_count: int
) -> ImageSummary:
    """`confidences` are the probabilities that the predicted objects exist and have these labels."""
    labels = labels[confidences >= _MIN_CONFIDENCE]
    confidences = confidences[confidences >= _MIN_CONFIDENCE]
    uncertainties = 4 * confidences * (1 - confidences)
    # The square root, because the objects of one image resemble each other.
    values = np.sqrt(np.bincount(labels, uncertainties + _CERTAIN_OBJECT_VALUE * confidences, class_count))
    object_counts = np.bincount(labels, confidences, class_count)
    return ImageSummary(descriptor, object_counts.astype(float), values, float(uncertainties.sum()))


def rank_images(
    summaries: Sequence[ImageSummary],
    count: int,
    label_counts: FloatArray,
    known_descriptors: Sequence[NDArray[np.float32]] = (),
) -> list[int]:
    """Return the indices of up to `count` images, the most valuable first. `label_counts` are the model's, by class."""
    if not summaries:
        return []
    descriptors = np.stack([summary.descriptor for summary in summaries] + list(known_descriptors))
    descriptors -= descriptors[: len(summaries)].mean(0)
    # Each channel counts equally, and the candidates' total variance is 1.
    variances = np.square(descriptors[: len(summaries)]).sum((2, 3)).mean(0)
    descriptors /= np.sqrt(len(variances) * variances + _EPSILON)[:, None, None]
    candidates, known = np.split(descriptors.reshape(len(descriptors), -1), [len(summaries)])
    values = np.stack([summary.values for summary in summaries])

    def compute_novelties(descriptor: NDArray[np.float32]) -> NDArray[np.float32]:
        return -np.expm1(-np.square(candidates - descriptor).sum(1) / _NOVELTY_SCALE)

    novelties = np.ones(len(summaries))
    for descriptor in known:
        novelties = np.minimum(novelties, compute_novelties(descriptor))
    label_counts = np.maximum(label_counts, 1.0)
    chosen: list[int] = []
    for _ in range(min(count, len(summaries))):
        gains = np.log1p(values / label_counts).sum(1)
        priorities = (gains + _BASE_GAIN_FRACTION * gains.mean() + _EPSILON) * (novelties + _EPSILON)
        priorities[chosen] = -1
        index = int(priorities.argmax())
        chosen.append(index)
        label_counts += summaries[index].object_counts
        novelties = np.minimum(novelties, compute_novelties(candidates[index]))
    return chosen
