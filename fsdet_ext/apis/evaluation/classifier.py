"""`fsdet eval` for a classifier."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image, ImageOps

from fsdet_ext.apis.evaluation.records import match_labels
from fsdet_ext.datasets.class_directories import list_paths
from fsdet_ext.evaluation.rates import RATE_NAMES, compute_percent, compute_rates, compute_wilson_interval
from fsdet_ext.visualization.html import THUMBNAIL_SIZE, Report, compute_gallery_size
from fsdet_ext.visualization.scores import format_percent
from fsdet_ext.visualization.tables import Table

if TYPE_CHECKING:
    from fsdet_ext.apis.classification.predictor import Classifier
    from fsdet_ext.datasets.user_data import UserData


@dataclass(frozen=True)
class _Prediction:
    path: Path
    directory_name: str
    gt_class: str | None  # None if the model has no class for the directory
    top_class: str
    predicted_class: str | None  # None, the unknown class, if `score` is below the threshold
    score: float


def evaluate_classifier(
    model: Classifier, data: UserData, score_threshold: float | None, draw: bool
) -> tuple[dict[str, Any], Report]:
    """Return the content of `metrics.json`, and the report. Images of other classes should be predicted as unknown."""
    images_by_class = data.group_by_class(data.get_splits(testing=True))
    gt_classes = match_labels(images_by_class, model.classes)
    threshold = model.score_threshold if score_threshold is None else score_threshold
    paths = list_paths(images_by_class)
    results = iter(model.classify_files(paths))
    predictions = []
    for name, class_paths in images_by_class.items():
        for path in class_paths:
            top_class, score = next(results)
            predicted_class = top_class if score >= threshold else None
            predictions.append(_Prediction(path, name, gt_classes.get(name), top_class, predicted_class, score))
    metrics = _compute_metrics(predictions, model.classes)
    metrics["protocol"] = {
        "test_set": data.root.name,
        "test_pictures": len(paths),
        "metric": "accuracy",
        "score_threshold": score_threshold,
    }
    report = Report(_format_headlines(metrics), model.get_warnings(paths), [_build_table(metrics)])
    if draw:
        from fsdet_ext.visualization.class_plots import create_confusion_figure

        report.figures["Confusion matrix"] = create_confusion_figure(metrics["confusion"], model.classes, ["(unknown)"])
        report.galleries = _draw_galleries(predictions, model)
    return metrics, report


def _compute_metrics(predictions: Sequence[_Prediction], classes: Sequence[str]) -> dict[str, Any]:
    """An image of another class that is predicted as a known one counts against that class's precision."""
    known = [prediction for prediction in predictions if prediction.gt_class]
    unknown = [prediction for prediction in predictions if not prediction.gt_class]
    indices = {name: index for index, name in enumerate([*classes, None])}
    confusion = np.zeros((len(indices), len(indices)), int)
    for prediction in predictions:
        confusion[indices[prediction.gt_class], indices[prediction.predicted_class]] += 1
    counts = np.stack([confusion.diagonal(), confusion.sum(0), confusion.sum(1)], 1)[:-1]  # correct, predicted, true
    unknown_scores = _compute_scores(unknown)
    return {
        "overall": _compute_scores(known) | compute_rates(*counts.sum(0).tolist()),
        "per_class": {
            name: _compute_scores([prediction for prediction in known if prediction.gt_class == name])
            | compute_rates(*class_counts)
            for name, class_counts in zip(classes, counts.tolist(), strict=True)
        },
        "unknown": {key: unknown_scores[key] for key in ("pictures", "none_of_these")},
        "confusion": confusion[:-1].tolist(),
    }


def _compute_scores(predictions: Sequence[_Prediction]) -> dict[str, Any]:
    top_correct_count = sum(prediction.top_class == prediction.gt_class for prediction in predictions)
    correct_count = sum(prediction.predicted_class == prediction.gt_class for prediction in predictions)
    unknown_count = sum(prediction.predicted_class is None for prediction in predictions)
    return {
        "pictures": len(predictions),
        "accuracy": compute_percent(top_correct_count, len(predictions)),
        "interval": compute_wilson_interval(top_correct_count, len(predictions)),
        "answered_right": compute_percent(correct_count, len(predictions)),
        "none_of_these": compute_percent(unknown_count, len(predictions)),
    }


def _format_headlines(metrics: dict[str, Any]) -> list[str]:
    overall = metrics["overall"]
    unknown = metrics["unknown"]
    low, high = overall["interval"]
    threshold = metrics["protocol"]["score_threshold"]
    condition = "the model's threshold" if threshold is None else f"a score threshold of {threshold:g}"
    precision, recall, f1 = (format_percent(overall[key]) for key in RATE_NAMES)
    headlines = [
        f"Accuracy {overall['accuracy']:.1f} (95% interval {low:.1f} to {high:.1f}) on {overall['pictures']} images, "
        "without a score threshold.",
        f"At {condition}, {overall['answered_right']:.1f}% are correct "
        f"and {overall['none_of_these']:.1f}% are predicted as unknown.",
        f"Precision {precision}, recall {recall}, F1 {f1}.",
    ]
    if unknown["pictures"]:
        headlines.append(
            f"Of {unknown['pictures']} images of other classes, "
            f"{unknown['none_of_these']:.1f}% are predicted as unknown."
        )
    return headlines


def _build_table(metrics: dict[str, Any]) -> Table:
    columns = {"accuracy": "Accuracy", **RATE_NAMES, "none_of_these": "Unknown"}
    rows = [
        [name, str(scores["pictures"]), *(format_percent(scores[key]) for key in columns)]
        for name, scores in metrics["per_class"].items()
    ]
    caption = "Per class, in percent; all but the accuracy at the score threshold"
    return Table(caption, ["Class", "Images", *columns.values()], rows)


def _draw_galleries(predictions: Sequence[_Prediction], model: Classifier) -> dict[str, list[tuple[Image.Image, str]]]:
    """Return each class's highest-scoring errors, then its lowest-scoring images that are predicted as unknown."""

    def draw_error(item: _Prediction) -> tuple[Image.Image, str]:
        thumbnail = ImageOps.contain(model.read_image(item.path), (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        outcome = f"predicted as {item.predicted_class or 'unknown'}"
        if not item.predicted_class:
            outcome += f"; the top class is {item.top_class}"
        return thumbnail, f"{item.path.name}: {item.directory_name}, {outcome}, at {item.score:.2f}"

    errors: dict[str | None, list[_Prediction]] = {name: [] for name in (*model.classes, None)}
    for item in sorted(predictions, key=lambda prediction: prediction.score):
        if item.predicted_class != item.gt_class:
            errors[item.gt_class].append(item)
    limit = compute_gallery_size(len(model.classes))
    galleries = {}
    for name, items in errors.items():
        confused = [item for item in reversed(items) if item.predicted_class]
        rejected = [item for item in items if not item.predicted_class]
        heading = f"The worst cases of {name}" if name else "Images of other classes that are not predicted as unknown"
        galleries[heading] = list(map(draw_error, confused[:limit] + rejected[:limit]))
    return galleries
