"""Prepares any mmdet detector for a run: frozen modules, precision and the optimizations for its device."""

import logging
from collections.abc import Sequence

from mmdet.models.dense_heads import FCOSHead, RetinaHead, RPNHead
from mmengine.logging import MMLogger
from torch import nn

from fsdet_ext.compat.channels_last_ops import use_torchvision_roi_align
from fsdet_ext.compat.tied_proposals import StableSort
from fsdet_ext.engine.precision import DTYPES
from fsdet_ext.errors import validate_choice
from fsdet_ext.models.acceleration import Optimizations, optimize_module, select_optimizations
from fsdet_ext.models.layers.fused_conv import FusedConv2d
from fsdet_ext.models.layers.mixins import add_mixin, get_original_class
from fsdet_ext.models.roi_heads.early_projection import EarlyProjection, enable_early_projection
from fsdet_ext.models.roi_heads.matmul_roi_extractor import MatmulRoIExtractor

# The modules that run in reduced precision. None of them computes box coordinates, as some other heads do in `forward`.
_FEATURE_MODULE_NAMES = ("backbone", "neck", "roi_head.shared_head", "calibration.encoder")
_CONVOLUTIONAL_HEADS = (RetinaHead, FCOSHead)


def prepare_detector(detector: nn.Module, precision: str, frozen: Sequence[str] = (), accelerate: bool = True) -> None:
    """Convert `detector`, which is on its device, in place. Its state dict and parameter order do not change.

    Args:
        precision: "fp32", "bf16" or "fp16", for the convolutional modules. Losses and box decoding stay in fp32.
        frozen: The names of the submodules to freeze.
        accelerate: Whether to apply the optimizations of `select_optimizations`. `precision` applies either way.
    """
    modules = dict(detector.named_modules())
    for name in frozen:
        if name not in modules:
            validate_choice("module to freeze", name, [known for known in modules if known and known.count(".") < 2])
        modules[name].requires_grad_(False)
    for module in modules.values():
        if callable(set_precision := getattr(module, "set_precision", None)):
            set_precision(DTYPES[precision])
    if hasattr(modules.get("backbone"), "set_precision"):  # a frozen encoder, whose heads compute in fp32
        return
    if accelerate:
        use_torchvision_roi_align(detector)
    optimizations = select_optimizations(detector, precision, accelerate)
    optimize_detector(detector, precision, optimizations)
    _log_optimizations(detector, precision, optimizations)


def optimize_detector(detector: nn.Module, precision: str, optimizations: Optimizations) -> None:
    """Apply `precision` and a given set of optimizations, for example to measure one of them."""
    modules = dict(detector.named_modules())
    for name, module in modules.items():
        if isinstance(module, RPNHead):
            add_mixin(module, StableSort)
        is_supported_head = isinstance(module, RPNHead | MatmulRoIExtractor)
        if name in _FEATURE_MODULE_NAMES or is_supported_head or get_original_class(module) in _CONVOLUTIONAL_HEADS:
            optimize_module(module, precision, optimizations)
    if optimizations.early_projection and "roi_head" in modules:
        enable_early_projection(modules["roi_head"])


def _log_optimizations(detector: nn.Module, precision: str, optimizations: Optimizations) -> None:
    convs = [module for module in detector.modules() if isinstance(module, FusedConv2d)]
    applied = {
        "channels-last": optimizations.channels_last,
        "batch norm folding": any(conv.folded_norm is not None for conv in convs),
        "Winograd convolution": any(conv.use_winograd for conv in convs),
        "early projection": isinstance(getattr(detector, "roi_head", None), EarlyProjection),
    }
    names = ", ".join(name for name, is_applied in applied.items() if is_applied) or "none"
    logger = MMLogger.get_current_instance()
    level = logging.INFO if logger.log_file else logging.DEBUG  # outside a run, mmengine would print to stdout
    logger.log(level, f"Precision: {precision}. Optimizations: {names}")
