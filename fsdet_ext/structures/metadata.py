"""The schema of the metadata in a model file or checkpoint. docs/files.md specifies the stored format."""

from collections.abc import Sequence
from typing import Any, Literal, NotRequired, TypedDict

TaskName = Literal["detection", "classification"]

METRICS_VERSION = 1  # of metrics.json


class Estimate(TypedDict):
    """Cross-validated AP50 or accuracy in percent. A score is None where nothing could be held out."""

    value: float | None
    interval: Sequence[float] | None
    pictures: int  # the number of held-out images
    per_class: dict[str, float | None]


class RunRecord(TypedDict):
    """How the model was trained."""

    training: dict[str, Any]  # a record per stage, by stage name
    protocol: NotRequired[dict[str, Any]]  # the benchmark experiment
    shots: NotRequired[dict[str, Any]]  # the content of shots.json
    sources: NotRequired[list[str]]  # the hashes of the training image files
    support_pixel_hashes: NotRequired[list[str | None]]  # of a fitted classifier's support images
    counts: NotRequired[dict[str, int]]  # the number of labels per class
    estimate: NotRequired[Estimate]


class ModelMetadata(TypedDict):
    task: TaskName
    classes: list[str]
    model: dict[str, Any]  # the model's config block
    pipeline: list[dict[str, Any]]  # the test pipeline
    score_threshold: float
    run: RunRecord
    start: NotRequired[str]  # a digest of the data and weights from which the stage started
    class_thresholds: NotRequired[list[float]]  # by default `score_threshold` for every class
    overlapping_classes: NotRequired[list[list[str]]]  # if present, only these pairs are reported on one object
    tile: NotRequired[int]  # the tile size in pixels; 0 for whole images
    intensity: NotRequired[dict[str, Any] | None]  # an `IntensityMapping`
    credit: NotRequired[str]  # the attribution of the training data
    reviewer: NotRequired[str]  # a continual model's default reviewer: a key of `reviewers` in the stream's config


def get_class_thresholds(metadata: ModelMetadata) -> list[float]:
    default = [metadata["score_threshold"]] * len(metadata["classes"])
    return [float(threshold) for threshold in metadata.get("class_thresholds", default)]
