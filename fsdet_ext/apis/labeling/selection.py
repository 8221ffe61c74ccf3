"""Chooses the images and video frames most worth labeling, with one pass of the model and bounded memory."""

from __future__ import annotations

import io
import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsdet_ext.apis.detection_predictor import DetectionPredictor
from fsdet_ext.apis.file_reading import FileEnd, Frame, read_files
from fsdet_ext.apis.labeling.copies import encode_copy
from fsdet_ext.apis.labeling.ranking import ImageSummary, compute_descriptor, rank_images, summarize_objects
from fsdet_ext.datasets.duplicates import THUMBNAIL_SIZE, ThumbnailSet, make_thumbnail
from fsdet_ext.datasets.media.inputs import count_frames, read_frames
from fsdet_ext.errors import FsdetError
from fsdet_ext.evaluation.thresholds import compute_confidences
from fsdet_ext.files import hash_content, hash_file
from fsdet_ext.structures.detections import Detection, format_detections
from fsdet_ext.visualization.progress import track_steps

if TYPE_CHECKING:
    from fsdet_ext.apis.predictor import Predictor
    from fsdet_ext.visualization.draw import Classification

log = logging.getLogger(__name__)

_MIN_RETAINED_COUNT = 500  # candidates that are carried from one chunk of the input to the next
_TILED_THUMBNAIL_SIZE = 256  # a tiled model's objects would vanish in the usual thumbnail


@dataclass(frozen=True)
class Candidate:
    path: Path
    frame_index: int | None  # None in a file with a single image
    thumbnail: NDArray[np.uint8]
    summary: ImageSummary
    result: list[Detection] | Classification  # a classifier's label is its top class, whatever the score


@dataclass
class Selection:
    """`candidates` are in descending order of value. The counts are of images and frames."""

    candidates: list[Candidate] = field(default_factory=list)
    image_count: int = 0
    known_count: int = 0  # the model has learned from them, or they are excluded
    duplicate_count: int = 0
    unreadable_paths: list[Path] = field(default_factory=list)


def select_images(
    model: Predictor[Any], paths: Sequence[Path], count: int, excluded_paths: Sequence[Path] = ()
) -> Selection:
    """Choose up to `count` images or frames of the files `paths` that differ from those of `excluded_paths`.

    The input is taken in chunks, and after each, only the best max(500, 2 * `count`) candidates are retained.
    """
    selector = _Selector(model, excluded_paths)
    selection = selector.selection
    frame_count = sum(map(count_frames, paths))
    retained_count = max(_MIN_RETAINED_COUNT, 2 * min(count, frame_count))
    events = read_files(paths, model.intensity, model.validate_image_size, model.get_prefetch_count())
    with closing(events), track_steps("Predicting", frame_count) as advance:

        def iterate_frames() -> Iterator[Frame]:
            for event in events:
                if isinstance(event, Frame):
                    selection.image_count += 1
                    yield event
                    advance()
                else:
                    _report_file_end(event, selection)

        frames = iterate_frames()
        is_exhausted = False
        while not is_exhausted:
            candidates = selector.predict_chunk(frames, retained_count)
            is_exhausted = len(candidates) < retained_count
            selector.retain_best(candidates, count if is_exhausted else max(count, retained_count))
    return selection


def _report_file_end(file_end: FileEnd, selection: Selection) -> None:
    if file_end.error:
        log.warning("skipped %s: %s", file_end.path, file_end.error)
        selection.unreadable_paths.append(file_end.path)
    elif file_end.lost_frame_count:
        log.warning("%s has %d corrupt or missing frames.", file_end.path, file_end.lost_frame_count)


