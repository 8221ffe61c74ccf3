"""Builds a classifier and its metadata from a config, for `fit` and for benchmark runs."""

import copy
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict
from mmengine.registry import DefaultScope
from mmpretrain.registry import MODELS

from fsdet_ext.engine.checkpoints import read_stored_model
from fsdet_ext.engine.model_file import StoredModel, remove_loader_keys
from fsdet_ext.engine.precision import get_default_device
from fsdet_ext.engine.runner import load_state
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.backbones.normalization import resolve_normalization
from fsdet_ext.models.classifiers.few_shot_classifier import FewShotClassifier, compute_score_threshold
from fsdet_ext.structures.metadata import ModelMetadata, RunRecord


def read_load_from(cfg: Config) -> StoredModel | None:
    if not cfg.load_from:
        return None
    model = read_stored_model(Path(cfg.load_from).expanduser())
    if model.info["task"] != "classification":
        raise FsdetError(f"load_from={cfg.load_from} is a detector, and the config is for a classifier.")
    return model


def resolve_model_config(model_cfg: ConfigDict, num_classes: int, previous: StoredModel | None) -> ConfigDict:
    """Return `model_cfg` with `num_classes` filled in, and "auto" normalization resolved: from `previous`, if given."""
    resolved = copy.deepcopy(model_cfg)
    resolved.num_classes = num_classes
    if resolved.get("data_preprocessor"):
        trained_preprocessor = previous.info["model"].get("data_preprocessor") if previous else None
        resolved.data_preprocessor = resolve_normalization(
            resolved.data_preprocessor, resolved.backbone, trained_preprocessor
        )
    return resolved


def initialize_weights(model: FewShotClassifier, previous: StoredModel | None, model_cfg: ConfigDict) -> None:
    """Load `previous` without its supports, or else pretrained weights. A head of another type or size starts anew."""
    if previous is None:
        model.init_weights()
        return
    old_cfg = previous.info["model"]
    is_same_head = old_cfg["head"]["type"] == model_cfg.head.type and old_cfg["num_classes"] == model_cfg.num_classes
    skipped = ("supports.",) if is_same_head else ("supports.", "head.")
    load_state(
        model, {name: tensor for name, tensor in previous.state.items() if not name.startswith(skipped)}, skipped
    )


def build_classifier(
    cfg: Config, previous: StoredModel | None, num_classes: int
) -> tuple[FewShotClassifier, ConfigDict]:
    """Return the model in eval mode on the default device, and its config. `previous` overrides `num_classes`."""
    if previous:
        num_classes = previous.info["model"]["num_classes"]
    model_cfg = resolve_model_config(cfg.model, num_classes, previous)
    with DefaultScope.overwrite_default_scope("mmpretrain"):
        model = MODELS.build(copy.deepcopy(model_cfg))
        initialize_weights(model, previous, model_cfg)
    model.to(get_default_device()).eval()
    model.set_precision(cfg.precision, cfg.get("accelerate", True))
    return model, model_cfg


def build_metadata(
    model_cfg: ConfigDict, pipeline: Sequence[Mapping[str, Any]], classes: list[str], run: RunRecord
) -> ModelMetadata:
    """Return the metadata of a model file. A checkpoint has no supports, so its `classes` are empty."""
    settings = remove_loader_keys(model_cfg)
    if weights := settings["backbone"].get("weights"):
        settings["backbone"]["weights"] = Path(weights).name
    return ModelMetadata(
        task="classification",
        classes=classes,
        model=settings,
        pipeline=remove_loader_keys(pipeline),
        score_threshold=compute_score_threshold(len(classes)),
        run=run,
    )
