"""MCNN-LLS's loop (Chen et al., section 2.2), for any detector: detect, review, buffer, retrain, swap the weights."""

import copy
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import torch
from mmengine.config import Config
from mmengine.structures import InstanceData
from PIL import Image

from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.continual.directory import StreamDirectory, StreamState
from fsdet_ext.continual.live import LiveInput
from fsdet_ext.continual.replay import ReplayBuffer, ReplayFrame
from fsdet_ext.continual.reviewers.base import Reviewer
from fsdet_ext.continual.tracking import Tracker
from fsdet_ext.continual.updates import Updater, UpdateResult
from fsdet_ext.datasets.media.frame_source import Frame
from fsdet_ext.errors import FsdetError
from fsdet_ext.evaluation.boxes import FloatArray, copy_to_host
from fsdet_ext.files import hash_file
from fsdet_ext.structures.detections import format_detections

log = logging.getLogger(__name__)

_SAVE_INTERVAL_SECONDS = 10
_MIN_BOX_SIZE = 2  # pixels
_MAX_BUFFER_OVERFLOW = 1.25  # frames are evicted in groups, since each eviction lists the review directory
_DECIMALS = 3  # of stored boxes and trusts


@dataclass(frozen=True)
class _RunningUpdate:
    future: Future[UpdateResult]
    frames: list[ReplayFrame]


