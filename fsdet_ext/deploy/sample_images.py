"""Chooses the images on which an export is calibrated and checked."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from fsdet_ext.apis.torch_predictor import TorchPredictor
from fsdet_ext.data.scenes import SHAPES, make_scene
from fsdet_ext.datasets.media.images import find_images
from fsdet_ext.datasets.subsampling import subsample_evenly
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.tiling import Window, plan_windows

_GENERATED_IMAGE_SIZES = (320, 200), (150, 230)


def collect_images[Result](
    model: TorchPredictor[Result], directory: Path | None, tile: int, max_count: int
) -> list[Image.Image]:
    """Return up to `max_count` inputs of the graph: from `directory`, or else from a detector's examples.

    Of an image that the model would tile, they are windows.
    """
    if directory is None:
        if model.task != "detection":
            return []
        from fsdet_ext.apis.detection.fit.samples import decode_examples

        samples = subsample_evenly(decode_examples(model.stored), max_count)  # these are windows already
        return [window for sample in samples for window in _crop_windows(sample.image, 0, 1)]
    paths = subsample_evenly(find_images(directory), max_count)
    if not paths:
        raise FsdetError(f"{directory} is not a directory with images.")
    if model.task != "detection":
        return list(map(model.read_image, paths))
    return [
        window
        for index, path in enumerate(paths)
        for window in _crop_windows(model.read_image(path), tile, max_count // len(paths), index)
    ]


def _crop_windows(image: Image.Image, tile: int, max_count: int, start_index: int = 0) -> list[Image.Image]:
    windows: Sequence[Window] = plan_windows(image.size, tile)
    start_index %= len(windows)
    selected = subsample_evenly([*windows[start_index:], *windows[:start_index]], max_count)
    return [image.crop(window.box).resize(window.crop_size) for window in selected]


def generate_images() -> list[Image.Image]:
    """Return scenes of two aspect ratios, which would reveal an image size that the trace made constant."""
    return [make_scene(np.random.default_rng(0), list(SHAPES), size)[0] for size in _GENERATED_IMAGE_SIZES]
