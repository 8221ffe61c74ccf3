"""Backbones from timm: any network for training, and a global descriptor from the frozen encoder."""

from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.engine.pretrained import create_network, load_pretrained, resolve_weights_name
from fsdet_ext.models.backbones.frozen_encoder import FrozenEncoder

# Deep token, shallow token, patch mean, patch deviation. Components that vary less between images weigh more.
_COMPONENT_WEIGHTS = 1, 1.5, 1, 2


@MODELS.register_module()
class TimmNetwork(nn.Module):
    """A timm model's last feature map. `weights` is "pretrained", a local file, or None for random ones."""

    def __init__(self, name: str, weights: str | None = "pretrained") -> None:
        super().__init__()
        self.net: Any = create_network(name, num_classes=0).requires_grad_().train()
        self.weights = resolve_weights_name(self.net, weights)

    def init_weights(self) -> None:
        if self.weights is not None:
            load_pretrained(self.net, self.weights, headless=True)

    def forward(self, x: Tensor) -> tuple[Tensor]:
        x = self.net.forward_features(x)
        if x.ndim == 3:  # (images, tokens, channels); images are square
            x = x[:, getattr(self.net, "num_prefix_tokens", 0) :]
            return (x.unflatten(1, (round(x.shape[1] ** 0.5), -1)).permute(0, 3, 1, 2),)
        return (x.permute(0, 3, 1, 2) if getattr(self.net, "output_fmt", None) == "NHWC" else x,)


@MODELS.register_module()
class FrozenSummary(FrozenEncoder):
    """The detector's encoder, with one descriptor per image that separates both objects and textures.

    It concatenates the class token at full and at half depth, and the mean and standard deviation of the patch tokens
    at three quarters of the depth. A network without a class token uses its mean patch instead.
    """

    def __init__(self, name: str = "vit_small_patch14_dinov2.lvd142m", weights: str | None = "pretrained") -> None:
        super().__init__(name, weights)

    def forward(self, x: Tensor) -> tuple[Tensor]:  # type: ignore[override]
        network = self.get_network()
        has_class_token = bool(getattr(network, "num_prefix_tokens", 0))
        options = {"return_prefix_tokens": True} if has_class_token else {}
        with self.select_attention(x.device):
            levels = network.forward_intermediates(
                x.to(self.dtype), indices=self.levels, norm=True, intermediates_only=True, **options
            )
        shallow, _, deep = (level[1][:, 0] if has_class_token else level.mean((2, 3)) for level in levels)
        patches = levels[1][0] if has_class_token else levels[1]
        patch_std, patch_mean = torch.std_mean(patches.flatten(2).float(), 2)
        components = [F.normalize(vector.float(), dim=1) for vector in (deep, shallow, patch_mean, patch_std)]
        return (torch.cat(list(map(torch.mul, components, _COMPONENT_WEIGHTS)), 1),)