class _Selector:
    def __init__(self, model: Predictor[Any], excluded_paths: Sequence[Path]) -> None:
        self.selection = Selection()
        self._model = model
        self._training_hashes = set(model.training_hashes)
        is_tiled = isinstance(model, DetectionPredictor) and bool(model.tile)
        self._thumbnail_size = _TILED_THUMBNAIL_SIZE if is_tiled else THUMBNAIL_SIZE

        stored = getattr(model, "stored", None)  # an ONNX file has neither label counts nor examples
        counts = stored.info["run"].get("counts", {}) if stored else {}
        self._label_counts = np.array([counts.get(name, 1) for name in model.classes], float)
        examples = stored.examples if stored and not is_tiled else ()  # tiles do not compare with whole images
        example_images = (Image.open(io.BytesIO(example.jpeg)).convert("RGB") for example in examples)
        excluded_images = (image for path in excluded_paths for _, image in read_frames(path, model.intensity))
        known = [self._describe_image(image) for images in (example_images, excluded_images) for image in images]
        self._known_descriptors = [descriptor for _, descriptor in known]
        self._known_thumbnails = ThumbnailSet(len(known))
        for thumbnail, _ in known:
            self._known_thumbnails.add(thumbnail)

    def predict_chunk(self, frames: Iterator[Frame], max_count: int) -> list[Candidate]:
        """Return the next `max_count` frames that are neither known nor duplicates of a candidate."""
        thumbnails = ThumbnailSet(len(self.selection.candidates) + max_count)
        for candidate in self.selection.candidates:
            thumbnails.add(candidate.thumbnail)
        pending: deque[tuple[Path, int | None, NDArray[np.uint8], NDArray[np.float32]]] = deque()

        def iterate_new_images() -> Iterator[Image.Image]:
            for frame in frames:
                image = cast(Image.Image, frame.image)
                thumbnail, descriptor = self._describe_image(image)
                if thumbnail in self._known_thumbnails or self._is_training_image(frame):
                    self.selection.known_count += 1
                elif thumbnail in thumbnails:
                    self.selection.duplicate_count += 1
                else:
                    thumbnails.add(thumbnail)
                    pending.append((frame.path, frame.index, thumbnail, descriptor))
                    yield image

        candidates = []
        for result, confidences, labels in self._predict_images(islice(iterate_new_images(), max_count)):
            path, frame_index, thumbnail, descriptor = pending.popleft()
            summary = summarize_objects(descriptor, confidences, labels, len(self._model.classes))
            candidates.append(Candidate(path, frame_index, thumbnail, summary, result))
        return candidates

    def retain_best(self, new_candidates: Sequence[Candidate], count: int) -> None:
        candidates = [*self.selection.candidates, *new_candidates]
        summaries = [candidate.summary for candidate in candidates]
        indices = rank_images(summaries, count, self._label_counts, self._known_descriptors)
        self.selection.candidates = [candidates[index] for index in indices]

    def _describe_image(self, image: Image.Image) -> tuple[NDArray[np.uint8], NDArray[np.float32]]:
        return make_thumbnail(image, self._thumbnail_size).round().astype(np.uint8), compute_descriptor(image)

    def _is_training_image(self, frame: Frame) -> bool:
        """The model may have learned from the file itself, or from the copy that an earlier selection made."""
        if not self._training_hashes:
            return False
        if frame.index is None and hash_file(frame.path) in self._training_hashes:
            return True
        _, content = encode_copy(frame.path, frame.index, cast(Image.Image, frame.image))
        return hash_content(content) in self._training_hashes

    def _predict_images(self, images: Iterable[Image.Image]) -> Iterator[tuple[Any, NDArray[Any], NDArray[Any]]]:
        """Yield each image's result, and the confidences and labels of its predicted objects."""
        model = self._model
        if isinstance(model, DetectionPredictor):
            thresholds = np.array(model.thresholds)
            for detections in model.detect_arrays(images):
                confidences = compute_confidences(detections.scores.astype(float), thresholds[detections.labels])
                yield format_detections(detections, model.classes, model.thresholds), confidences, detections.labels
        else:
            for result in model.predict_decoded(images, 0.0):
                if result["label"] is None:
                    raise FsdetError("The ONNX file hides the top class below its threshold. Export the model again.")
                # Below 0.5 the top class is more likely wrong than right, which is no less worth a label.
                yield result, np.array([max(result["score"], 0.5)]), np.array([model.classes.index(result["label"])])
