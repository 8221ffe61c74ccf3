"""Fits the prototype head and the pixel branch of one group of classes, and cross-validates them."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from mmengine.config import Config

from fsdet_ext.apis.detection.fit import branch_training
from fsdet_ext.apis.detection.fit import schedule as scheduling
from fsdet_ext.apis.detection.fit.augmented_copies import SampleEncoder
from fsdet_ext.apis.detection.fit.base_heads import load_base_branch
from fsdet_ext.apis.detection.fit.branch_training import BranchDataset, FusionWeights
from fsdet_ext.apis.detection.fit.encoded_samples import Copies, EncodedSample, detect_in_samples
from fsdet_ext.apis.detection.fit.estimate import SampleResults
from fsdet_ext.apis.detection.fit.head_fitter import HeadFitter
from fsdet_ext.apis.detection.fit.schedule import Schedule
from fsdet_ext.apis.detection.fit.time_budget import TimeBudget, format_duration, measure_step_seconds
from fsdet_ext.engine.tensor_store import TensorStore
from fsdet_ext.models.detectors.class_group import ClassGroup
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.models.pixel.branch import PixelBranch
from fsdet_ext.visualization.progress import track_steps

log = logging.getLogger(__name__)

_MIN_TIMED_ITERATIONS = 100  # a shorter training is not worth an estimate
_MAX_BUDGET_SCALE = 4  # longer schedules overfit
_PROPOSAL_COST = 0.2  # of detecting in one sample, in steps of the prototype head
_BUDGET_RESERVE = 0.1  # the fraction of the remaining time that is left for validation and saving


class GroupRun(NamedTuple):
    """A trained group, its training samples, and for a fold the samples that it has not trained on."""

    group: ClassGroup
    items: Sequence[EncodedSample]
    held_out: Sequence[EncodedSample] = ()


class FitResult(NamedTuple):
    """The folds' groups train on less data and for fewer iterations, so `held_out` is pessimistic."""

    final: GroupRun
    folds: Sequence[GroupRun]
    held_out: SampleResults | None
    fusion_weights: FusionWeights


