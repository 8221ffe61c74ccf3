"""The frames of several files in natural order, from a position or evenly spaced."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from fsdet_ext.datasets.media.inputs import count_frames, get_natural_key, name_inputs, read_frames
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.datasets.subsampling import subsample_evenly
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import digest_json

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Frame:
    path: Path
    index: int | None  # None for a file with a single image
    key: str  # identifies the file
    image: Image.Image

    def to_record(self) -> dict[str, Any]:
        return {"image": str(self.path), "key": self.key} | ({} if self.index is None else {"frame": self.index})


class FrameSource:
    """Videos and images in the natural order of their names, in which 2 comes before 10."""

    def __init__(
        self, inputs: Sequence[Path], excluded_directory: Path | None, intensity: IntensityMapping | None
    ) -> None:
        self.intensity = intensity
        self.files: dict[str, Path] = {}
        self.skipped: set[str] = set()
        unsupported: list[Path] = []
        for input_path in inputs:
            paths = sorted(name_inputs([input_path], excluded_directory, unsupported), key=get_natural_key)
            self.files |= {_get_file_key(path): path for path in paths}
        if unsupported:
            names = format_list([path.name for path in unsupported], 3)
            log.info("%d files are neither images nor videos: %s", len(unsupported), names)

    def read_remaining(self, start_indices: Mapping[str, int]) -> Iterator[Frame]:
        """`start_indices` holds the next frame index of each file that has been started."""
        for key in self.files:
            yield from self.read_file(key, start_indices.get(key, 0))

    def read_evenly(self, max_count: int) -> Iterator[Frame]:
        """Yield up to `max_count` frames, evenly spaced among all."""
        keys = subsample_evenly(list(self.files), max_count)
        frame_counts = {key: count_frames(self.files[key]) for key in keys}
        video_count = sum(count != 1 for count in frame_counts.values())
        frames_per_video = (max_count - len(keys) + video_count) // max(1, video_count)
        for key, frame_count in frame_counts.items():
            step = 1 if frame_count == 1 else math.ceil(max(1, frame_count) / frames_per_video)
            yield from islice(self.read_file(key), 0, step * max(1, frames_per_video), step)

    def count_remaining(self, start_indices: Mapping[str, int]) -> int:
        return sum(max(0, count_frames(path) - start_indices.get(key, 0)) for key, path in self.files.items())

    def read_file(self, key: str, start: int = 0, report_loss: bool = True) -> Iterator[Frame]:
        """Yield a file's frames from index `start` on. An unreadable file is reported and skipped."""
        path = self.files[key]
        reader = read_frames(path, self.intensity, start)
        try:
            for index, image in reader:
                yield Frame(path, index, key, image)
        except FsdetError as error:
            self.skip_file(key, error)
        else:
            if reader.lost_frame_count and report_loss:
                log.warning("%d frames of %s are corrupt or truncated", reader.lost_frame_count, path)

    def skip_file(self, key: str, error: FsdetError) -> None:
        if key not in self.skipped:
            log.warning("Skipped %s: %s", self.files[key], error)
        self.skipped.add(key)


def _get_file_key(path: Path) -> str:
    """A file that is rewritten under its old name is a new input."""
    status = path.stat()
    return digest_json([str(path.resolve()), status.st_size, status.st_mtime_ns])
