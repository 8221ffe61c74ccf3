"""What detectors share, whether they run in PyTorch or in onnxruntime."""

from collections.abc import Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsdet_ext.apis.predictor import Predictor
from fsdet_ext.apis.sources import count_pixels
from fsdet_ext.batching import map_ahead
from fsdet_ext.structures.class_exclusion import demote_repeats
from fsdet_ext.structures.detections import Detection, DetectionArrays, format_detections
from fsdet_ext.structures.tiling import plan_windows


class LabeledImage(Protocol):
    """An image file and the size that its labels state, such as an `ImageRecord`."""

    @property
    def path(self) -> str: ...
    @property
    def width(self) -> int: ...
    @property
    def height(self) -> int: ...


class DetectionPredictor(Predictor[list[Detection]]):
    """An image's result is its detections, by descending score.

    `thresholds` holds each class's score threshold. `tile` is the tile size in pixels, or 0 for none; you may set it.
    """

    task = "detection"
    tile: int
    thresholds: list[float]
    exclusion_matrix: NDArray[np.bool_] | None = None  # which pairs of classes are never reported on one object

    def _detect_windows(self, images: Iterable[Image.Image], max_pending: int) -> Generator[DetectionArrays]:
        """Return `detect_in_windows` for this model's network."""
        raise NotImplementedError

    def validate_image_size(self, size: tuple[int, int]) -> None:
        plan_windows(size, self.tile)

    def predict_decoded(
        self, images: Iterable[Image.Image], score_threshold: float | None
    ) -> Generator[list[Detection]]:
        thresholds = self.thresholds if score_threshold is None else [score_threshold] * len(self.classes)
        with closing(self._detect_decoded(images, self.get_prefetch_count(images))) as detections:
            for instances in detections:
                reported = self.exclude_classes(instances) if score_threshold is None else instances
                yield format_detections(reported, self.classes, thresholds)

    def detect_images(self, images: Iterable[Image.Image | Path | LabeledImage]) -> Generator[DetectionArrays]:
        """`detect_arrays`, in the model's own array type."""
        return self.detect_arrays(images)

    def detect_arrays(
        self, images: Iterable[Image.Image | Path | LabeledImage], exclusive: bool = True
    ) -> Generator[DetectionArrays]:
        """Yield each image's `bboxes`, `scores` and `labels`, in order and without the thresholds.

        With `exclusive`, an object's second class is scored below its threshold. A PIL image must be upright 8-bit RGB.
        `images` is read ahead of the results.
        """
        prefetch_count = self.get_prefetch_count(images)
        with (
            closing(map_ahead(self._load_image, images, prefetch_count, count_pixels)) as decoded_images,
            closing(self._detect_decoded(decoded_images, prefetch_count)) as detections,
        ):
            yield from map(self.exclude_classes, detections) if exclusive else detections

    def exclude_classes(self, detections: DetectionArrays) -> DetectionArrays:
        if self.exclusion_matrix is None:
            return detections
        return demote_repeats(detections, self.thresholds, self.exclusion_matrix)

    def _load_image(self, image: Image.Image | Path | LabeledImage) -> Image.Image:
        if isinstance(image, Image.Image):
            return image
        if isinstance(image, Path):
            return self.read_image(image)
        return self.read_image(Path(image.path), (image.width, image.height))

    def _detect_decoded(self, images: Iterable[Image.Image], prefetch_count: int) -> Generator[DetectionArrays]:
        if self.tile:  # even a single image has many windows
            prefetch_count = self.get_prefetch_count()
        return self._detect_windows(images, prefetch_count)
