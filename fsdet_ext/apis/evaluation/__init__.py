"""`fsdet eval` and `model.evaluate`. With an ONNX model, they do not import PyTorch."""

from __future__ import annotations

import logging
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from fsdet_ext.apis.evaluation.outputs import claim_outputs, write_outputs

if TYPE_CHECKING:
    from fsdet_ext.apis.classification.predictor import Classifier
    from fsdet_ext.apis.detection_predictor import DetectionPredictor
    from fsdet_ext.apis.loading import PathArgument
    from fsdet_ext.apis.predictor import Predictor
    from fsdet_ext.datasets.user_data import UserData
    from fsdet_ext.visualization.html import Report

log = logging.getLogger(__name__)


def evaluate(
    model: Predictor[Any],
    data: PathArgument,
    images: PathArgument | None = None,
    negatives: PathArgument | None = None,
    score_threshold: float | None = None,
    output: PathArgument | None = None,
) -> dict[str, Any]:
    """Evaluate `model` on labeled data, as `fsdet eval` does, and return the content of `metrics.json`.

    Args:
        score_threshold: Replaces the model's thresholds in the precision, the recall and the counts.
        output: A directory for `report.html` and `metrics.json`, or NAME.html. By default nothing is written.
    """
    from fsdet_ext.apis.fitting import read_validated_data
    from fsdet_ext.apis.predictor import validate_score_threshold

    validate_score_threshold(score_threshold)
    score_threshold = None if score_threshold is None else float(score_threshold)
    with nullcontext() if output is None else claim_outputs(Path(output), [Path(data)]) as output_paths:
        user_data = read_validated_data(data, images, negatives, testing=True, task=model.task)
        metrics, report = evaluate_data(model, user_data, score_threshold, draw=output_paths is not None)
        if output_paths:
            write_outputs(*output_paths, f"Evaluation on {user_data.root.name}", metrics, report)
    for warning in report.warnings:
        log.warning("%s", warning)
    return metrics


def evaluate_data(
    model: Predictor[Any], data: UserData, score_threshold: float | None = None, draw: bool = False
) -> tuple[dict[str, Any], Report]:
    """Return the content of `metrics.json`, and the report, which has figures and galleries only with `draw`."""
    from fsdet_ext.apis.evaluation.classifier import evaluate_classifier
    from fsdet_ext.apis.evaluation.detector import evaluate_detector

    if model.task == "detection":
        content, report = evaluate_detector(cast("DetectionPredictor", model), data, score_threshold, draw)
    else:
        content, report = evaluate_classifier(cast("Classifier", model), data, score_threshold, draw)
    return model.build_metrics(content), report
