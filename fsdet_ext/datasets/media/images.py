"""Finding image files, and reading them as upright 8-bit RGB without metadata."""

import math
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

import numpy as np
from PIL import Image

from fsdet_ext.datasets.media.decoding import HEIF_SUFFIXES, SUFFIXES_BY_FORMAT, ImageDecoder, Samples, open_image
from fsdet_ext.datasets.media.intensity import MAX_LEVEL, IntensityMapping, scale_by_bit_depth
from fsdet_ext.errors import FsdetError, format_list

SUFFIXES = (*chain.from_iterable(SUFFIXES_BY_FORMAT.values()), *HEIF_SUFFIXES)
DRAWN_SUFFIX = ".detections.jpg"  # so that a drawing never takes a source image's name

_SINGLE_PAGE_SUFFIXES = (*SUFFIXES_BY_FORMAT["JPEG"], *SUFFIXES_BY_FORMAT["BMP"])
_SYSTEM_NAMES = frozenset({"__macosx", "@eadir", "thumbs.db", "desktop.ini"})


def find_images(directory: Path) -> list[Path]:
    """Return every image under `directory`, except this package's drawings."""
    return [path for path in find_files(directory, SUFFIXES) if not path.name.endswith(DRAWN_SUFFIX)]


def find_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    """Return the files of `walk_files` whose lowercase name ends with one of `suffixes`."""
    return [path for path in walk_files(directory) if path.name.lower().endswith(suffixes)]


def walk_files(directory: Path) -> Iterator[Path]:
    """Yield the files under `directory` in sorted order, following links and omitting hidden and system files."""
    visited: set[Path] = set()
    for parent_name, directory_names, file_names in os.walk(directory, followlinks=True):
        parent = Path(parent_name)
        if parent.resolve() in visited:
            directory_names.clear()
            continue
        visited.add(parent.resolve())
        directory_names[:] = sorted(filter(_is_visible, directory_names))
        yield from (parent / name for name in sorted(filter(_is_visible, file_names)))


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_NAMES


def read_image(
    path: Path, label_size: tuple[int, int] | None = None, intensity: IntensityMapping | None = None
) -> Image.Image:
    """Return the image, or its first page, as upright 8-bit RGB. `intensity` maps high-bit-depth samples.

    If `label_size`, the (width, height) in its labels, matches only the stored orientation, it is not rotated.
    """
    with open_image(path) as decoder:
        return decode_rgb(decoder, label_size, intensity)


def decode_rgb(
    decoder: ImageDecoder, label_size: tuple[int, int] | None = None, intensity: IntensityMapping | None = None
) -> Image.Image:
    """`read_image` for the current page of an open image."""
    samples = decoder.decode_high_bit_depth()
    stored = _flatten_to_rgb(decoder.image) if samples is None else convert_samples(samples, intensity)
    transpose = decoder.get_transpose()
    upright = stored if transpose is None else stored.transpose(transpose)
    return stored if upright.size != label_size == stored.size else upright


def convert_samples(samples: Samples, intensity: IntensityMapping | None) -> Image.Image:
    """Return gray, RGB or RGBA samples as 8-bit RGB. `intensity` does not apply to uint8 samples."""
    if samples.dtype == np.uint8:
        return _flatten_to_rgb(Image.fromarray(samples))
    has_alpha = samples.shape[2:] == (4,)
    color = samples[..., :3] if has_alpha else samples
    image = Image.fromarray(intensity.apply(color) if intensity else scale_by_bit_depth(color))
    if has_alpha:
        alpha = np.nan_to_num(samples[..., 3]).clip(0)
        if alpha.any():  # an all-zero fourth channel is padding
            image.putalpha(Image.fromarray((alpha / alpha.max() * MAX_LEVEL).round().astype(np.uint8)))
    return _flatten_to_rgb(image)


def _flatten_to_rgb(image: Image.Image) -> Image.Image:
    """Return an RGB copy on a white background, without `info`: Pillow would write its comment to saved files."""
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    rgb = image.convert("RGB")
    rgb.info = {}
    return rgb


def read_image_size(path: Path) -> tuple[int, int]:
    """Return the (width, height) of the upright image."""
    with open_image(path) as decoder:
        return decoder.get_upright_size()


def count_pages(path: Path) -> int:
    """Return the number of pages or animation frames. Embedded thumbnails do not count."""
    if path.suffix.lower() in _SINGLE_PAGE_SUFFIXES:  # saves opening the file
        return 1
    with open_image(path) as decoder:
        return len(decoder.list_pages())


def crop_image(image: Image.Image, box: Sequence[float]) -> Image.Image:
    """Return the pixels that the box touches; at least one."""
    left, top = int(box[0]), int(box[1])
    return image.crop((left, top, max(left + 1, math.ceil(box[2])), max(top + 1, math.ceil(box[3]))))


def check_images(paths: Sequence[Path], sizes: Sequence[tuple[int, int]] | None = None) -> None:
    """Decode every image now, so that a corrupt one, or one of another size than `sizes`, is named before training."""
    problems = [f"\n  {message}" for message in find_image_problems(paths, sizes)]
    if problems:
        raise FsdetError(f"{len(problems)} of {len(paths)} images cannot be used:{format_list(problems)}")


def find_image_problems(paths: Sequence[Path], sizes: Sequence[tuple[int, int]] | None = None) -> list[str]:
    """Return one message per image that cannot be decoded or does not have its size in `sizes`."""
    with ThreadPoolExecutor() as executor:
        return [message for message in executor.map(_diagnose_image, paths, sizes or [None] * len(paths)) if message]


def _diagnose_image(path: Path, label_size: tuple[int, int] | None) -> str | None:
    try:
        with open_image(path) as decoder:
            stored_size = decoder.image.size
            if decoder.decode_high_bit_depth() is None:
                decoder.image.draft(None, (1, 1))  # a JPEG then decodes at an eighth of its size
                decoder.image.load()
        if label_size is None or label_size == stored_size:
            return None
        width, height = read_image(path, label_size).size
    except FsdetError as error:
        return str(error)
    if (width, height) == label_size:
        return None
    return f"{path} is {width}x{height}, but its labels say {label_size[0]}x{label_size[1]}. Correct the labels."
