"""MCNN (Chen, Xue, Jia, Song and Mei, section 2.1): Faster R-CNN with PReLU activations, trained with `Guidance`.

Departure: every PReLU slope starts at 0, so that pretrained weights compute the same function. The channels of a layer
share one slope.
"""

from typing import Any

from mmdet.models.detectors import TwoStageDetector
from mmdet.registry import MODELS
from torch import nn

from fsdet_ext.models.task_modules.guidance import Guidance


@MODELS.register_module()
class MCNN(TwoStageDetector):
    """Takes the arguments of `FasterRCNN`. Use it with a `PReLURPNHead` and a `GuidanceHook`."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for parent in list(self.modules()):
            for name, child in parent.named_children():
                if isinstance(child, nn.ReLU):
                    is_trainable = next(parent.parameters()).requires_grad  # False in a frozen stage
                    setattr(parent, name, nn.PReLU(init=0.0).requires_grad_(is_trainable))
        self.guidance = Guidance([parameter for parameter in self.parameters() if parameter.requires_grad])
