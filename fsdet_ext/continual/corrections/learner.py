"""The server's background thread: it fetches images, starts updates, and puts each published version in use."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from fsdet_ext.apis.torch_predictor import TorchPredictor
from fsdet_ext.continual.corrections.process import start_update
from fsdet_ext.continual.corrections.update import UpdateSettings, digest_update
from fsdet_ext.continual.corrections.versions import VersionDirectory, get_version
from fsdet_ext.deploy.server.inference import InferenceQueue, ServedModel, digest_model_file
from fsdet_ext.deploy.server.label_studio.client import LabelStudioClient
from fsdet_ext.deploy.server.label_studio.collector import CorrectionCollector
from fsdet_ext.deploy.server.label_studio.messages import WebhookEvent
from fsdet_ext.deploy.server.label_studio.store import CorrectionStore
from fsdet_ext.errors import FsdetError

log = logging.getLogger(__name__)

_POLL_INTERVAL = 0.5  # seconds
_RETRY_INTERVAL = 60  # seconds, after Label Studio could not be reached


class BackgroundLearner:
    """Runs one update at a time. Corrections that arrive during an update go into the next.

    The directory must be claimed. The constructor replaces the queue's model with the published version.
    """

    def __init__(
        self,
        settings: UpdateSettings,
        queue: InferenceQueue,
        client: LabelStudioClient,
        load_model: Callable[[Path], TorchPredictor[Any]],
    ) -> None:
        self._settings = settings
        self._queue = queue
        self._load_model = load_model
        self._directory = VersionDirectory(settings.directory)
        predictor = queue.model.predictor
        store = CorrectionStore(self._directory.corrections_path)
        self._collector = CorrectionCollector(store, client, predictor.task, predictor.classes)
        self._process: BaseProcess | None = None
        self._file_identity: tuple[int, int] | None = None
        self._model_digest = ""
        self._attempted_inputs = ""  # the digest of the last update that this run started
        self._retry_time = math.inf
        self._request_count = 1  # of checks for an update; the first resumes an interrupted one
        self._handled_request_count = 0
        self._is_stopped = False
        self._wake_up = threading.Event()
        self._reload_model()

    @property
    def is_updating(self) -> bool:
        return self._handled_request_count != self._request_count or self._process is not None

    def register_project(self, project_id: int) -> None:
        if self._collector.request_sync(project_id):
            self._request_update()

    def record_event(self, event: WebhookEvent) -> None:
        if event.action == "START_TRAINING" and event.project:
            self._collector.request_sync(event.project.id, force=True)
            self._attempted_inputs = ""  # a failed update is repeated
        else:
            self._collector.record_event(event)
        self._request_update()

    @contextmanager
    def run_thread(self) -> Iterator[None]:
        """An update that is running when the block ends is killed, and repeated by the next run."""
        thread = threading.Thread(target=self._run_loop, name="fsdet-learner")
        thread.start()
        try:
            yield
        finally:
            self._is_stopped = True
            self._collector.stop()
            self._wake_up.set()
            thread.join()
            if self._process:
                self._process.kill()
                self._process.join()

    def _request_update(self) -> None:
        self._request_count += 1
        self._wake_up.set()

    def _run_loop(self) -> None:
        while not self._is_stopped:
            self._wake_up.clear()
            try:
                self._advance()
            except Exception as error:  # the server keeps predicting, and keeps storing corrections
                log.error("Updates: %s", error, exc_info=not isinstance(error, FsdetError | OSError))
                self._retry_time = time.monotonic() + _RETRY_INTERVAL
            self._wake_up.wait(_POLL_INTERVAL)

    def _advance(self) -> None:
        exit_code = self._process.exitcode if self._process else None
        self._reload_model()  # before `is_updating` ends
        if exit_code is not None:
            self._process = None
        if exit_code:
            log.error(
                "The update failed with exit code %d. The next annotation or Start Training repeats it", exit_code
            )
        request_count = self._request_count
        is_due = request_count != self._handled_request_count or time.monotonic() >= self._retry_time
        if is_due and self._process is None:
            try:
                self._start_update_if_needed()
            finally:
                self._handled_request_count = request_count

    def _start_update_if_needed(self) -> None:
        collector = self._collector
        collector.sync_projects()
        corrections, missing_count = collector.fetch_images()
        is_complete = not missing_count and not collector.unsynced_project_ids
        self._retry_time = math.inf if is_complete else time.monotonic() + _RETRY_INTERVAL
        inputs = digest_update(self._settings, corrections)
        if self._is_stopped or inputs == self._attempted_inputs:
            return
        state = self._directory.read_state()
        finished = [entry for entry in state.updates if "inputs" in entry and entry["outcome"] != "failed"]
        is_finished = bool(finished) and finished[-1]["inputs"] == inputs  # so a restart does not undo a rollback
        has_work = bool(corrections) or (state.version and not missing_count)
        self._attempted_inputs = inputs
        if has_work and not is_finished:
            self._process = start_update(self._settings, corrections, collector.store.images_directory)

    def _reload_model(self) -> None:
        """Follow the published model, which an update or `fsdet rollback` replaces."""
        path = self._directory.model_path
        if not path.exists():
            return  # the next update publishes it again
        status = path.stat()
        if (status.st_ino, status.st_mtime_ns) == self._file_identity:
            return
        self._file_identity = status.st_ino, status.st_mtime_ns
        digest = digest_model_file(path)
        if digest != self._model_digest:
            predictor = self._load_model(path)
            self._queue.model = ServedModel(predictor, f"{get_version(predictor.stored)}-{digest}")
            self._model_digest = digest
            log.info("Version %s is in use", self._queue.model.version)
