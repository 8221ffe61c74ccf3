"""The validation gate: whether a candidate holds its scores, overall and per class, on images held out from it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from mmengine.structures import InstanceData

from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.evaluation.matcher import match_detections

_BOX_TOLERANCE = 75  # divided by a class's box count: less AP50 than one false negative costs


@dataclass(frozen=True)
class ValidationScore:
    """In percent. AP50 does not change when scores drift away from the thresholds; the F1 at those thresholds does."""

    class_ap50: dict[str, float]
    f1: float

    @property
    def ap50(self) -> float:
        return fmean(self.class_ap50.values())


class ValidationGate:
    """Compares a candidate with the first model and with the one in use, so that small losses cannot accumulate.

    Args:
        samples: The validation set. It has a box of every class.
        thresholds: Each class's score threshold.
        tolerance: The mean AP50 that a candidate may lose.
        class_tolerance: The AP50 that one class may lose. A class with N boxes may lose 75 / N, if that is more.
        f1_tolerance: The F1 that a candidate may lose.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        classes: Sequence[str],
        thresholds: Sequence[float],
        tolerance: float,
        class_tolerance: float,
        f1_tolerance: float,
    ) -> None:
        self.samples = samples
        self.classes = classes
        self.thresholds = thresholds
        self.tolerance = tolerance
        self.f1_tolerance = f1_tolerance
        box_counts = Counter(box.label for sample in samples for box in sample.boxes)
        self.class_tolerances = {
            name: max(tolerance, class_tolerance, _BOX_TOLERANCE / box_counts[name]) for name in classes
        }

    def compute_score(self, detections: Sequence[InstanceData]) -> ValidationScore:
        """`detections` has one item per sample, without the score thresholds."""
        images = [sample.to_record() for sample in self.samples]
        matches = match_detections(images, detections, self.classes)
        weights = np.array([sample.weight for sample in self.samples])
        class_ap50 = {
            name: 100 * (matches.compute_ap(label, weights) or 0.0) for label, name in enumerate(self.classes)
        }
        return ValidationScore(class_ap50, 100 * matches.compute_f1(self.thresholds))

    def find_regression(
        self, candidate: ValidationScore, first: ValidationScore, current: ValidationScore
    ) -> str | None:
        """Return why `candidate` is rejected, or None if it is accepted."""
        for reference_name, reference in (("the first model", first), ("the model in use", current)):
            checks = [
                ("AP50", reference.ap50, candidate.ap50, self.tolerance),
                *(
                    (f"AP50 of {name}", reference.class_ap50[name], candidate.class_ap50[name], class_tolerance)
                    for name, class_tolerance in self.class_tolerances.items()
                ),
                ("F1", reference.f1, candidate.f1, self.f1_tolerance),
            ]
            for metric, before, after, max_loss in checks:
                if after < before - max_loss:
                    return (
                        f"validation {metric} is {after:.1f}, against {before:.1f} for {reference_name} "
                        f"({before - max_loss:.1f} is required)"
                    )
        return None
