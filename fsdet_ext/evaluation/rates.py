"""Rates that follow from counts, in percent."""

Z_95 = 1.96
RATE_NAMES = {"precision": "Precision", "recall": "Recall", "f1": "F1"}  # by key in `metrics.json`


def compute_rates(true_positive_count: int, predicted_count: int, gt_count: int) -> dict[str, float | None]:
    """Return the precision, the recall and the F1 score. A rate is None where its denominator is 0."""
    return {
        "precision": compute_percent(true_positive_count, predicted_count),
        "recall": compute_percent(true_positive_count, gt_count),
        "f1": compute_percent(2 * true_positive_count, predicted_count + gt_count),
    }


def compute_percent(count: int, total_count: int) -> float | None:
    return 100 * count / total_count if total_count else None


def compute_wilson_interval(correct_count: int, total_count: int) -> list[float] | None:
    """Return the 95% Wilson score interval of an accuracy on independent images, in percent."""
    if not total_count:
        return None
    center = correct_count + Z_95**2 / 2
    half_width = Z_95 * (correct_count * (total_count - correct_count) / total_count + Z_95**2 / 4) ** 0.5
    denominator = total_count + Z_95**2
    return [100 * max(0, center - half_width) / denominator, 100 * (center + half_width) / denominator]
