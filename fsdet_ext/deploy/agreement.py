"""The figures that compare an export with PyTorch, and their limits per precision."""

from collections.abc import Mapping

AP = "AP"
AP50 = "AP50"
F1 = "F1"
SAME_LABEL = "same label"
SCORE_ERROR = "mean score error"

_MIN_PERCENTAGES = {
    "fp32": {AP: 95, AP50: 95, F1: 95, SAME_LABEL: 95},
    "fp16": {AP: 90, AP50: 95, F1: 95, SAME_LABEL: 95},
    "int8": {AP: 70, AP50: 90, F1: 90, SAME_LABEL: 90},
}
_MAX_SCORE_ERRORS = {"fp32": 0.02, "fp16": 0.02, "int8": 0.08}


def format_figures(figures: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.{4 if name == SCORE_ERROR else 1}f}" for name, value in figures.items())


def find_violated_limits(figures: Mapping[str, float], precision: str) -> dict[str, float]:
    """Return the limits that `figures` do not meet, by name. NaN meets none."""
    limits: dict[str, float] = {
        name: limit for name, limit in _MIN_PERCENTAGES[precision].items() if not figures.get(name, limit) >= limit
    }
    if not figures.get(SCORE_ERROR, 0) <= _MAX_SCORE_ERRORS[precision]:
        limits[SCORE_ERROR] = _MAX_SCORE_ERRORS[precision]
    return limits
