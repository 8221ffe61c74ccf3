"""Chooses the labeled images on which a stream's updates are validated. No candidate is scored on its training data."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from mmengine.config import Config

from fsdet_ext.apis.detection.fit import samples
from fsdet_ext.apis.detection.fit.estimate import split_folds
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.apis.evaluation.records import match_class_names
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.structures.annotations import ImageRecord

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ValidationPlan:
    """Every update trains on `examples` and is validated on `held_out`, which has no box of `missing_classes`."""

    examples: Sequence[Sample]
    held_out: Sequence[Sample]
    missing_classes: Sequence[str]


def plan_validation(model: Detector, trusted: Sequence[ImageRecord], cfg: Config) -> ValidationPlan:
    """Validate on the model's held-out examples, and on the `trusted` images that it has not trained on."""
    stored = samples.decode_examples(model.stored)
    examples = [sample for sample in stored if not sample.held_out]
    max_count = cfg.guards.trusted.pictures * (1 if examples else 2)
    trusted_samples = _cut_trusted_images(model, trusted, max_count)
    if not examples:
        examples, trusted_samples = _split_trusted_images(model, trusted_samples)
    trained_sources = set(model.stored.info["run"].get("sources", ())) | {sample.source for sample in examples}
    seen_sources = {sample.source for sample in trusted_samples} & trained_sources
    if seen_sources:
        log.info("%d --trusted images are among the model's examples, and are not validated on", len(seen_sources))
    held_out = [sample for sample in stored if sample.held_out]
    held_out += [sample for sample in trusted_samples if sample.source not in trained_sources]
    held_out_classes = {box.label for sample in held_out for box in sample.boxes}
    missing_classes = [name for name in model.classes if name not in held_out_classes]
    if trusted and missing_classes:
        raise FsdetError(
            f"--trusted has no box of {format_list(missing_classes)} in an image that the model has not trained on, "
            "so updates cannot be validated for every class. Add such images."
        )
    return ValidationPlan(examples, held_out, missing_classes)


def _cut_trusted_images(model: Detector, trusted: Sequence[ImageRecord], max_count: int) -> list[Sample]:
    records, _ = match_class_names(trusted, model.classes)
    patch_count = samples.get_working_patch_count(model.model)
    return samples.cut_samples(records, patch_count, model.tile, max_count, False, model.intensity)


def _split_trusted_images(model: Detector, trusted: Sequence[Sample]) -> tuple[list[Sample], list[Sample]]:
    """For a model without examples: about half of the images to train on, and the others to validate on."""
    validation_sources = next(iter(split_folds(trusted, model.classes, 2)), None)
    if not validation_sources:
        raise FsdetError(
            f"The stream needs labeled examples to train on. {model.stored.describe_missing_examples()} "
            "Without them, give two or more labeled images per class with --trusted."
        )
    training = [sample for sample in trusted if sample.source not in validation_sources]
    return training, [sample for sample in trusted if sample.source in validation_sources]
