"""The files of one `fsdet predict` run: records, drawings and exported labels.

A directory holds one run. If it holds an earlier one, the new run is written to the subdirectory `incomplete_run`,
and replaces the earlier run only when it succeeds. A live run cannot be repeated, so it is neither staged nor
replaced: if either run is live, the earlier one moves to `earlier_runs`.
"""

import glob
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import count
from pathlib import Path

from PIL import Image

from fsdet_ext.datasets.media import images, video
from fsdet_ext.datasets.media.addresses import LiveAddress
from fsdet_ext.datasets.media.inputs import is_video
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import read_json
from fsdet_ext.outputs import OutputDirectory, open_output_directory
from fsdet_ext.outputs.interrupts import defer_interrupt
from fsdet_ext.visualization.counts import COUNTS_NAME, TOTALS_NAME, append_counts, encode_totals, is_counts_file
from fsdet_ext.visualization.drawing_writer import WRITE_ERRORS, AddFrame, DrawingWriter
from fsdet_ext.visualization.label_export import AddImage, check_labels_output, write_labels
from fsdet_ext.visualization.predictions import (
    CSV_NAME,
    JSON_NAME,
    Record,
    append_predictions,
    is_live_run,
    is_predictions_file,
)

LABELS_DIRECTORY = "labels"
STAGING_DIRECTORY = "incomplete_run"
_ARCHIVE_DIRECTORY = "earlier_runs"
_FRAME_INDEX_DIGITS = 6

Source = Path | LiveAddress


@dataclass(frozen=True)
class RunSettings:
    classes: Sequence[str]
    has_boxes: bool
    has_tracks: bool
    draw: bool
    label_format: str | None


