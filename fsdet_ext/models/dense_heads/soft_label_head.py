"""An anchor-free head on one map, which learns from class probabilities as well as from labels.

Each point predicts a score per class and its log distances to the four box edges. The score's target is the teacher's
class probability times the task-aligned quality, under the quality focal loss (Li et al., 2020, "Generalized Focal
Loss", equation 4). Boxes train with the GIoU loss, and are merged by box voting (Gidaris and Komodakis, 2015).
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmdet.structures.bbox import get_box_tensor
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from fsdet_ext.models.task_modules.aligned_assignment import assign_points, find_points_inside
from fsdet_ext.structures import grid

STRIDE = 8
_INITIAL_CLASS_LOGIT = -4.5
_LOG_DISTANCE_SCALE = 0.25  # of the box layer's output, which slows that layer's learning
_MAX_LOG_DISTANCE = 8.0
_MIN_HALF_SIZE = 5  # in pixels: every box holds a point
_BOX_LOSS_WEIGHT = 2.0
_TEST_DEFAULTS: dict[str, Any] = {
    "score_thr": 0.02,
    "nms_pre": 1000,
    "nms_iou": 0.5,
    "voting_iou": 0.6,
    "max_per_img": 300,
}


@MODELS.register_module()
class SoftLabelHead(nn.Module):
    """Boxes are in the pixels of the network's input.

    Args:
        box_size: The size in pixels of the boxes that the untrained head predicts.
        train_cfg: `topk` is the number of positive points per box.
        test_cfg: The `nms_pre` best scores above `score_thr` enter NMS at `nms_iou`, and `max_per_img` leave it. Each
            is then averaged with the boxes of its class that overlap it by `voting_iou`.
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        box_size: float = 48.0,
        train_cfg: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.log_half_size = math.log(box_size / 2)
        self.topk = (train_cfg or {}).get("topk", 10)
        self.test_cfg = _TEST_DEFAULTS | dict(test_cfg or {})
        self.conv_cls = nn.Conv2d(in_channels, num_classes, 1)
        self.conv_reg = nn.Conv2d(in_channels, 4, 3, padding=1)
        nn.init.normal_(self.conv_cls.weight, std=0.01)
        nn.init.normal_(self.conv_reg.weight, std=0.001)
        self.conv_cls.bias = nn.Parameter(torch.full((num_classes,), _INITIAL_CLASS_LOGIT))
        self.conv_reg.bias = nn.Parameter(torch.zeros(4))

    def forward(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the class logits (images, points, classes) and the boxes (images, points, 4), in row-major order."""
        return self.flatten_maps(*self.predict_maps(maps))

    def predict_maps(self, maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the outputs of the class layer and of the box layer, (images, channels, rows, columns)."""
        x = maps[0].float()
        return self.conv_cls(x), self.conv_reg(x)

    def flatten_maps(self, class_map: Tensor, box_map: Tensor) -> tuple[Tensor, Tensor]:
        logits = class_map.flatten(2).transpose(1, 2)
        log_distances = box_map.flatten(2).transpose(1, 2) * _LOG_DISTANCE_SCALE + self.log_half_size
        distances = log_distances.clamp(max=_MAX_LOG_DISTANCE).exp()
        points = _get_points(box_map)
        return logits, torch.cat([points - distances[..., :2], points + distances[..., 2:]], 2)

    def loss(self, maps: Sequence[Tensor], data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """Return the losses for the data samples' `gt_instances`.

        These may have `scores` (boxes, classes) in place of `labels`. Inside `ignored_instances` no point is trained
        as background for the classes at which their `scores` are 1, by default all, unless a box holds it.
        """
        logits, bboxes = self(maps)
        points = _get_points(maps[0])
        scores = logits.sigmoid()
        gt_bboxes, gt_scores = self._pad_instances(data_samples, "gt_instances", logits)
        is_inside = find_points_inside(points, gt_bboxes, _MIN_HALF_SIZE)
        box_indices, qualities = assign_points(scores, bboxes, gt_scores, gt_bboxes, is_inside, self.topk)
        targets = gt_scores.take_along_dim(box_indices[..., None], 1) * qualities[..., None]
        point_weights = targets.amax(2)
        total_weight = point_weights.sum().clamp(min=1)

        ignored_bboxes, ignored_classes = self._pad_instances(data_samples, "ignored_instances", logits)
        ignore_counts = find_points_inside(points, ignored_bboxes).transpose(1, 2).to(logits) @ ignored_classes
        is_labeled = find_points_inside(points, gt_bboxes).any(1) | (qualities > 0)
        is_trained = (ignore_counts == 0) | is_labeled[..., None]
        class_losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none") * (scores - targets) ** 2
        _, gious = grid.compute_overlaps(bboxes, gt_bboxes.take_along_dim(box_indices[..., None], 1))
        return {
            "loss_cls": (class_losses * is_trained).sum() / total_weight,
            "loss_bbox": _BOX_LOSS_WEIGHT * ((1 - gious) * point_weights).sum() / total_weight,
        }

    def decode(self, logits: Tensor, bboxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return one image's `bboxes`, `scores` and `labels`, by descending score. The boxes are not clipped."""
        settings = self.test_cfg
        top_logits, indices = logits.flatten().topk(torch.sym_min(settings["nms_pre"], logits.numel()))
        is_likely = top_logits.sigmoid() > settings["score_thr"]
        indices = indices[is_likely]
        scores = top_logits[is_likely].sigmoid()
        labels = indices % self.num_classes
        bboxes = bboxes[indices // self.num_classes]
        kept = grid.apply_group_nms(bboxes, scores, labels, settings["nms_iou"], settings["max_per_img"])
        ious, _ = grid.compute_overlaps(bboxes[kept, None], bboxes)
        votes = (ious > settings["voting_iou"]) * (labels[kept, None] == labels) * scores**2
        return grid.normalize_weights(votes) @ bboxes, scores[kept], labels[kept]

    def _pad_instances(self, data_samples: Sequence[DetDataSample], key: str, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return (images, boxes, 4) and (images, boxes, classes). Each image has at least one row of padding."""
        tables = []
        for sample in data_samples:
            table = like.new_zeros(0, 4 + self.num_classes)
            if key in sample and len(instances := sample.get(key)):
                if "scores" in instances:
                    scores = instances.scores
                elif key == "gt_instances":
                    scores = instances.labels[:, None] == torch.arange(self.num_classes, device=like.device)
                else:
                    scores = like.new_ones(len(instances), self.num_classes)
                table = torch.cat([get_box_tensor(instances.bboxes), scores], 1)
            tables.append(table)
        padded = F.pad(pad_sequence(tables, batch_first=True), (0, 0, 0, 1))
        return padded[..., :4], padded[..., 4:]


def _get_points(feature_map: Tensor) -> Tensor:
    return grid.get_patch_centers(feature_map.shape[2:], feature_map.device) * STRIDE
