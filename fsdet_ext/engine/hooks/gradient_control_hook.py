"""The gradient control layer of Huang, Dou and Xiao (2024), section 2.5, equation 11.

The forward pass is the identity. In the backward pass, the shared features receive
rpn_scale * (the RPN's gradient) + rcnn_scale * (the RoI head's gradient). The gradients of the heads' parameters do not
change. An FPN precedes both branches, so it counts as backbone.
"""

from functools import partial
from typing import Any

import torch
from mmdet.registry import HOOKS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from fsdet_ext.engine.checkpoints import unwrap_model
from fsdet_ext.errors import FsdetError


@HOOKS.register_module()
class GradientControlHook(Hook):
    """Scales the gradients that the RPN and the RoI head of any two-stage detector pass to its backbone."""

    def __init__(self, rpn_scale: float, rcnn_scale: float) -> None:
        for name, scale in (("rpn_scale", rpn_scale), ("rcnn_scale", rcnn_scale)):
            if not 0 <= scale <= 1:
                raise FsdetError(f"GradientControlHook's {name} must be between 0 and 1, not {scale}.")
        self.rpn_scale = rpn_scale
        self.rcnn_scale = rcnn_scale
        self._handles: list[RemovableHandle] = []

    def before_train(self, runner: Runner) -> None:
        self.attach(unwrap_model(runner))

    def after_train(self, runner: Runner) -> None:
        self.detach()

    def attach(self, detector: nn.Module) -> None:
        if not (getattr(detector, "with_rpn", False) and getattr(detector, "with_roi_head", False)):
            raise FsdetError(f"GradientControlHook needs an RPN and an RoI head; {type(detector).__name__} lacks one.")
        self.detach()
        self._register_scale(detector.get_submodule("rpn_head"), self.rpn_scale)
        # `roi_head.forward` never runs in training, but every feature that the head uses passes through an extractor.
        for name, child in detector.get_submodule("roi_head").named_children():
            if name.endswith("roi_extractor"):
                for extractor in child if isinstance(child, nn.ModuleList) else [child]:
                    self._register_scale(extractor, self.rcnn_scale)

    def detach(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _register_scale(self, module: nn.Module, scale: float) -> None:
        # A scale of 0 needs no backward pass. One branch stays connected, as distributed training waits for gradients.
        should_detach = scale == 0 and self.rpn_scale + self.rcnn_scale > 0
        self._handles.append(module.register_forward_pre_hook(partial(_scale_input_gradients, scale, should_detach)))


def _scale_input_gradients(
    scale: float, should_detach: bool, module: nn.Module, inputs: tuple[Any, ...]
) -> tuple[Any, ...]:
    feature_maps, *other_inputs = inputs
    return tuple(x.detach() if should_detach else _scale_gradient(x, scale) for x in feature_maps), *other_inputs


def _scale_gradient(x: Tensor, scale: float) -> Tensor:
    if scale == 1 or not (x.requires_grad and torch.is_grad_enabled()):
        return x
    branch = x.view_as(x)
    branch.register_hook(lambda gradient: gradient * scale)
    return branch
