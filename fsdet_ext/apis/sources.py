"""The Python values that `predict` takes as an image."""

from __future__ import annotations

import sys
from collections.abc import Generator, Iterable, Mapping
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, TypeGuard

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsdet_ext.batching import map_ahead
from fsdet_ext.datasets.media.addresses import parse_source
from fsdet_ext.datasets.media.decoding import ImageDecoder, open_image, report_decode_errors
from fsdet_ext.datasets.media.images import convert_samples, decode_rgb
from fsdet_ext.datasets.media.inputs import is_video
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.errors import FsdetError

if TYPE_CHECKING:
    from torch import Tensor

type Source = str | PathLike[str] | bytes | bytearray | memoryview | IO[bytes] | Image.Image | NDArray[Any] | Tensor

_CHANNEL_COUNTS = 1, 3, 4
_BATCH_NDIM = 4
_MAX_NEGATIVE_FRACTION = 0.05  # resampling overshoots at edges; more than this indicates a normalized input


def is_batch(value: object) -> bool:
    """Return whether `value` is several images: a four-dimensional array, or an iterable that is not a `Source`."""
    if _is_array(value):
        return value.ndim == _BATCH_NDIM
    is_single = isinstance(value, str | bytes | bytearray | memoryview | Mapping) or hasattr(value, "read")
    return isinstance(value, Iterable) and not is_single


def is_frame_source(value: object) -> bool:
    """Return whether `value` is a video file, a camera index or the URL of a network stream."""
    if not isinstance(value, int | str | PathLike):
        return False
    source = parse_source(value)
    return not isinstance(source, Path) or is_video(source)


def _is_array(value: object) -> TypeGuard[NDArray[Any] | Tensor]:
    """A caller that holds a tensor has already imported torch."""
    return isinstance(value, (np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray)))


def count_pixels(image: Image.Image) -> int:
    return image.width * image.height


def decode_sources(
    sources: Iterable[object], intensity: IntensityMapping | None, max_pending: int
) -> Generator[tuple[Image.Image, Path | None]]:
    """Yield `decode_source` of each source, and its path if it is one.

    Up to `max_pending` paths and `bytes` are decoded ahead in threads. Any other source is read before the iterator
    advances: a generator may close a file or reuse an array.
    """

    def decode(source: object) -> Image.Image:
        return decode_source(source, intensity)

    def finish_decoding(source: object) -> tuple[Image.Image, Path | None]:
        image = source if isinstance(source, Image.Image) else decode(source)
        return image, Path(source) if isinstance(source, str | PathLike) else None

    immutable_sources = (source if isinstance(source, str | PathLike | bytes) else decode(source) for source in sources)
    return map_ahead(finish_decoding, immutable_sources, max_pending, lambda decoded: count_pixels(decoded[0]))


def decode_source(source: object, intensity: IntensityMapping | None) -> Image.Image:
    """Return a `Source` as upright 8-bit RGB."""
    if isinstance(source, Image.Image):
        with report_decode_errors("The PIL image in `images`"):
            if not source.width * source.height:
                raise ValueError(f"its size is {source.size}")
            return decode_rgb(ImageDecoder(source, "`images`"), intensity=intensity)
    if _is_array(source):
        return _convert_array(source, intensity)
    if isinstance(source, str | PathLike):
        if is_frame_source(source):
            raise _build_multi_frame_error(f"the video {parse_source(source)}")
        return _decode_file(Path(source), str(source), intensity)
    content = source.read() if hasattr(source, "read") else source
    if isinstance(content, bytes | bytearray | memoryview):
        return _decode_file(BytesIO(content), "The encoded data in `images`", intensity)
    raise FsdetError(
        "`images` must be a path, bytes, a binary file object, a PIL image, an array or a tensor, "
        f"or an iterable of those, not {type(source).__name__}."
    )


def _decode_file(file: Path | IO[bytes], name: str, intensity: IntensityMapping | None) -> Image.Image:
    with open_image(file, name) as decoder:
        image = decode_rgb(decoder, intensity=intensity)
        page_count = len(decoder.list_pages())
    if page_count > 1:
        raise _build_multi_frame_error(f"{file if isinstance(file, Path) else 'a file'} with {page_count} pages")
    return image


def _build_multi_frame_error(description: str) -> FsdetError:
    return FsdetError(f"`images` takes single images, not {description}. Use `predict_frames(path)` for its frames.")


def _convert_array(source: NDArray[Any] | Tensor, intensity: IntensityMapping | None) -> Image.Image:
    if not isinstance(source, np.ndarray):
        samples = (source.float() if source.is_floating_point() else source).numpy(force=True)
        is_channels_first = samples.ndim == 3 and samples.shape[0] in _CHANNEL_COUNTS
    else:
        samples = source
        is_channels_first = (
            samples.ndim == 3 and samples.shape[0] in _CHANNEL_COUNTS and samples.shape[2] not in _CHANNEL_COUNTS
        )
    if is_channels_first:
        samples = np.moveaxis(samples, 0, 2)
    if samples.shape[2:] == (1,):
        samples = samples[..., 0]
    has_image_shape = samples.ndim >= 2 and samples.shape[2:] in ((), (3,), (4,)) and samples.size
    if not has_image_shape or samples.dtype.kind not in "uif":
        raise FsdetError(
            "An array in `images` must be numeric, with the shape (height, width), (height, width, channels) or "
            f"(channels, height, width) and 1, 3 or 4 channels, not {source.dtype} {tuple(source.shape)}."
        )
    if intensity is None and samples.dtype.kind == "f" and (samples < 0).mean() > _MAX_NEGATIVE_FRACTION:
        raise FsdetError(
            f"An array in `images` has values down to {np.nanmin(samples):g}, and the model was fitted on 8-bit "
            "images. Pass pixel values from 0 to 1 or from 0 to 255, without mean and std normalization."
        )
    return convert_samples(samples, intensity)
