"""Convolutions that include the frozen batch norm after them.

With s = gamma / sqrt(variance + eps), norm(conv(x, W, b)) = conv(x, s W, beta + s (b - mean)).

mmcv's `fuse_conv_bn` changes the state dict and cannot train. mmengine's `efficient_conv_bn_eval` assigns `forward` on
the instance, and folds the weights again on every call; docs/speed.md has the cost.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from fsdet_ext.models.layers import winograd

# The `forward` methods in these modules pass the output of `convN` to `bnN` and to nothing else.
_RESNET_MODULES = frozenset(
    {
        "mmdet.models.backbones.resnet",
        "mmpretrain.models.backbones.resnet",
        "timm.models.resnet",
        "torchvision.models.resnet",
    }
)


class FoldedBatchNorm2d(nn.BatchNorm2d):
    """The identity while it is frozen, since the `FusedConv2d` before it applies it. Otherwise a batch norm."""

    @property
    def is_folded(self) -> bool:
        # An exporter or compiler traces the two plain layers, and fuses them itself.
        return not (self.training or self.weight.requires_grad or torch.compiler.is_compiling())

    def forward(self, x: Tensor) -> Tensor:
        return x if self.is_folded else super().forward(x)


class FusedConv2d(nn.Conv2d):
    """A convolution that applies `folded_norm`, if any, and with `use_winograd` takes Winograd's algorithm in fp32.

    The parameters stay unfolded. The folded weights are cached while they need no gradient.
    """

    folded_norm: FoldedBatchNorm2d | None = None
    use_winograd = False
    _cache: tuple[object, tuple[Tensor, Tensor]] | None = None

    @classmethod
    def convert(cls, conv: nn.Conv2d, norm: nn.BatchNorm2d | None = None) -> Self:
        """Convert `conv` and `norm` in place."""
        conv.__class__ = cls
        if norm is not None:
            norm.__class__ = FoldedBatchNorm2d
            vars(conv)["folded_norm"] = norm  # not registered as a submodule, which would duplicate its state
        return cast(Self, conv)

    @property
    def is_fused(self) -> bool:
        return not torch.compiler.is_compiling() if self.folded_norm is None else self.folded_norm.is_folded

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_fused:
            self._cache = None
            return super().forward(x)
        if torch.is_autocast_enabled(x.device.type):
            return self._conv_forward(x, *self.get_weights(torch.get_autocast_dtype(x.device.type)))
        if self.use_winograd and winograd.supports_input(x):
            return winograd.convolve(x, *self.get_weights(x.dtype, for_winograd=True))
        return self._conv_forward(x, *self.get_weights(x.dtype))

    def get_weights(self, dtype: torch.dtype, for_winograd: bool = False) -> tuple[Tensor, Tensor]:
        """Return the folded weight and bias in `dtype`."""
        sources = [tensor for tensor in (self.weight, self.bias) if tensor is not None]
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in sources):
            self._cache = None
            return self._fold_weights(dtype, for_winograd)
        norm = self.folded_norm
        if norm is not None:
            sources += [norm.weight, norm.bias, cast(Tensor, norm.running_mean), cast(Tensor, norm.running_var)]
        versions = [0 if tensor.is_inference() else tensor._version for tensor in sources]  # raised by in-place writes
        key = versions, self.weight.device, dtype, for_winograd, torch.is_inference_mode_enabled()
        if self._cache is None or self._cache[0] != key:
            self._cache = key, self._fold_weights(dtype, for_winograd)
        return self._cache[1]

    def _fold_weights(self, dtype: torch.dtype, for_winograd: bool) -> tuple[Tensor, Tensor]:
        weight: Tensor = self.weight
        bias = weight.new_zeros(self.out_channels) if self.bias is None else self.bias
        norm = self.folded_norm
        if norm is not None:
            scale = norm.weight * (cast(Tensor, norm.running_var) + norm.eps).rsqrt()  # (out_channels,)
            weight = weight * scale[:, None, None, None]
            bias = norm.bias.addcmul(scale, bias - cast(Tensor, norm.running_mean))
        return winograd.transform_weight(weight) if for_winograd else weight.to(dtype), bias.to(dtype)

    def train(self, mode: bool = True) -> Self:
        self._cache = None  # EMAHook swaps weights through `.data`, which raises no version, and then calls `eval`
        return super().train(mode)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_cache": None}

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, folds_norm={self.folded_norm is not None}, use_winograd={self.use_winograd}"


def fold_batch_norms(model: nn.Module) -> None:
    """Fold each frozen batch norm of the ResNets and `nn.Sequential`s in `model` into its convolution, in place."""
    use_counts = Counter(module for _, module in model.named_modules(remove_duplicate=False))
    for module in model.modules():
        for conv, norm in _iterate_consecutive_layers(module):
            if type(conv) is not nn.Conv2d or type(norm) is not nn.BatchNorm2d:
                continue
            is_frozen = norm.affine and norm.track_running_stats and not norm.weight.requires_grad
            if is_frozen and use_counts[conv] == use_counts[norm] == 1:
                FusedConv2d.convert(conv, norm)


def _iterate_consecutive_layers(module: nn.Module) -> Iterator[tuple[object, object]]:
    forward = type(module).forward
    if forward is nn.Sequential.forward:
        yield from pairwise(cast(nn.Sequential, module))
    elif forward.__module__ in _RESNET_MODULES:
        yield from ((getattr(module, f"conv{index}", None), getattr(module, f"bn{index}", None)) for index in (1, 2, 3))
