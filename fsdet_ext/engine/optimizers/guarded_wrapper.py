"""An optimizer wrapper that rejects non-finite updates, with one host sync per update.

mmengine's AmpOptimWrapper is not used because it requires a GPU, and runs the box arithmetic under autocast too.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from mmengine import dist
from mmengine.optim import OptimWrapper
from mmengine.registry import OPTIM_WRAPPERS
from torch import Tensor
from torch.nn.utils import clip_grads_with_norm_, get_total_norm


@OPTIM_WRAPPERS.register_module()
class GuardedOptimWrapper(OptimWrapper):
    """Raises FloatingPointError on every rank, instead of updating, if the loss or the gradient is not finite.

    Args:
        max_norm: The L2 norm to which the gradient is clipped.
        fp16: Whether to scale the loss. A gradient overflow then skips the update and lowers the scale.
        clip_grad: As for `OptimWrapper`. It overrides `max_norm`.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        max_norm: float | None = None,
        fp16: bool = False,
        clip_grad: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(optimizer, clip_grad=clip_grad)
        self.max_norm = max_norm
        self._parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        self.scaler = torch.amp.GradScaler(self._parameters[0].device.type, enabled=fp16)
        self._loss: Tensor | None = None  # the sum since the last update
        self._is_deferred = False

    def defer_updates(self, accumulation_steps: int) -> None:
        """Average the gradients of `accumulation_steps` calls of `update_params`, and update in `finish_update`."""
        self._accumulative_counts = accumulation_steps
        self._inner_count = 0
        self._max_counts = -1
        self._is_deferred = True

    def should_update(self) -> bool:
        return not self._is_deferred

    def finish_update(self, log_values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Apply the deferred update. Return the scalar `log_values` on the host, copied in the update's one sync."""
        host_values = dict(log_values)
        self.step(log_values=host_values)
        self.zero_grad()
        return host_values

    def backward(self, loss: Tensor, **kwargs: Any) -> None:
        self._loss = loss.detach().float().sum() + (0 if self._loss is None else self._loss)
        super().backward(self.scaler.scale(loss), **kwargs)

    def step(self, log_values: dict[str, Tensor] | None = None, **kwargs: Any) -> None:
        """Update the parameters, and move the `log_values` to the host in place."""
        loss = self._loss
        if loss is None:  # a model's `train_step` has called `step` itself
            return
        self._loss = None
        log_values = {} if log_values is None else log_values
        dist.all_reduce(loss)
        self.scaler.unscale_(self.optimizer)
        gradients = [parameter.grad for parameter in self._parameters if parameter.grad is not None]
        norm = get_total_norm(gradients, foreach=True)
        scalars = [value.reshape(()).to(loss, non_blocking=True) for value in (loss, norm, *log_values.values())]
        host_loss, host_norm, *host_values = torch.stack(scalars).cpu()
        log_values.update(zip(list(log_values), host_values, strict=True))

        if not math.isfinite(host_loss):
            raise FloatingPointError("the loss is not finite")
        if math.isfinite(host_norm):
            self.message_hub.update_scalar("train/grad_norm", float(host_norm))
            if self.clip_grad_kwargs:
                self.clip_func(self._parameters, **self.clip_grad_kwargs)
            elif self.max_norm and host_norm > self.max_norm:
                clip_grads_with_norm_(self._parameters, self.max_norm, norm, foreach=True)
            self.optimizer.step(**kwargs)  # `scaler.step` would synchronize again, to repeat the check
        elif not self.scaler.is_enabled():
            raise FloatingPointError("the gradient is not finite")
        self.scaler.update()
