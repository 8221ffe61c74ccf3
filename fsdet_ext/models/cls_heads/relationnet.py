"""Sung et al., "Learning to Compare: Relation Network for Few-Shot Learning" (2018), equation 1.

A small network scores each pair of a class's feature map and a query's.
Departures, after Chen et al. (2019): a class's maps are averaged, not summed, and the loss is cross-entropy.
"""

from mmpretrain.registry import MODELS
from torch import Tensor, nn

from fsdet_ext.models.cls_heads.base import FewShotHead, compute_class_means


@MODELS.register_module()
class RelationNetHead(FewShotHead[Tensor]):
    """`width` is the number of channels of the convolutions, and `hidden` that of the hidden linear layer."""

    uses_feature_maps = True

    def __init__(self, width: int = 64, hidden: int = 8, **kwargs: int) -> None:
        super().__init__(**kwargs)
        # A convolution of two concatenated maps is the sum of one convolution per map, so it need not run per pair.
        self.class_conv = nn.Conv2d(self.channels, width, 3, padding=1, bias=False)
        self.query_conv = nn.Conv2d(self.channels, width, 3, padding=1, bias=False)
        self.relation = nn.Sequential(
            *(nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2, ceil_mode=True)),
            *(nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.ReLU()),
            *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, 1)),
        )

    def adapt(self, support: Tensor, targets: Tensor) -> Tensor:
        means = compute_class_means(support, targets)
        return self.class_conv(means.flatten(0, 1)).unflatten(0, means.shape[:2])

    def score(self, adapted: Tensor, query: Tensor) -> Tensor:
        query_maps = self.query_conv(query.flatten(0, 1)).unflatten(0, query.shape[:2])
        pairs = query_maps[:, :, None] + adapted[:, None]  # (episodes, queries, ways, channels, height, width)
        return self.relation(pairs.flatten(0, 2)).view(pairs.shape[:3])
