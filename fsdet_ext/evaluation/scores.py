"""Base, novel, overall and per-class scores."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.evaluation.coco import compute_coco_scores
from fsdet_ext.evaluation.voc import compute_voc_scores
from fsdet_ext.structures.detections import Instances


def score_detections(
    ground_truth: BoxList, detections: Sequence[Instances], style: str, max_detections: int | None = 100
) -> dict[str, Any]:
    """Return the scores in percent. A class without ground truth scores None and is left out of the means.

    The "coco" style evaluates the best `max_detections` per class and image, or all of them for None.
    """
    classes = ground_truth.classes
    if style == "coco":
        fractions = compute_coco_scores(ground_truth.images, detections, classes, max_detections)
    else:
        fractions = compute_voc_scores(ground_truth.images, detections, classes, eleven_point=style == "voc07")
    per_class = {
        name: {key: None if value is None else 100 * value for key, value in scores.items()}
        for name, scores in fractions.items()
    }

    def average_classes(names: Sequence[str]) -> dict[str, float | None]:
        means = {}
        for key in per_class[classes[0]]:
            values = [value for name in names if (value := per_class[name][key]) is not None]
            means[key] = fmean(values) if values else None
        return means

    return {
        "base": average_classes([name for name in classes if name not in ground_truth.novel_classes]),
        "novel": average_classes(ground_truth.novel_classes),
        "overall": average_classes(classes),
        "per_class": per_class,
    }
