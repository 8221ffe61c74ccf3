"""Settings that mmengine or a base config defines, but that a run of this kind would ignore."""

from collections.abc import Collection, Mapping
from typing import Any

from mmengine.config import Config

from fsdet_ext.errors import FsdetError

_VALIDATION_KEYS = ("val_cfg", "val_dataloader", "val_evaluator")
_VALIDATION_SCHEDULE_KEYS = ("train_cfg.val_interval", "train_cfg.val_begin", "train_cfg.dynamic_intervals")
_VALIDATION_HOOK_KEYS = ("default_hooks.checkpoint.save_best", "default_hooks.checkpoint.rule")

_NO_VALIDATION = "the stage has no val_cfg, val_dataloader or val_evaluator"
_FIXED_BATCH = "train_cfg.effective_batch fixes the batch size on any number of devices"
_NO_TTA = "there is no test-time augmentation"
_NO_EPOCHS = "UpdateLoop has no epochs. See train_cfg.max_iters"
_FIXED_SAMPLER = "UpdateLoop always samples with UpdateSampler"
_NO_FEATURE_CACHE = "only the detection benchmarks cache features"
_NOT_TRAINED = "a classifier from `fit` is not trained by gradient"
_NO_TEST_LOOP = "`fsdet test` and `fsdet eval` score a model from `fit` through its stored pipeline"
_NO_CHECKPOINTS = "`fit` writes no checkpoints"
_ONE_STAGE = "this config trains in one stage"

# Each table maps a dotted key to the reason why it has no effect.
_EVERY_RUN = {
    **dict.fromkeys(("tta_model", "tta_pipeline"), _NO_TTA),
    **dict.fromkeys(("train_dataloader.sampler", "train_dataloader.batch_sampler"), _FIXED_SAMPLER),
    **dict.fromkeys(("auto_scale_lr.enable", "optim_wrapper.accumulative_counts"), _FIXED_BATCH),
    **dict.fromkeys(("train_dataloader.num_batch_per_epoch", "train_cfg.max_epochs"), _NO_EPOCHS),
    "randomness.diff_rank_seed": "UpdateLoop derives a separate seed for every sample and step",
    "data_preprocessor": "the model's is model.data_preprocessor",
    "experiment_name": "a run is named by its work directory",
    "runner_type": "every stage runs on StageRunner",
    "optim_wrapper.fp16": "`precision` decides it",
}
_BASE_STAGE = dict.fromkeys(
    ("few_shot", "load_from", "resume", "work_dir", "schedule_scale", "test_cfg", "test_dataloader", "test_evaluator"),
    "it is read at the top level only",
)
_CLASSIFIER = {
    **dict.fromkeys(_VALIDATION_KEYS, "a classifier is validated on episodes, by KeepBestHook"),
    **dict.fromkeys(("test_cfg", "test_evaluator"), "a classifier is tested on episodes. See model.head.test_cfg"),
    "frozen": "a classifier's backbone is frozen by the backbone's settings",
    "schedule_scale": "a classifier's schedule is train_cfg.max_iters",
    "train_dataloader.batch_size": "a classifier's batch is one episode. See train_cfg.effective_batch",
    "score_threshold": "a classifier's threshold follows from its class count. `fsdet predict` takes --score-threshold",
    "feature_cache_gb": _NO_FEATURE_CACHE,
}
_CONTINUAL = {
    **dict.fromkeys(("base_stage", "schedule_scale"), _ONE_STAGE),
    "load_from": "a continual config trains from pretrained weights. `fsdet stream` trains an existing model",
}
_STREAM = {
    **dict.fromkeys(_VALIDATION_KEYS, "a stream's updates are validated by `guards`"),
    "default_hooks.checkpoint": "a stream stores versions of the model, not checkpoints",
}
_FIT = {
    **dict.fromkeys(_VALIDATION_KEYS, "`fit` cross-validates on `own_data`. See `folds`"),
    **dict.fromkeys(("base_stage", "schedule_scale"), _ONE_STAGE),
    **dict.fromkeys(("test_cfg", "test_evaluator"), _NO_TEST_LOOP),
    "few_shot": "`own_data` names the data",
    "frozen": "`fit` trains only the heads",
    "resume": _NO_CHECKPOINTS,
    "feature_cache_gb": _NO_FEATURE_CACHE,
}
_FIT_DETECTOR = {
    "train_dataloader.dataset": "`fit` builds the data set from `own_data`",
    "default_hooks.checkpoint": _NO_CHECKPOINTS,
}
_FIT_CLASSIFIER = {"own_data.partial_labels": "the images of a classifier have no boxes"}

