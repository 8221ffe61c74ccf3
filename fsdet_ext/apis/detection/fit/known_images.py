"""Finds the stored examples that new data supplies again, so that `add` replaces them instead of duplicating them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.datasets.duplicates import MAX_MEAN_DIFFERENCE, is_same_image, make_thumbnail
from fsdet_ext.datasets.media.images import read_image
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.evaluation.boxes import compute_iou
from fsdet_ext.files import hash_file
from fsdet_ext.structures import tiling
from fsdet_ext.structures.annotations import Box, ImageRecord

_MIN_CONTRAST = 4.0  # blank tiles of different images are identical
_SAME_OBJECT_IOU = 0.5
_SAME_OBJECT_COVERAGE = 0.8


@dataclass
class Replacement:
    """The stored examples after the new data has replaced those that it repeats."""

    kept: list[Sample] = field(default_factory=list)
    known_sources: set[str] = field(default_factory=set)  # of the new images that the model has trained on
    removed_counts: Counter[str] = field(default_factory=Counter)  # boxes per class


def replace_known_images(
    stored: Sequence[Sample],
    records: Sequence[ImageRecord],
    tile_size: int,
    intensity: IntensityMapping | None,
    keep_other_objects: bool,
) -> Replacement:
    """Remove the samples that are cut from the images of `records`, which may be recompressed copies.

    With `keep_other_objects`, `records` label only new classes, so a stored box stays unless a new box relabels it.
    """
    result = Replacement()
    thumbnails = np.stack([make_thumbnail(sample.image) for sample in stored])
    means = thumbnails.mean((1, 2))
    remaining = dict(enumerate(stored))
    for record in records:
        source = hash_file(Path(record.path))
        windows = _locate_samples(record, thumbnails, means, tile_size, intensity)
        aliases = {source} | {stored[index].source for index in windows if _is_distinctive(stored[index])}
        repeated = [index for index, sample in remaining.items() if sample.source in aliases]
        removed: list[Box] = []
        for index in repeated:
            sample = remaining.pop(index)
            window = windows.get(index, (0, 0, record.width, record.height))
            boxes = {box: _to_image_frame(box, sample.size, window) for box in sample.boxes}
            kept = tuple(box for box in boxes if keep_other_objects and not _is_relabeled(boxes[box], record))
            removed += [boxes[box] for box in boxes if box not in kept]
            if kept:
                result.kept.append(replace(sample, boxes=kept, source=source))
        if repeated:
            result.known_sources.add(source)
            result.removed_counts += _count_objects(removed)
    result.kept += remaining.values()
    return result


def _locate_samples(
    record: ImageRecord,
    thumbnails: NDArray[np.float32],
    means: NDArray[np.float32],
    tile_size: int,
    intensity: IntensityMapping | None,
) -> dict[int, tuple[int, ...]]:
    """Map the index of each thumbnail that equals a tile of the image to that tile's box."""
    image = read_image(Path(record.path), (record.width, record.height), intensity)
    windows: dict[int, tuple[int, ...]] = {}
    for window in tiling.plan_windows(image.size, tile_size):
        thumbnail = make_thumbnail(image.crop(window.box))
        for index in np.flatnonzero(np.abs(means - thumbnail.mean()) <= MAX_MEAN_DIFFERENCE).tolist():
            if is_same_image(thumbnails[index], thumbnail):
                windows[index] = window.box
    return windows


def _is_distinctive(sample: Sample) -> bool:
    """A fixed camera repeats its background exactly, so only a sample with objects identifies its image."""
    return bool(sample.boxes and make_thumbnail(sample.image).std() >= _MIN_CONTRAST)


def _to_image_frame(box: Box, sample_size: tuple[int, int], window: Sequence[int]) -> Box:
    scale = np.tile(np.subtract(window[2:], window[:2]) / sample_size, 2)
    return replace(box, xyxy=tuple((box.xyxy * scale + np.tile(window[:2], 2)).tolist()))


def _is_relabeled(box: Box, record: ImageRecord) -> bool:
    new_boxes = np.reshape([new_box.xyxy for new_box in record.boxes], (-1, 4))
    return bool((compute_iou(np.array([box.xyxy]), new_boxes) >= _SAME_OBJECT_IOU).any())


def _count_objects(boxes: Sequence[Box]) -> Counter[str]:
    """Overlapping tiles show an object several times, whole or truncated."""
    xyxy = np.reshape([box.xyxy for box in boxes], (-1, 4))
    labels = np.array([box.label for box in boxes])
    order = np.argsort(-(xyxy[:, 2:] - xyxy[:, :2]).prod(1), kind="stable")
    coverage = compute_iou(xyxy[order], xyxy[order], is_crowd=True) * (labels[order, None] == labels[order])
    is_repeat = np.tril(coverage >= _SAME_OBJECT_COVERAGE, -1).any(1)
    return Counter(labels[order][~is_repeat].tolist())
