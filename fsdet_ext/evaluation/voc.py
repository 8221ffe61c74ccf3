"""Per-class AP as the PASCAL VOC devkit defines it."""

from collections.abc import Sequence

from fsdet_ext.evaluation.matcher import match_detections
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.structures.detections import Instances


def compute_voc_scores(
    images: Sequence[ImageRecord], detections: Sequence[Instances], classes: Sequence[str], eleven_point: bool
) -> dict[str, dict[str, float | None]]:
    """Return each class's AP50 and AP75, from 0 to 1, or None if it has no ground truth."""
    matches = {
        f"AP{percent}": match_detections(images, detections, classes, percent / 100, rule="voc") for percent in (50, 75)
    }
    return {
        name: {key: results.compute_ap(label, eleven_point=eleven_point) for key, results in matches.items()}
        for label, name in enumerate(classes)
    }
