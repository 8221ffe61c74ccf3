"""The images and videos that a command is given."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL import Image

from fsdet_ext.datasets.media import images, video
from fsdet_ext.datasets.media.addresses import LiveAddress, parse_source
from fsdet_ext.datasets.media.decoding import SINGLE_PAGE_FORMATS, open_image, report_decode_errors
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.errors import FsdetError, format_list

_OUTPUT_SUFFIXES = images.DRAWN_SUFFIX, video.DRAWN_SUFFIX
_OUTPUT_NAMES = "predictions.json", "predictions.csv", "counts.csv", "totals.csv"


def is_video(path: Path) -> bool:
    return path.suffix.lower() in video.SUFFIXES


def count_frames(path: Path) -> int:
    """Return the frame or page count that the file declares. An unreadable video has 0, an unreadable image 1."""
    try:
        return video.Video(path).declared_frame_count if is_video(path) else images.count_pages(path)
    except FsdetError:
        return 0 if is_video(path) else 1


class FrameReader:
    """Iterates over (frame index, upright 8-bit RGB image). The index is None for a file with a single image.

    Iteration raises FsdetError if no frame decodes. When it ends, `lost_frame_count` is the number of frames in the
    whole file that are corrupt or truncated; the indices skip them.
    """

    def __init__(self, path: Path, intensity: IntensityMapping | None, start: int) -> None:
        self.path = path
        self.intensity = intensity
        self.start = start
        self.lost_frame_count = 0

    def __iter__(self) -> Iterator[tuple[int | None, Image.Image]]:
        self.lost_frame_count = 0
        return self._read_video() if is_video(self.path) else self._read_pages()

    def _read_video(self) -> Iterator[tuple[int, Image.Image]]:
        source = video.Video(self.path, self.intensity)
        yield from source.read_frames(self.start)
        self.lost_frame_count = source.lost_frame_count

    def _read_pages(self) -> Iterator[tuple[int | None, Image.Image]]:
        with open_image(self.path) as decoder:
            if decoder.image.format in SINGLE_PAGE_FORMATS and self.start == 0:
                yield None, images.decode_rgb(decoder, intensity=self.intensity)
                return
            pages = decoder.list_pages()
        with open_image(self.path) as decoder:  # reopened, because a corrupt page header leaves Pillow's state invalid
            for index, page in list(enumerate(pages))[self.start :]:
                try:
                    with report_decode_errors(decoder.name):
                        decoder.image.seek(page)
                        decoder.check_pixel_count()
                        image = images.decode_rgb(decoder, intensity=self.intensity)
                except FsdetError:
                    self.lost_frame_count += 1
                    if self.lost_frame_count == len(pages):
                        raise
                else:
                    yield (index if len(pages) > 1 else None), image


def read_frames(path: Path, intensity: IntensityMapping | None = None, start: int = 0) -> FrameReader:
    """Return the frames of an image, a multi-page image or a video, from frame index `start` on."""
    return FrameReader(path, intensity, start)


def name_inputs(
    inputs: Sequence[Path], excluded_directory: Path | None = None, skipped: list[Path] | None = None
) -> dict[Path, str]:
    """Return each input file with a unique name for its outputs, which keeps its subdirectories.

    Within a directory, this package's outputs and the files under `excluded_directory` are ignored. Its other
    files that are neither images nor videos are appended to `skipped`.
    """
    names: dict[Path, str] = {}
    use_counts: dict[str, int] = {}
    unsupported: dict[Path, None] = {}
    for input_path in inputs:
        root = input_path if input_path.is_dir() else input_path.parent
        media_paths, other_paths = _list_files(input_path, excluded_directory)
        unsupported |= dict.fromkeys(other_paths)
        for path in media_paths:
            if path in names:
                continue
            name = stem = path.relative_to(root).with_suffix("").as_posix()
            while name.casefold() in use_counts:
                use_counts[stem.casefold()] += 1
                name = f"{stem}-{use_counts[stem.casefold()]}"
            use_counts[name.casefold()] = 1
            names[path] = name
    if skipped is not None:
        skipped += (path for path in unsupported if path not in names)
    return names


def get_natural_key(path: Path) -> list[int | str]:
    """Return a sort key under which frame 2 comes before frame 10."""
    return [int(text) if index % 2 else text for index, text in enumerate(re.split(r"(\d+)", path.as_posix()))]


def _list_files(input_path: Path, excluded_directory: Path | None) -> tuple[list[Path], list[Path]]:
    """Return the images and videos, and the other files."""
    if not input_path.is_dir():
        if not input_path.exists():
            if isinstance(address := parse_source(input_path), LiveAddress):  # its URL may hold a password
                raise FsdetError(f"{address} is a live source, and only `predict` and `stream` read those.")
            raise FsdetError(f"{input_path} does not exist.")
        return [input_path], []
    paths = [path for path in images.walk_files(input_path) if not path.name.endswith(_OUTPUT_SUFFIXES)]
    if excluded_directory and not input_path.resolve().is_relative_to(excluded_directory.resolve()):
        excluded_directory = excluded_directory.resolve()
        paths = [path for path in paths if not path.resolve().is_relative_to(excluded_directory)]
    media_paths = [path for path in paths if _is_media(path)]
    other_paths = [path for path in paths if not _is_media(path) and path.name not in _OUTPUT_NAMES]
    if not media_paths:
        others = f", only {format_list([path.name for path in other_paths])}" if other_paths else ""
        raise FsdetError(f"{input_path} holds no images or videos{others}. docs/images.md lists the supported formats.")
    return media_paths, other_paths


def _is_media(path: Path) -> bool:
    return path.suffix.lower() in images.SUFFIXES or is_video(path)
