"""mmengine's Runner for one stage, with strict loading of weights and exact resuming."""

import copy
import logging
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from mmengine import dist
from mmengine.config import Config
from mmengine.hooks import CheckpointHook, DistSamplerSeedHook, EarlyStoppingHook, EMAHook, Hook
from mmengine.model import BaseDataPreprocessor, convert_sync_batchnorm, revert_sync_batchnorm
from mmengine.runner import Runner
from mmengine.visualization import Visualizer
from torch import Tensor, nn
from torch.utils.data import Dataset

from fsdet_ext.engine.checkpoints import is_intact, list_latest_checkpoints, read_checkpoint, unwrap_model
from fsdet_ext.engine.hooks.best_weights_hook import BestWeightsHook
from fsdet_ext.engine.hooks.checkpoint_hook import AtomicCheckpointHook
from fsdet_ext.engine.precision import get_default_device
from fsdet_ext.engine.runner_arguments import TEST_KEYS, build_runner_arguments
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import digest_json

# mmengine logs one line per frozen parameter and per parameter group.
_VERBOSE_MESSAGES = re.compile("is skipped since its requires_grad|^paramwise_options|^Exp name")
_EPOCH_STAGES = {"before_train_epoch", "after_train_epoch"}
_DESCRIPTIVE_PROTOCOL_KEYS = ("dataset", "test_set")  # free text, which has changed since version 1
_RESUMED_CHECKPOINT_COUNT = 2  # older ones may belong to an earlier run, so they are never deleted


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0. Every rank returns its result, or raises its FsdetError or OSError."""
    if not dist.is_distributed():
        return function()
    outcome: list[Any] = [None]
    if dist.is_main_process():
        try:
            outcome = [function()]
        except (FsdetError, OSError) as error:
            outcome = [error]
    dist.broadcast_object_list(outcome)
    if isinstance(outcome[0], Exception):
        raise outcome[0]
    return outcome[0]


def load_state(model: nn.Module, state: Mapping[str, Tensor], optional_prefixes: tuple[str, ...] = ()) -> None:
    """Load `state` strictly, except that keys with a prefix in `optional_prefixes` can be missing."""
    try:
        result = model.load_state_dict(state, strict=False)
        mismatches = [
            key for key in result.missing_keys if not key.startswith(optional_prefixes)
        ] + result.unexpected_keys
    except RuntimeError as error:  # a size mismatch
        mismatches = [line.strip() for line in str(error).splitlines()[1:]]
    if mismatches:
        raise FsdetError(
            f"The weights do not fit this model; were they trained from another config? {format_list(mismatches, 3)}"
        )


class _ConfigWithBuiltDataset(dict[str, Any]):
    """`Runner.build_dataloader` deep-copies its config. This one's copy references the same data set."""

    def __deepcopy__(self, memo: dict[int, object]) -> dict[str, Any]:
        return copy.deepcopy(dict(self), {id(self["dataset"]): self["dataset"]})


