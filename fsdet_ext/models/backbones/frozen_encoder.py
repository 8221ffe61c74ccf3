"""A frozen timm network that embeds an image patch by patch."""

import copy
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import torch
from mmengine.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.compat.cpu_attention import PlainAttention
from fsdet_ext.engine.pretrained import create_network, load_pretrained, resolve_weights_name
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.grid import validate_patch_count

_CONVOLUTIONAL_STRIDE = 16


@MODELS.register_module()
class FrozenEncoder(nn.Module):
    """Returns three maps on one grid: a transformer's at 50%, 75% and 100% of its depth, or the last three stages'.

    Args:
        name: A timm model that accepts any input size.
        weights: "pretrained", a local file, or None for random weights.
        patches: The approximate number of patches to which an image is resized, at its aspect ratio.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, name: str = "vit_small_patch14_dinov2.lvd142m", weights: str | None = "pretrained", patches: int = 864
    ) -> None:
        super().__init__()
        self.patches = validate_patch_count(patches)
        self.net: Any = _create_any_size_network(name, skip_initialization=weights is not None)
        self.name = name
        self.weights = resolve_weights_name(self.net, weights)

        feature_info = getattr(self.net, "feature_info", [])
        is_transformer = getattr(self.net, "dynamic_img_size", False)
        has_fixed_size = not is_transformer and self.net.pretrained_cfg.get("fixed_input_size")
        if len(feature_info) < 3 or not hasattr(self.net, "forward_intermediates") or has_fixed_size:
            raise FsdetError(f"{name} does not return three maps for an input of any size. Use a ViT or a ConvNeXt.")
        last = len(feature_info) - 1
        self.levels = [last // 2, last * 3 // 4, last] if is_transformer and last > 4 else [last - 2, last - 1, last]
        self.channels: list[int] = [feature_info[level]["num_chs"] for level in self.levels]
        self.stride: int = feature_info[last]["reduction"] if is_transformer else _CONVOLUTIONAL_STRIDE
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.net.pretrained_cfg[key]).view(-1, 1, 1), persistent=False)
        self.dtype = torch.float32
        self._cast_networks: dict[object, nn.Module] = {}  # a plain dict keeps the copy out of the state dict

    def init_weights(self) -> None:
        if self.weights is not None:
            load_pretrained(self.net, self.weights)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def set_precision(self, dtype: torch.dtype) -> None:
        """Compute in `dtype`. The parameters stay in fp32."""
        self.dtype = dtype

    def normalize(self, rgb: Tensor) -> Tensor:
        """Return the network's input for RGB images (images, 3, height, width) from 0 to 255."""
        return (rgb / 255 - self.mean) / self.std

    @torch.no_grad()
    def forward(self, inputs: Tensor) -> list[Tensor]:
        """Return three fp32 maps (images, rows, columns, channels) whose patch vectors have unit length."""
        grid_shape = tuple(size // self.stride for size in inputs.shape[2:])
        with self.select_attention(inputs.device):
            maps = self.get_network().forward_intermediates(
                inputs.to(self.dtype, memory_format=torch.channels_last),
                indices=self.levels,
                norm=True,
                intermediates_only=True,
            )
        maps = [x if x.shape[2:] == grid_shape else F.interpolate(x.float(), grid_shape, mode="bilinear") for x in maps]
        return [F.normalize(x.permute(0, 2, 3, 1).contiguous().float(), dim=3) for x in maps]

    def select_attention(self, device: torch.device) -> AbstractContextManager[object]:
        return PlainAttention() if (device.type, self.dtype) == ("cpu", torch.bfloat16) else nullcontext()

    def get_network(self) -> Any:
        """Return the network in `dtype`. Autocast would convert every weight again for every batch."""
        if self.dtype == torch.float32:
            return self.net
        weight = next(self.net.parameters())
        version = 0 if weight.is_inference() else weight._version  # raised by in-place writes
        key = self.dtype, weight.data_ptr(), version
        if key not in self._cast_networks:
            self._cast_networks = {key: copy.deepcopy(self.net).to(self.dtype)}
        return self._cast_networks[key]


def _create_any_size_network(name: str, skip_initialization: bool) -> Any:
    options = {"weight_init": "skip"} if skip_initialization and name.startswith("vit_") else {}
    try:
        return create_network(name, dynamic_img_size=True, **options)
    except TypeError:  # only transformers have that option
        return create_network(name)
