"""Per-class score thresholds that maximize an F-score on held-out detections."""

import numpy as np

from fsdet_ext.evaluation.boxes import FloatArray
from fsdet_ext.evaluation.matcher import MatchResults

_CANDIDATES = np.arange(0.05, 0.96, 0.01)
_MIN_THRESHOLD = 0.01
# The weight of a prior, in ground-truth boxes.
_DEFAULT_PRIOR_WEIGHT = 3  # of the default threshold, in the threshold over all classes
_COMMON_PRIOR_WEIGHT = 15  # of the threshold over all classes, in a class's threshold
_SHARPNESS = 30  # candidates are averaged by their F-score to this power, which finds the center of a plateau


def choose_thresholds(
    matches: MatchResults,
    num_classes: int,
    default_threshold: float,
    beta: float = 1.0,
    image_weights: FloatArray | None = None,
) -> list[float]:
    """Return each class's score threshold for the best F-beta score, in which recall counts `beta` times precision.

    Few boxes give a noisy optimum, so a class's threshold is shrunk toward the threshold over all classes, and that
    toward `default_threshold`.
    """

    def choose_threshold(label: int | None, prior: float, prior_weight: int) -> float:
        f_scores = _compute_f_scores(matches, label, beta, image_weights)
        if not f_scores.any():
            return prior
        optimum = np.average(_CANDIDATES, weights=(f_scores / f_scores.max()) ** _SHARPNESS)
        return float(np.average([optimum, prior], weights=[matches.count_gt(label), prior_weight]))

    common_threshold = choose_threshold(None, default_threshold, _DEFAULT_PRIOR_WEIGHT)
    return [round(choose_threshold(label, common_threshold, _COMMON_PRIOR_WEIGHT), 3) for label in range(num_classes)]


def compute_confidences(scores: FloatArray, thresholds: FloatArray) -> FloatArray:
    """Scale the odds of each score so that its threshold maps to 0.5, which makes classes and models comparable."""
    thresholds = thresholds.clip(_MIN_THRESHOLD, 1 - _MIN_THRESHOLD)
    odds_numerators = scores * (1 - thresholds)
    return odds_numerators / (odds_numerators + (1 - scores) * thresholds)


def _compute_f_scores(
    matches: MatchResults, label: int | None, beta: float, image_weights: FloatArray | None
) -> FloatArray:
    """Return the F-beta score at each candidate threshold."""
    curve = matches.compute_curve(label, image_weights)
    detection_counts = np.searchsorted(-curve.scores, -_CANDIDATES, "right")
    precision = np.append(0, curve.precision)[detection_counts]
    recall = np.append(0, curve.recall)[detection_counts]
    return (1 + beta**2) * precision * recall / (beta**2 * precision + recall + 1e-9)
