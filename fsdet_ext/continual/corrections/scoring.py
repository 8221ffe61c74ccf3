"""The validation gate for models that differ in their classes and thresholds, classifiers included."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.config import ConfigDict

from fsdet_ext.apis.detection.fit.samples import Sample, StoredImage
from fsdet_ext.apis.detection_predictor import DetectionPredictor
from fsdet_ext.apis.predictor import Predictor
from fsdet_ext.continual.corrections.records import WHOLE_IMAGE_BOX
from fsdet_ext.continual.gate import ValidationGate, ValidationScore
from fsdet_ext.datasets.media.images import read_image
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.structures.detections import DetectionArrays


class ModelComparison:
    """Scores models on the classes that `records` show. A class that a model lacks scores 0.

    Args:
        settings: `guards.trusted` of the stream's config.
    """

    def __init__(self, records: Collection[ImageRecord], settings: ConfigDict) -> None:
        self._records = list(records)
        self.classes = sorted({box.label for record in records for box in record.boxes if not box.crowd})
        self._tolerances = settings.tolerance, settings.class_tolerance, settings.f1_tolerance
        self._samples = [
            Sample(StoredImage((record.width, record.height), partial(_load_pixels, record)), record.boxes, record.path)
            for record in records
        ]

    def compute_score(self, model: Predictor[Any]) -> ValidationScore:
        detections: Iterator[DetectionArrays]
        if isinstance(model, DetectionPredictor):
            class_thresholds = dict(zip(model.classes, model.thresholds, strict=True))
            detections = model.detect_arrays(self._records)
        else:
            class_thresholds = dict.fromkeys(model.classes, model.score_threshold)
            detections = self._classify_images(model)
        gate_labels = np.array([self.classes.index(name) if name in self.classes else -1 for name in model.classes])
        relabeled = [replace(item, labels=gate_labels[item.labels]) for item in detections]
        relabeled = [item[item.labels >= 0] for item in relabeled]
        return self._create_gate([class_thresholds.get(name, 1.0) for name in self.classes]).compute_score(relabeled)

    def find_regression(
        self, candidate: ValidationScore, first: ValidationScore, current: ValidationScore
    ) -> str | None:
        return self._create_gate([]).find_regression(candidate, first, current)

    def _create_gate(self, thresholds: list[float]) -> ValidationGate:
        return ValidationGate(self._samples, self.classes, thresholds, *self._tolerances)

    def _classify_images(self, model: Predictor[Any]) -> Iterator[DetectionArrays]:
        """Yield each image's top class as one detection."""
        images = (model.read_image(Path(record.path)) for record in self._records)
        for result in model.predict_decoded(images, score_threshold=0):
            yield DetectionArrays(
                bboxes=np.array([WHOLE_IMAGE_BOX]),
                scores=np.array([result["score"]]),
                labels=np.array([model.classes.index(result["label"])]),
            )


def _load_pixels(record: ImageRecord) -> torch.Tensor:
    return torch.from_numpy(np.array(read_image(Path(record.path), (record.width, record.height))))
