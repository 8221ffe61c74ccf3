"""Muon (Jordan et al., 2024, "Muon: An optimizer for hidden layers in neural networks").

A weight matrix W with gradient G and momentum M takes the update W <- (1 - lr * weight_decay) W - lr * NS(G + beta *
(M - G)), where NS is timm's Newton-Schulz orthogonalization. Departure: the update is not scaled by W's aspect ratio.

`timm.optim.Muon` is not used because it always orthogonalizes in bf16, which is 10 to 15 times slower than fp32 on a
CPU without native bf16. `torch.optim.Muon` accepts neither convolutions nor biases.
"""

from collections.abc import Sequence
from typing import Any

import torch
from mmengine.registry import OPTIMIZERS
from timm.optim.muon import zeropower_via_newtonschulz
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from fsdet_ext.engine.precision import DTYPES, choose_precision

_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = [(3.4445, -4.775, 2.0315)]  # Jordan et al.'s
_MIN_MATRIX_SIZE = 16  # a layer with fewer rows or columns is an output layer
_ADAM_LR_FACTOR = 0.25  # the bundled configs' learning rates were tuned with it
_ADAM_BETA2 = 0.95
_ADAM_EPSILON = 1e-8
_NORM_EPSILON = 1e-12


@OPTIMIZERS.register_module()
class MuonAdam(torch.optim.Optimizer):
    """Muon for weight matrices. Adam, at a quarter of `lr` and without weight decay, for biases and thin layers.

    Args:
        precision: That of the orthogonalization. `StageRunner` sets it to the config's.
    """

    def __init__(
        self, params: ParamsT, lr: float, momentum: float = 0.9, weight_decay: float = 0.0, precision: str = "auto"
    ) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})
        self.precision = precision

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            for parameter in filter(_is_matrix, parameters):
                self._apply_muon(parameter, parameter.grad, group)
            self._apply_adam([parameter for parameter in parameters if not _is_matrix(parameter)], group)

    def _apply_muon(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["exp_avg"] = torch.zeros_like(weight)
        momentum = state["exp_avg"].lerp_(gradient, 1 - group["momentum"])
        direction = gradient.lerp(momentum, group["momentum"]).flatten(1)
        direction /= direction.norm() + _NORM_EPSILON  # timm normalizes after the cast, where fp16 has underflowed
        dtype = DTYPES[choose_precision(self.precision, weight.device)]
        update = zeropower_via_newtonschulz(direction, _NEWTON_SCHULZ_STEPS, _NEWTON_SCHULZ_COEFFICIENTS, dtype=dtype)
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update.reshape(weight.shape), alpha=group["lr"])

    def _apply_adam(self, parameters: Sequence[Any], group: dict[str, Any]) -> None:
        states = [self.state[parameter] for parameter in parameters]
        for parameter, state in zip(parameters, states, strict=True):
            if not state:
                state["step"] = torch.tensor(0.0)
                state["exp_avg"] = torch.zeros_like(parameter)
                state["exp_avg_sq"] = torch.zeros_like(parameter)
        adam(
            params=list(parameters),
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=[state["exp_avg"] for state in states],
            exp_avg_sqs=[state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in states],
            amsgrad=False,
            beta1=group["momentum"],
            beta2=_ADAM_BETA2,
            lr=_ADAM_LR_FACTOR * group["lr"],
            weight_decay=0.0,
            eps=_ADAM_EPSILON,
            maximize=False,
        )


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.ndim > 1 and min(len(parameter), parameter.numel() // len(parameter)) >= _MIN_MATRIX_SIZE
