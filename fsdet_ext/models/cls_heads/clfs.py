"""CLFS (Wu et al., 2024, section 2.1): ProtoNet, trained with a contrastive loss between images and labels.

Linear layers project features and one-hot labels into one space. The contrastive loss is the cross-entropy of their
cosine similarities / `temperature`, along both axes. The total is `metric_weight` * ProtoNet's loss + that loss.

Departure: Wu et al. do not define their two ablations. Without `label_embedding`, images are contrasted with the other
images. Without `contrast`, the loss is the cosine distance from each image to its label, with no negatives.
"""

from typing import Any

import torch
from mmpretrain.registry import MODELS
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.errors import FsdetError
from fsdet_ext.models.cls_heads.base import EpisodeBatch, encode_one_hot
from fsdet_ext.models.cls_heads.protonet import ProtoNetHead

_MASKED_LOGIT = -1e4  # finite, since it is multiplied by a target of 0


@MODELS.register_module()
class CLFSHead(ProtoNetHead):
    """`width` is the dimension of the shared embedding space."""

    def __init__(
        self,
        metric_weight: float = 0.2,
        temperature: float = 2.0,
        width: int = 128,
        contrast: bool = True,
        label_embedding: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not (contrast or label_embedding):
            raise FsdetError("CLFSHead needs contrast=True or label_embedding=True. Without both, use ProtoNetHead.")
        self.metric_weight = metric_weight
        self.temperature = temperature
        self.contrast = contrast
        self.image_projection = nn.Linear(self.channels, width)
        self.label_projection = nn.Linear(max(1, self.num_classes), width) if label_embedding else None

    def loss(self, batch: EpisodeBatch) -> dict[str, Tensor]:
        losses = super().loss(batch)
        losses["loss_class"] = self.metric_weight * losses["loss_class"]
        return losses | {"loss_contrastive": self.compute_contrastive_loss(batch)}

    def compute_contrastive_loss(self, batch: EpisodeBatch) -> Tensor:
        image_embeddings = F.normalize(self.image_projection(batch.features), dim=1)
        is_positive = batch.class_indices[:, None] == batch.class_indices
        if self.label_projection is None:
            diagonal = torch.eye(len(is_positive), dtype=torch.bool, device=is_positive.device)
            logits = (image_embeddings @ image_embeddings.T / self.temperature).masked_fill(diagonal, _MASKED_LOGIT)
            return _compute_multi_positive_loss(logits, is_positive & ~diagonal)
        one_hot = encode_one_hot(batch.class_indices, self.num_classes)
        similarities = image_embeddings @ F.normalize(self.label_projection(one_hot), dim=1).T  # (images, images)
        if not self.contrast:
            return (1 - similarities.diagonal()).mean()
        image_to_label = _compute_multi_positive_loss(similarities / self.temperature, is_positive)
        label_to_image = _compute_multi_positive_loss(similarities.T / self.temperature, is_positive)
        return (image_to_label + label_to_image) / 2


def _compute_multi_positive_loss(logits: Tensor, is_positive: Tensor) -> Tensor:
    return F.cross_entropy(logits, is_positive / is_positive.sum(1, keepdim=True))