class PredictionRun:
    """`directory` is where this run's files are. Nothing is written, moved or deleted before the first record."""

    def __init__(self, output: OutputDirectory, names: Mapping[Source, str], settings: RunSettings) -> None:
        self.record_counts: Counter[str] = Counter()  # by source
        self.failed_paths: list[Path] = []  # drawings and label images
        self.archive_directory: Path | None = None  # where the earlier run was moved
        self._output = output
        self._names = names
        self.settings = settings
        self._files = ExitStack()
        self._drawings = DrawingWriter(output, settings.classes, self._report_write_error)
        self._files.callback(self._drawings.close)
        self._appenders: list[Callable[[Record], None]] = []
        self._add_labels: AddImage | None = None
        self._is_live = any(isinstance(source, LiveAddress) for source in names)
        has_earlier_run = (output.path / JSON_NAME).exists()
        self._archives_earlier_run = has_earlier_run and (self._is_live or is_live_run(output.path))
        self._is_staged = has_earlier_run and not self._archives_earlier_run
        self.directory = output.path / STAGING_DIRECTORY if self._is_staged else output.path
        for directory in {output.path, self.directory}:
            self._claim_files(directory)

    @contextmanager
    def open_input(self, source: Source) -> Iterator[AddFrame]:
        """Yield a function that writes the record, labels and drawing of an image, page or frame of `source`.

        The record is on disk when it returns. The drawing is complete after `close`.
        """
        name = self._names[source]

        def add_frame(record: Record, image: Image.Image) -> None:
            with defer_interrupt():
                self._add_record(name, record, image)
                add_drawing(record, image)

        with ExitStack() as stack:
            add_drawing: AddFrame
            if not self.settings.draw:
                add_drawing = lambda record, image: None  # noqa: E731
            elif isinstance(source, LiveAddress):
                add_drawing = stack.enter_context(self._drawings.open_recording(self.directory, name))
            elif is_video(source):
                path = self.directory / (name + video.DRAWN_SUFFIX)
                add_drawing = stack.enter_context(self._drawings.open_video(path, video.Video(source).fps))
            else:
                add_drawing = partial(self._draw_image, name)
            yield add_frame

    def write_totals(self, totals_by_source: Mapping[str, Counter[str]]) -> None:
        self._output.write_bytes(self.directory / TOTALS_NAME, encode_totals(totals_by_source, self.settings.classes))

    def close(self) -> None:
        with defer_interrupt():
            self._files.close()

    def commit(self, has_read_errors: bool) -> None:
        """End a run that was not interrupted. It replaces the earlier run, unless that would lose a result."""
        self.close()
        if not self._is_staged or not self.record_counts or self.failed_paths:
            return
        if has_read_errors and not self._covers_earlier_run():
            return
        with defer_interrupt():
            self._replace_earlier_run()

    def _claim_files(self, directory: Path) -> None:
        record_names = [JSON_NAME, CSV_NAME]
        record_names += [COUNTS_NAME] if self.settings.has_boxes else []
        record_names += [TOTALS_NAME] if self.settings.has_tracks else []
        names = []
        patterns = []
        for source, name in self._names.items():
            if isinstance(source, LiveAddress) or not self.settings.draw:  # a recording takes only unused names
                continue
            names.append(name + (video.DRAWN_SUFFIX if is_video(source) else images.DRAWN_SUFFIX))
            if (directory / name).is_dir():  # may hold the drawings of a multi-page image
                patterns.append(f"{glob.escape(f'{name}/{Path(name).name}')}_*{images.DRAWN_SUFFIX}")
        prefix = "" if directory == self._output.path else f"{STAGING_DIRECTORY}/"
        # A directory with a drawing's name is not overwritten. Only that drawing fails, not the run.
        names = record_names + [name for name in names if not (directory / name).is_dir()]
        self._output.claim([prefix + name for name in names], [prefix + pattern for pattern in patterns])
        if self.settings.label_format:
            check_labels_output(directory / LABELS_DIRECTORY)

    def _draw_image(self, name: str, record: Record, image: Image.Image) -> None:
        relative_path = _get_frame_name(name, record) + images.DRAWN_SUFFIX
        path = self.directory / relative_path
        if os.path.isdir(self._output.path / relative_path):  # noqa: PTH112 (`Path` raises for a long name before 3.14)
            self._report_write_error(path, FsdetError("a directory has that name."))
        else:
            self._drawings.write_image(path, record, image)

    def _add_record(self, name: str, record: Record, image: Image.Image) -> None:
        if not self._appenders:
            self._open_files()
        for append_record in self._appenders:
            append_record(record)
        self.record_counts[record["image"]] += 1
        if self._add_labels:
            frame_name = _get_frame_name(name, record)
            try:
                self._add_labels(frame_name, image, record["detections"])
            except WRITE_ERRORS as error:
                self._report_write_error(self.directory / LABELS_DIRECTORY / "images" / f"{frame_name}.jpg", error)

    def _open_files(self) -> None:
        settings = self.settings
        if self._archives_earlier_run:
            self._archive_earlier_run()
        self._output.remove(path for path in self._output.list_recorded() if path.is_relative_to(self.directory))
        extra_columns = [*(["time"] if self._is_live else []), *(["track_id"] if settings.has_tracks else [])]
        writers = [append_predictions(self._output, self.directory, settings.has_boxes, extra_columns)]
        if settings.has_boxes:
            writers.append(append_counts(self._output, self.directory, settings.classes))
        self._appenders = [self._files.enter_context(writer) for writer in writers]
        if settings.label_format:
            labels = write_labels(self.directory / LABELS_DIRECTORY, settings.label_format, settings.classes)
            self._add_labels = self._files.enter_context(labels)

    def _archive_earlier_run(self) -> None:
        """The directory is named after the run's end. `predictions.json` moves last, so a kill leaves it marked."""
        root = self._output.path
        end_time = f"{datetime.fromtimestamp((root / JSON_NAME).stat().st_mtime):%Y-%m-%d_%H-%M-%S}"
        candidates = (root / _ARCHIVE_DIRECTORY / f"{end_time}{f'-{index}' if index else ''}" for index in count())
        self.archive_directory = next(candidate for candidate in candidates if not candidate.exists())
        paths = {*self._output.list_recorded(), root / CSV_NAME}
        paths |= set(filter(is_counts_file, (root / COUNTS_NAME, root / TOTALS_NAME)))
        self._output.archive([*sorted(paths - {root / JSON_NAME}), root / JSON_NAME], self.archive_directory)

    def _covers_earlier_run(self) -> bool:
        return Counter(record["image"] for record in read_json(self._output.path / JSON_NAME)) <= self.record_counts

    def _replace_earlier_run(self) -> None:
        """The old `predictions.json` goes first and the new one last, so that it never describes a mixed directory."""
        root = self._output.path
        recorded_paths = self._output.list_recorded()
        staged_paths = [path for path in recorded_paths if path.is_relative_to(self.directory)]
        staged_paths = [path for path in staged_paths if self._output.is_replaceable(path)]
        staged_paths.sort(key=lambda path: path.name == JSON_NAME)
        destinations = [root / path.relative_to(self.directory) for path in staged_paths]
        for destination in destinations:
            self._output.check_replaceable(destination)
        earlier_paths = [path for path in recorded_paths if not path.is_relative_to(self.directory)]
        self._output.remove([root / JSON_NAME])
        self._output.remove(earlier_paths)
        if self.settings.label_format:
            (self.directory / LABELS_DIRECTORY).rename(root / LABELS_DIRECTORY)
        for source, destination in zip(staged_paths, destinations, strict=True):
            self._output.move(source, destination)
        self.directory = root

    def _report_write_error(self, path: Path, error: Exception) -> None:
        self.failed_paths.append(path)
        print(f"fsdet: could not save {path}: {getattr(error, 'strerror', None) or error}", file=sys.stderr)


@contextmanager
def open_prediction_run(
    directory: Path, model_path: Path, names: Mapping[Source, str], settings: RunSettings
) -> Iterator[PredictionRun]:
    """Lock `directory` and check for conflicts. `names` maps each source to the name of its outputs."""
    is_stream = (directory / "state" / "state.json").exists()
    has_predictions = not is_stream and is_predictions_file(directory / JSON_NAME)

    def is_legacy_output(path: Path) -> bool:
        is_drawing = path.name.endswith((images.DRAWN_SUFFIX, video.DRAWN_SUFFIX))
        return has_predictions and (is_drawing or is_predictions_file(path) or is_counts_file(path))

    inputs = [path for path in (model_path, *names) if isinstance(path, Path)]
    with open_output_directory(directory, "predict", inputs, adopt=is_legacy_output) as output:
        run = PredictionRun(output, names, settings)
        try:
            yield run
        finally:
            run.close()


def _get_frame_name(name: str, record: Record) -> str:
    return f"{name}/{Path(name).name}_{record['frame']:0{_FRAME_INDEX_DIGITS}}" if "frame" in record else name
