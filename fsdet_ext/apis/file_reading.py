"""Reads the frames of many files ahead of a model. An error ends its file only."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, repeat, takewhile
from pathlib import Path

from PIL import Image

from fsdet_ext.apis.sources import count_pixels
from fsdet_ext.batching import map_ahead
from fsdet_ext.datasets.media.inputs import is_video, read_frames
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.errors import FsdetError

_SINGLE_IMAGE_EVENT_COUNT = 2  # its Frame and its FileEnd


@dataclass(frozen=True)
class Frame:
    path: Path
    index: int | None  # None in a file with a single image
    image: Image.Image | None


@dataclass(frozen=True)
class FileEnd:
    path: Path
    lost_frame_count: int = 0
    error: FsdetError | None = None


type _Events = Generator[Frame | FileEnd]


def read_files(
    paths: Sequence[Path],
    intensity: IntensityMapping | None,
    validate_size: Callable[[tuple[int, int]], None],
    max_pending: int,
) -> _Events:
    """Yield each file's frames and then its `FileEnd`, with up to `max_pending` frames decoded ahead.

    Image files are decoded in parallel. A video, or the remaining pages of an image, has one thread.
    """

    def read_file(path: Path) -> _Events:
        frames = read_frames(path, intensity)
        try:
            for index, image in frames:
                validate_size(image.size)
                yield Frame(path, index, image)
        except FsdetError as error:
            yield FileEnd(path, error=error.with_traceback(None))
        else:
            yield FileEnd(path, frames.lost_frame_count)

    def start_file(path: Path) -> tuple[list[Frame | FileEnd], _Events]:
        events = read_file(path)
        return [] if is_video(path) else list(islice(events, _SINGLE_IMAGE_EVENT_COUNT)), events

    def count_started_pixels(started: tuple[list[Frame | FileEnd], _Events]) -> int:
        return sum(map(_count_event_pixels, started[0]))

    with closing(map_ahead(start_file, paths, max_pending, count_started_pixels)) as files:
        for first_events, remaining_events in files:
            with closing(remaining_events):
                yield from first_events
                if not first_events or isinstance(first_events[-1], Frame):
                    yield from _read_ahead(remaining_events, max_pending)


def _read_ahead(events: Iterator[Frame | FileEnd], max_pending: int) -> _Events:
    def read_event(_: None) -> Frame | FileEnd | None:
        return next(events, None)

    with closing(map_ahead(read_event, repeat(None), max_pending, _count_event_pixels, max_workers=1)) as outputs:
        yield from filter(None, takewhile(bool, outputs))


def _count_event_pixels(event: Frame | FileEnd | None) -> int:
    return count_pixels(event.image) if isinstance(event, Frame) and event.image else 0