class StageRunner(Runner):
    """Runs one stage, training or testing, of a config.

    After `train`, the model has the best weights if a hook selects them, else the EMA weights if there are any.

    Args:
        cfg: The stage's config. `model` and the dataloaders' `dataset` may be built objects.
        info: The model's metadata, which checkpoints store.
        prepare: Called on the built model once it is on its device, to freeze modules or to set their precision.
        initialize: Sets the model's initial weights. Not called if the run resumes from a checkpoint.

    Attributes:
        checkpoint_paths: This run's checkpoints, newest first.
        best_checkpoint: The file that `default_hooks.checkpoint.save_best` has written.
    """

    def __init__(
        self,
        cfg: Config,
        info: Mapping[str, Any],
        prepare: Callable[[Any], None],
        initialize: Callable[[Any], None],
        training: bool,
    ) -> None:
        self.info = info
        self.checkpoint_paths: list[Path] = []
        self.best_checkpoint: Path | None = None
        self._prepare = prepare
        self._initialize = initialize
        self._is_training = training
        # WARNING hides the listings of the config, the environment and the hooks.
        super().__init__(**build_runner_arguments(cfg, training), log_level="WARNING")
        for handler in self.logger.handlers if dist.is_main_process() else ():
            handler.setLevel(cfg.get("log_level", logging.INFO))
        self.logger.addFilter(lambda record: not _VERBOSE_MESSAGES.search(record.getMessage()))
        if training:
            self._check_training_hooks()
        else:  # the tested weights are the averaged ones, and the hook would swap them for its initial copy
            self._hooks: list[Hook] = [hook for hook in self._hooks if not isinstance(hook, EMAHook)]

    def _check_training_hooks(self) -> None:
        for hook in self.hooks:
            name = type(hook).__name__
            if isinstance(hook, CheckpointHook) and not isinstance(hook, AtomicCheckpointHook):
                raise FsdetError(f"{name} would overwrite the stage's checkpoints. Set default_hooks.checkpoint.")
            if self._val_loop is None and (isinstance(hook, EarlyStoppingHook) or getattr(hook, "save_best", None)):
                setting = name if isinstance(hook, EarlyStoppingHook) else "default_hooks.checkpoint.save_best"
                raise FsdetError(f"{setting} needs validation. Set val_cfg, val_dataloader and val_evaluator.")
            if isinstance(hook, EMAHook) and hook.enabled_by_epoch:
                raise FsdetError(f"UpdateLoop has no epochs. Give {name} a begin_iter instead of begin_epoch.")
            if set(hook.get_triggered_stages()) <= _EPOCH_STAGES and not isinstance(hook, DistSamplerSeedHook):
                self.logger.warning(f"{name} acts once per epoch, and the whole stage is one epoch.")
        if sum(isinstance(hook, BestWeightsHook) and hook.selects_weights for hook in self.hooks) > 1:
            raise FsdetError("Only one hook can select the best weights. Remove save_best or a KeepBestHook.")

    @staticmethod
    def build_dataloader(dataloader: Any, seed: int | None = None, diff_rank_seed: bool = False) -> Any:
        if isinstance(dataloader, dict) and not isinstance(dataloader["dataset"], dict):
            dataloader = _ConfigWithBuiltDataset(dataloader)
        return Runner.build_dataloader(dataloader, seed, diff_rank_seed)

    def wrap_model(self, model_wrapper_cfg: dict[str, Any] | None, model: nn.Module) -> nn.Module:
        device = get_default_device()
        if self.distributed and device.index is not None:
            raise FsdetError(f"Each rank selects its GPU, so the device cannot be {device}. Set CUDA_VISIBLE_DEVICES.")
        if not self.distributed:
            model = revert_sync_batchnorm(model)
        elif self.cfg.get("sync_bn"):
            model = convert_sync_batchnorm(model, self.cfg.pop("sync_bn"))
        self._prepare(model.to(device))
        model.to(device)  # `prepare` may have added modules
        for module in model.modules():
            if isinstance(module, BaseDataPreprocessor) and device.type == "cuda":
                module._non_blocking = True
        if not self._is_training:
            return model
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise FsdetError("Every parameter of the model is frozen. Shorten the config's `frozen` list.")
        return super().wrap_model(model_wrapper_cfg, model) if self.distributed else model

    def close(self) -> None:
        """Release the Runner's global instances, through which mmengine would keep its model and data alive."""
        for handler in self.logger.handlers:
            handler.close()
        self.visualizer.close()
        Visualizer._instance_dict.pop(self.visualizer.instance_name, None)
        for instance in (self.logger, self.message_hub, self.visualizer, self.default_scope):
            type(instance)._instance_dict.pop(instance.instance_name, None)

    def dump_config(self) -> None:
        """Disabled: it overwrites a config of the same name in the work directory. The log directory has a copy."""

    def _log_env(self, env_cfg: dict[str, Any]) -> None:
        """Disabled: it starts compilers to query their versions. `metrics.json` records the environment."""

    def _init_model_weights(self) -> None:
        """Deferred to `load_or_resume`, so that a resumed run fetches no pretrained weights."""

    def load_or_resume(self) -> None:
        paths = self._find_checkpoints() if self._resume else []
        if paths:
            self._resume_from(paths[0])
            if not isinstance(self._resume, str):
                self.checkpoint_paths = paths[:_RESUMED_CHECKPOINT_COUNT]
            return
        self._initialize(unwrap_model(self))
        if self.distributed:
            for tensor in unwrap_model(self).state_dict().values():
                dist.broadcast(tensor)

    def _find_checkpoints(self) -> list[Path]:
        """Return the checkpoint to resume from, followed by the older ones."""
        if isinstance(self._resume, str):
            return [Path(self._resume)]
        paths = list_latest_checkpoints(Path(self.work_dir))
        while paths and not is_intact(paths[0]):
            self.logger.warning(f"{paths.pop(0)} is corrupt. Trying the previous checkpoint.")
        if not paths:
            self.logger.info("No checkpoint to resume from: starting at iteration 0.")
        return paths

    def _resume_from(self, path: Path) -> None:
        checkpoint = read_checkpoint(path)
        iteration = checkpoint["meta"]["iter"]
        if "optimizer" not in checkpoint:
            raise FsdetError(f"{path} holds no optimizer state. Resume from an iter_N.pth.")
        if not _has_same_origin(checkpoint["meta"], self.info) or iteration > self.max_iters:
            raise FsdetError(
                f"{path} comes from other shots, other base weights or a longer schedule. "
                "Repeat that run's flags, omit --resume, or choose another --work-dir."
            )
        self.train_loop.iter = iteration
        self.call_hook("after_load_checkpoint", checkpoint=checkpoint)  # first, since EMAHook replaces `state_dict`
        load_state(unwrap_model(self), checkpoint["state_dict"])
        # Learning rates follow from the config and the iteration, so a run can resume on a longer schedule.
        optimizer = self.optim_wrapper.optimizer
        optimizer.load_state_dict({**optimizer.state_dict(), "state": checkpoint["optimizer"]["state"]})
        if checkpoint["loss_scale"]:
            self.optim_wrapper.scaler.load_state_dict(checkpoint["loss_scale"])
        with warnings.catch_warnings(action="ignore"):  # about stepping a scheduler before its optimizer
            for _ in range(iteration):
                for scheduler in self.param_schedulers or ():
                    scheduler.step()
        self.logger.info(f"Resumed from iteration {iteration} ({path})")


