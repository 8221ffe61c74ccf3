"""Builds the plain mmengine config of each detection stage from a few-shot config."""

import copy
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.config import Config, ConfigDict

from fsdet_ext.apis.detection.benchmark import evaluators
from fsdet_ext.apis.detection.benchmark.dataset_configs import BoxFile, assign_boxes, get_innermost_dataset
from fsdet_ext.datasets.transforms.loading import remove_annotation_loader
from fsdet_ext.engine.components import get_parameter_defaults, is_subclass_block
from fsdet_ext.engine.config import copy_config
from fsdet_ext.engine.model_file import remove_loader_keys
from fsdet_ext.engine.runner_arguments import VALIDATION_KEYS
from fsdet_ext.engine.stage_context import StageContext
from fsdet_ext.engine.stages import (
    apply_base_stage,
    complete_model_config,
    configure_hooks,
    finalize_training_config,
    has_validation,
    resolve_device_settings,
)
from fsdet_ext.models.necks.sample_amplification import SampleAmplificationNeck
from fsdet_ext.protocols import Experiment, build_experiment
from fsdet_ext.structures.metadata import ModelMetadata, RunRecord

# Blocks whose `num_classes`, if they have one, does not count the detector's classes.
_CLASS_AGNOSTIC_BLOCKS = ("backbone", "neck", "rpn_head", "semantic_head", "calibration", "data_preprocessor")


def read_experiment(cfg: Config) -> Experiment:
    return build_experiment(Experiment, cfg.few_shot)


def has_amplification(model: Mapping[str, Any]) -> bool:
    return is_subclass_block(model.get("neck"), SampleAmplificationNeck, "mmdet")


def get_class_heads(settings: object, name: str = "model") -> list[dict[str, Any]]:
    """Return the blocks of a model config whose `num_classes` is the detector's class count."""
    if isinstance(settings, list | tuple):
        return [head for block in settings for head in get_class_heads(block, name)]
    if not isinstance(settings, dict) or name in _CLASS_AGNOSTIC_BLOCKS:
        return []
    nested_heads = [head for key, block in settings.items() for head in get_class_heads(block, key)]
    is_head = "num_classes" in settings or "num_classes" in get_parameter_defaults(settings.get("type"), "mmdet")
    return [settings, *nested_heads] if is_head else nested_heads


def set_classes(cfg: Config, classes: Sequence[str]) -> None:
    """Set the model's class count, and the class names where mmdet's inference APIs look for them."""
    for head in get_class_heads(cfg.model):
        head["num_classes"] = len(classes)
    if cfg.get("test_dataloader"):
        dataset = get_innermost_dataset(cfg.test_dataloader.dataset)
        dataset.metainfo = {**(dataset.get("metainfo") or {}), "classes": list(classes)}


def remove_training_modules(model: Mapping[str, Any], calibrated: bool = True) -> Any:
    """Return a model config without sample amplification, which has no weights and acts only in fine-tuning."""
    settings: Any = copy.deepcopy(model)
    if not calibrated and "calibration" in settings:
        settings["calibration"] = None
    if has_amplification(settings):
        settings["neck"] = settings["neck"].get("neck")
    if "neck" in get_parameter_defaults(settings.get("type"), "mmdet"):
        settings.setdefault("neck", None)  # so that an absent neck and an ablated one have one cache key
    return settings


def build_base_config(cfg: Config, boxes: BoxFile, validation: BoxFile | None = None) -> Config:
    stage = copy_config(cfg)
    stage.model = remove_training_modules(stage.model, calibrated=False)
    return build_training_config(apply_base_stage(stage), boxes, validation)


def build_finetune_config(
    cfg: Config,
    shots: BoxFile,
    base: BoxFile,
    validation: BoxFile | None = None,
    unseen_base_classes: Sequence[str] = (),
) -> Config:
    stage = copy_config(cfg)
    experiment = read_experiment(cfg)
    if stage.train_cfg.max_iters is None:
        stage.train_cfg.max_iters = math.ceil(round(experiment.finetune_iters * cfg.schedule_scale, 6))
    context = StageContext(
        stage.model,
        base_dataset=base.build_dataset_config(),
        bank=experiment.bank,
        cache_dir=cfg.cache_dir,
        unseen_base_classes=unseen_base_classes,
    )
    return build_training_config(stage, shots, validation, context)


