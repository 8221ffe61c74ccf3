"""`fsdet fit --unlabeled`: one update of the stream's kind, validated on the images that `fit` holds out.

The teacher is the whole detector. Its pixel branch corrects the prototype head's boxes, so the pseudo-labels do not
merely repeat that head's errors.
"""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.structures import InstanceData

from fsdet_ext.apis.detection.fit import samples, unlabeled
from fsdet_ext.apis.detection.fit import schedule as scheduling
from fsdet_ext.apis.detection.fit.encoded_samples import EncodedSample, detect_in_samples
from fsdet_ext.apis.detection.fit.estimate import SampleResults
from fsdet_ext.apis.detection.fit.group_fitter import FitResult, GroupFitter, GroupRun, validate_runs
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.fit.schedule import Schedule
from fsdet_ext.continual.gate import ValidationGate
from fsdet_ext.continual.loop import select_candidates
from fsdet_ext.continual.reviewers.base import Reviewer
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.models.detectors.class_group import ClassGroup
from fsdet_ext.models.task_modules.class_exclusion import (
    build_exclusion_matrix,
    demote_excluded,
    find_overlapping_classes,
)
from fsdet_ext.structures.annotations import Box
from fsdet_ext.visualization.progress import track_steps

log = logging.getLogger(__name__)

_MAX_PSEUDO_LABELS = 300  # per image or tile
_LABELED_RATIO = 0.5  # of labeled to pseudo-labeled samples in training
_ENCODING_BUDGET_FRACTION = 0.4  # of the time budget of the labeled images