class StreamLoop:
    """`cfg` is configs/continual/stream.py with the trainer's block merged in. New versions are loaded into `model`.

    Without an `updater`, frames are detected, reviewed and buffered, and the model does not change.
    """

    def __init__(
        self,
        model: Detector,
        reviewer: Reviewer,
        updater: Updater | None,
        directory: StreamDirectory,
        state: StreamState,
        cfg: Config,
        live: LiveInput | None = None,
    ) -> None:
        self.model = model
        self.reviewer = reviewer
        self.updater = updater
        self.directory = directory
        self.state = state
        self.cfg = cfg
        self.live = live
        self.tracker = Tracker()
        self.buffer = ReplayBuffer(
            directory.path, model.classes, state.replay_frames, cfg.replay_pictures, cfg.half_life
        )
        self._running: _RunningUpdate | None = None
        self._worker = ThreadPoolExecutor(1, initializer=_set_current_device, initargs=(model.device,))
        self._stop = threading.Event()
        self._thread_count = torch.get_num_threads()
        self._last_reviewed_index = -cfg.spacing
        self._last_accepted_index = -cfg.spacing
        self._last_save_time = time.monotonic()
        self._publishing = self._worker.submit(directory.publish, copy.deepcopy(state))

    def run(self, frames: Iterable[Frame], skip_file: Callable[[str, FsdetError], None]) -> None:
        """`skip_file` is called with the key of a frame whose size the model rejects."""
        try:
            self._save_state()
            with closing(self._detect_frames(self._filter_frames(frames, skip_file))) as results:
                for frame, detections in results:
                    sequence_ended = self._review_frame(frame, detections)
                    self._schedule_updates(sequence_ended)
            is_interrupted = self.live is not None and self.live.is_interrupted  # the next run trains on its frames
            if not is_interrupted:
                self._finish_update()
            self._save_state()
            if self._count_pending_frames() and not is_interrupted:
                self._start_update()
                self._finish_update()
            self._publishing.result()
        finally:
            self._stop.set()
            self._worker.shutdown()
            torch.set_num_threads(self._thread_count)

    def _filter_frames(self, frames: Iterable[Frame], skip_file: Callable[[str, FsdetError], None]) -> Iterator[Frame]:
        for frame in frames:
            try:
                self.model.validate_image_size(frame.image.size)
            except FsdetError as error:
                if self.live:
                    raise
                skip_file(frame.key, error)
            else:
                yield frame

    def _detect_frames(self, frames: Iterator[Frame]) -> Generator[tuple[Frame, InstanceData]]:
        """Yield each frame with its detections by the version that is in use at that moment.

        Batching reads ahead. After a change of version, the frames that were read ahead are detected again, so the
        batch size does not decide which version sees a frame.
        """
        if self.live:  # reading ahead would add latency
            for frame in frames:
                (detections,) = self.model.detect_images([frame.image])
                yield frame, detections
            return
        read_ahead: deque[Frame] = deque()

        def read_images() -> Iterator[Image.Image]:
            yield from [frame.image for frame in read_ahead]
            for frame in frames:
                read_ahead.append(frame)
                yield frame.image

        version = None
        while version != self.state.version:
            version = self.state.version
            with closing(self.model.detect_images(read_images())) as results:
                for detections in results:
                    yield read_ahead.popleft(), detections
                    if version != self.state.version:
                        break

    def _review_frame(self, frame: Frame, detections: InstanceData) -> bool:
        """Record and review a frame. Return whether no sequence of frames with objects is in progress."""
        index = self.state.frame_count
        record = frame.to_record()
        record["detections"] = format_detections(detections, self.model.classes, self.model.thresholds)
        candidates = select_candidates(detections, self.reviewer.min_scores, self.cfg.most_reviewed)
        track_lengths = self.tracker.track_detections(frame.image, candidates)
        is_due = track_lengths is None or index - self._last_reviewed_index >= self.cfg.spacing
        if len(candidates) and is_due and not self._is_validation_image(frame):
            reviewed = self.reviewer.review(frame.image, candidates, track_lengths)
            bboxes = reviewed.bboxes.round(_DECIMALS)
            trusts = reviewed.scores.round(_DECIMALS)
            self.buffer.add_frame(
                index, frame.image, InstanceData(bboxes=bboxes, scores=trusts, labels=reviewed.labels)
            )
            self._last_reviewed_index = index
            if (trusts > 0).any():
                self._last_accepted_index = index
            record["review"] = np.column_stack([bboxes, trusts, reviewed.labels]).tolist()
        self.directory.append_record(record | {"version": self.state.version})
        self.state.frame_count += 1
        if self.live:
            self.live.write_record(record, frame.image)
        return track_lengths is None or index - self._last_accepted_index > self.cfg.spacing

    def _is_validation_image(self, frame: Frame) -> bool:
        if self.updater is None or self.live or frame.index:
            return False
        return hash_file(frame.path) in self.updater.validation_sources

    def _count_pending_frames(self) -> int:
        return sum(frame.is_pending for frame in self.buffer.frames.values())

    def _schedule_updates(self, sequence_ended: bool) -> None:
        if self._running and self._running.future.done():
            self._finish_update()
        min_pending_count = self.cfg.update_after * (1 if sequence_ended else 2)
        if not self._running and self._count_pending_frames() >= min_pending_count:
            self._start_update()
            if self.cfg.foreground:
                self._finish_update()
        if len(self.buffer.frames) > _MAX_BUFFER_OVERFLOW * self.buffer.capacity:
            self._save_state()
        elif time.monotonic() - self._last_save_time > _SAVE_INTERVAL_SECONDS:
            self._save_state(refresh=False)  # eviction must not depend on the clock

    def _start_update(self) -> None:
        updater = self.updater
        if updater is None:
            return
        self._save_state()
        frames = list(self.buffer.frames.values())
        new, old = self.buffer.get_records()
        if not (new or any(frame.is_pending and frame.is_corrected for frame in frames)):
            self._mark_trained(frames)
            return
        number = len(self.state.updates) + 1
        frame_count = self.state.frame_count
        thread_count = self._thread_count if self.cfg.foreground else max(1, self._thread_count // 2)

        def run_update() -> UpdateResult:
            torch.set_num_threads(thread_count)
            return updater.run_update(number, frame_count, new, old, self._raise_if_stopped)

        self._running = _RunningUpdate(self._worker.submit(run_update), frames)
        torch.set_num_threads(thread_count)

    def _raise_if_stopped(self) -> None:
        if self._stop.is_set():
            raise CancelledError

    def _finish_update(self) -> None:
        """Wait for the running update, if there is one, and put its weights in use if it was accepted."""
        if not self._running:
            return
        state = self.state
        result = self._running.future.result()
        self._mark_trained(self._running.frames)
        self._running = None
        torch.set_num_threads(self._thread_count)
        if result.weights is not None:
            self.model.model.load_state_dict(result.weights, strict=False)
            state.version = result.entry["update"]
            state.versions = [0, *[*state.versions[1:], state.version][-self.cfg.most_versions :]]
        state.updates.append(result.entry | {"version": state.version})
        self._save_state()
        self._publishing.result()
        self._publishing = self._worker.submit(self.directory.publish, copy.deepcopy(state))
        log.info("Update %d %s: %s", result.entry["update"], result.entry["outcome"], result.entry["reason"])

    def _mark_trained(self, frames: list[ReplayFrame]) -> None:
        for frame in frames:
            if self.buffer.frames.get(frame.index) == frame:  # neither evicted nor corrected since
                self.buffer.frames[frame.index] = replace(frame, is_trained=True)

    def _save_state(self, refresh: bool = True) -> None:
        if refresh:
            self.buffer.refresh()
        self.state.replay_frames = list(self.buffer.frames.values())
        self.directory.save_state(self.state)
        self._last_save_time = time.monotonic()
        self.buffer.delete_unused_files([frame.index for frame in self._running.frames] if self._running else ())


def _set_current_device(device: torch.device) -> None:
    """CUDA's current device is per thread, and a new thread starts at device 0."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def select_candidates(detections: InstanceData, min_scores: FloatArray, max_count: int) -> InstanceData:
    """Return up to `max_count` of the `detections`, which are sorted by descending score, as arrays in that order.

    They are chosen round-robin by class, so that a frequent class in a crowded image cannot displace a rare one.
    """
    (on_host,) = copy_to_host([detections])
    is_large_enough = (on_host.bboxes[:, 2:] - on_host.bboxes[:, :2]).min(1) >= _MIN_BOX_SIZE
    indices = np.flatnonzero((on_host.scores >= min_scores[on_host.labels]) & is_large_enough)
    labels = on_host.labels[indices]
    ranks_in_class = (labels[:, None] == np.arange(len(min_scores))).cumsum(0)[np.arange(len(labels)), labels]
    selected = np.sort(indices[ranks_in_class.argsort(kind="stable")[:max_count]])
    return InstanceData(**{name: values[selected] for name, values in on_host.items()})
