"""The base class of what `fsdet_ext.load` and `fsdet_ext.fit` return. It does not need PyTorch."""

import logging
from collections import deque
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import islice
from numbers import Integral, Real
from pathlib import Path
from typing import Any, ClassVar, cast

from PIL import Image

from fsdet_ext.apis.file_reading import FileEnd, Frame, read_files
from fsdet_ext.apis.image_references import FileReference, ImageReference, MemoryReference
from fsdet_ext.apis.loading import PathArgument
from fsdet_ext.apis.results import build_result
from fsdet_ext.apis.sources import Source, count_pixels, decode_sources, is_batch, is_frame_source
from fsdet_ext.batching import map_batches
from fsdet_ext.datasets.media.addresses import LiveAddress, parse_source
from fsdet_ext.datasets.media.images import read_image
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import hash_file
from fsdet_ext.structures.metadata import TaskName

log = logging.getLogger(__name__)

type FrameSourceArgument = PathArgument | int

_PREFETCHED_BATCHES = 2


class Predictor[Result]:
    """A loaded model. `Result` is an image's result as plain JSON data.

    `classes` are its class names, `score_threshold` is its default threshold, and `intensity` maps high-bit-depth
    images to 8 bits (None if it was fitted on 8-bit images). `batch_size` is the number of images or tiles per forward
    pass; you may set it.
    """

    task: ClassVar[TaskName]
    source: Path  # identifies the model in messages
    classes: list[str]
    score_threshold: float
    intensity: IntensityMapping | None
    batch_size: int
    precision: str
    training_hashes: Collection[str] = ()  # of the image files

    def _predict_batch(self, images: Sequence[Image.Image], score_threshold: float | None) -> list[Result]:
        """Return the results of up to `batch_size` images.

        A subclass implements either this method or `predict_decoded`.
        """
        raise NotImplementedError

    def predict_decoded(self, images: Iterable[Image.Image], score_threshold: float | None) -> Generator[Result]:
        """Yield the result of each upright 8-bit RGB image, in order. `images` is read ahead of the results."""
        predict_batch = partial(self._predict_batch, score_threshold=score_threshold)
        return map_batches(predict_batch, images, self.batch_size, count_pixels)

    def validate_image_size(self, size: tuple[int, int]) -> None:
        """Raise FsdetError if the model cannot process an image of this (width, height)."""

    def get_prefetch_count(self, items: Iterable[object] = ()) -> int:
        """Return the number of `items` that worker threads prepare ahead of the model. A single item needs none."""
        is_single = isinstance(items, Sized) and len(items) == 1
        return 0 if is_single else _PREFETCHED_BATCHES * self.batch_size

    def predict(self, images: Source | Iterable[Source] | int, score_threshold: float | None = None) -> Any:
        """Return an image's `DetectionResult` or `ClassificationResult`.

        An image is a path, encoded bytes, a binary file object, a PIL image, or a gray or RGB array or tensor.
        An iterable or a four-dimensional batch gives a list of results. A video, a camera index or a stream's URL
        gives a generator of the results of `predict_frames`.
        """
        validate_score_threshold(score_threshold)
        if is_frame_source(images):
            return (result for _, result in self.predict_frames(cast(FrameSourceArgument, images), score_threshold))
        if is_batch(images):
            return self._predict_sources(cast(Iterable[Source], images), score_threshold)
        return self._predict_sources([images], score_threshold)[0]

    def _predict_sources(self, sources: Iterable[object], score_threshold: float | None) -> list[Any]:
        references: deque[ImageReference] = deque()

        def iterate_images(decoded: Iterable[tuple[Image.Image, Path | None]]) -> Iterator[Image.Image]:
            for image, path in decoded:
                references.append(
                    FileReference(path, self.intensity) if path else MemoryReference(image, self.intensity)
                )
                yield image

        prefetch_count = self.get_prefetch_count(sources)
        with closing(decode_sources(sources, self.intensity, prefetch_count)) as decoded:
            images = iterate_images(decoded) if prefetch_count else list(iterate_images(decoded))  # keeps its length
            contents = self.predict_decoded(images, score_threshold)
            return [build_result(content, self.classes, references.popleft()) for content in contents]

    def predict_frames(
        self, path: FrameSourceArgument, score_threshold: float | None = None, max_frames: int | None = None
    ) -> Generator[tuple[int, Any]]:
        """Yield (frame index, result) for a video, the pages of an image, a camera index or a stream's URL.

        A file's lost frames are logged. A live source gives its newest frame at each step, so the indices skip the
        dropped ones; closing the generator disconnects it.
        """
        validate_score_threshold(score_threshold)
        _validate_count("max_frames", max_frames)
        source = parse_source(path)
        if not isinstance(source, Path):
            frames = self._predict_live(source, score_threshold)
        elif source.exists():
            frames = self._predict_file(source, score_threshold)
        else:
            raise FsdetError(f"{source} does not exist.")

        def build_results() -> Generator[tuple[int, Any]]:
            with closing(frames):
                for index, image, content in islice(frames, max_frames):
                    yield index, build_result(content, self.classes, MemoryReference(image, self.intensity), index)

        return build_results()

    def _predict_live(
        self, address: LiveAddress, score_threshold: float | None
    ) -> Generator[tuple[int, Image.Image, Result]]:
        """Nothing is read ahead or batched, since that would add latency."""
        from fsdet_ext.datasets.media.live import LiveSource

        with closing(LiveSource(address, self.intensity).read_frames()) as frames:
            for frame in frames:
                (content,) = self.predict_decoded([frame.image], score_threshold)
                yield frame.index, frame.image, content

    def _predict_file(self, path: Path, score_threshold: float | None) -> Generator[tuple[int, Image.Image, Result]]:
        with closing(self.predict_files([path], score_threshold, keep_images=True)) as predictions:
            for event, content in predictions:
                if isinstance(event, Frame):
                    yield event.index or 0, cast(Image.Image, event.image), cast(Result, content)
                elif event.error:
                    raise event.error
                elif event.lost_frame_count:
                    log.warning("%s: %d frames are corrupt or missing", path, event.lost_frame_count)

    def predict_files(
        self, paths: Sequence[Path], score_threshold: float | None, keep_images: bool
    ) -> Generator[tuple[Frame, Result] | tuple[FileEnd, None]]:
        """Yield each frame of each file with its result, and then the file's `FileEnd`. Batches span files.

        Without `keep_images`, a frame's `image` is None, and its memory is released as early as possible.
        """
        pending_events: deque[Frame | FileEnd] = deque()

        def iterate_images(events: Iterable[Frame | FileEnd]) -> Iterator[Image.Image]:
            for event in events:
                if isinstance(event, Frame) and event.image:
                    pending_events.append(event if keep_images else replace(event, image=None))
                    yield event.image
                else:
                    pending_events.append(event)

        def pop_file_ends() -> Iterator[tuple[FileEnd, None]]:
            while pending_events and isinstance(pending_events[0], FileEnd):
                yield cast(FileEnd, pending_events.popleft()), None

        with (
            closing(read_files(paths, self.intensity, self.validate_image_size, self.get_prefetch_count())) as events,
            closing(self.predict_decoded(iterate_images(events), score_threshold)) as results,
        ):
            for result in results:
                yield from pop_file_ends()
                yield cast(Frame, pending_events.popleft()), result
                yield from pop_file_ends()
            yield from pop_file_ends()

    def read_image(self, path: Path, label_size: tuple[int, int] | None = None) -> Image.Image:
        """Return the image as the model takes it: upright 8-bit RGB, under the model's intensity mapping."""
        return read_image(path, label_size, self.intensity)

    def get_warnings(self, paths: Iterable[Path]) -> list[str]:
        """Return the warnings for an evaluation on `paths`."""
        training_hashes = set(self.training_hashes)
        seen_count = sum(hash_file(path) in training_hashes for path in paths) if training_hashes else 0
        if not seen_count:
            return []
        return [f"The model learned from {seen_count} of these images, so these scores are optimistic."]

    def evaluate(
        self,
        data: PathArgument,
        images: PathArgument | None = None,
        negatives: PathArgument | None = None,
        score_threshold: float | None = None,
        output: PathArgument | None = None,
    ) -> dict[str, Any]:
        """Evaluate the model as `fsdet eval` does, and return the content of `metrics.json`.

        With `output`, a directory or NAME.html, the report and the metrics are also written there.
        """
        from fsdet_ext.apis.evaluation import evaluate

        return evaluate(self, data, images, negatives, score_threshold, output)

    def build_metrics(self, scores: dict[str, Any]) -> dict[str, Any]:
        """Return the content of `metrics.json`: `scores`, and the records of the model and the environment."""
        raise NotImplementedError

    def add(self, *args: Any, **kwargs: Any) -> "Predictor[Result]":
        raise self._build_exported_error("add")

    def export(self, *args: Any, **kwargs: Any) -> Path:
        raise self._build_exported_error("export")

    def save(self, *args: Any, **kwargs: Any) -> None:
        raise self._build_exported_error("save")

    def _build_exported_error(self, method_name: str) -> FsdetError:
        return FsdetError(f"{self.source} is an exported model. `{method_name}` needs its .safetensors file.")


def validate_batch_size(value: object) -> None:
    _validate_count("batch_size", value)


def _validate_count(name: str, value: object) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 1):
        raise FsdetError(f"{name} must be a positive integer, not {value!r}.")


def validate_score_threshold(value: object) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1):
        raise FsdetError(f"score_threshold must be a number from 0 to 1, not {value!r}.")
