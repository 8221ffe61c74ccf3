"""Vinyals et al., "Matching Networks for One Shot Learning" (2016), equation 1.

A query's prediction is the attention-weighted sum of the support labels.
Departure, as in easyfsl: only the supports are L2-normalized, since cosine similarities give a flat softmax.
"""

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.models.cls_heads.base import FewShotHead

_LOG_EPSILON = 1e-6


@MODELS.register_module()
class MatchingNetHead(FewShotHead[tuple[Tensor, Tensor]]):
    """`context` enables the full context embeddings (appendix A), with one attention step per support."""

    def __init__(self, context: bool = False, **kwargs: int) -> None:
        super().__init__(**kwargs)
        width = self.channels
        self.support_encoder = nn.LSTM(width, width, batch_first=True, bidirectional=True) if context else None
        self.query_encoder = nn.LSTMCell(2 * width, width) if context else None

    def adapt(self, support: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        if self.support_encoder:
            support = support + self.support_encoder(support)[0].unflatten(2, (2, -1)).sum(2)
        return support, targets

    def score(self, adapted: tuple[Tensor, Tensor], query: Tensor) -> Tensor:
        support, targets = adapted
        hidden = query
        if self.query_encoder:
            cell_state = torch.zeros_like(query).flatten(0, 1)
            for _ in range(len(targets)):
                readout = (hidden @ support.mT).softmax(2) @ support
                inputs = torch.cat([query, readout], 2).flatten(0, 1)
                output, cell_state = self.query_encoder(inputs, (hidden.flatten(0, 1), cell_state))
                hidden = query + output.view_as(query)
        attention = (hidden @ F.normalize(support, dim=2).mT).softmax(2)  # (episodes, queries, supports)
        return (attention @ targets + _LOG_EPSILON).log()
