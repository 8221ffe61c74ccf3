"""NMS, average RoIAlign and the focal loss from torchvision, with `mmcv._ext`'s signatures. Used by `mmcv_ext.py`."""

from typing import Any, NoReturn

import torch
import torchvision
from torch import Tensor

_AVERAGE_POOL_MODE = 1


def raise_unsupported(feature: str) -> NoReturn:
    raise NotImplementedError(
        f"{feature} needs compiled mmcv. Without it fsdet_ext supplies only plain NMS (offset 0), average RoIAlign and "
        "the sigmoid focal loss. Change the config to use those, or install compiled mmcv 2.1."
    )


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    if offset != 0:
        raise_unsupported(f"NMS with offset={offset}")
    return torchvision.ops.nms(boxes.float(), scores.float(), iou_threshold)


def _validate_pool_mode(pool_mode: int) -> None:
    if pool_mode != _AVERAGE_POOL_MODE:
        raise_unsupported("RoIAlign with pool_mode='max'")


def roi_align_forward(features: Tensor, rois: Tensor, output: Tensor, *argmax: Tensor, **options: Any) -> None:
    _validate_pool_mode(options["pool_mode"])
    size = options["aligned_height"], options["aligned_width"]
    pooled = torchvision.ops.roi_align(
        features.float(), rois.float(), size, options["spatial_scale"], options["sampling_ratio"], options["aligned"]
    )
    output.copy_(pooled)


def roi_align_backward(
    grad_output: Tensor, rois: Tensor, argmax_y: Tensor, argmax_x: Tensor, grad_input: Tensor, **options: Any
) -> None:
    _validate_pool_mode(options["pool_mode"])
    size = options["aligned_height"], options["aligned_width"]
    grad = torch.ops.torchvision._roi_align_backward(  # has no bf16 kernel
        grad_output.float(),
        rois.float(),
        options["spatial_scale"],
        *size,
        *grad_input.shape,
        options["sampling_ratio"],
        options["aligned"],
    )
    grad_input.copy_(grad)


def _compute_focal_loss(logits: Tensor, labels: Tensor, weight: Tensor, gamma: float, alpha: float) -> Tensor:
    """Return the (samples, classes) losses. A label equal to the number of classes is the background."""
    if weight.numel():
        raise_unsupported("The focal loss with class weights")
    targets = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    return torchvision.ops.sigmoid_focal_loss(logits.float(), targets.float(), alpha, gamma)


def sigmoid_focal_loss_forward(
    logits: Tensor, labels: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    """mmdet's `FocalLoss` calls this op on CUDA only."""
    output.copy_(_compute_focal_loss(logits, labels, weight, gamma, alpha))


@torch.enable_grad()
def sigmoid_focal_loss_backward(
    logits: Tensor, labels: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    logits = logits.detach().requires_grad_()
    (grad,) = torch.autograd.grad(_compute_focal_loss(logits, labels, weight, gamma, alpha).sum(), logits)
    grad_input.copy_(grad)


OPS = (nms, roi_align_forward, roi_align_backward, sigmoid_focal_loss_forward, sigmoid_focal_loss_backward)
