"""The bounded queue in front of the model, and the thread that runs the queued images in batches."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, field
from io import BytesIO
from pathlib import Path
from typing import Any

from PIL import Image

from fsdet_ext.apis.predictor import Predictor
from fsdet_ext.batching import MAX_BUFFERED_PIXELS
from fsdet_ext.datasets.media.decoding import open_image
from fsdet_ext.datasets.media.images import decode_rgb
from fsdet_ext.errors import FsdetError
from fsdet_ext.outputs.manifest import compute_checksum

_IMAGE_NAME = "The image"  # in error messages
_DIGEST_LENGTH = 8  # hexadecimal digits


class QueueFullError(Exception):
    """The queue holds its maximum number of requests."""


@dataclass(frozen=True)
class ServedModel:
    predictor: Predictor[Any]
    version: str  # identifies the weights


@dataclass(frozen=True)
class Prediction:
    result: Any  # what `Predictor.predict` returns
    image_size: tuple[int, int]  # (width, height) of the upright image
    model_version: str


@dataclass(frozen=True)
class _Job:
    image: Image.Image
    predictor: Predictor[Any]
    score_threshold: float | None
    future: Future[Any] = field(default_factory=Future)


class InferenceQueue:
    """Runs the images of concurrent requests through one model. A batch never waits for further requests.

    Any thread may assign `model`; a request finishes on the model with which it began. The other members belong to
    the event loop.

    Args:
        max_request_count: The number of requests that may be uploading, waiting or running at once.
        score_threshold: For requests that give none. With None, the model's thresholds apply.
    """

    def __init__(self, model: ServedModel, max_request_count: int, score_threshold: float | None = None) -> None:
        self.model = model
        self.max_request_count = max_request_count
        self.score_threshold = score_threshold
        self.request_count = 0
        self._pixel_count = 0  # of the decoded images
        self._pixels_released = asyncio.Event()
        self._pixel_lock = asyncio.Lock()  # first in, first out, so that small images cannot starve a large one
        self._jobs: deque[_Job] = deque()
        self._jobs_changed = threading.Condition()
        self._is_stopped = False

    @contextmanager
    def run_model_thread(self) -> Iterator[None]:
        thread = threading.Thread(target=self._process_jobs, name="fsdet-inference")
        thread.start()
        try:
            yield
        finally:
            with self._jobs_changed:
                self._is_stopped = True
                self._jobs_changed.notify()
            thread.join()

    @contextmanager
    def admit_request(self) -> Iterator[None]:
        """Count a request while the block runs, or raise QueueFullError."""
        if self.request_count >= self.max_request_count:
            raise QueueFullError(f"The queue is full ({self.max_request_count} requests). Retry later.")
        self.request_count += 1
        try:
            yield
        finally:
            self.request_count -= 1

    async def predict(self, content: bytes, score_threshold: float | None = None) -> Prediction:
        """Decode an image file's `content` and run the model. Raise FsdetError if the model cannot take the image."""
        model = self.model
        predictor = model.predictor
        width, height = await asyncio.to_thread(_validate_header, content, predictor)
        async with self._reserve_pixels(width * height):
            image = await asyncio.to_thread(_decode_image, content, predictor)
            job = _Job(image, predictor, self.score_threshold if score_threshold is None else score_threshold)
            with self._jobs_changed:
                self._jobs.append(job)
                self._jobs_changed.notify()
            try:
                return Prediction(await asyncio.wrap_future(job.future), image.size, model.version)
            except asyncio.CancelledError:
                with self._jobs_changed:  # releases the image now, together with its reservation
                    self._jobs = deque(queued for queued in self._jobs if queued is not job)
                raise

    @asynccontextmanager
    async def _reserve_pixels(self, pixel_count: int) -> AsyncIterator[None]:
        """A small file can decode to a large image, so the request count alone does not bound the memory."""
        async with self._pixel_lock:
            while self._pixel_count and self._pixel_count + pixel_count > MAX_BUFFERED_PIXELS:
                self._pixels_released.clear()
                await self._pixels_released.wait()
            self._pixel_count += pixel_count
        try:
            yield
        finally:
            self._pixel_count -= pixel_count
            self._pixels_released.set()

    def _process_jobs(self) -> None:
        while True:
            with self._jobs_changed:
                self._jobs_changed.wait_for(lambda: self._jobs or self._is_stopped)
                if self._is_stopped:
                    return
                job = self._jobs.popleft()
            if job.future.set_running_or_notify_cancel():
                _run_jobs(job, self._take_jobs(job.predictor, job.score_threshold))

    def _take_jobs(self, predictor: Predictor[Any], score_threshold: float | None) -> Iterator[_Job]:
        """Yield the leading jobs that have these settings, also those that arrive meanwhile, without waiting."""
        while True:
            with self._jobs_changed:
                if self._is_stopped or not self._jobs:
                    return
                if self._jobs[0].predictor is not predictor or self._jobs[0].score_threshold != score_threshold:
                    return
                job = self._jobs.popleft()
            if job.future.set_running_or_notify_cancel():
                yield job


def digest_model_file(path: Path) -> str:
    return compute_checksum(path)[:_DIGEST_LENGTH]


def _run_jobs(first_job: _Job, further_jobs: Iterable[_Job] = ()) -> None:
    """Stream jobs with the same settings through the predictor, which batches and prefetches as it does offline."""
    running_jobs = deque([first_job])

    def iterate_images() -> Iterator[Image.Image]:
        yield first_job.image
        for job in further_jobs:
            running_jobs.append(job)
            yield job.image

    try:
        with closing(first_job.predictor.predict_decoded(iterate_images(), first_job.score_threshold)) as results:
            for result in results:
                running_jobs.popleft().future.set_result(result)
    except Exception as error:
        if len(running_jobs) == 1:
            running_jobs[0].future.set_exception(error)
            return
        for job in running_jobs:  # one at a time, so that only the request that caused the error fails
            _run_jobs(job)


def _validate_header(content: bytes, predictor: Predictor[Any]) -> tuple[int, int]:
    with open_image(BytesIO(content), _IMAGE_NAME) as decoder:
        size = decoder.get_upright_size()
        page_count = len(decoder.list_pages())
    if page_count > 1:
        raise FsdetError(f"{_IMAGE_NAME} has {page_count} pages or frames. Send each in a separate request.")
    predictor.validate_image_size(size)
    return size


def _decode_image(content: bytes, predictor: Predictor[Any]) -> Image.Image:
    with open_image(BytesIO(content), _IMAGE_NAME) as decoder:
        return decode_rgb(decoder, intensity=predictor.intensity)
