"""The data of `fsdet add`, for either kind of detector: its checks, and its merging with the stored examples."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from mmengine.config import Config

from fsdet_ext.apis.detection.fit import fitting, samples
from fsdet_ext.apis.detection.fit.known_images import Replacement, replace_known_images
from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.datasets.user_data import UserData
from fsdet_ext.engine.config import read_config
from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.engine.tensor_store import TensorStore
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.models.task_modules.class_exclusion import find_overlapping_classes
from fsdet_ext.protocols import normalize_class_name
from fsdet_ext.structures.annotations import ImageRecord, count_boxes

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Addition:
    """The new data, under the model's class names, and what remains of the model's examples."""

    records: Sequence[ImageRecord]
    samples: Sequence[samples.Sample]
    new_classes: list[str]
    replacement: Replacement


def read_addition(model: Detector, data: UserData, cfg: Config, store: TensorStore) -> Addition:
    if "fit" not in model.stored.info["run"]["training"]:
        raise FsdetError("`add` needs a detector from `fsdet fit`. Run `fsdet fit` on all of the data.")
    if not model.stored.examples:
        raise FsdetError(
            f"`add` needs the model's examples. {model.stored.describe_missing_examples()} "
            "Without them, run `fsdet fit` on all of the data."
        )
    _reject_fixed_settings(cfg, model)
    records = _rename_to_model_classes(data.list_records(data.get_splits(testing=False)), model.classes)
    labeled_classes = {box.label for record in records for box in record.boxes if not box.crowd}
    new_classes = sorted(labeled_classes - set(model.classes))
    replacement = replace_known_images(
        samples.decode_examples(model.stored),
        records,
        model.tile,
        model.intensity,
        keep_other_objects=bool(new_classes) and len(new_classes) == len(labeled_classes),
    )
    if replacement.known_sources:
        log.info("%d images are already in the model: their new labels win", len(replacement.known_sources))
    patch_count = samples.get_working_patch_count(model.model)
    new_samples = samples.cut_all_samples(
        records, patch_count, model.tile, cfg.own_data.partial_labels, model.intensity, store
    )
    _require_examples(model.classes, [*new_samples, *replacement.kept])
    return Addition(records, new_samples, new_classes, replacement)


def finish_addition(cfg: Config, model: StoredModel, addition: Addition) -> StoredModel:
    """Return the trained `model` with the label counts, the overlapping classes and the examples of both data sets."""
    metadata = model.info
    old_counts = metadata["run"]["counts"]
    metadata["run"]["counts"] = {
        name: max(0, old_counts.get(name, 0) - addition.replacement.removed_counts[name]) + count
        for name, count in count_boxes(addition.records, metadata["classes"]).items()
    }
    if "overlapping_classes" in metadata:
        pairs = find_overlapping_classes(sample.boxes for sample in addition.samples)
        metadata["overlapping_classes"] += [pair for pair in pairs if pair not in metadata["overlapping_classes"]]
    examples = [*addition.replacement.kept, *fitting.mark_partial(cfg, addition.samples)]
    return fitting.store_examples(cfg, model, examples, capacity_factor=2)


def _reject_fixed_settings(cfg: Config, model: Detector) -> None:
    """`fit` fixes the architecture and the resolution. An option may repeat their values, but not change them."""
    for key, value in {
        "time_budget": cfg.get("time_budget"),
        "own_data.unlabeled": cfg.own_data.get("unlabeled"),
    }.items():
        if value:
            raise FsdetError(f"{key} applies to `fsdet fit`, and not to `add`. Remove the option.")
    defaults = read_config(cfg.filename)
    fitted = _flatten({"tile": model.tile, "model": model.stored.info["model"]})
    default_values = _flatten({"tile": defaults.get("student", defaults).tile, "model": defaults.model})
    for key, value in _flatten({"tile": cfg.get("student", cfg).tile, "model": cfg.model}).items():
        if value not in (default_values.get(key), fitted.get(key)):
            raise FsdetError(
                f"`add` cannot change {key} from {fitted.get(key)!r} to {value!r}. "
                "Run `fsdet fit` with that option on all of the data."
            )


def _flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _rename_to_model_classes(records: Sequence[ImageRecord], classes: Sequence[str]) -> list[ImageRecord]:
    names = {normalize_class_name(name): name for name in classes}
    return [
        record.replace_boxes(
            replace(box, label=names.get(normalize_class_name(box.label), box.label)) for box in record.boxes
        )
        for record in records
    ]


def _require_examples(classes: Sequence[str], examples: Sequence[samples.Sample]) -> None:
    labeled_classes = {box.label for sample in examples for box in sample.boxes}
    if lost := [name for name in classes if name not in labeled_classes]:
        raise FsdetError(
            f"The new labels replace every example of {format_list(lost)}, and `add` cannot remove a class. "
            "Run `fsdet fit` on all of the data."
        )
