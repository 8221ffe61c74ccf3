"""Cross-validation by source image, and the accuracy estimate that follows from it."""

from collections.abc import Collection, Iterator, Sequence
from statistics import fmean
from typing import Self

import numpy as np
from mmengine.structures import InstanceData

from fsdet_ext.apis.detection.fit.encoded_samples import EncodedSample, detect_in_samples
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.evaluation.boxes import FloatArray
from fsdet_ext.evaluation.matcher import match_detections
from fsdet_ext.evaluation.thresholds import choose_thresholds
from fsdet_ext.models.detectors.class_group import ClassGroup
from fsdet_ext.structures.metadata import Estimate

_BOOTSTRAP_SAMPLES = 400
_PARTIAL_LABELS_BETA = 4  # many false positives are unlabeled objects, so recall counts for more


def split_folds(samples: Sequence[Sample], classes: Sequence[str], fold_count: int) -> list[set[str]]:
    """Return the sources that each fold holds out, stratified by class. No fold holds out all images of a class."""
    classes_by_source: dict[str, set[str]] = {sample.source: set() for sample in samples}
    for sample in samples:
        classes_by_source[sample.source].update(box.label for box in sample.boxes if box.label in classes)
    sources_by_class = {
        name: {source for source, names in classes_by_source.items() if name in names} for name in classes
    }

    def count_rarest_class(source: str) -> int:
        return min((len(sources_by_class[name]) for name in classes_by_source[source]), default=len(classes_by_source))

    folds: list[set[str]] = [set() for _ in range(fold_count)]
    for source in sorted(classes_by_source, key=count_rarest_class):
        class_sources = [sources_by_class[name] for name in classes_by_source[source]]
        candidates = [fold for fold in folds if all(sources - fold - {source} for sources in class_sources)]
        loads = [(sum(len(sources & fold) for sources in class_sources), len(fold)) for fold in candidates]
        if candidates:
            candidates[loads.index(min(loads))].add(source)
    has_positives = any(classes_by_source[source] for fold in folds for source in fold)
    return [fold for fold in folds if fold] if has_positives else []


class SampleResults:
    """Samples with a head's detections. Scores are AP50 in percent, and `weights` says how often a sample counts."""

    def __init__(self, samples: Sequence[Sample], detections: Sequence[InstanceData], classes: Sequence[str]) -> None:
        self.samples = samples
        self.detections = detections
        self.classes = classes
        images = [sample.to_record() for sample in samples]
        self.matches = match_detections(images, detections, classes)
        self.weights = np.array([sample.weight for sample in samples])
        sources, self.source_indices = np.unique([sample.source for sample in samples], return_inverse=True)
        self.source_count = len(sources)

    def select_sources(self, sources: Collection[str]) -> Self:
        indices = [index for index, sample in enumerate(self.samples) if sample.source in sources]
        return type(self)([self.samples[i] for i in indices], [self.detections[i] for i in indices], self.classes)

    def resample_weights(self, count: int) -> Iterator[FloatArray]:
        """Yield `count` seeded sample weightings of a Bayesian bootstrap over the source images."""
        rng = np.random.default_rng(0)
        for _ in range(count):
            yield self.weights * rng.dirichlet(np.ones(self.source_count))[self.source_indices]

    def compute_class_scores(self, weights: FloatArray | None = None) -> dict[str, float | None]:
        weights = self.weights if weights is None else weights
        aps = {name: self.matches.compute_ap(label, weights) for label, name in enumerate(self.classes)}
        return {name: None if ap is None else 100 * ap for name, ap in aps.items()}

    def compute_mean_score(self, weights: FloatArray | None = None) -> float:
        return fmean([score for score in self.compute_class_scores(weights).values() if score is not None] or [0])

    def compute_estimate(self) -> Estimate:
        """The 95% interval is a bootstrap's, widened by the rule of three: a few perfect images are not certainty."""
        score = self.compute_mean_score()
        resampled = list(map(self.compute_mean_score, self.resample_weights(_BOOTSTRAP_SAMPLES)))
        low, high = np.quantile(resampled, (0.025, 0.975)).tolist()
        unseen_fraction = 3 / (3 + self.source_count)
        interval = [min(low, score * (1 - unseen_fraction)), max(high, score + (100 - score) * unseen_fraction)]
        return Estimate(
            value=score, interval=interval, pictures=self.source_count, per_class=self.compute_class_scores()
        )

    def choose_thresholds(self, default_threshold: float, partial_labels: bool) -> list[float]:
        beta = _PARTIAL_LABELS_BETA if partial_labels else 1
        return choose_thresholds(self.matches, len(self.classes), default_threshold, beta, self.weights)


def score_group(group: ClassGroup, encoded: Sequence[EncodedSample], classes: Sequence[str]) -> SampleResults:
    return SampleResults([item.sample for item in encoded], detect_in_samples([group], encoded), classes)