class SelfTraining:
    """The `self_training` block of configs/fit/detector.py.

    Args:
        paths: Images, videos and directories of those.
        reviewer: The config of one of the stream's reviewers.
        max_images: The number of images or frames that are used, evenly spaced among all.
        tolerance, class_tolerance: Those of the `ValidationGate`.
    """

    def __init__(
        self,
        paths: str | Sequence[str],
        reviewer: Mapping[str, Any],
        max_images: int,
        tolerance: float,
        class_tolerance: float,
    ) -> None:
        self.source = unlabeled.open_source(paths)
        self.reviewer: Reviewer = MODELS.build(dict(reviewer))
        self.max_images = max_images
        self.tolerances = tolerance, class_tolerance

    def improve(
        self,
        fitter: GroupFitter,
        result: FitResult,
        classes: Sequence[str],
        schedule: Schedule,
        tile_size: int,
        intensity: IntensityMapping | None,
    ) -> tuple[FitResult, dict[str, Any]]:
        """Return the self-trained groups if the folds' pass the gate, or else `result`; and a record of the outcome."""
        if result.held_out is None:
            reason = "No update can be validated without two labeled images of a class"
            log.warning("The unlabeled images are not used. %s", reason)
            return result, {"outcome": "refused", "reason": reason}
        self.source.intensity = intensity
        labeled = [item.sample for item in result.final.items]
        frames = list(self._read_samples(fitter, tile_size, {sample.source for sample in labeled}))
        if not frames:
            reason = "Each of them is unreadable, or is a labeled image"
            log.warning("The unlabeled images are not used. %s", reason)
            return result, {"outcome": "refused", "reason": reason}
        encoded = fitter.encoder.encode(frames, "Encoding the unlabeled images")
        thresholds = result.held_out.choose_thresholds(fitter.cfg.score_threshold, fitter.cfg.own_data.partial_labels)
        self.reviewer.prepare(labeled, classes, thresholds)

        fold_schedule = scheduling.scale_schedule(schedule, fitter.cfg.fold_share, schedule.learning_rate)
        with track_steps("Validating self-training", len(result.folds) * fold_schedule.get_cost()) as advance:
            folds = [self.train_run(fitter, fold, encoded, classes, fold_schedule, advance) for fold in result.folds]
        candidate = validate_runs(folds[0], folds, classes, result.fusion_weights)
        assert candidate.held_out is not None
        regression, summary = self._compare_results(result.held_out, candidate.held_out, thresholds)
        record = {"images": len({frame.source for frame in frames}), "reason": regression or summary}
        if regression:
            log.info("Self-training rejected: %s. The weights from the labeled images are kept", regression)
            return result, record | {"outcome": "refused"}
        log.info("Self-training accepted: %s", summary)
        with track_steps("Self-training", schedule.get_cost()) as advance:
            final = self.train_run(fitter, result.final, encoded, classes, schedule, advance)
        return validate_runs(final, folds, classes, result.fusion_weights), record | {"outcome": "taken"}

    def train_run(
        self,
        fitter: GroupFitter,
        run: GroupRun,
        frames: Sequence[EncodedSample],
        classes: Sequence[str],
        schedule: Schedule,
        advance: Callable[..., None],
    ) -> GroupRun:
        """Return `run` with its group trained further, on its samples and on its own pseudo-labels of `frames`."""
        is_exclusive = build_exclusion_matrix(
            classes, find_overlapping_classes(item.sample.boxes for item in run.items)
        )
        thresholds = torch.tensor(self.reviewer.min_scores, dtype=torch.float32)
        detections = [
            demote_excluded(instances.cpu(), thresholds, is_exclusive)
            for instances in detect_in_samples([run.group], frames)
        ]
        labeled_frames = [self._label_frame(*pair, classes) for pair in zip(frames, detections, strict=True)]
        positives = [frame for frame in labeled_frames if frame.class_names]
        items = [*run.items] * max(1, round(_LABELED_RATIO * len(positives) / len(run.items))) + positives
        head = fitter.heads.train_head(items, classes, schedule, run.group.head, advance)
        return run._replace(
            group=fitter.train_branch(ClassGroup(head, run.group.branch), items, classes, schedule, advance)
        )

    def _label_frame(self, frame: EncodedSample, detections: InstanceData, classes: Sequence[str]) -> EncodedSample:
        candidates = select_candidates(detections, self.reviewer.min_scores, _MAX_PSEUDO_LABELS)
        reviewed = self.reviewer.review(frame.sample.image, candidates, None) if len(candidates) else candidates
        rows = zip(reviewed.bboxes.tolist(), reviewed.scores.tolist(), reviewed.labels.tolist(), strict=True)
        boxes = tuple(Box(classes[label], tuple(bbox), weight=trust) for bbox, trust, label in rows if trust > 0)
        return frame.relabel(replace(frame.sample, boxes=boxes, partial=True))

    def _read_samples(self, fitter: GroupFitter, tile_size: int, labeled_sources: set[str]) -> Iterator[Sample]:
        max_count = self.max_images
        if fitter.budget.seconds is not None:
            seconds_per_image = fitter.encoder.seconds_per_sample * (unlabeled.TILES_PER_IMAGE if tile_size else 1)
            affordable_count = _ENCODING_BUDGET_FRACTION * fitter.budget.seconds / seconds_per_image
            max_count = min(max_count, math.ceil(affordable_count))
        patch_count = samples.get_working_patch_count(fitter.detector)
        for sample in unlabeled.read_windows(self.source, max_count, tile_size, labeled_sources):
            yield samples.store_image(samples.downscale_sample(sample, patch_count), fitter.store)

    def _compare_results(
        self, before: SampleResults, after: SampleResults, thresholds: Sequence[float]
    ) -> tuple[str | None, str]:
        """Return the gate's objection, if any, and both scores as text. The thresholds are refitted, so F1 is free."""
        gate = ValidationGate(before.samples, before.classes, thresholds, *self.tolerances, math.inf)
        first = gate.compute_score(before.detections)
        score = gate.compute_score(after.detections)
        return gate.find_regression(score, first, first), f"validation AP50 {first.ap50:.1f} to {score.ap50:.1f}"
