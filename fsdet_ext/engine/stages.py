"""What the stages of every task have in common: their configs, their cache keys and their output files."""

import copy
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from mmengine.config import Config, ConfigDict

from fsdet_ext.engine import record
from fsdet_ext.engine.components import find_components
from fsdet_ext.engine.config import copy_config, format_config
from fsdet_ext.engine.custom_imports import list_config_sources
from fsdet_ext.engine.fingerprint import describe_external_inputs
from fsdet_ext.engine.model_file import FILE_NAME, StoredModel, write_model_file
from fsdet_ext.engine.precision import choose_precision, get_default_device
from fsdet_ext.engine.runner_arguments import VALIDATION_KEYS
from fsdet_ext.engine.stage_context import ConfigurableHook, ConfigurableModel, StageContext
from fsdet_ext.files import digest_files, digest_json
from fsdet_ext.outputs import InputFiles
from fsdet_ext.outputs.configs import read_generated_config, write_generated_config

log = logging.getLogger(__name__)

CONFIG_NAME = "resolved_config.py"
DATALOADER_KEYS = ("train_dataloader", "val_dataloader", "test_dataloader")

# What a stage's weights depend on, besides its data and precision.
_TRAINING_KEYS = ("model", "train_cfg", "optim_wrapper", "param_scheduler", "custom_hooks", "randomness", "frozen")
# Dataloader settings that a config leaves to the device with None, or by omission.
_CUDA_LOADER_DEFAULTS = {"batch_size": 8, "num_workers": 4, "pin_memory": True}
_CPU_LOADER_DEFAULTS = {"batch_size": 1, "num_workers": 0, "pin_memory": False}


def has_validation(cfg: Mapping[str, object] | Config) -> bool:
    return any(cfg.get(key) is not None for key in VALIDATION_KEYS)


def apply_base_stage(cfg: Config) -> Config:
    """Return the base stage's config.

    `model` and `default_hooks` in `base_stage` are merged into the top-level keys of the same name, and every other
    key overrides it. Validation is not inherited: its metrics name classes that the base stage lacks.
    """
    stage = copy_config(cfg)
    for key in VALIDATION_KEYS:
        stage.pop(key, None)
    checkpoint_hook = stage.default_hooks.get("checkpoint") or {}
    for key in ("save_best", "rule"):
        checkpoint_hook.pop(key, None)
    for key, value in copy.deepcopy(cfg.base_stage).items():
        if key in ("model", "default_hooks"):
            stage.merge_from_dict({key: value})
        else:
            stage[key] = value
    return stage


def complete_model_config(cfg: Config) -> None:
    """Let the model's class derive the settings of `cfg` that follow from `cfg.model`."""
    for model_class in find_components(cfg.model.get("type"), cfg.get("default_scope")):
        if isinstance(model_class, ConfigurableModel):
            model_class.complete_config(cfg)


def resolve_device_settings(stage: Config) -> None:
    """Resolve `precision="auto"`, and the dataloader settings that are None, for the default device."""
    device = get_default_device()
    stage.precision = choose_precision(stage.precision, device)
    defaults = _CUDA_LOADER_DEFAULTS if device.type == "cuda" else _CPU_LOADER_DEFAULTS
    for dataloader in filter(None, map(stage.get, DATALOADER_KEYS)):
        dataloader.update({key: value for key, value in defaults.items() if dataloader.get(key) is None})


def configure_hooks(stage: Config, context: StageContext) -> None:
    """Complete each of the stage's `custom_hooks` that declares `configure`, and remove those that have no work."""
    hooks = []
    for hook in stage.get("custom_hooks") or ():
        configured = _configure_hook(hook, context, stage.default_scope)
        if configured is None:
            log.info("Skipping %s: this stage lacks the model component or the data that it needs", hook["type"])
        else:
            hooks.append(configured)
    stage.custom_hooks = hooks


def _configure_hook(hook: ConfigDict, context: StageContext, scope: str) -> ConfigDict | None:
    for hook_class in find_components(hook["type"], scope):
        if isinstance(hook_class, ConfigurableHook):
            return hook_class.configure(copy.deepcopy(hook), context)
    return hook


def finalize_training_config(stage: Config) -> Config:
    """Adapt the optimizer and the schedule to `UpdateLoop` and to the stage's precision, which must be resolved."""
    stage.optim_wrapper.fp16 = stage.precision == "fp16"
    if stage.train_cfg.max_iters == 0:
        stage.param_scheduler = None
    schedulers = stage.param_scheduler or []
    for scheduler in schedulers if isinstance(schedulers, list) else [schedulers]:
        scheduler.setdefault("by_epoch", False)  # the Runner would end it after one epoch, and the loop has none
    return stage


def get_backbone_weights(model: Mapping[str, ConfigDict]) -> str | None:
    """Return the name or the path of the backbone's pretrained weights."""
    backbone = model.get("backbone") or {}
    init_cfg = backbone.get("init_cfg")
    if isinstance(init_cfg, Mapping):
        return init_cfg.get("weights") or init_cfg.get("checkpoint")
    weights = backbone.get("weights", "pretrained")
    return backbone.get("name") if weights == "pretrained" else weights


def digest_stage(stage: Config, precision: str, data_settings: Mapping[str, object], inputs: Sequence[str]) -> str:
    """Return a hash of all that the stage's weights depend on.

    Args:
        precision: As configured, so that with "auto" one machine can use the stage that another has trained.
        data_settings: The settings of the stage's data sets, without the paths of their files.
        inputs: The digests of the stage's labels, images and initial weights.
    """
    settings = {key: value for key, value in stage.to_dict().items() if key in _TRAINING_KEYS}
    if not has_validation(stage):  # else the test-time settings take part in selecting the weights
        for block in (settings["model"], settings["model"].get("head") or {}):
            block.pop("test_cfg", None)
    del settings["optim_wrapper"]["fp16"]
    weights_path = Path(get_backbone_weights(settings["model"]) or "").expanduser()
    settings |= data_settings
    settings["precision"] = precision
    settings["weights_file"] = digest_files([weights_path]) if weights_path.is_file() else None
    settings |= describe_external_inputs(settings, stage.default_scope, known_files=[weights_path])
    return digest_json([settings, *inputs])


def save_config(cfg: Config, resolved: Config | None = None) -> None:
    """Write `resolved`, by default `cfg`, to `resolved_config.py`, unless `cfg` was read from that file."""
    path = Path(cfg.work_dir) / CONFIG_NAME
    text = format_config(cfg if resolved is None else resolved)
    if not is_config_source(path, cfg):
        write_generated_config(path, text)
    elif read_generated_config(path) != text:
        log.info("%s is an input, so it is not rewritten. The log's directory holds this run's settings.", path)


def is_config_source(path: Path, cfg: Config) -> bool:
    return path in InputFiles(list_config_sources(cfg))


def save_model(directory: Path, model: StoredModel) -> None:
    """Replace the model in `directory`, and delete the metrics of the model that it replaces."""
    (directory / record.FILE_NAME).unlink(missing_ok=True)  # first, so that they never describe the new model
    write_model_file(directory / FILE_NAME, model)
