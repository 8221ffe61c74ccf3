"""The center loss (equations 5 and 6) and center tuning (algorithm 1) of Guo and Zhang (2023).

Training adds the summed squared distance from each image to its class center, the mean of that class's supports.
At test time, with more than one shot, the centers are fitted to the supports by SGD.
Departures: the default distance is squared, and the center loss covers the supports as well as the queries.
"""

from typing import Any

from mmpretrain.registry import MODELS
from torch import Tensor

from fsdet_ext.models.cls_heads.base import EpisodeBatch, compute_class_means
from fsdet_ext.models.cls_heads.protonet import ProtoNetHead
from fsdet_ext.models.cls_heads.tuning import Tuning


@MODELS.register_module()
class CentreTuningHead(ProtoNetHead):
    """With `centre_weight=0` and `test_cfg.passes=0` this is ProtoNet.

    Args:
        centre_weight: The weight of the center loss.
        test_cfg: The fields of `Tuning`.
    """

    adapts_iteratively = True

    def __init__(self, centre_weight: float = 0.001, test_cfg: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.center_weight = centre_weight
        self.tuning = Tuning(**{"lr": 0.1, **(test_cfg or {})})

    def adapt(self, support: Tensor, targets: Tensor) -> Tensor:
        centers = compute_class_means(support, targets)
        support_count, way = targets.shape
        if self.training or not self.tuning.passes or support_count == way:
            return centers
        fit_vectors = self.tuning.fit_vectors if self.distance == "manhattan" else self.tuning.fit_vectors_in_span
        return fit_vectors(centers, support, targets, self.score)

    def loss(self, batch: EpisodeBatch) -> dict[str, Tensor]:
        centers = compute_class_means(batch.support, batch.support_targets)[0]
        center_loss = (batch.features - centers[batch.labels]).square().sum()
        return super().loss(batch) | {"loss_center": self.center_weight * center_loss}
