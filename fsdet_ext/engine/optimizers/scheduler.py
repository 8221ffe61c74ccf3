"""A learning rate schedule in fractions of the run, so that it stretches with `train_cfg.max_iters`."""

import math
from collections.abc import Sequence

from mmengine.optim import LinearLR, MultiStepLR, OptimWrapper
from mmengine.registry import PARAM_SCHEDULERS


@PARAM_SCHEDULERS.register_module()
class WarmupDropLR:
    """The product of mmengine's LinearLR (warm-up), MultiStepLR (drops) and LinearLR (decay).

    Args:
        warmup: The fraction of the run over which the learning rate rises linearly.
        drops: The fractions of the run at which it is divided by 10.
        decay: The final fraction of the run over which it falls linearly to 0.
        end: The iteration at which the run ends. The Runner sets it.
    """

    def __init__(
        self,
        optimizer: OptimWrapper,
        end: int,
        warmup: float = 0.0,
        drops: Sequence[float] = (),
        decay: float = 0.0,
        begin: int = 0,
        by_epoch: bool = False,
    ) -> None:
        self.by_epoch = by_epoch
        length = end - begin
        milestones = [round(fraction * length) for fraction in drops]
        self.schedulers = [MultiStepLR(optimizer, milestones=milestones, begin=begin, end=end)]

        warmup_length = round(warmup * length)
        if warmup_length > 1:
            warmup_end = begin + warmup_length
            self.schedulers.append(LinearLR(optimizer, start_factor=1 / warmup_length, begin=begin, end=warmup_end))

        decay_length = min(length, math.floor(decay * length))
        if decay_length > 0:
            start_factor = decay_length / (decay * length)
            self.schedulers.append(
                LinearLR(optimizer, start_factor=start_factor, end_factor=0, begin=end - decay_length, end=end + 1)
            )

    def step(self) -> None:
        for scheduler in self.schedulers:
            scheduler.step()

    def state_dict(self) -> dict[str, object]:
        return {"schedulers": [scheduler.state_dict() for scheduler in self.schedulers]}

    def load_state_dict(self, state: dict[str, list[dict[str, object]]]) -> None:
        for scheduler, scheduler_state in zip(self.schedulers, state["schedulers"], strict=True):
            scheduler.load_state_dict(scheduler_state)
