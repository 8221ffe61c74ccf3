"""The loop of `fsdet predict`: runs a model on files or on a live source, and passes each record to the run's files."""

import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from PIL import Image

from fsdet_ext.apis.file_reading import FileEnd, Frame
from fsdet_ext.apis.predictor import Predictor
from fsdet_ext.apis.tracking import ObjectTracker
from fsdet_ext.datasets.media.addresses import LiveAddress
from fsdet_ext.datasets.media.inputs import count_frames, get_natural_key
from fsdet_ext.datasets.media.live import LiveSource
from fsdet_ext.errors import FsdetError
from fsdet_ext.outputs.interrupts import defer_interrupt
from fsdet_ext.visualization.drawing_writer import AddFrame
from fsdet_ext.visualization.prediction_run import PredictionRun
from fsdet_ext.visualization.progress import track_steps

type _Prediction = tuple[Frame | FileEnd, Any]


class PredictionWriter:
    """`label_counts` counts detections, or a classifier's results with None for the unknown class.

    With tracking, `totals_by_source` counts the objects of each video, live source, or directory of still images.
    """

    def __init__(
        self, model: Predictor[Any], run: PredictionRun, score_threshold: float | None, max_frames: int | None
    ) -> None:
        self.model = model
        self.run = run
        self.score_threshold = score_threshold
        self.max_frames = max_frames
        self.label_counts: Counter[str | None] = Counter()
        self.totals_by_source: dict[str, Counter[str]] = {}
        self.unreadable_file_count = 0
        self.lost_frame_count = 0
        self.live_source: LiveSource | None = None
        self._trackers: dict[str, ObjectTracker] = {}
        if run.settings.has_tracks:
            ObjectTracker()  # a missing package is an error now, and the import delays no frame

    def write_files(self, paths: Sequence[Path]) -> None:
        settings = self.run.settings
        if settings.has_tracks:
            paths = sorted(paths, key=get_natural_key)
        frame_count = sum(map(count_frames, paths))
        keep_images = settings.draw or bool(settings.label_format)
        with (
            track_steps("Predicting", min(frame_count, self.max_frames or frame_count)) as advance,
            closing(self.model.predict_files(paths, self.score_threshold, keep_images)) as predictions,
        ):
            for path, group in groupby(self._limit_frames(predictions), lambda prediction: prediction[0].path):
                self._write_file(path, group, advance)

    def write_live_source(self, address: LiveAddress, reconnect_timeout: float) -> None:
        """Ctrl-C after the first record is the normal end."""
        self.live_source = LiveSource(address, self.model.intensity, reconnect_timeout)
        try:
            with (
                track_steps("Frames:", None) as advance,
                closing(self.live_source.read_frames(self.max_frames)) as frames,
                self.run.open_input(address) as add_frame,
            ):
                for frame in frames:  # one at a time: reading ahead or batching would add latency
                    self.model.validate_image_size(frame.image.size)
                    (result,) = self.model.predict_decoded([frame.image], self.score_threshold)
                    record = {"image": address.name, "frame": frame.index, "time": frame.format_time()}
                    self._write_result(add_frame, record, result, frame.image, address.name)
                    advance()
        except KeyboardInterrupt:
            if not self.run.record_counts:
                raise

    def _limit_frames(self, predictions: Iterable[_Prediction]) -> Iterator[_Prediction]:
        frame_count = 0
        for prediction in predictions:
            yield prediction
            frame_count += isinstance(prediction[0], Frame)
            if frame_count == self.max_frames:
                return

    def _write_file(self, path: Path, predictions: Iterable[_Prediction], advance: Callable[[], None]) -> None:
        """Write a record for each image, page or frame of `path`. An unreadable file is reported and counted."""
        try:
            with self.run.open_input(path) as add_frame:
                for event, result in predictions:
                    if isinstance(event, FileEnd):
                        self._report_file_end(event)
                        break  # closes the file's outputs before the next file is predicted
                    is_still = event.index is None
                    record = {"image": str(path)} | ({} if is_still else {"frame": event.index})
                    image = cast(Image.Image, event.image)  # None only if nothing is drawn or exported
                    self._write_result(add_frame, record, result, image, str(path.parent if is_still else path))
                    advance()
        except FsdetError as error:
            print(f"fsdet: skipped {path}: {error}", file=sys.stderr)
            self.unreadable_file_count += 1

    def _write_result(
        self, add_frame: AddFrame, record: dict[str, Any], result: Any, image: Image.Image, source_name: str
    ) -> None:
        with defer_interrupt():  # the counts must agree with the records
            tracker = self._get_tracker(source_name)
            if tracker:
                result = tracker.track_detections(result)
            add_frame(record | ({"detections": result} if isinstance(result, list) else result), image)
            self.label_counts.update(item["label"] for item in (result if isinstance(result, list) else [result]))
            if tracker and tracker.totals != self.totals_by_source.get(source_name):
                self.totals_by_source[source_name] = tracker.totals.copy()
                self.run.write_totals(self.totals_by_source)

    def _get_tracker(self, source_name: str) -> ObjectTracker | None:
        if self.run.settings.has_tracks and source_name not in self._trackers:
            self._trackers[source_name] = ObjectTracker()
        return self._trackers.get(source_name)

    def _report_file_end(self, file_end: FileEnd) -> None:
        if file_end.error:
            raise file_end.error
        if file_end.lost_frame_count:
            print(f"fsdet: {file_end.path} has {file_end.lost_frame_count} corrupt or missing frames.", file=sys.stderr)
            self.lost_frame_count += file_end.lost_frame_count
