"""Batched, tiled detection, for a network in PyTorch or in onnxruntime."""

from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

from PIL import Image

from fsdet_ext.batching import map_ahead, map_batches
from fsdet_ext.structures.detections import DetectionArrays
from fsdet_ext.structures.tiling import Window, merge_detections, plan_windows


@dataclass(frozen=True)
class _WindowItem:
    window: Window
    is_last: bool  # among the windows of its image
    pixel_count: int  # its fraction of the image, which the caller may keep until it has the result
    content: Any  # the image, then the network's input, then the detections


def detect_in_windows[Input](
    images: Iterable[Image.Image],
    tile: int,
    preprocess: Callable[[Image.Image], Input],
    get_shape: Callable[[Input], Hashable],
    detect: Callable[[list[Input]], Sequence[DetectionArrays]],
    batch_size: int,
    max_pending: int,
) -> Generator[DetectionArrays]:
    """Yield each image's detections, in order.

    A batch holds windows of one shape, from any of the images. Nothing is padded, so a result does not depend on the
    rest of its batch, except for rounding.

    Args:
        tile: The tile size in pixels, or 0 for whole images.
        max_pending: The number of windows that worker threads `preprocess` ahead of `detect`; 0 for no threads.
    """

    def prepare_window(item: _WindowItem) -> _WindowItem:
        image = item.content if item.is_last else item.content.crop(item.window.box)
        if image.size != item.window.crop_size:
            image = image.resize(item.window.crop_size)
        return replace(item, content=preprocess(image))

    def detect_batch(batch: list[_WindowItem]) -> list[_WindowItem]:
        detections = detect([item.content for item in batch])
        return [replace(item, content=instances) for item, instances in zip(batch, detections, strict=True)]

    count_pixels = attrgetter("pixel_count")
    items: list[_WindowItem] = []
    with closing(map_ahead(prepare_window, _split_images(images, tile), max_pending, count_pixels)) as prepared:
        for item in map_batches(detect_batch, prepared, batch_size, count_pixels, lambda item: get_shape(item.content)):
            items.append(item)
            if item.is_last:
                yield merge_detections([item.content for item in items], [item.window for item in items])
                items.clear()


def _split_images(images: Iterable[Image.Image], tile: int) -> Generator[_WindowItem]:
    for image in images:
        image.load()  # decoding on first use is not thread-safe
        windows = plan_windows(image.size, tile)
        pixel_count = image.width * image.height // len(windows)
        for window in windows:
            yield _WindowItem(window, window is windows[-1], pixel_count, image)
