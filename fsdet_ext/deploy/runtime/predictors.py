"""Exported detectors and classifiers, with the interface of the PyTorch ones."""

import logging
import platform
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsdet_ext.apis.detection_predictor import DetectionPredictor, LabeledImage
from fsdet_ext.apis.predictor import Predictor, validate_batch_size
from fsdet_ext.apis.sources import count_pixels
from fsdet_ext.batching import map_ahead, map_batches
from fsdet_ext.compat.onnx_runtime import onnxruntime
from fsdet_ext.deploy.runtime.session import OnnxSession
from fsdet_ext.errors import FsdetError
from fsdet_ext.outputs.legacy import METRICS_FORMAT
from fsdet_ext.structures.class_exclusion import build_exclusion_array
from fsdet_ext.structures.detections import Detection, DetectionArrays
from fsdet_ext.structures.metadata import METRICS_VERSION
from fsdet_ext.structures.tiled_inference import detect_in_windows
from fsdet_ext.version import __version__
from fsdet_ext.visualization.draw import Classification

log = logging.getLogger(__name__)

_ACCELERATOR_BATCH_SIZE = 16
_UNKNOWN_LABEL = -1


class OnnxPredictor[Result](Predictor[Result]):
    """`device` names the execution provider. `batch_size` has an effect only on a graph with a batch axis."""

    def __init__(self, session: OnnxSession, batch_size: int | None = None) -> None:
        validate_batch_size(batch_size)
        self.session = session
        self.source = session.path.absolute()
        self.device = session.device
        self.classes = session.metadata.classes
        self.score_threshold = session.metadata.score_threshold
        self.intensity = session.metadata.intensity
        self.precision = session.metadata.precision
        self.training_hashes = session.metadata.training_hashes
        default_batch_size = session.fixed_batch_size or (1 if self.device == "cpu" else _ACCELERATOR_BATCH_SIZE)
        self.batch_size = (batch_size or default_batch_size) if session.is_batched else 1
        self._has_warned_of_thresholds = False

    def build_metrics(self, scores: dict[str, Any]) -> dict[str, Any]:
        versions = {
            "fsdet_ext": __version__,
            "python": platform.python_version(),
            "onnxruntime": onnxruntime.__version__,
        }
        return {
            "format": METRICS_FORMAT,
            "format_version": METRICS_VERSION,
            **scores,
            "training": {},
            "weights_sha256": sha256(self.source.read_bytes()).hexdigest(),
            "environment": {"device": self.device, "precision": self.precision, "versions": versions},
        }

    def _convert_image(self, image: Image.Image) -> NDArray[Any]:
        """The graph of a model with an intensity mapping takes raw samples, which it maps back to these levels."""
        levels = np.asarray(image)
        return self.intensity.invert(levels) if self.intensity else levels

    def _warn_of_embedded_thresholds(self, score_threshold: float | None) -> None:
        if score_threshold is not None and not self.session.has_candidates and not self._has_warned_of_thresholds:
            self._has_warned_of_thresholds = True
            log.warning("%s applies its own thresholds, so a lower score threshold has no effect.", self.source)

    def _require_candidates(self) -> None:
        if not self.session.has_candidates:
            raise FsdetError(
                f"{self.source} has no scores below its thresholds, which this operation needs. "
                "Export the model again with this release, or use its .safetensors file."
            )


class OnnxDetector(DetectionPredictor, OnnxPredictor[list[Detection]]):
    def __init__(self, session: OnnxSession, batch_size: int | None = None) -> None:
        super().__init__(session, batch_size)
        metadata = session.metadata
        self.tile = metadata.tile
        self.thresholds = metadata.class_thresholds or [self.score_threshold] * len(self.classes)
        if metadata.overlapping_classes is not None:
            self.exclusion_matrix = build_exclusion_array(
                self.classes, metadata.overlapping_classes, metadata.class_groups
            )

    def predict_decoded(
        self, images: Iterable[Image.Image], score_threshold: float | None
    ) -> Generator[list[Detection]]:
        self._warn_of_embedded_thresholds(score_threshold)
        return super().predict_decoded(images, score_threshold)

    def detect_arrays(
        self, images: Iterable[Image.Image | Path | LabeledImage], exclusive: bool = True
    ) -> Generator[DetectionArrays]:
        self._require_candidates()
        return super().detect_arrays(images, exclusive)

    def _detect_windows(self, images: Iterable[Image.Image], max_pending: int) -> Generator[DetectionArrays]:
        def detect_batch(batch: list[NDArray[Any]]) -> list[DetectionArrays]:
            return [self._read_detections(*outputs) for outputs in self.session.run(batch)]

        return detect_in_windows(
            images,
            self.tile,
            self._convert_image,
            lambda array: array.shape,
            detect_batch,
            self.batch_size,
            max_pending,
        )

    def _read_detections(self, boxes: NDArray[Any], scores: NDArray[Any], labels: NDArray[Any]) -> DetectionArrays:
        count = scores.size
        if (boxes.shape, scores.shape, labels.shape) != ((count, 4), (count,), (count,)) or labels.dtype.kind == "f":
            raise self.session.build_corruption_error("it must return 4 coordinates, a score and a label per detection")
        detections = DetectionArrays(boxes.astype(np.float32), scores.astype(np.float32), labels.astype(np.int64))
        detections = detections[~(detections.scores <= 0)]  # removes the padding, and keeps NaN
        if not (np.isfinite(detections.bboxes).all() and np.isfinite(detections.scores).all()):
            raise FsdetError(f"{self.source} returned a box or a score that is not finite. Export it in fp32.")
        if ((detections.labels < 0) | (detections.labels >= len(self.classes))).any():
            raise self.session.build_corruption_error(f"it returned a label outside its {len(self.classes)} classes")
        return detections.sort_by_score()


class OnnxClassifier(OnnxPredictor[Classification]):
    task = "classification"

    def predict_decoded(
        self, images: Iterable[Image.Image], score_threshold: float | None
    ) -> Generator[Classification]:
        self._warn_of_embedded_thresholds(score_threshold)
        threshold = self.score_threshold if score_threshold is None else score_threshold
        for label, score in self._classify_decoded(images):
            yield Classification(label=label if score >= threshold else None, score=round(score, 4))

    def classify_files(self, paths: Sequence[Path]) -> list[tuple[str | None, float]]:
        """Return each image's top class and its score, without applying the threshold."""
        self._require_candidates()
        with closing(map_ahead(self.read_image, paths, self.get_prefetch_count(paths), count_pixels)) as images:
            return list(self._classify_decoded(images))

    def _classify_decoded(self, images: Iterable[Image.Image]) -> Generator[tuple[str | None, float]]:
        def classify_batch(batch: list[Image.Image]) -> list[tuple[str | None, float]]:
            return [self._read_class(*outputs) for outputs in self.session.run(list(map(self._convert_image, batch)))]

        return map_batches(classify_batch, images, self.batch_size, count_pixels, lambda image: image.size)

    def _read_class(self, label: NDArray[Any], score: NDArray[Any]) -> tuple[str | None, float]:
        if label.size != 1 or score.size != 1 or label.dtype.kind == "f" or not np.isfinite(score):
            raise self.session.build_corruption_error("it must return an integer label and a finite score per image")
        index = label.item()
        if not _UNKNOWN_LABEL <= index < len(self.classes):
            raise self.session.build_corruption_error(f"it returned a label outside its {len(self.classes)} classes")
        return None if index == _UNKNOWN_LABEL else self.classes[index], float(score.item())
