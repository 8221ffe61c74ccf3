"""Supervised pre-training: a linear classifier over all training classes. Episodes use the nearest class mean."""

from typing import Any

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from fsdet_ext.models.cls_heads.base import EpisodeBatch, compute_classification_loss
from fsdet_ext.models.cls_heads.protonet import ProtoNetHead


@MODELS.register_module()
class PretrainHead(ProtoNetHead):
    episodic = False

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.classifier = nn.Linear(self.channels, max(1, self.num_classes))

    def loss(self, batch: EpisodeBatch) -> dict[str, Tensor]:
        return compute_classification_loss(self.classifier(batch.features), batch.class_indices)