_DISABLED_VALUES: tuple[object, ...] = (None, False, [], ())  # not {}, which to mmengine means "with the defaults"
# Every config inherits these values, so they are rejected only as command-line options.
_INHERITED_VALUES = {"score_threshold": 0.5, "feature_cache_gb": 20}
_FIT_CLASSIFIER_OPTIONS = dict.fromkeys(
    ("train_dataloader", "optim_wrapper", "param_scheduler", "custom_hooks", "train_cfg.effective_batch"), _NOT_TRAINED
)
_FEW_SHOT_OPTIONS = dict.fromkeys(
    ("assigning", "augmenting", "_pipeline"), "it is a variable that the config has already copied. Set the copy"
)


def reject_unused_settings(cfg: Config, option_keys: Collection[str] = ()) -> None:
    """Raise if the config, or one of the dotted `option_keys` applied to it, sets what the run would ignore."""
    settings = cfg.to_dict()
    reasons = _select_reasons(settings)
    for key, reason in reasons.items():
        value = _get_value(settings, key)
        if value not in (*_DISABLED_VALUES, _INHERITED_VALUES.get(key)) and not _is_copied_variable(settings, key):
            raise FsdetError(f"The setting {key!r} would have no effect: {reason}. Remove it.")

    option_reasons = {key: reason for key, reason in reasons.items() if key in _INHERITED_VALUES}
    if settings.get("few_shot"):
        option_reasons |= _FEW_SHOT_OPTIONS
    elif "own_data" in settings and _is_classifier(settings):
        option_reasons |= _FIT_CLASSIFIER_OPTIONS
    for option in option_keys:
        for key, reason in option_reasons.items():
            if f"{option}.".startswith(f"{key}."):
                raise FsdetError(f"The option {option!r} would have no effect: {reason}. Remove it.")


def _select_reasons(settings: Mapping[str, Any]) -> dict[str, str]:
    reasons = _EVERY_RUN | {f"base_stage.{key}": reason for key, reason in (_EVERY_RUN | _BASE_STAGE).items()}
    if _is_classifier(settings):
        reasons |= _CLASSIFIER | {f"base_stage.{key}": _CLASSIFIER[key] for key in _VALIDATION_KEYS}
    if "own_data" in settings:
        reasons |= _FIT | (_FIT_CLASSIFIER if _is_classifier(settings) else _FIT_DETECTOR)
    elif "few_shot" in settings and "reviewer" in settings:
        reasons |= _CONTINUAL
    elif "guards" in settings:
        reasons |= _STREAM
    for prefix in ("", "base_stage."):
        if all(_get_value(settings, prefix + key) is None for key in _VALIDATION_KEYS):
            keys = (*_VALIDATION_SCHEDULE_KEYS, *_VALIDATION_HOOK_KEYS)
            reasons |= {prefix + key: _NO_VALIDATION for key in keys}
    return reasons


def _is_classifier(settings: Mapping[str, Any]) -> bool:
    return settings.get("default_scope") == "mmpretrain"


def _is_copied_variable(settings: Mapping[str, Any], key: str) -> bool:
    """mmdet's configs often define `data_preprocessor` as a variable, and pass it to the model."""
    return key == "data_preprocessor" and settings[key] == _get_value(settings, "model.data_preprocessor")


def _get_value(settings: Any, dotted_key: str) -> Any:
    for name in dotted_key.split("."):
        settings = settings.get(name) if isinstance(settings, Mapping) else None
    return settings