def build_training_config(
    stage: Config, boxes: BoxFile, validation: BoxFile | None = None, context: StageContext | None = None
) -> Config:
    """Complete `stage` in place, to train on `boxes`."""
    assign_boxes(stage.train_dataloader, boxes)
    if validation and has_validation(stage):
        _fill_validation_settings(stage)
        _assign_evaluation_set(stage, "val", validation)
    _complete_stage(stage, boxes.classes, context or StageContext(stage.model, cache_dir=stage.get("cache_dir")))
    return finalize_training_config(stage)


def build_test_config(
    cfg: Config, test: BoxFile, shots: BoxFile | None, base: BoxFile | None, show_dir: Path | None
) -> Config:
    """`shots` and `base` serve a calibration that is fitted at test time. Without `shots`, there is no calibration."""
    stage = copy_config(cfg)
    stage.model = remove_training_modules(stage.model, calibrated=shots is not None)
    stage.resume = False
    stage.frozen = []
    for key in VALIDATION_KEYS:
        stage.pop(key, None)
    if shots:
        assign_boxes(stage.train_dataloader, shots)
    _assign_evaluation_set(stage, "test", test)
    if show_dir:
        show_hook = dict(type="ShowDetectionsHook", out_dir=str(show_dir), score_threshold=cfg.score_threshold)
        stage.custom_hooks = [*stage.custom_hooks, show_hook]
    base_dataset = base.build_dataset_config() if base else None
    context = StageContext(stage.model, is_training=False, base_dataset=base_dataset, cache_dir=cfg.cache_dir)
    _complete_stage(stage, test.classes, context)
    return stage


def build_inference_config(cfg: Config, classes: Sequence[str]) -> Config:
    """Return `cfg` with what `init_detector` and `DetInferencer` need. It still repeats the run."""
    resolved = copy_config(cfg)
    set_classes(resolved, classes)
    complete_model_config(resolved)
    visualizer = {"type": "DetLocalVisualizer", "vis_backends": [{"type": "LocalVisBackend"}]}
    resolved.visualizer = visualizer | dict(cfg.get("visualizer") or {})
    return resolved


def serialize_model_config(model: Mapping[str, Any]) -> dict[str, Any]:
    """Return what prediction needs of a model config, as plain data and without local directories."""
    settings = remove_loader_keys({**remove_training_modules(model), "train_cfg": None})
    for block in (settings.get("backbone") or {}, settings.get("calibration") or {}):
        if block.get("weights"):
            block["weights"] = Path(block["weights"]).name
    return settings


def build_metadata(stage: Config, classes: Sequence[str], start: str, run: RunRecord) -> ModelMetadata:
    """`start` is a digest of the data and the weights from which the stage starts."""
    test_dataset = get_innermost_dataset(stage.test_dataloader.dataset)
    return ModelMetadata(
        task="detection",
        classes=list(classes),
        model=serialize_model_config(stage.model),
        pipeline=remove_loader_keys(remove_annotation_loader(test_dataset.pipeline)),
        score_threshold=stage.score_threshold,
        start=start,
        run=run,
    )


def _fill_validation_settings(stage: Config) -> None:
    """The test's settings are the defaults of the validation's."""
    defaults = Config(dict(val_dataloader=copy.deepcopy(stage.test_dataloader)))
    defaults.merge_from_dict(dict(val_dataloader=stage.get("val_dataloader") or {}))
    stage.val_dataloader = defaults.val_dataloader
    stage.val_cfg = stage.get("val_cfg") or dict(type="ValLoop")
    if stage.get("val_evaluator") is None:
        stage.val_evaluator = evaluators.list_metrics(stage.test_evaluator, stage.few_shot.dataset)
        for metric in stage.val_evaluator:
            for key in ("outfile_prefix", "format_only"):  # they describe the test's results file
                metric.pop(key, None)


def _assign_evaluation_set(stage: Config, split: str, boxes: BoxFile) -> None:
    dataloader = stage[f"{split}_dataloader"]
    assign_boxes(dataloader, boxes)
    if dataloader.get("batch_size") != 1 and "batch_sampler" not in dataloader:
        dataloader.batch_sampler = ConfigDict(type="SameSizeBatchSampler")
    stage[f"{split}_evaluator"] = evaluators.list_metrics(stage[f"{split}_evaluator"], stage.few_shot.get("dataset"))
    evaluators.assign_ground_truth(stage[f"{split}_evaluator"], boxes)


def _complete_stage(stage: Config, classes: Sequence[str], context: StageContext) -> None:
    set_classes(stage, classes)
    complete_model_config(stage)
    resolve_device_settings(stage)
    configure_hooks(stage, context)
