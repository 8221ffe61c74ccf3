"""One update: `add` every correction to the first model, and commit the result if the validation gate accepts it.

Each update starts from the first model, so a changed or deleted annotation leaves no trace in the next version.
"""

import logging
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mmengine.config import Config

from fsdet_ext.apis.detection.fit.samples import select_balanced
from fsdet_ext.apis.fitting import get_preset, open_fit_config, read_validated_data
from fsdet_ext.apis.loading import build_predictor
from fsdet_ext.apis.tasks import get_task
from fsdet_ext.bundled import find_config
from fsdet_ext.continual.corrections.records import (
    Records,
    build_training_data,
    hold_out_records,
    list_trusted_records,
    read_corrections,
)
from fsdet_ext.continual.corrections.scoring import ModelComparison
from fsdet_ext.continual.corrections.versions import VersionDirectory
from fsdet_ext.continual.gate import ValidationScore
from fsdet_ext.deploy.server.label_studio.store import Correction
from fsdet_ext.engine.config import apply_options, parse_options, read_config
from fsdet_ext.engine.model_file import StoredModel, read_model_file
from fsdet_ext.engine.precision import use_device
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import digest_json

log = logging.getLogger(__name__)

_GATE_OPTION_PREFIXES = ("guards.", "most_versions=")  # these options go to the stream's config


@dataclass(frozen=True)
class UpdateSettings:
    directory: Path
    trusted: Records  # the validation set; without it, corrections are held out
    cfg_options: Sequence[str] = ()
    device: str | None = None
    batch_size: int | None = None

    def read_gate_config(self) -> Config:
        cfg = read_config(find_config("continual/stream.py"))
        apply_options(cfg, parse_options([text for text in self.cfg_options if text.startswith(_GATE_OPTION_PREFIXES)]))
        return cfg

    def open_add_config(self, model: StoredModel, partial_labels: bool = False) -> AbstractContextManager[Config]:
        options = [text for text in self.cfg_options if not text.startswith(_GATE_OPTION_PREFIXES)]
        return open_fit_config(
            model.info["task"], self.directory, None, None, partial_labels, options, self.batch_size, get_preset(model)
        )


def create_update_settings(
    model: StoredModel,
    directory: Path,
    trusted_path: Path | None,
    cfg_options: Sequence[str],
    device: str | None = None,
    batch_size: int | None = None,
) -> UpdateSettings:
    """Read the validation data and the configs now, so that an error stops the server's start and not an update."""
    settings = UpdateSettings(directory, {}, cfg_options, device, batch_size)
    max_count = settings.read_gate_config().guards.trusted.pictures
    with settings.open_add_config(model):
        pass
    if trusted_path is None:
        return settings
    data = read_validated_data(trusted_path, None, None, testing=True, task=model.info["task"])
    records = list_trusted_records(data, model.info["classes"])
    trained_sources = set(model.info["run"].get("sources", ()))
    unseen = [(source, record) for source, record in records.items() if source not in trained_sources]
    selected = select_balanced(unseen, lambda item: item[1].boxes, max_count)
    if not selected:
        raise FsdetError(f"--trusted {trusted_path} has no labeled image that the model has not trained on.")
    negatives = [(source, record) for source, record in unseen if not record.boxes]
    return replace(settings, trusted=dict([*selected, *negatives][:max_count]))


def digest_update(settings: UpdateSettings, corrections: Sequence[Correction]) -> str:
    """Return a digest of the inputs that decide an update's outcome."""
    labels = [[item.image_name, item.annotation.ground_truth, item.annotation.result] for item in corrections]
    return digest_json([labels, sorted(settings.trusted), list(settings.cfg_options)])


def run_update(settings: UpdateSettings, corrections: Sequence[Correction], images_directory: Path) -> None:
    """Log the outcome in the directory, unless there are too few corrections to train and to validate."""
    start_time = time.perf_counter()
    directory = VersionDirectory(settings.directory)
    state = directory.read_state()
    gate_cfg = settings.read_gate_config()
    first = read_model_file(directory.get_version_path(0))
    current = read_model_file(directory.get_version_path(state.version)) if state.version else first
    classes = first.info["classes"]
    records, is_partial = read_corrections(corrections, images_directory, first.info["task"], classes)
    trained_sources = {*first.info["run"].get("sources", ()), *current.info["run"].get("sources", ())}
    validation = settings.trusted or hold_out_records(
        records, trained_sources, classes, gate_cfg.guards.trusted.pictures
    )
    training = {source: record for source, record in records.items() if source not in validation}

    model: StoredModel | None = None
    entry: dict[str, Any]
    if not records and state.version:
        model = first
        entry = {"outcome": "taken", "reason": "no annotation is left, so these are the first model's weights"}
    elif not training or not any(record.boxes for record in validation.values()):
        log.info("No update yet: it needs one labeled image to train on, and another new one to validate on")
        return
    else:
        log.info("Training on %d images, and validating on %d others", len(training), len(validation))
        try:
            with use_device(settings.device):
                candidate = _train_candidate(first, training, is_partial, settings)
                comparison = ModelComparison(validation.values(), gate_cfg.guards.trusted)
                entry = _validate_candidate(comparison, candidate, first, current, settings)
            model = candidate if entry["outcome"] == "taken" else None
        except FsdetError as error:
            entry = {"outcome": "failed", "reason": str(error)}
    entry |= {"pictures": len(training), "seconds": round(time.perf_counter() - start_time, 1)}
    entry["inputs"] = digest_update(settings, corrections)
    entry = directory.commit_update(entry, model, len(state.updates), gate_cfg.most_versions)
    log.info("Update %d %s: %s", entry["update"], entry["outcome"], entry["reason"])


def _train_candidate(first: StoredModel, training: Records, is_partial: bool, settings: UpdateSettings) -> StoredModel:
    model = build_predictor(first, settings.directory, batch_size=settings.batch_size)
    data = build_training_data(training.values(), model.task, settings.directory)
    with settings.open_add_config(first, is_partial) as cfg:
        return get_task(model.task).add(model, data, cfg)[0]


def _validate_candidate(
    comparison: ModelComparison,
    candidate: StoredModel,
    first: StoredModel,
    current: StoredModel,
    settings: UpdateSettings,
) -> dict[str, Any]:
    def compute_score(model: StoredModel) -> ValidationScore:
        return comparison.compute_score(build_predictor(model, settings.directory, batch_size=settings.batch_size))

    after = compute_score(candidate)
    first_score = compute_score(first)
    before = first_score if current is first else compute_score(current)
    entry: dict[str, Any] = {"before": round(before.ap50, 2), "after": round(after.ap50, 2)}
    if regression := comparison.find_regression(after, first_score, before):
        return entry | {"outcome": "refused", "reason": f"{regression}. The previous version is kept"}
    reason = f"validation AP50 {before.ap50:.1f} to {after.ap50:.1f}, F1 {before.f1:.1f} to {after.f1:.1f}"
    if unvalidated_classes := [name for name in candidate.info["classes"] if name not in comparison.classes]:
        reason += f"; no validation image shows {format_list(unvalidated_classes)}"
    return entry | {"outcome": "taken", "reason": reason}
