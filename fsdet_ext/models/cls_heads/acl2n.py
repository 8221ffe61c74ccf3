"""ACL2N (Xu et al., 2022, section 2.4): ProtoNet on beta * CL2N(feature) + gamma.

CL2N centers a feature and normalizes it to unit length. Supports and queries have separate beta and gamma.
Departure: the formula was not available. The center is a running mean of the training features, so that no query
affects another.
"""

from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn

from fsdet_ext.models.cls_heads.base import EpisodeBatch
from fsdet_ext.models.cls_heads.protonet import ProtoNetHead
from fsdet_ext.models.cls_heads.simpleshot import CenteredL2Norm

_ROLES = ("support", "query")  # the entries of beta and gamma


@MODELS.register_module()
class ACL2NHead(ProtoNetHead):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.cl2n = CenteredL2Norm(self.channels)
        self.beta = nn.Parameter(torch.ones(len(_ROLES)))
        self.gamma = nn.Parameter(torch.ones(len(_ROLES)))

    def adapt(self, support: Tensor, targets: Tensor) -> Tensor:
        return super().adapt(self.beta[0] * self.cl2n(support), targets)

    def score(self, adapted: Tensor, query: Tensor) -> Tensor:
        # A distance depends only on the difference of the gammas, and adding each one would lose precision.
        return super().score(adapted, self.beta[1] * self.cl2n(query) + (self.gamma[1] - self.gamma[0]))

    def loss(self, batch: EpisodeBatch) -> dict[str, Tensor]:
        self.cl2n.update_mean(batch.features)
        return super().loss(batch)

    def get_learned_weights(self) -> dict[str, float]:
        return {
            f"{role} {name}": value
            for name, parameter in (("beta", self.beta), ("gamma", self.gamma))
            for role, value in zip(_ROLES, parameter.tolist(), strict=True)
        }
