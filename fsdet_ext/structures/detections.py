"""An image's detections as NumPy arrays, and as the JSON data of `predictions.json`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypedDict

import numpy as np
from numpy.typing import NDArray


class Detection(TypedDict):
    label: str
    score: float
    box: list[float]  # x1, y1, x2, y2 in 0-based pixels of the upright image


class Instances(Protocol):
    """A `DetectionArrays`, or mmengine's `InstanceData` with tensors."""

    @property
    def bboxes(self) -> Any: ...
    @property
    def scores(self) -> Any: ...
    @property
    def labels(self) -> Any: ...


@dataclass(frozen=True, eq=False)
class DetectionArrays:
    """The fields of mmdet's `pred_instances`, for the code that also runs without PyTorch."""

    bboxes: NDArray[np.floating]  # (n, 4): x1, y1, x2, y2
    scores: NDArray[np.floating]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: NDArray[Any] | slice) -> DetectionArrays:
        return DetectionArrays(self.bboxes[index], self.scores[index], self.labels[index])

    @staticmethod
    def concatenate(items: Sequence[DetectionArrays]) -> DetectionArrays:
        return DetectionArrays(
            np.concatenate([item.bboxes for item in items]),
            np.concatenate([item.scores for item in items]),
            np.concatenate([item.labels for item in items]),
        )

    def sort_by_score(self) -> DetectionArrays:
        """Return the detections by descending score. Equal scores keep their order."""
        return self[np.argsort(-self.scores, stable=True)]


def format_detections(instances: Instances, classes: Sequence[str], thresholds: Sequence[float]) -> list[Detection]:
    """Return the detections that reach their class's threshold, as JSON data."""
    rows = zip(instances.bboxes.tolist(), instances.scores.tolist(), instances.labels.tolist(), strict=True)
    return [
        Detection(label=classes[label], score=round(score, 4), box=[round(coordinate, 2) for coordinate in box])
        for box, score, label in rows
        if score >= thresholds[label]
    ]
