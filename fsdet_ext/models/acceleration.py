"""Selects the optimizations for a device and precision, and applies them to modules.

Every optimization is exact up to rounding, shows in `print(model)`, and keeps the parameters, their order and the state
dict, in fp32. docs/speed.md has the measurements.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from fsdet_ext.compat.channels_last_ops import supports_channels_last
from fsdet_ext.engine.precision import DTYPES, get_default_device
from fsdet_ext.models.layers import winograd
from fsdet_ext.models.layers.autocast import Autocast
from fsdet_ext.models.layers.fused_conv import FusedConv2d, fold_batch_norms
from fsdet_ext.models.layers.mixins import add_mixin


@dataclass(frozen=True)
class Optimizations:
    """The optimizations to apply where a model supports them. Early projection requires `fold_batch_norm`."""

    channels_last: bool = False
    fold_batch_norm: bool = False
    winograd: bool = False
    early_projection: bool = False


def select_optimizations(model: nn.Module, precision: str, accelerate: bool = True) -> Optimizations:
    """Return the optimizations for the device that `model` is on."""
    if not accelerate:
        return Optimizations()
    device = next((parameter.device for parameter in model.parameters()), None) or get_default_device()
    is_cpu = device.type == "cpu"
    return Optimizations(
        channels_last=supports_channels_last(model),
        fold_batch_norm=True,
        winograd=is_cpu and precision == "fp32",
        early_projection=is_cpu,
    )


def accelerate_modules(modules: Iterable[nn.Module], precision: str, accelerate: bool = True) -> None:
    """Make `modules`, which are on their device, compute in `precision`; with `accelerate`, optimize them too."""
    for module in modules:
        optimize_module(module, precision, select_optimizations(module, precision, accelerate))


def optimize_module(module: nn.Module, precision: str, optimizations: Optimizations) -> None:
    """Convert `module` in place. One that has a method `set_precision(dtype)` handles the precision itself."""
    if callable(set_precision := getattr(module, "set_precision", None)):
        set_precision(DTYPES[precision])
        return
    if optimizations.fold_batch_norm:
        fold_batch_norms(module)
    for name, layer in module.named_modules():
        if not isinstance(layer, nn.Conv2d):
            continue
        if optimizations.channels_last:
            layer.to(memory_format=torch.channels_last)
        use_winograd = optimizations.winograd and winograd.supports_layer(layer)
        if use_winograd and name == "rpn_conv" and type(layer) is nn.Conv2d:  # as wide as the backbone, with no norm
            FusedConv2d.convert(layer)
        if isinstance(layer, FusedConv2d):
            layer.use_winograd = use_winograd
    if precision != "fp32":
        add_mixin(module, Autocast)
    if isinstance(module, Autocast):
        module.autocast_dtype = DTYPES[precision]
