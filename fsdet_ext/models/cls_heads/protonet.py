"""Snell et al., "Prototypical Networks for Few-shot Learning" (2017), equations 1 and 2.

The logits are the negated distances from a query to the class means.
"""

from mmpretrain.registry import MODELS
from torch import Tensor

from fsdet_ext.errors import validate_choice
from fsdet_ext.models.cls_heads.base import DISTANCES, FewShotHead, compute_class_means, compute_distances


@MODELS.register_module()
class ProtoNetHead(FewShotHead[Tensor]):
    """`scale` multiplies the distances: it is an inverse temperature."""

    def __init__(self, distance: str = "squared", scale: float = 1.0, **kwargs: int) -> None:
        super().__init__(**kwargs)
        self.distance = validate_choice("distance", distance, DISTANCES)
        self.scale = scale

    def adapt(self, support: Tensor, targets: Tensor) -> Tensor:
        return compute_class_means(support, targets)

    def score(self, adapted: Tensor, query: Tensor) -> Tensor:
        return -self.scale * compute_distances(query, adapted, self.distance)
