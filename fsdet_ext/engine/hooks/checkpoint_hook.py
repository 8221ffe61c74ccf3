"""mmengine's CheckpointHook for StageRunner, with atomic writes."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine.dist import master_only
from mmengine.hooks import CheckpointHook, EarlyStoppingHook
from mmengine.registry import HOOKS
from mmengine.runner import Runner

from fsdet_ext.engine.checkpoints import build_checkpoint, read_checkpoint, save_checkpoint, unwrap_model
from fsdet_ext.engine.hooks.best_weights_hook import BestWeightsHook
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import atomic_write, write_text
from fsdet_ext.outputs.checkpoint_files import POINTER_NAME
from fsdet_ext.outputs.checks import InputFiles, reject_overwrite

BEST_CHECKPOINT_NAME = "best_checkpoint.pth"

# CheckpointHook's other arguments, with the one value that is compatible with exact resuming.
_FIXED_ARGUMENTS = {"by_epoch": False, "save_optimizer": True, "save_param_scheduler": True}


@HOOKS.register_module()
class AtomicCheckpointHook(BestWeightsHook, CheckpointHook):
    """Writes `iter_N.pth` every `interval` iterations and at the end, and then deletes the run's oldest checkpoint.

    With `save_best`, the name of a validation metric or "auto" for the first, it also writes `best_checkpoint.pth`
    and ends the stage with those weights. The arguments are CheckpointHook's.
    """

    priority = "VERY_LOW"

    def __init__(
        self,
        interval: int = -1,
        max_keep_ckpts: int = 2,
        save_best: str | None = None,
        rule: str | None = None,
        greater_keys: Sequence[str] | None = None,
        less_keys: Sequence[str] | None = None,
        save_last: bool = True,
        save_begin: int = 0,
        **other_arguments: object,
    ) -> None:
        for name, value in other_arguments.items():
            if value != _FIXED_ARGUMENTS.get(name):
                raise FsdetError(
                    f"default_hooks.checkpoint does not support {name}={value!r}: a stage writes complete, resumable "
                    "checkpoints to its work directory, and counts iterations. Remove it."
                )
        if not isinstance(save_best, str | None):
            raise FsdetError(f"save_best={save_best!r} must name one metric, since a stage results in one model.")
        try:
            super().__init__(
                interval=interval,
                by_epoch=False,
                max_keep_ckpts=max_keep_ckpts,
                save_best=save_best,
                rule=rule,
                greater_keys=greater_keys,
                less_keys=less_keys,
                save_last=save_last,
                save_begin=save_begin,
            )
        except (KeyError, ValueError) as error:
            raise FsdetError(f"Invalid default_hooks.checkpoint: {error.args[0]}") from error
        self.selects_weights = save_best is not None
        self._is_save_pending = False

    def before_train(self, runner: Runner) -> None:
        if self.selects_weights:
            _check_replaceable(Path(runner.work_dir) / BEST_CHECKPOINT_NAME, runner.cfg.get("load_from"))
            self._write_best_checkpoint(runner)  # the interrupted run may have replaced it after its last checkpoint

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        is_last = self.save_last and self.is_last_train_iter(runner)
        if is_last or self.every_n_train_iters(runner, self.interval, self.save_begin):
            # A checkpoint must hold the result of its iteration's validation, which a resumed run does not repeat.
            self._is_save_pending = runner.train_loop.is_validation_due(runner.iter + 1)
            if not self._is_save_pending:
                self._write_checkpoint(runner, runner.iter + 1)

    def after_val_epoch(self, runner: Runner, metrics: Mapping[str, float]) -> None:
        if not self.selects_weights:
            return
        if self.key_indicators == ["auto"] and metrics:
            name = next(iter(metrics))
            try:
                self._init_rule(self.rules, [name])
            except ValueError as error:
                raise FsdetError(f"Set default_hooks.checkpoint.rule to 'greater' or 'less' for {name!r}.") from error
        (name,) = self.key_indicators
        if name not in metrics:
            raise FsdetError(f"save_best={name!r} is not a validation metric. Available: {format_list(list(metrics))}.")
        score = metrics[name]
        if score is None or math.isnan(score):
            return
        if self.best is None or self.is_better_than[name](score, self.best["score"]):
            self.record_best_weights(runner, score, runner.iter)
            self._write_best_checkpoint(runner)
            runner.logger.info(f"Best {name} so far: {score:.4f} at iteration {runner.iter}")

    def after_val(self, runner: Runner) -> None:
        if self._is_save_pending or (self.save_last and runner.train_loop.stop_training):
            self._write_checkpoint(runner, runner.iter)
        self._is_save_pending = False

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        super().after_load_checkpoint(runner, checkpoint)
        for hook, state in zip(_list_early_stopping_hooks(runner), checkpoint.get("early_stopping", ()), strict=False):
            hook.best_score = state["best_score"]
            hook.wait_count = state["wait_count"]
            runner.train_loop.stop_training = state["has_stopped"]

    def _write_best_checkpoint(self, runner: Runner) -> None:
        if self.best is None:
            return
        runner.best_checkpoint = Path(runner.work_dir) / BEST_CHECKPOINT_NAME
        if runner.rank == 0:
            with atomic_write(runner.best_checkpoint) as partial_path:
                save_checkpoint(build_checkpoint(self.best["state"], runner.info, self.best["iteration"]), partial_path)

    @master_only
    def _write_checkpoint(self, runner: Runner, iteration: int) -> None:
        checkpoint = build_checkpoint(unwrap_model(runner).state_dict(), runner.info, iteration)
        checkpoint["optimizer"] = runner.optim_wrapper.optimizer.state_dict()
        checkpoint["loss_scale"] = runner.optim_wrapper.scaler.state_dict()
        has_stopped = runner.train_loop.stop_training
        checkpoint["early_stopping"] = [
            {"best_score": float(hook.best_score), "wait_count": hook.wait_count, "has_stopped": has_stopped}
            for hook in _list_early_stopping_hooks(runner)
        ]
        runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
        path = Path(runner.work_dir) / f"iter_{iteration}.pth"
        with atomic_write(path) as partial_path:
            save_checkpoint(checkpoint, partial_path)
            # The pointer precedes the rename, so that a kill between the two cannot hide a complete checkpoint.
            write_text(path.with_name(POINTER_NAME), str(path))
        paths = [path, *(older for older in runner.checkpoint_paths if older != path)]
        runner.checkpoint_paths = paths[: self.max_keep_ckpts] if self.max_keep_ckpts > 0 else paths
        for stale_path in paths[len(runner.checkpoint_paths) :]:
            stale_path.unlink(missing_ok=True)


def _list_early_stopping_hooks(runner: Runner) -> list[EarlyStoppingHook]:
    return [hook for hook in runner.hooks if isinstance(hook, EarlyStoppingHook)]


def _check_replaceable(path: Path, load_from: str | None) -> None:
    if not path.exists():
        return
    InputFiles([Path(load_from).expanduser()] if load_from else []).check_output(path)
    try:
        read_checkpoint(path)
    except FsdetError:
        reject_overwrite(path, "is not a checkpoint of a few-shot config")
