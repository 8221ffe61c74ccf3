"""`fsdet add` for a detector. New classes get a new head; an old head changes only for its own classes."""

import copy
import logging
from collections.abc import Collection, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch
from mmengine.config import Config

from fsdet_ext.apis.detection.fit import fitting
from fsdet_ext.apis.detection.fit.addition import Addition, finish_addition, read_addition
from fsdet_ext.apis.detection.fit.base_heads import matches_bundled_head
from fsdet_ext.apis.detection.fit.encoded_samples import Copies, EncodedSample, is_labeled_for
from fsdet_ext.apis.detection.fit.estimate import SampleResults, score_group, split_folds
from fsdet_ext.apis.detection.fit.group_fitter import GroupFitter
from fsdet_ext.apis.detection.fit.schedule import Schedule
from fsdet_ext.apis.detection.fit.time_budget import TimeBudget
from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.datasets.user_data import UserData
from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.models.prototype import matching
from fsdet_ext.structures import grid
from fsdet_ext.structures.metadata import ModelMetadata

log = logging.getLogger(__name__)

Scores = dict[str, tuple[float | None, float | None, str]]  # a class's AP50 before and after, and how it was measured

_WARM_START_SCHEDULE = Schedule(iterations=60, learning_rate=0.002)
_AP50_TOLERANCE = 1.0
_MIN_GATE_IMAGES = 3
_REJECTION_CONFIDENCE = 0.9
_BOOTSTRAP_SAMPLES = 200
_MIN_BOX_COVERAGE = 0.3  # of a patch, for it to count as inside a box
_MAX_NEGATIVE_SIMILARITY = 0.6  # as a fraction of the median similarity within a class's own boxes


@dataclass(frozen=True)
class _Examples:
    new: Sequence[Copies]
    stored: Sequence[Copies]
    known_sources: Collection[str]  # of the new images that the model has already trained on
    corrected_classes: Collection[str]  # whose stored boxes the new labels replace


def add(model: Detector, data: UserData, cfg: Config) -> tuple[StoredModel, Scores]:
    """Return the extended model, and the old classes' AP50 before and after."""
    with closing(fitting.open_tensor_store()) as store:
        addition = read_addition(model, data, cfg, store)
        return _add_data(model, addition, GroupFitter(cfg, model.model, store, TimeBudget()))


def _add_data(model: Detector, addition: Addition, fitter: GroupFitter) -> tuple[StoredModel, Scores]:
    detector = fitter.detector
    metadata = copy.deepcopy(model.stored.info)
    replacement = addition.replacement
    encoded = fitter.encoder.encode_with_copies([*addition.samples, *replacement.kept], fitter.budget)
    new_count = len(addition.samples)
    examples = _Examples(
        encoded[:new_count], encoded[new_count:], replacement.known_sources, replacement.removed_counts
    )
    scores: Scores = {}
    for group_index, classes in enumerate(detector.split_classes(model.classes)):
        scores |= _update_group(fitter, metadata, group_index, classes, examples)
    if addition.new_classes:
        _add_group(fitter, metadata, addition.new_classes, examples)
    metadata["run"]["training"]["fit"]["mirror"] = fitter.encoder.augmentations.mirrored
    return finish_addition(fitter.cfg, StoredModel(detector.state_dict(), metadata), addition), scores


def _update_group(
    fitter: GroupFitter, metadata: ModelMetadata, group_index: int, classes: list[str], examples: _Examples
) -> Scores:
    """Train a head again if its examples have changed, and refit its thresholds and its estimate."""
    cfg = fitter.cfg
    detector = fitter.detector
    old_estimate = dict(metadata["run"]["estimate"]["per_class"])
    new = [copies for copies in examples.new if is_labeled_for(copies[0], classes)]
    stored = [copies for copies in examples.stored if is_labeled_for(copies[0], classes)]
    has_new_boxes = any(copies[0].class_names for copies in new)
    only_negatives = not any(copies[0].class_names for copies in examples.new)
    is_corrected = any(name in examples.corrected_classes for name in classes)
    if not (has_new_boxes or only_negatives or is_corrected):
        return {name: (old_estimate.get(name), old_estimate.get(name), "unchanged") for name in classes}

    encoded = [*new, *stored]
    old_group = detector.get_groups()[group_index]
    unseen_sources = {copies[0].sample.source for copies in new} - set(examples.known_sources)
    folds = split_folds([copies[0].sample for copies in encoded], classes, cfg.folds)
    # A restart from the base head lets every image be held out, but would discard what a stream has learned.
    if "stream" in metadata["run"]["training"] or not (cfg.load_from or matches_bundled_head(detector)):
        schedule = Schedule(
            _WARM_START_SCHEDULE.iterations if cfg.train_cfg.max_iters is None else cfg.train_cfg.max_iters,
            cfg.optim_wrapper.optimizer.lr or _WARM_START_SCHEDULE.learning_rate,
            cfg.learned_share or 1.0,
            fitter.choose_pixel_iterations(encoded, classes),
        )
        folds = [sources & unseen_sources for sources in folds if sources & unseen_sources]
        result = fitter.fit_group(encoded, classes, schedule, fitter.select_folds(folds), old_group)
    else:
        result = fitter.fit_group(
            encoded, classes, fitter.choose_schedule(encoded, classes), fitter.select_folds(folds)
        )

    group = result.final.group
    held_out = result.held_out
    method = "by cross-validation"
    if held_out and not is_corrected:
        encoded_by_sample = {id(copies[0].sample): copies[0] for copies in encoded}
        before = score_group(old_group, [encoded_by_sample[id(sample)] for sample in held_out.samples], classes)
        if is_clearly_worse(held_out, before, unseen_sources):
            group = old_group
            held_out = before.select_sources(unseen_sources)
            method = "old weights, on the new images"
    detector.set_group(group_index, group)
    _store_thresholds(cfg, metadata, classes, held_out)
    new_estimate = metadata["run"]["estimate"]["per_class"]
    return {name: (old_estimate.get(name), new_estimate.get(name), method) for name in classes}


