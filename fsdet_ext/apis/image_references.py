"""How a result finds its image again for `plot`, without results keeping every decoded image in memory."""

import threading
import weakref
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from fsdet_ext.datasets.media.images import read_image
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.errors import FsdetError

MAX_RETAINED_PIXELS = 32_000_000  # 128 MB of Pillow's RGB images, or 15 frames of 1920x1080
MAX_RETAINED_IMAGES = 256


class FileReference:
    """An image file, which is decoded again."""

    def __init__(self, path: Path, intensity: IntensityMapping | None) -> None:
        self.path = path.absolute()
        self.intensity = intensity
        self._signature = self._read_signature()

    def _read_signature(self) -> tuple[int, int] | None:
        try:
            status = self.path.stat()
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns

    def get_image(self) -> Image.Image:
        if self._read_signature() != self._signature:
            raise FsdetError(f"{self.path} has changed since the prediction. Pass the image: `result.plot(image)`.")
        return read_image(self.path, intensity=self.intensity)


class MemoryReference:
    """An image that has no file. It is released with its result, or when newer ones exceed the limits above."""

    _retained: ClassVar[list[weakref.ref["MemoryReference"]]] = []  # the oldest is first
    _lock: ClassVar[threading.Lock] = threading.Lock()

    def __init__(self, image: Image.Image, intensity: IntensityMapping | None) -> None:
        self.intensity = intensity
        self._image: Image.Image | None = image
        self._pixel_count = image.width * image.height
        with self._lock:
            older = [reference for item in self._retained if (reference := item()) is not None]
            pixel_count = self._pixel_count + sum(reference._pixel_count for reference in older)
            while older and (pixel_count > MAX_RETAINED_PIXELS or len(older) >= MAX_RETAINED_IMAGES):
                oldest = older.pop(0)
                oldest._image = None
                pixel_count -= oldest._pixel_count
            self._retained[:] = map(weakref.ref, [*older, self])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_image": None}

    def get_image(self) -> Image.Image:
        image = self._image
        if image is None:
            raise FsdetError("This result's image is no longer in memory. Pass the image: `result.plot(image)`.")
        return image


type ImageReference = FileReference | MemoryReference
