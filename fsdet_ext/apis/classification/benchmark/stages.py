"""Builds the plain mmengine config of each classification stage from a few-shot config."""

import copy
from typing import Any

from mmengine.config import Config, ConfigDict
from mmpretrain.registry import MODELS

from fsdet_ext.apis.classification.building import resolve_model_config
from fsdet_ext.datasets.class_directories import ImagesByClass
from fsdet_ext.datasets.class_splits import ClassSplits
from fsdet_ext.datasets.episodic_dataset import write_image_list
from fsdet_ext.engine.config import copy_config
from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.engine.runner import run_on_rank_zero
from fsdet_ext.engine.stage_context import StageContext
from fsdet_ext.engine.stages import (
    apply_base_stage,
    complete_model_config,
    configure_hooks,
    finalize_training_config,
    resolve_device_settings,
)
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import get_cache_directory
from fsdet_ext.models.cls_heads.base import FewShotHead
from fsdet_ext.protocols import EpisodeExperiment, build_experiment

PRETRAINING_STAGE = "pre-training"
TRAINING_STAGE = "training"


def read_experiment(cfg: Config) -> EpisodeExperiment:
    return build_experiment(EpisodeExperiment, cfg.few_shot)


def get_head_class(cfg: Config) -> type[FewShotHead[Any]]:
    head_class = MODELS.get(cfg.model.head.type)
    if head_class is None:
        raise FsdetError(f"No head is registered as {cfg.model.head.type!r}. Try ProtoNetHead.")
    return head_class


def read_splits(cfg: Config) -> ClassSplits:
    needs_base = bool(cfg.train_cfg.max_iters or cfg.get("base_stage") or get_head_class(cfg).uses_base_features)
    return ClassSplits(read_experiment(cfg), get_cache_directory(cfg.cache_dir), needs_base)


def list_stage_settings(cfg: Config) -> dict[str, Config]:
    """Return the settings of each stage that has iterations, in order. `load_from` replaces pre-training."""
    stages = {}
    if cfg.get("base_stage") and not cfg.load_from:
        stages[PRETRAINING_STAGE] = apply_base_stage(cfg)
    stages[TRAINING_STAGE] = copy_config(cfg)
    return {name: stage for name, stage in stages.items() if stage.train_cfg.max_iters}


def resolve_episode(stage: Config) -> ConfigDict:
    """Set the way, shot and queries that the training data set leaves to the experiment, and return its config."""
    experiment = read_experiment(stage)
    dataset = stage.train_dataloader.dataset
    dataset.way = dataset.way or experiment.way
    dataset.shot = dataset.shot or experiment.shot
    dataset.queries = dataset.queries or experiment.queries or dataset.shot
    if get_head_class(stage).episodic:
        dataset.image_count = None
    return dataset


def get_validation_episode(stage: Config, data: ClassSplits) -> dict[str, int]:
    experiment = read_experiment(stage)
    shot = resolve_episode(stage).shot
    return {"way": min(experiment.way, len(data.val)), "shot": shot, "queries": experiment.queries or shot}


def build_training_config(stage: Config, data: ClassSplits, previous: StoredModel | None) -> Config:
    """Complete `stage` in place. `previous` is the model whose weights and normalization it starts from."""
    stage.model = resolve_model_config(stage.model, len(data.train), previous)
    stage.randomness.seed += read_experiment(stage).support_seed
    stage.train_dataloader.batch_size = 1  # an item is a whole episode
    resolve_episode(stage).ann_file = _write_image_list(stage, data.train)
    complete_model_config(stage)
    resolve_device_settings(stage)
    context = StageContext(
        stage.model,
        cache_dir=stage.cache_dir,
        validation_dataloader=build_dataloader_config(stage, data.val) if data.val else None,
        validation_episode=get_validation_episode(stage, data) if data.val else None,
    )
    configure_hooks(stage, context)
    return finalize_training_config(stage)


def build_dataloader_config(cfg: Config, images_by_class: ImagesByClass) -> ConfigDict:
    """Return the config of a dataloader that reads `images_by_class` through the test pipeline."""
    dataloader = copy.deepcopy(cfg.test_dataloader)
    dataloader.dataset.ann_file = _write_image_list(cfg, images_by_class)
    return dataloader


def _write_image_list(cfg: Config, images_by_class: ImagesByClass) -> str:
    return run_on_rank_zero(lambda: write_image_list(images_by_class, get_cache_directory(cfg.cache_dir)))
