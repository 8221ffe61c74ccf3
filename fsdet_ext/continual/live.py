"""A camera or a network stream as the input of `fsdet stream`.

Its frames cannot be read again, so the predictions and the video are written while the loop runs.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from fsdet_ext.datasets.media.addresses import LiveAddress
from fsdet_ext.datasets.media.frame_source import Frame
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.datasets.media.live import LiveSource
from fsdet_ext.errors import FsdetError
from fsdet_ext.outputs import OutputDirectory
from fsdet_ext.outputs.interrupts import defer_interrupt, stop_on_interrupt
from fsdet_ext.visualization.drawing_writer import AddFrame, DrawingWriter
from fsdet_ext.visualization.predictions import Record, append_predictions
from fsdet_ext.visualization.progress import track_steps

log = logging.getLogger(__name__)

_PUBLIC_KEYS = "image", "frame", "time", "detections"


@dataclass(frozen=True)
class _TimedFrame(Frame):
    """Its `key` is the source's name, and its `path` names no file."""

    time: str

    def to_record(self) -> dict[str, Any]:
        return {"image": self.key, "key": self.key, "frame": self.index, "time": self.time}


def to_public_record(record: Record) -> Record:
    """Return the part of a stream's record that `predictions.json` shows."""
    return {key: record[key] for key in _PUBLIC_KEYS if key in record}


class LiveInput:
    """Ctrl-C, SIGTERM or a lasting loss of the source ends the frames without an exception, between two frames.

    `is_interrupted` is then set. `error` is the loss, for the caller to raise once the stream's files are complete.
    """

    def __init__(self, address: LiveAddress, reconnect_timeout: float) -> None:
        self.address = address
        self.reconnect_timeout = reconnect_timeout
        self.is_interrupted = False
        self.error: FsdetError | None = None
        self._append_record: Callable[[Record], None] | None = None
        self._add_drawing: AddFrame | None = None

    @contextmanager
    def open(
        self,
        output: OutputDirectory,
        earlier_records: Iterable[Record],
        classes: Sequence[str],
        intensity: IntensityMapping | None,
        draw: bool,
        max_frames: int | None,
    ) -> Iterator[Iterator[Frame]]:
        """Yield the frames. Call `write_record` for each one before the next is requested."""
        source = LiveSource(self.address, intensity, self.reconnect_timeout)

        def stop() -> None:
            self.is_interrupted = True
            source.stop()

        def read_frames() -> Generator[Frame]:
            """Closes the files after the last frame, since the last update may take minutes."""
            with ExitStack() as stack:
                records = map(to_public_record, earlier_records)
                self._append_record = stack.enter_context(
                    append_predictions(output, output.path, True, ["time"], records)
                )
                if draw:
                    drawings = stack.enter_context(closing(DrawingWriter(output, classes, _report_write_error)))
                    recording = drawings.open_recording(output.path, self.address.file_stem)
                    self._add_drawing = stack.enter_context(recording)
                yield from self._read_source(source, max_frames)

        with stop_on_interrupt(stop), closing(read_frames()) as frames:
            yield frames

    def write_record(self, record: Record, image: Image.Image) -> None:
        assert self._append_record
        with defer_interrupt():
            self._append_record(to_public_record(record))
            if self._add_drawing:
                self._add_drawing(record, image)

    def _read_source(self, source: LiveSource, max_frames: int | None) -> Iterator[Frame]:
        has_frames = False
        try:
            with track_steps("Frames:", None) as advance, closing(source.read_frames(max_frames)) as frames:
                for frame in frames:
                    has_frames = True
                    yield _TimedFrame(Path(), frame.index, self.address.name, frame.image, frame.format_time())
                    advance()
        except FsdetError as error:
            if not has_frames:
                raise
            self.is_interrupted = True
            self.error = error
        log.info("%s", source.format_statistics())


def _report_write_error(path: Path, error: Exception) -> None:
    log.warning("Could not save %s: %s", path, error)
