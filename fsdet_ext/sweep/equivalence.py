"""Decides whether a finished experiment's stored config, possibly of an earlier release, has the current settings."""

import ast
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from mmengine.config import Config

from fsdet_ext.engine.stages import DATALOADER_KEYS, complete_model_config
from fsdet_ext.engine.task import BenchmarkTask
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import digest_json
from fsdet_ext.structures.migrations import migrate_settings

# Settings that change a result by rounding at most.
_IGNORED_KEYS = ("visualizer", "import_paths", "accelerate", "inference_batch_size")
_IGNORED_LOADER_KEYS = ("num_workers", "pin_memory", "persistent_workers")
_IGNORED_TEST_LOADER_KEYS = ("batch_size", "batch_sampler")


def are_configs_equivalent(task: BenchmarkTask[Any] | None, stored_text: str, current_text: str) -> bool:
    """Compare two generated configs without executing them. One that is not plain data is equivalent to none.

    `task` is None for a `fit` config.
    """
    try:
        return _digest_config(task, stored_text) == _digest_config(task, current_text)
    except (AttributeError, KeyError, SyntaxError, TypeError, ValueError, FsdetError):
        return False


def _digest_config(task: BenchmarkTask[Any] | None, text: str) -> str:
    cfg = Config(migrate_settings(_parse_assignments(text)), cfg_text=" ")
    if task:
        complete_model_config(cfg)
        cfg.few_shot = asdict(task.read_experiment(cfg))  # with the defaults of keys that the text lacks
    settings = {key: value for key, value in cfg.to_dict().items() if key not in _IGNORED_KEYS}
    for loader_key in filter(settings.get, DATALOADER_KEYS):
        is_training = loader_key == "train_dataloader"
        for key in _IGNORED_LOADER_KEYS + (() if is_training else _IGNORED_TEST_LOADER_KEYS):
            settings[loader_key].pop(key, None)
    return digest_json(_unify_image_loaders(settings))


def _parse_assignments(text: str) -> dict[str, object]:
    settings = {}
    for statement in ast.parse(text).body:
        if not isinstance(statement, ast.Assign):
            raise ValueError(f"line {statement.lineno} is not an assignment")
        settings[ast.unparse(statement.targets[0])] = ast.literal_eval(statement.value)
    return settings


def _unify_image_loaders(settings: object) -> object:
    """Our data sets run `LoadImageFromFile` as `LoadImage`."""
    if settings == {"type": "LoadImageFromFile"}:
        return {"type": "LoadImage"}
    if isinstance(settings, Mapping):
        return {key: _unify_image_loaders(value) for key, value in settings.items()}
    return list(map(_unify_image_loaders, settings)) if isinstance(settings, list | tuple) else settings
