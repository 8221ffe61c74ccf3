"""Prepares a detector for a stage, and transfers a base model's weights to it by class name."""

import logging
import math
import re
from collections.abc import Mapping, Sequence

import torch
from mmengine.config import Config
from mmengine.model import BaseModule
from torch import Tensor, nn

from fsdet_ext.engine.feature_cache import FeatureCache
from fsdet_ext.engine.precision import get_default_device
from fsdet_ext.engine.runner import load_state
from fsdet_ext.engine.stage_context import ClassResizable
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import get_cache_directory
from fsdet_ext.models.detector_setup import prepare_detector

log = logging.getLogger(__name__)

CALIBRATION_PREFIX = "calibration."

# The output layers of mmdet's heads: fc_cls, retina_cls, conv_cls, atss_cls, rtm_cls.0, cls_branches.0 and the like.
_CLASSIFIER_KEY = re.compile(r"(?!rpn_head\.).*(_cls|\.cls_branches|\.cls_pred)(\.\d+)*\.(weight|bias)")
_REGRESSOR_KEY = re.compile(r".*\.fc_reg\.(weight|bias)")
_BOX_DIMENSIONS = 4
_NEW_CLASS_WEIGHT_STD = 0.01  # as mmdet initializes its classifiers
_NEW_CLASS_SIGMOID_BIAS = -math.log(99)  # RetinaNet's prior probability of 0.01 (Lin et al., 2017, section 4.1)


def prepare_stage(detector: nn.Module, stage: Config) -> None:
    """Freeze and accelerate `detector`. On a CPU, attach the feature cache to the modules that declare one."""
    prepare_detector(detector, stage.precision, stage.frozen, stage.get("accelerate", True))
    max_gigabytes = stage.get("feature_cache_gb")
    if max_gigabytes and get_default_device().type == "cpu":  # a GPU recomputes features faster than it reads them
        cache = FeatureCache(get_cache_directory(stage.cache_dir) / "features", max_gigabytes, stage.precision)
        for module in detector.modules():
            if hasattr(module, "feature_cache"):
                module.feature_cache = cache  # type: ignore[assignment]


def initialize_detector(detector: BaseModule) -> None:
    detector.init_weights()


def remove_calibration(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: tensor for key, tensor in state.items() if not key.startswith(CALIBRATION_PREFIX)}


def load_base_weights(
    detector: nn.Module, state: Mapping[str, Tensor], old_classes: Sequence[str], new_classes: Sequence[str]
) -> None:
    """Load the `state` of a detector of `old_classes` into `detector`, which has `new_classes`.

    The rows of common classes and of the background are copied. A new class's classifier row is initialized as in
    mmdet, and its regressor as the mean of the old ones. Any other mismatch raises FsdetError.
    """
    state = remove_calibration(state)
    old_labels = {label: old_classes.index(name) for label, name in enumerate(new_classes) if name in old_classes}
    if isinstance(detector, ClassResizable):
        state = detector.resize_class_state(state, old_classes, new_classes)
    target_state = detector.state_dict()
    classifier_keys = [key for key in target_state if _CLASSIFIER_KEY.fullmatch(key)]
    if not classifier_keys and not isinstance(detector, ClassResizable):
        log.warning("%s has no known classifier layer and no resize_class_state method", type(detector).__name__)
    for key, tensor in state.items():
        if key not in target_state or tensor.shape[1:] != target_state[key].shape[1:]:
            continue  # `load_state` reports it
        if key in classifier_keys:
            output_count = _count_outputs_per_anchor(detector, key, len(target_state[key]))
            background_count = output_count - len(new_classes)
            anchor_count = len(target_state[key]) // output_count
            if background_count not in (0, 1):
                continue  # a class-agnostic layer
            if len(tensor) != anchor_count * (len(old_classes) + background_count):
                raise FsdetError(
                    f"The base model's {key} has {len(tensor)} rows, which do not fit its {len(old_classes)} classes "
                    f"({format_list(old_classes)})."
                )
            per_anchor = tensor.unflatten(0, (anchor_count, -1))
            state[key] = _resize_classifier(per_anchor, old_labels, output_count, bool(background_count)).flatten(0, 1)
        elif _REGRESSOR_KEY.fullmatch(key):
            row_counts = len(tensor), len(target_state[key])
            if row_counts == (_BOX_DIMENSIONS * len(old_classes), _BOX_DIMENSIONS * len(new_classes)):
                state[key] = _resize_regressor(tensor, old_labels, len(new_classes))
    load_state(detector, state, (CALIBRATION_PREFIX,))


def _count_outputs_per_anchor(detector: nn.Module, key: str, row_count: int) -> int:
    """A dense head declares the count as `cls_out_channels`. Other classifiers have no anchors."""
    module_name = key
    while "." in module_name:
        module_name = module_name.rpartition(".")[0]
        output_count = getattr(detector.get_submodule(module_name), "cls_out_channels", None)
        if output_count:
            return output_count if row_count % output_count == 0 else row_count
    return row_count


def _resize_classifier(
    tensor: Tensor, old_labels: Mapping[int, int], output_count: int, has_background: bool
) -> Tensor:
    """`tensor` is a weight, (anchors, outputs, ...), or a bias, (anchors, outputs). The background output is last."""
    resized = tensor.new_zeros(len(tensor), output_count, *tensor.shape[2:])
    if tensor.ndim > 2:
        resized.normal_(std=_NEW_CLASS_WEIGHT_STD)
    elif not has_background:
        resized.fill_(_NEW_CLASS_SIGMOID_BIAS)
    resized[:, list(old_labels)] = tensor[:, list(old_labels.values())]
    if has_background:
        resized[:, -1] = tensor[:, -1]
    return resized


def _resize_regressor(tensor: Tensor, old_labels: Mapping[int, int], class_count: int) -> Tensor:
    per_class = tensor.unflatten(0, (-1, _BOX_DIMENSIONS))
    resized = torch.stack([per_class.mean(0)] * class_count)
    resized[list(old_labels)] = per_class[list(old_labels.values())]
    return resized.flatten(0, 1)