def is_clearly_worse(after: SampleResults, before: SampleResults, unseen_sources: Collection[str]) -> bool:
    """A paired bootstrap over the held-out images that the old head has not trained on either."""
    sources = {sample.source for sample in after.samples} & set(unseen_sources)
    if len(sources) < _MIN_GATE_IMAGES:
        return False
    after = after.select_sources(sources)
    before = before.select_sources(sources)
    losses = [
        before.compute_mean_score(weights) - after.compute_mean_score(weights)
        for weights in after.resample_weights(_BOOTSTRAP_SAMPLES)
    ]
    if np.quantile(losses, 1 - _REJECTION_CONFIDENCE) <= _AP50_TOLERANCE:
        return False
    log.info(
        "Update rejected: AP50 on the new images fell from %.1f to %.1f. The previous weights are kept",
        before.compute_mean_score(),
        after.compute_mean_score(),
    )
    return True


def _add_group(fitter: GroupFitter, metadata: ModelMetadata, classes: list[str], examples: _Examples) -> None:
    encoded = [copies for copies in examples.new if is_labeled_for(copies[0], classes)]
    labeled_sources = {copies[0].sample.source for copies in encoded if copies[0].class_names}
    selected = set(map(id, encoded))
    others = [
        copies
        for copies in (*examples.new, *examples.stored)
        if id(copies) not in selected and copies[0].sample.source not in labeled_sources
    ]
    encoded += _find_negatives(fitter, encoded, others, classes)
    folds = split_folds([copies[0].sample for copies in encoded], classes, fitter.cfg.folds)
    result = fitter.fit_group(encoded, classes, fitter.choose_schedule(encoded, classes), fitter.select_folds(folds))
    fitter.detector.set_group(len(fitter.detector.heads), result.final.group)
    metadata["classes"] += classes
    metadata["model"]["num_classes"] = fitter.detector.num_classes
    metadata["model"]["groups"] = [head.num_classes for head in fitter.detector.heads]
    metadata["class_thresholds"] += [fitter.cfg.score_threshold] * len(classes)
    _store_thresholds(fitter.cfg, metadata, classes, result.held_out)


def _store_thresholds(cfg: Config, metadata: ModelMetadata, classes: list[str], held_out: SampleResults | None) -> None:
    """Set one head's thresholds and estimate. An overall estimate needs one cross-validation over all classes."""
    estimate = metadata["run"]["estimate"]
    per_class = estimate["per_class"] | (held_out.compute_class_scores() if held_out else dict.fromkeys(classes))
    if held_out and classes == metadata["classes"]:
        estimate |= held_out.compute_estimate()
    else:
        estimate |= {"value": None, "interval": None, "per_class": per_class}
    if held_out:
        first = metadata["classes"].index(classes[0])
        metadata["class_thresholds"][first : first + len(classes)] = held_out.choose_thresholds(
            cfg.score_threshold, cfg.own_data.partial_labels
        )


@torch.no_grad()
def _find_negatives(
    fitter: GroupFitter, examples: Sequence[Copies], others: Sequence[Copies], classes: Sequence[str]
) -> list[Copies]:
    """Return those of `others`, which were labeled for other classes, in which nothing resembles `classes`."""
    head, _ = fitter.heads.initialize_head([copies[0] for copies in examples], classes)
    templates = head.prototypes.get_templates()

    def compute_peak_similarity(item: EncodedSample, inside_boxes: bool) -> float:
        similarity = matching.compute_similarity(head.projections(item.features[None]), templates)[
            0, : len(classes)
        ].amax(0)
        is_inside = grid.compute_coverage(item.bboxes, item.grid_shape).sum(0) > _MIN_BOX_COVERAGE
        return float(similarity.cpu().masked_fill(is_inside != inside_boxes, 0).max())

    median = torch.tensor(
        [compute_peak_similarity(copies[0], True) for copies in examples if copies[0].class_names]
    ).median()
    limit = _MAX_NEGATIVE_SIMILARITY * median
    return [copies[:1] for copies in others if compute_peak_similarity(copies[0], False) < limit]
