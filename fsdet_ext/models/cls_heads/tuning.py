"""Test-time SGD on one vector per class, batched over episodes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

type ScoreFunction = Callable[[Tensor, Tensor], Tensor]  # class vectors and features to logits


@dataclass(frozen=True)
class Tuning:
    """The schedule of Chen et al. (2019). Guo and Zhang (2023) use it with another `lr`.

    Args:
        passes: The number of epochs over the support set.
    """

    lr: float
    passes: int = 100
    batch_size: int = 4
    momentum: float = 0.9
    dampening: float = 0.9
    weight_decay: float = 0.0

    def draw_batches(self, support_count: int, device: torch.device | None = None) -> list[Tensor]:
        """Return each step's support indices. The seed is fixed, so an episode's result is independent of its batch."""
        generator = torch.Generator().manual_seed(0)
        permutations = torch.empty(self.passes, support_count, dtype=torch.long)
        for permutation in permutations:
            torch.randperm(support_count, generator=generator, out=permutation)
        return [batch for permutation in permutations.to(device) for batch in permutation.split(self.batch_size)]

    def fit_vectors(self, initial: Tensor, support: Tensor, targets: Tensor, score: ScoreFunction) -> Tensor:
        """Minimize the supports' cross-entropy over class vectors, from `initial`: (episodes, ways, channels)."""
        vectors = initial.detach().clone().requires_grad_()
        support = support.detach()
        optimizer = torch.optim.SGD([vectors], self.lr, self.momentum, self.dampening, self.weight_decay)
        with torch.enable_grad():
            for indices in self.draw_batches(len(targets), support.device):
                logits = score(vectors, support[:, indices]).permute(2, 1, 0)  # (ways, batch, episodes)
                # The sum over episodes gives each episode's vectors the gradient of that episode's loss.
                loss = (F.log_softmax(logits, 0) * targets[indices].T[:, :, None] / -len(indices)).sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return vectors.detach()

    def fit_vectors_in_span(self, initial: Tensor, support: Tensor, targets: Tensor, score: ScoreFunction) -> Tensor:
        """`fit_vectors` in a basis of the supports' span, which has far fewer dimensions than a feature.

        The result is the same if `initial` lies in that span and `score` is invariant to rotation.
        """
        basis, coordinates = torch.linalg.qr(support.detach().mT)
        return self.fit_vectors(initial @ basis, coordinates.mT.contiguous(), targets, score) @ basis.mT
