"""Draws and encodes records in a background thread, so that the model does not wait for it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import datetime
from itertools import count
from pathlib import Path

from PIL import Image

from fsdet_ext.datasets.media import video
from fsdet_ext.errors import FsdetError
from fsdet_ext.outputs import OutputDirectory
from fsdet_ext.outputs.interrupts import defer_interrupt
from fsdet_ext.visualization.draw import draw_record, encode_drawing
from fsdet_ext.visualization.predictions import Record

AddFrame = Callable[[Record, Image.Image], None]
WRITE_ERRORS = FsdetError, OSError, ValueError

_MAX_PENDING_DRAWINGS = 2
_SEGMENT_SECONDS = 600  # bounds an MP4's index in memory, the time to close it, and what a kill loses


class DrawingWriter:
    """Writes in the order of the calls. A file that cannot be written goes to `report_error`, and stops no other."""

    def __init__(
        self, output: OutputDirectory, classes: Sequence[str], report_error: Callable[[Path, Exception], None]
    ) -> None:
        self._output = output
        self._classes = classes
        self._report_error = report_error
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="fsdet-draw")
        self._pending: deque[Future[None]] = deque()

    def write_image(self, path: Path, record: Record, image: Image.Image) -> None:
        def write() -> None:
            self._output.write_bytes(path, encode_drawing(draw_record(image, record, self._classes)))

        self._submit(path, write)

    @contextmanager
    def open_video(self, path: Path, fps: float | None) -> Iterator[AddFrame]:
        """Yield a function that appends a frame. The frames so far are kept when the block raises.

        Without `fps`, a frame is shown at its record's `time`.
        """
        encoder = ExitStack()
        write_frame: video.WriteFrame | None = None
        has_failed = False

        def write(record: Record, image: Image.Image) -> None:
            nonlocal write_frame, has_failed
            if has_failed:
                return
            try:
                if write_frame is None:
                    self._output.announce(path)
                    write_frame = encoder.enter_context(video.write_video(path, fps))
                write_frame(draw_record(image, record, self._classes), None if fps else _get_timestamp(record))
            except WRITE_ERRORS:
                has_failed = True
                with encoder:  # discards the video
                    raise

        try:
            yield lambda record, image: self._submit(path, lambda: write(record, image))
        finally:
            self._submit(path, encoder.close)

    @contextmanager
    def open_recording(self, directory: Path, name: str) -> Iterator[AddFrame]:
        """`open_video` for a live source, in segments with the first unused names of NAME, NAME-2, NAME-3 and so on."""
        names = (f"{name}-{number}" if number > 1 else name for number in count(1))
        paths = (path for name in names if not (path := directory / (name + video.DRAWN_SUFFIX)).exists())
        add_to_segment: AddFrame | None = None
        start_timestamp = 0.0

        def add_frame(record: Record, image: Image.Image) -> None:
            nonlocal add_to_segment, start_timestamp
            timestamp = _get_timestamp(record)
            if add_to_segment is None or not 0 <= timestamp - start_timestamp < _SEGMENT_SECONDS:
                segment.close()
                path = next(paths)
                self._output.claim([path.relative_to(self._output.path).as_posix()])
                add_to_segment = segment.enter_context(self.open_video(path, None))
                start_timestamp = timestamp
            add_to_segment(record, image)

        with ExitStack() as segment:
            yield add_frame

    def close(self) -> None:
        """Wait until every file is written."""
        with defer_interrupt():
            self._executor.shutdown()
        while self._pending:
            self._pending.popleft().result()

    def _submit(self, path: Path, write: Callable[[], None]) -> None:
        def write_or_report() -> None:
            try:
                write()
            except WRITE_ERRORS as error:
                self._report_error(path, error)

        with defer_interrupt():
            self._pending.append(self._executor.submit(write_or_report))
            if len(self._pending) > _MAX_PENDING_DRAWINGS:
                self._pending.popleft().result()


def _get_timestamp(record: Record) -> float:
    return datetime.fromisoformat(record["time"]).timestamp()
