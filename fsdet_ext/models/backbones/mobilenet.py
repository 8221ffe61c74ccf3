"""The convolutional backbone of the pixel branch and of the real-time detector."""

from typing import Any, Self

import torch
from mmdet.registry import MODELS
from torch import Tensor, nn

from fsdet_ext.engine.pretrained import create_network, load_pretrained, resolve_weights_name
from fsdet_ext.errors import FsdetError

MIN_STRIDE = 4


@MODELS.register_module()
class MobileNetStages(nn.Module):
    """Returns a frozen timm MobileNet's maps at strides 4, 8 and so on. `channels` holds their widths.

    Args:
        name: One of timm's MobileNets or EfficientNets.
        weights: "pretrained", a local file, or None for random weights.
        max_stride: The stride of the last map.
    """

    def __init__(self, name: str, weights: str | None = None, max_stride: int = 32) -> None:
        super().__init__()
        network: Any = create_network(name)
        levels = {level["reduction"]: level for level in getattr(network, "feature_info", ())}
        strides = [stride for stride in (MIN_STRIDE, 8, 16, 32) if stride <= max_stride]
        if not hasattr(network, "conv_stem") or not all(levels.get(stride, {}).get("stage") for stride in strides):
            raise FsdetError(f"The backbone must be one of timm's MobileNets or EfficientNets, not {name!r}.")
        self.weights = resolve_weights_name(network, weights)
        self.stage_counts: list[int] = [levels[stride]["stage"] for stride in strides]
        self.channels: list[int] = [levels[stride]["num_chs"] for stride in strides]
        self.conv_stem = network.conv_stem
        self.bn1 = network.bn1
        self.blocks = network.blocks[: self.stage_counts[-1]]

    def init_weights(self) -> None:
        if self.weights is not None:
            load_pretrained(self, self.weights, truncated=True)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Any:
        x = self.bn1(self.conv_stem(images.contiguous(memory_format=torch.channels_last)))
        maps = []
        for stage_count, stage in enumerate(self.blocks, 1):
            x = stage(x)
            if stage_count in self.stage_counts:
                maps.append(x)
        return tuple(maps)