class GroupFitter:
    """`cfg` is a config like configs/fit/detector.py. The groups that it returns are not yet part of `detector`."""

    def __init__(self, cfg: Config, detector: FrozenDetector, store: TensorStore, budget: TimeBudget) -> None:
        self.heads = HeadFitter(cfg, detector)
        self.cfg = self.heads.cfg
        self.detector = detector
        self.store = store
        self.budget = budget
        self.encoder = SampleEncoder(self.cfg, detector, store, self.heads.get_semantic_axes)

    def choose_schedule(self, encoded: Sequence[Copies], classes: Sequence[str]) -> Schedule:
        """Choose from the data whatever the config leaves None."""
        schedule = self.heads.choose_schedule(encoded, classes)
        return replace(schedule, pixel_iterations=self.choose_pixel_iterations(encoded, classes))

    def choose_pixel_iterations(self, encoded: Sequence[Copies], classes: Sequence[str]) -> int:
        if not self.detector.pixel_branches:
            return 0
        requested = get_requested_pixel_iterations(self.cfg)
        if requested is not None:
            return requested
        box_count = scheduling.count_boxes([copies[0].class_names for copies in encoded], classes)
        return scheduling.compute_pixel_iteration_count(box_count, len(classes))

    def select_folds(self, folds: Sequence[set[str]]) -> Sequence[set[str]]:
        """Return the first folds that together hold out `cfg.validation_images`, or all of them."""
        limit = self.cfg.get("validation_images") or float("inf")
        return [fold for index, fold in enumerate(folds) if sum(map(len, folds[:index])) < limit]

    def fit_schedule_to_budget(
        self, encoded: Sequence[Copies], classes: Sequence[str], schedule: Schedule, fold_count: int
    ) -> Schedule:
        """Time a few steps and log an estimate. With a time budget, scale the schedule to the time that is left."""
        if self.budget.seconds is None and schedule.iterations + schedule.pixel_iterations < _MIN_TIMED_ITERATIONS:
            return schedule
        items = [copies[0] for copies in encoded if copies[0].has_any_class(classes)][
            : self.cfg.train_cfg.effective_batch
        ]
        head_seconds = measure_step_seconds(
            lambda count, callback: self.heads.train_head(
                items, classes, replace(schedule, iterations=count), None, callback
            )
        )
        pixel_seconds = 0.0
        if schedule.pixel_iterations:
            branch = self._build_branch(items, classes)
            dataset = BranchDataset(branch, items, classes, self.encoder.augmentations, TensorStore())
            pixel_seconds = measure_step_seconds(partial(branch_training.train_branch, self.cfg, branch, dataset))
        run_count = 1 + fold_count * self.cfg.fold_share
        seconds = run_count * (schedule.iterations * head_seconds + schedule.pixel_iterations * pixel_seconds)
        overhead = (1 + fold_count) * sum(map(len, encoded)) * _PROPOSAL_COST * head_seconds
        if self.budget.seconds is not None and seconds:
            available = max(0.0, (1 - _BUDGET_RESERVE) * self.budget.get_remaining_seconds() - overhead)
            scale = min(_MAX_BUDGET_SCALE, available / seconds)
            if not scale:
                log.warning("The time budget of %s is too short to train", format_duration(self.budget.seconds))
            schedule = scheduling.scale_schedule(schedule, scale, self.cfg.optim_wrapper.optimizer.lr)
            seconds *= scale
        log.info("Training takes about %s", format_duration(seconds + overhead))
        return replace(schedule, pixel_step_cost=pixel_seconds / head_seconds)

    def fit_group(
        self,
        encoded: Sequence[Copies],
        classes: Sequence[str],
        schedule: Schedule,
        folds: Sequence[set[str]],
        initial: ClassGroup | None = None,
    ) -> FitResult:
        """Train a group on all of `encoded`, and one without each fold, from `initial` or from the base weights."""
        fold_schedule = scheduling.scale_schedule(schedule, self.cfg.fold_share, schedule.learning_rate)
        initial_head, branch = initial or (None, None)
        if branch is None and self.detector.pixel_branches:
            branch = self._build_branch([copies[0] for copies in encoded], classes)
        items = [item for copies in encoded for item in copies]
        fold_runs = []
        with track_steps("Training", schedule.get_cost() + len(folds) * fold_schedule.get_cost()) as advance:
            for sources in folds:
                remaining = [item for item in items if item.sample.source not in sources]
                head = self.heads.train_head(remaining, classes, fold_schedule, initial_head, advance)
                group = self.train_branch(ClassGroup(head, branch), remaining, classes, fold_schedule, advance)
                held_out = [copies[0] for copies in encoded if copies[0].sample.source in sources]
                fold_runs.append(GroupRun(group, remaining, held_out))
            head = self.heads.train_head(items, classes, schedule, initial_head, advance)
            branch = fold_runs[0].group.branch if fold_runs else branch  # continues, so that its training is not wasted
            group = self.train_branch(ClassGroup(head, branch), items, classes, schedule, advance)
        is_trained = initial is not None or schedule.pixel_iterations >= branch_training.MIN_ITERATIONS
        default_weights = branch_training.choose_default_weights(items, classes, is_trained)
        return validate_runs(GroupRun(group, items), fold_runs, classes, default_weights)

    def train_branch(
        self,
        group: ClassGroup,
        items: Sequence[EncodedSample],
        classes: Sequence[str],
        schedule: Schedule,
        advance: Callable[[float], None],
    ) -> ClassGroup:
        """Return `group` with a trained copy of its branch."""
        if group.branch is None:
            return group
        branch = copy.deepcopy(group.branch).requires_grad_(False)
        if schedule.pixel_iterations:
            dataset = BranchDataset(branch, items, classes, self.encoder.augmentations, self.store)
            dataset.find_proposals(group.head)
            branch.head.requires_grad_()
            step_callback = partial(advance, schedule.pixel_step_cost)
            branch_training.train_branch(self.cfg, branch, dataset, schedule.pixel_iterations, step_callback)
        return ClassGroup(group.head, branch)

    def _build_branch(self, items: Sequence[EncodedSample], classes: Sequence[str]) -> PixelBranch:
        torch.manual_seed(self.cfg.randomness.seed)
        branch = self.detector.build_pixel_branch(len(classes))
        load_base_branch(branch)
        branch.to(self.detector.backbone.mean.device).eval()
        branch_training.fit_input_statistics(branch, items, classes)
        return branch


def validate_runs(
    final: GroupRun, folds: Sequence[GroupRun], classes: Sequence[str], default_weights: FusionWeights
) -> FitResult:
    """Score each fold's group on its held-out samples, and set the fusion weights of all groups from those."""
    samples = [item.sample for fold in folds for item in fold.held_out]
    weights = default_weights
    if final.group.branch is None:
        detections = [item for fold in folds for item in detect_in_samples([fold.group], fold.held_out)]
    else:
        candidates = [branch_training.predict_candidates(fold.group, item) for fold in folds for item in fold.held_out]
        weights = branch_training.choose_fusion_weights(samples, candidates, classes, default_weights)
        detections = branch_training.fuse_in_samples(samples, candidates, weights)
    for _, branch in (run.group for run in (final, *folds)):
        if branch is not None:
            branch.fusion_weights.copy_(torch.tensor(weights))
    return FitResult(final, folds, SampleResults(samples, detections, classes) if samples else None, weights)


def get_requested_pixel_iterations(cfg: Config) -> int | None:
    """A `train_cfg.max_iters` that is set also decides the pixel branch's, unless that is set too."""
    if "pixel_training" not in cfg:  # the config of a run without a pixel branch
        return 0
    iterations = cfg.pixel_training.train_cfg.max_iters
    if iterations is None and cfg.train_cfg.max_iters is not None:
        proportional = scheduling.PIXEL_ITERATIONS_PER_HEAD_ITERATION * cfg.train_cfg.max_iters
        return proportional if proportional >= branch_training.MIN_ITERATIONS else 0
    return iterations
