"""Class prototypes, and the similarity of a feature to each."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

DISTANCES = ("cosine", "euclidean", "covariance")
_MAX_PRINCIPAL_AXES = 128
_EPSILON = 1e-12


def compute_ridge_residuals(rows: Tensor, ridge: float) -> Tensor:
    """Return each row's residual after ridge regression on all other rows. `ridge` must be positive."""
    gram = rows @ rows.T + ridge * torch.eye(len(rows), device=rows.device)
    inverse = torch.linalg.inv_ex(gram).inverse  # `inv` would wait for the device, to check for a singular matrix
    return inverse @ rows / inverse.diag()[:, None]


class ResizableBuffers(nn.Module):
    """A module whose buffers take the shapes of the state dict that it loads."""

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for name, buffer in list(self.named_buffers()):
            if prefix + name in state_dict:
                setattr(self, name, buffer.new_empty(state_dict[prefix + name].shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Prototypes(ResizableBuffers):
    """The mean feature of each class. Empty until `fit`, or until it loads a state dict."""

    origin: Tensor  # (channels,): subtracted from every feature
    means: Tensor  # (classes, channels); zero for a class without examples
    counts: Tensor  # (classes,)
    axes: Tensor  # (axes, channels): the principal axes of the pooled within-class covariance
    shrink: Tensor  # (axes,): the fraction of each principal component that whitening removes

    def __init__(self) -> None:
        super().__init__()
        for name in ("origin", "means", "counts", "axes", "shrink"):
            self.register_buffer(name, torch.zeros(0))

    @property
    def is_fitted(self) -> bool:
        return self.counts.numel() > 0

    def fit(self, features: Tensor, labels: Tensor, num_classes: int, origin: Tensor | None = None) -> None:
        """Compute the prototypes of `features`, (examples, channels), with `labels`, (examples,)."""
        self.origin = features.new_zeros(features.shape[1]) if origin is None else origin
        features = features - self.origin
        self.counts = labels.bincount(minlength=num_classes).float()
        sums = features.new_zeros(num_classes, features.shape[1]).index_add_(0, labels, features)
        self.means = sums / self.counts.clamp(min=1)[:, None]
        residuals = features - self.means[labels]
        variances, eigenvectors = torch.linalg.eigh(residuals.T @ residuals / len(residuals))  # ascending
        mean_variance = variances.mean().clamp(min=_EPSILON)
        axis_count = min(_MAX_PRINCIPAL_AXES, len(features))
        self.axes = eigenvectors.T[-axis_count:].contiguous()
        self.shrink = 1 - (mean_variance / (variances[-axis_count:].clamp(min=0) + mean_variance)).sqrt()

    def compute_similarity(self, features: Tensor, distance: str, ridge: float | None = None) -> Tensor:
        """Return (features, classes) similarities, which are 1 where a feature equals the prototype.

        "cosine" with `ridge` compares with each prototype's residual after ridge regression on the others.
        "euclidean" is exp(-d^2 / 2s), where s is the prototypes' mean squared norm. "covariance" is the same with the
        Mahalanobis distance under the pooled within-class covariance, regularized by its mean variance. With one
        example per class, it equals "euclidean".
        """
        features = features - self.origin
        means = self.means
        if distance == "cosine":
            if ridge:
                means = compute_ridge_residuals(F.normalize(means, dim=1), ridge)
            return F.normalize(features, dim=1) @ F.normalize(means, dim=1).T
        if distance == "covariance":
            features = self._whiten(features)
            means = self._whiten(means)
        mean_squared_norm = means.square().sum() / self.counts.count_nonzero()
        return torch.exp(-torch.cdist(features, means).square() / (2 * mean_squared_norm.clamp(min=_EPSILON)))

    def _whiten(self, features: Tensor) -> Tensor:
        return features - (features @ self.axes.T * self.shrink) @ self.axes
