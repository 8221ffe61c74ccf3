"""Channel attention after the backbone (Guo and Zhang, 2023, section 2.1): F * sigmoid(global max + global mean)."""

from mmpretrain.registry import MODELS
from torch import Tensor, nn


@MODELS.register_module()
class ChannelAttention(nn.Module):
    """With `reduction`, both pooled vectors first pass through a shared MLP, as in CBAM (Woo et al., 2018)."""

    def __init__(self, channels: int, reduction: int | None = None) -> None:
        super().__init__()
        self.shared: nn.Module = nn.Identity()
        if reduction:
            hidden = max(1, channels // reduction)
            self.shared = nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))

    def forward(self, x: Tensor) -> Tensor:
        logits = self.shared(x.amax((2, 3))) + self.shared(x.mean((2, 3)))
        return x * logits.sigmoid()[:, :, None, None]