def _has_same_origin(checkpoint_meta: Mapping[str, Any], info: Mapping[str, Any]) -> bool:
    """Return whether a checkpoint's stage started from the data and the weights that `info` describes."""
    stored_info = checkpoint_meta["info"]
    if stored_info["start"] == info["start"]:
        return True
    if checkpoint_meta["format_version"] > 1:
        return False
    # A version 1 digest cannot be recomputed, because it covers tensor names that have changed.
    keys = [key for key in stored_info["run"].get("protocol", ()) if key not in _DESCRIPTIVE_PROTOCOL_KEYS]
    stored_digest, current_digest = (
        digest_json([run.get("shots"), [run.get("protocol", {}).get(key) for key in keys]])
        for run in (stored_info["run"], info["run"])
    )
    return stored_digest == current_digest


class _StepCallbackHook(Hook):
    def __init__(self, step_callback: Callable[[], None]) -> None:
        self.step_callback = step_callback

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        self.step_callback()


def run_short_training(
    stage: Config, prepare: Callable[[Any], None], initialize: Callable[[Any], None], step_callback: Callable[[], None]
) -> Any:
    """Train and return the stage's model, and release the Runner. `step_callback` is called after each update."""
    with closing(StageRunner(stage, {}, prepare, initialize, training=True)) as runner:
        runner.register_hook(_StepCallbackHook(step_callback))
        return runner.train()


def train_module(stage: Config, model: nn.Module, dataset: Dataset[Any], step_callback: Callable[[], None]) -> None:
    """Train the built `model` in place on the built `dataset`, from its current weights, and leave no files.

    Args:
        stage: Supplies the loop, the loader settings, the optimizer, the schedule, the hooks and the seed.
        step_callback: Called after each update.
    """
    if stage.train_cfg.max_iters == 0:
        return
    settings = {key: value for key, value in stage.to_dict().items() if key not in (*TEST_KEYS, "visualizer")}
    # The items may be on the device already, where they can be neither pinned nor read by a worker process.
    settings["train_dataloader"].update(dataset=dataset, num_workers=0, persistent_workers=False, pin_memory=False)
    settings["default_hooks"] = {"logger": None, **settings.get("default_hooks", {}), "checkpoint": None}
    settings.setdefault("log_level", "WARNING")
    was_training = model.training
    with TemporaryDirectory(prefix="fsdet_") as work_directory:
        settings.update(model=model, work_dir=work_directory, resume=False)
        run_short_training(Config(settings, cfg_text=" "), lambda _: None, lambda _: None, step_callback)
    model.train(was_training)
