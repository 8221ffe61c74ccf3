"""`fsdet add` for a real-time detector: it is fine-tuned on its examples and the new data, without a teacher."""

import copy
from collections.abc import Sequence
from contextlib import closing

import torch
from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope

from fsdet_ext.apis.detection.fit import adding, fitting, symmetry
from fsdet_ext.apis.detection.fit.addition import Addition, finish_addition, read_addition
from fsdet_ext.apis.detection.fit.estimate import SampleResults, split_folds
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.apis.detection.realtime import training
from fsdet_ext.apis.detection.realtime.soft_labels import (
    SoftSample,
    add_detections,
    build_soft_sample,
    list_unlabeled_classes,
    mix_samples,
)
from fsdet_ext.datasets.user_data import UserData
from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.models.detectors.realtime_detector import RealtimeDetector
from fsdet_ext.structures.metadata import ModelMetadata

_ITERATIONS = 200
_MIN_NEW_FRACTION = 0.5  # of the views


def add(model: Detector, data: UserData, cfg: Config) -> tuple[StoredModel, adding.Scores]:
    """Return the extended model, and the old classes' AP50 before and after."""
    with closing(fitting.open_tensor_store()) as store, DefaultScope.overwrite_default_scope("mmdet"):
        addition = read_addition(model, data, cfg, store)
        metadata = copy.deepcopy(model.stored.info)
        _append_classes(metadata, addition)
        student = _build_student(model, metadata, cfg.randomness.seed)
        results = _fine_tune(student, model, metadata, addition, cfg)

        before, after, method = _compare_old_classes(model, student, addition, results)
        has_corrections = bool(addition.new_classes or addition.replacement.removed_counts)
        if results and not has_corrections and adding.is_clearly_worse(after, before, _get_sources(results.samples)):
            student, results, after, method = model.model, None, before, "old weights, on the new images"
        _store_results(cfg, metadata, model.classes, results)
        stored = finish_addition(cfg, StoredModel(student.state_dict(), metadata), addition)
    scores_before, scores_after = before.compute_class_scores(), after.compute_class_scores()
    return stored, {name: (scores_before[name], scores_after[name], method) for name in model.classes}


def _get_sources(samples: Sequence[Sample]) -> set[str]:
    return {sample.source for sample in samples}


def _append_classes(metadata: ModelMetadata, addition: Addition) -> None:
    new_classes = addition.new_classes
    if not new_classes:
        return
    metadata["classes"] += new_classes
    metadata["model"]["num_classes"] = len(metadata["classes"])
    metadata["class_thresholds"] += [metadata["score_threshold"]] * len(new_classes)
    records = metadata["run"]["training"]
    records["distillation"]["class_groups"].append(new_classes)
    crops = symmetry.collect_crops([*addition.samples, *addition.replacement.kept])
    confusable = symmetry.find_confusable_classes(crops, [symmetry.mirror_crops])
    records["fit"]["mirror"] = [name for name in (*records["fit"]["mirror"], *new_classes) if name not in confusable]


def _build_student(model: Detector, metadata: ModelMetadata, seed: int) -> RealtimeDetector:
    """Return a trainable copy of the model. The outputs of further classes have their initial weights."""
    torch.manual_seed(seed)
    student = MODELS.build(ConfigDict(metadata["model"]))
    for name, tensor in student.state_dict().items():
        old_tensor = model.stored.state[name]
        (tensor[: len(old_tensor)] if tensor.ndim else tensor).copy_(old_tensor)
    return student.to(model.device)


def _fine_tune(
    student: RealtimeDetector, model: Detector, metadata: ModelMetadata, addition: Addition, cfg: Config
) -> SampleResults | None:
    """Return the results on some of the new images, before the student has trained on them."""
    classes = metadata["classes"]
    new = _complete_labels(model, fitting.mark_partial(cfg, addition.samples), metadata)
    stored = _complete_labels(model, addition.replacement.kept, metadata)
    unseen = [sample for sample in addition.samples if sample.source not in addition.replacement.known_sources]
    held_out_sources = next(iter(split_folds(unseen, classes, cfg.folds)), set())
    held_out = [sample for sample in unseen if sample.source in held_out_sources]
    trainer = training.StudentTrainer(cfg, classes, training.read_augmentations(metadata))
    trainer.stage.optim_wrapper.optimizer.lr *= training.FINE_TUNING_LR_FACTOR
    iterations = trainer.stage.train_cfg.max_iters or _ITERATIONS
    return trainer.train_with_validation(student, mix_samples(new, stored, _MIN_NEW_FRACTION), held_out, iterations)


def _complete_labels(model: Detector, samples: Sequence[Sample], metadata: ModelMetadata) -> list[SoftSample]:
    """The old model labels the classes that a sample is not labeled for. Those that it lacks are ignored there."""
    sources = []
    for sample, detections in zip(samples, training.detect_in_samples(model.model, samples), strict=True):
        unlabeled = list_unlabeled_classes(sample, metadata)
        is_needed = torch.tensor([name in unlabeled for name in model.classes])[detections.labels]
        completed = add_detections(sample, detections[is_needed], model.classes, model.thresholds)
        sources.append(build_soft_sample(completed, metadata["classes"], unlabeled - set(model.classes)))
    return sources


def _compare_old_classes(
    model: Detector, student: RealtimeDetector, addition: Addition, results: SampleResults | None
) -> tuple[SampleResults, SampleResults, str]:
    """Return the results of both models on the same images, and a description of those."""
    has_old_class = results and any(box.label in model.classes for item in results.samples for box in item.boxes)
    if results and has_old_class:
        after, method = results, "on held-out new images"
    else:
        examples = addition.replacement.kept or addition.samples
        classes = [*model.classes, *addition.new_classes]
        after = SampleResults(examples, training.detect_in_samples(student, examples), classes)
        method = "on the training images"
    before = SampleResults(after.samples, training.detect_in_samples(model.model, after.samples), after.classes)
    return before, after, method


def _store_results(
    cfg: Config, metadata: ModelMetadata, old_classes: Sequence[str], results: SampleResults | None
) -> None:
    """The new images decide the thresholds and the estimates of the new classes. An overall estimate needs all."""
    estimate = metadata["run"]["estimate"]
    new_classes = metadata["classes"][len(old_classes) :]
    thresholds, new_estimate = fitting.summarize_results(cfg, metadata["classes"], results)
    metadata["class_thresholds"][len(old_classes) :] = thresholds[len(old_classes) :]
    per_class = estimate["per_class"] | {name: new_estimate["per_class"].get(name) for name in new_classes}
    estimate |= {"value": None, "interval": None, "per_class": per_class}
    metadata["run"]["training"]["distillation"]["teacher_score"] = None
