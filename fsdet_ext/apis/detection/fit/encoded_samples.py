"""Samples as the encoder's features. Each is encoded once, with a few augmented copies, and cropped in training."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched
from typing import Self

import numpy as np
import torch
from mmengine.structures import InstanceData
from PIL import Image, ImageEnhance, ImageOps
from torch import Tensor

from fsdet_ext.apis.detection.fit.samples import Sample, crop_box
from fsdet_ext.engine.tensor_store import TensorLoader, TensorStore
from fsdet_ext.models.detectors.class_group import ClassGroup, detect_with_groups
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.models.prototype.augmentation import NO_CLASS
from fsdet_ext.models.prototype.encoding import encode_images
from fsdet_ext.structures import grid

_CHUNK_SIZE = 16
_MIN_CROP_FRACTION = 0.8
_MAX_LOG_GAIN = 0.25  # of brightness and of contrast


@dataclass(frozen=True)
class EncodedSample:
    """`sample` is the original. The other fields describe the encoded image, which may be an augmented copy of it."""

    sample: Sample
    load_features: TensorLoader
    load_pixels: TensorLoader
    grid_shape: grid.Shape
    bboxes: Tensor  # on that grid; this and `box_weights` are on the CPU
    class_names: tuple[str, ...]
    box_weights: Tensor

    @property
    def features(self) -> Tensor:
        """(rows, columns, channels), on the model's device."""
        return self.load_features()

    @property
    def pixels(self) -> Tensor:
        """The pixel branch's input, on the CPU."""
        return self.load_pixels()

    def relabel(self, sample: Sample, augmented: Sample | None = None) -> Self:
        """Return this encoding with the boxes of `augmented`, by default `sample`, whose image is the encoded one."""
        augmented = augmented or sample
        bboxes = torch.tensor([box.xyxy for box in augmented.boxes], dtype=torch.float32).view(-1, 4)
        return replace(
            self,
            sample=sample,
            bboxes=grid.clip_boxes(grid.to_grid(bboxes, augmented.size[::-1], self.grid_shape), self.grid_shape),
            class_names=tuple(box.label for box in augmented.boxes),
            box_weights=torch.tensor([box.weight for box in augmented.boxes], dtype=torch.float32),
        )

    def get_labels(self, classes: Sequence[str]) -> Tensor:
        labels = [classes.index(name) if name in classes else NO_CLASS for name in self.class_names]
        return torch.tensor(labels, dtype=torch.long)

    def has_any_class(self, classes: Iterable[str]) -> bool:
        return not set(self.class_names).isdisjoint(classes)


Copies = Sequence[EncodedSample]  # one sample, then its augmented copies


def encode_samples(
    detector: FrozenDetector,
    pairs: Iterable[tuple[Sample, Sample]],
    batch_size: int | None = None,
    store: TensorStore | None = None,
) -> Iterator[EncodedSample]:
    """Encode the second sample of each (original, augmented) pair. `store` holds the results, in fp16."""
    store = store or TensorStore()
    for (sample, augmented), image in encode_images(detector, pairs, lambda pair: pair[1].image, batch_size):
        loaders = store.add(image.features, as_half=True), store.add(image.pixels)
        encoded = EncodedSample(sample, *loaders, image.features.shape[:2], torch.zeros(0, 4), (), torch.zeros(0))
        yield encoded.relabel(sample, augmented)


def iterate_chunks(encoded: Sequence[EncodedSample]) -> Iterator[Sequence[EncodedSample]]:
    """Yield as many samples at a time as may be loaded together."""
    return batched(encoded, _CHUNK_SIZE)


def detect_in_samples(groups: Sequence[ClassGroup], encoded: Sequence[EncodedSample]) -> list[InstanceData]:
    """Return the detections of unaugmented samples, in their pixels."""
    detections = []
    for chunk in iterate_chunks(encoded):
        features = [item.features for item in chunk]
        images = [item.pixels.to(features[0].device) for item in chunk]
        detections += detect_with_groups(groups, features, images, [item.sample.size[::-1] for item in chunk])
    return detections


def is_labeled_for(encoded: EncodedSample, classes: Sequence[str]) -> bool:
    """Return whether the sample has a box of `classes`, or no box. Any other may hold these classes unlabeled."""
    return not encoded.class_names or encoded.has_any_class(classes)


def augment_sample(sample: Sample, is_mirrored: bool, rng: np.random.Generator) -> Sample:
    """Return a random crop with random brightness and contrast."""
    size = np.array(sample.size)
    crop_size = np.maximum(1, size * rng.uniform(_MIN_CROP_FRACTION, 1, 2)).round()
    origin = (rng.random(2) * (size - crop_size)).round()
    window = (*origin.tolist(), *(origin + crop_size).tolist())
    image = sample.image.crop(window)
    boxes = tuple(filter(None, (crop_box(box, window) for box in sample.boxes)))
    if is_mirrored:
        image = ImageOps.mirror(image)
        boxes = tuple(replace(box, xyxy=_mirror_box(box.xyxy, image.width)) for box in boxes)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        image = enhancer(image).enhance(np.exp(rng.uniform(-_MAX_LOG_GAIN, _MAX_LOG_GAIN)))
    return replace(sample, content=image, boxes=boxes)


def rotate_sample(sample: Sample, quarter_turns: int) -> Sample:
    """Rotate counterclockwise."""
    for _ in range(quarter_turns % 4):
        boxes = []
        for box in sample.boxes:
            x1, y1, x2, y2 = _mirror_box(box.xyxy, sample.size[0])
            boxes.append(replace(box, xyxy=(y1, x1, y2, x2)))
        sample = replace(sample, content=sample.image.transpose(Image.Transpose.ROTATE_90), boxes=tuple(boxes))
    return sample


def _mirror_box(xyxy: Sequence[float], image_width: int) -> tuple[float, float, float, float]:
    x1, y1, x2, y2 = xyxy
    return image_width - x2, y1, image_width - x1, y2
