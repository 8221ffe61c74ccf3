"""Translates a stage's config into the arguments of mmengine's Runner."""

import copy
import uuid
from typing import Any

from mmengine.config import Config
from torch import nn
from torch.utils.data import Dataset

from fsdet_ext.engine.components import get_parameter_defaults, is_subclass_block
from fsdet_ext.engine.loop import UpdateLoop
from fsdet_ext.engine.optimizers.guarded_wrapper import GuardedOptimWrapper
from fsdet_ext.engine.precision import choose_precision, get_default_device
from fsdet_ext.errors import FsdetError

# `reject_unused_settings` rejects the Runner's other arguments, except `load_from`, which the stage driver reads.
COMMON_KEYS = (
    *("model", "work_dir", "resume", "default_hooks", "custom_hooks", "default_scope", "randomness"),
    *("launcher", "env_cfg", "log_processor", "visualizer"),
)
VALIDATION_KEYS = ("val_dataloader", "val_cfg", "val_evaluator")
TRAINING_KEYS = ("train_dataloader", "train_cfg", "optim_wrapper", "param_scheduler", *VALIDATION_KEYS)
TEST_KEYS = ("test_dataloader", "test_cfg", "test_evaluator")


def build_runner_arguments(cfg: Config, is_training: bool) -> dict[str, Any]:
    """Return the arguments. `cfg.model` and the data sets may be built objects, which are not copied."""
    built_objects: dict[int, object] = {}
    description = _describe_built_objects(cfg.to_dict(), built_objects)
    keys = (*COMMON_KEYS, *(TRAINING_KEYS if is_training else TEST_KEYS))
    # mmdet modifies the configs that it builds from. `deepcopy` does not copy the objects in its memo.
    arguments = copy.deepcopy({key: cfg[key] for key in keys if cfg.get(key) is not None}, built_objects)
    arguments["cfg"] = Config(description, filename=cfg.filename, cfg_text=" ")
    arguments["experiment_name"] = f"fsdet_{uuid.uuid4().hex[:8]}"  # Runners of one name share a logger and a scope

    if "visualizer" in arguments:
        arguments["visualizer"].setdefault("type", "Visualizer")
        arguments["visualizer"].pop("name", None)  # or every stage would write to the first stage's log directory
    hooks = arguments.setdefault("default_hooks", {})
    if not is_training or not hooks.get("checkpoint"):
        hooks["checkpoint"] = None
    elif hooks["checkpoint"].get("type") in ("CheckpointHook", "mmengine.CheckpointHook"):
        hooks["checkpoint"]["type"] = "AtomicCheckpointHook"
    if is_training:
        _adapt_training_arguments(arguments, cfg.get("precision", "fp32"))
    return arguments


def _describe_built_objects(settings: Any, built_objects: dict[int, object]) -> Any:
    """Return `settings` with class names in place of models and data sets, which are added to `built_objects`."""
    if isinstance(settings, dict):
        return {key: _describe_built_objects(value, built_objects) for key, value in settings.items()}
    if isinstance(settings, nn.Module | Dataset) or hasattr(settings, "full_init"):
        built_objects[id(settings)] = settings
        return {"type": type(settings).__name__}
    return settings


def _adapt_training_arguments(arguments: dict[str, Any], precision: str) -> None:
    scope = arguments.get("default_scope")
    if not is_subclass_block(arguments["train_cfg"], UpdateLoop, scope):
        raise FsdetError("A stage needs train_cfg = dict(type='UpdateLoop', max_iters=..., effective_batch=...).")
    missing_keys = [key for key in VALIDATION_KEYS if key not in arguments]
    if 0 < len(missing_keys) < len(VALIDATION_KEYS):
        raise FsdetError(f"Validation also needs {' and '.join(missing_keys)}.")

    wrapper = arguments["optim_wrapper"]
    if wrapper.get("type", "OptimWrapper") == "OptimWrapper":
        wrapper["type"] = "GuardedOptimWrapper"
    if not is_subclass_block(wrapper, GuardedOptimWrapper, scope):
        raise FsdetError(
            f"optim_wrapper.type={wrapper['type']!r} is not supported. Use GuardedOptimWrapper or OptimWrapper, "
            "and select mixed precision with the config's `precision`."
        )
    precision = choose_precision(precision, get_default_device())
    wrapper["fp16"] = precision == "fp16"
    optimizer = wrapper.get("optimizer") or {}
    if "precision" in get_parameter_defaults(optimizer.get("type"), scope):
        optimizer.setdefault("precision", precision)

    if arguments["train_cfg"]["max_iters"] == 0:
        arguments.pop("param_scheduler", None)
    schedulers = arguments.get("param_scheduler") or []
    for scheduler in schedulers if isinstance(schedulers, list | tuple) else [schedulers]:
        if scheduler.setdefault("by_epoch", False) or "ReduceOnPlateau" in str(scheduler["type"]):
            raise FsdetError(
                f"The param_scheduler {scheduler['type']} must depend on the iteration alone (by_epoch=False): "
                "UpdateLoop has no epochs, and a resumed run recomputes the learning rate."
            )
