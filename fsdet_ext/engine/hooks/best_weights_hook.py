"""Keeping the weights with the best validation score."""

from typing import Any, TypedDict

from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor

from fsdet_ext.engine.checkpoints import swap_ema_weights, unwrap_model


class BestWeights(TypedDict):
    score: float
    iteration: int
    state: dict[str, Tensor]


class BestWeightsHook(Hook):
    """A base class. It stores the best weights in every checkpoint, and loads them before the `after_train` hooks."""

    selects_weights = True
    best: BestWeights | None = None

    def record_best_weights(self, runner: Runner, score: float, iteration: int) -> None:
        """Copy the current weights to host memory. With an EMAHook, copy the averaged weights."""
        swap_ema_weights(runner)
        state = {name: tensor.to("cpu", copy=True) for name, tensor in unwrap_model(runner).state_dict().items()}
        swap_ema_weights(runner)
        self.best = BestWeights(score=float(score), iteration=iteration, state=state)

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self.best:
            checkpoint["best"] = self.best

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        if self.selects_weights:
            self.best = checkpoint.get("best")

    def after_train_epoch(self, runner: Runner) -> None:
        if self.best:
            unwrap_model(runner).load_state_dict(self.best["state"])
            runner.logger.info(f"Keeping the weights of iteration {self.best['iteration']}")
