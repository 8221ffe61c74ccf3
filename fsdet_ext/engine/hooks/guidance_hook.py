"""Applies MCNN's guidance (elastic weight consolidation) during training."""

from typing import Any

from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner

from fsdet_ext.engine.checkpoints import unwrap_model
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.task_modules.guidance import Guidance


@HOOKS.register_module()
class GuidanceHook(Hook):
    """Adds the gradient of `Guidance`'s penalty before each optimizer step.

    Args:
        strength: The weight of the penalty.
        interval: The number of iterations between updates of the anchor. With None, it stays at the initial weights.
        memory: The approximate number of steps that the Fisher estimate averages.
    """

    def __init__(self, strength: float, interval: int | None = None, memory: int = 200) -> None:
        self.strength = strength
        self.interval = interval
        self.memory = memory

    def before_train(self, runner: Runner) -> None:
        guidance = _get_guidance(runner)
        if not guidance.anchor:
            guidance.consolidate()
        runner.optim_wrapper.optimizer.register_step_pre_hook(
            lambda *_: guidance.add_penalty_gradient(self.strength, self.memory)
        )

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: object = None) -> None:
        if self.interval and runner.iter % self.interval == 0:
            _get_guidance(runner).consolidate()

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint["anchor"] = _get_guidance(runner).anchor

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        guidance = _get_guidance(runner)
        guidance.anchor = [weights.to(guidance.fisher.device) for weights in checkpoint.get("anchor", ())]


def _get_guidance(runner: Runner) -> Guidance:
    guidance = getattr(unwrap_model(runner), "guidance", None)
    if not isinstance(guidance, Guidance):
        raise FsdetError("GuidanceHook needs a model of type='MCNN'.")
    return guidance
