"""MCNN's guidance (Chen, Xue, Jia, Song and Mei, equations 4 and 5): elastic weight consolidation within one task.

The loss gains strength / 2 * sum(F * (weights - anchor)^2), where the Fisher estimate F is a running mean of the
squared gradients of the task loss (Kirkpatrick et al., PNAS 2017).

Departures: the available text lacks both equations, so this follows its prose. F is normalized to a mean of 1 and
capped, so that one strength suits any model and loss.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

_MAX_NORMALIZED_FISHER = 100.0


class Guidance(nn.Module):
    """`fisher` has one entry per element of `parameters`, and is in the state dict. The anchor is not."""

    fisher: Tensor

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.guided_parameters = tuple(parameters)
        self.register_buffer("fisher", torch.zeros(sum(parameter.numel() for parameter in parameters)))
        self.anchor: list[Tensor] = []

    def consolidate(self) -> None:
        """Set the anchor to the current weights."""
        self.anchor = [parameter.detach().clone() for parameter in self.guided_parameters]

    @torch.no_grad()
    def add_penalty_gradient(self, strength: float, memory: int) -> None:
        """Add the penalty's gradient to each `grad`, and update F, a running mean over about `memory` steps."""
        scale = 1 / self.fisher.mean().clamp(min=1e-30)
        segments = self.fisher.split([parameter.numel() for parameter in self.guided_parameters])
        for parameter, anchor, segment in zip(self.guided_parameters, self.anchor, segments, strict=True):
            if parameter.grad is not None:
                fisher = segment.view(parameter.shape)
                penalty_gradient = (fisher * scale).clamp_(max=_MAX_NORMALIZED_FISHER).mul_(parameter - anchor)
                fisher.lerp_(parameter.grad.square(), 1 / memory)
                parameter.grad.add_(penalty_gradient, alpha=strength)
