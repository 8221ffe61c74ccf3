"""The feature adapter, through which a head from `fit` learns the appearance of its classes."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.datasets.transforms.patches import LUMINANCE_SAMPLES
from fsdet_ext.engine.precision import autocast
from fsdet_ext.models.prototype.projections import compute_half_whitening

_LUMINANCE_CHANNELS = LUMINANCE_SAMPLES**2
_PRINCIPAL_CHANNELS = 128
_HIDDEN_CHANNELS = 64
_CLASS_MAP_COUNT = 4


class FeatureAdapter(nn.Module):
    """Maps the encoder's features and the luminance to a per-class residual for the proposal head. It starts at 0."""

    origin: Tensor
    axes: Tensor

    def __init__(self, in_channels: int, out_channels: int, num_classes: int, dropout: float = 0.2) -> None:
        super().__init__()
        principal_channels = min(in_channels, _PRINCIPAL_CHANNELS)
        self.in_channels = in_channels
        self.dropout = dropout
        self.register_buffer("origin", torch.zeros(in_channels))
        self.register_buffer("axes", torch.zeros(in_channels, principal_channels))
        self.hidden = nn.Linear(principal_channels + _LUMINANCE_CHANNELS, _HIDDEN_CHANNELS)
        self.shared = nn.Linear(_HIDDEN_CHANNELS, out_channels)
        self.from_maps = nn.Linear(_CLASS_MAP_COUNT, out_channels, bias=False)
        self.class_maps = nn.Parameter(torch.zeros(num_classes, _HIDDEN_CHANNELS, _CLASS_MAP_COUNT))
        self.class_bias = nn.Parameter(torch.zeros(num_classes, out_channels))
        for parameter in self.shared.parameters():
            nn.init.zeros_(parameter)

    def fit(self, patches: Tensor) -> None:
        """Fit the input projection on a sample of `patches`: their principal axes, half whitened."""
        origin, axes = compute_half_whitening(patches[:, : self.in_channels], self.axes.shape[1], ridge=1)
        self.origin.copy_(origin)
        self.axes.copy_(axes)

    def forward(self, features: Tensor, classes: Tensor) -> Tensor:
        """Return (images, classes, channels, rows, columns) for `features` (images, rows, columns, channels)."""
        x = (features[..., : self.in_channels] - self.origin.to(features)) @ self.axes.to(features)
        luminance = features[..., self.in_channels : self.in_channels + _LUMINANCE_CHANNELS]
        if self.training:
            x = x * F.dropout(torch.ones_like(x[:, :1, :1]), self.dropout)  # whole channels
        with autocast(features.device, features.dtype):
            hidden = F.relu(self.hidden(torch.cat([x, luminance], 3))).flatten(1, 2)
            specific = self.from_maps(hidden[:, None] @ self.class_maps[classes])
            residual = specific + self.shared(hidden)[:, None] + self.class_bias[classes][:, :, None].to(specific)
        return residual.unflatten(2, features.shape[1:3]).permute(0, 1, 4, 2, 3)
