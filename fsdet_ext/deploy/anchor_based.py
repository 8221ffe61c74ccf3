"""mmdet's test pipeline and anchor heads as exportable tensor code, and RetinaNet from those."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.datasets.transforms import Resize
from mmdet.models.dense_heads import AnchorHead
from mmdet.models.detectors import BaseDetector
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.deploy.preprocessing import resize_as_opencv
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures import grid


class ExportableAnchorDetector:
    """The base class of the detectors whose test pipeline is a `Resize`. The first two sizes are its result's shape."""

    def __init__(self, model: BaseDetector, transforms: Sequence[Any]) -> None:
        resizes = [transform for transform in transforms if isinstance(transform, Resize)]
        if len(resizes) != 1 or not resizes[0].scale:
            names = [type(transform).__name__ for transform in transforms]
            raise FsdetError(f"Export needs one Resize with a `scale` in the test pipeline, which has {names}.")
        self.model = model
        self.size_divisor: int = model.data_preprocessor.pad_size_divisor
        self.resize = resizes[0]

    def compute_sizes(self, image_shape: Tensor) -> Tensor:
        if not self.resize.keep_ratio:
            return image_shape * 0 + torch.tensor(self.resize.scale[::-1])  # the trace needs variable sizes
        return (scale_to_fit(image_shape, self.resize.scale) + 0.5).long()

    def preprocess(self, image: Tensor, *sizes: int) -> Tensor:
        preprocessor = self.model.data_preprocessor
        inputs = resize_as_opencv(image.float(), *sizes[:2]).permute(2, 0, 1)[None]
        if not preprocessor._channel_conversion:
            inputs = inputs.flip(1)
        if preprocessor._enable_normalize:
            inputs = (inputs - preprocessor.mean) / preprocessor.std
        bottom, right = (-length % self.size_divisor for length in sizes[:2])
        return F.pad(inputs, (0, right, 0, bottom), value=preprocessor.pad_value)


class ExportableRetinaNet(ExportableAnchorDetector):
    def run_network(self, inputs: Tensor) -> Sequence[Tensor]:
        logits, deltas = self.model.bbox_head(self.model.extract_feat(inputs))
        return [*logits, *deltas]

    def detect(self, image: Tensor, features: Sequence[Tensor], *sizes: int) -> tuple[Tensor, Tensor, Tensor]:
        cfg = self.model.test_cfg
        boxes, scores, labels, _ = decode_anchors(self.model.bbox_head, features, cfg.nms_pre, sizes)
        boxes = grid.to_grid(boxes, sizes, image.shape[:2])
        keep = (scores > cfg.score_thr) & (grid.get_sizes(boxes) > cfg.get("min_bbox_size", -1)).all(1)
        kept = grid.apply_group_nms(boxes, scores * keep, labels, cfg.nms.iou_threshold, cfg.max_per_img)
        kept = kept[keep[kept]]
        return boxes[kept], scores[kept], labels[kept]


def decode_anchors(
    head: AnchorHead, maps: Sequence[Tensor], max_per_level: int, shape: grid.Shape
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the boxes, scores, labels and level indices of the best pairs of an anchor and a class.

    `maps` are the head's logits per level and then its deltas per level, for one image of this (height, width).
    """
    generator = head.prior_generator
    class_count = head.cls_out_channels
    results = []
    for level, (logits, deltas) in enumerate(zip(maps, maps[generator.num_levels :], strict=False)):
        shifts = grid.get_patch_centers(logits.shape[2:], logits.device) - 0.5
        shifts = (shifts * torch.tensor(generator.strides[level])).repeat(1, 2)
        anchors = (shifts[:, None] + generator.base_anchors[level]).flatten(0, 1)
        scores = logits[0].permute(1, 2, 0).flatten().sigmoid()
        scores, indices = scores.topk(torch.sym_min(max_per_level, scores.shape[0]))
        anchor_indices = indices // class_count
        top_deltas = deltas[0].permute(1, 2, 0).reshape(-1, 4)[anchor_indices]
        boxes = head.bbox_coder.decode(anchors[anchor_indices], top_deltas)
        results.append((boxes, scores, indices % class_count, torch.full_like(indices, level)))
    boxes, scores, labels, levels = map(torch.cat, zip(*results, strict=True))
    return clip_boxes(boxes, shape), scores, labels, levels


def scale_to_fit(shape: Tensor, max_size: Sequence[int]) -> Tensor:
    """The two ratios are one vector division: OpenVINO 2026.5 miscomputes a constant divided by `lengths.max()`."""
    lengths = shape.double()
    limits = torch.tensor([max(max_size), min(max_size)], dtype=torch.float64)
    return lengths * (limits / torch.stack([lengths.max(), lengths.min()])).min()


def clip_boxes(boxes: Tensor, shape: grid.Shape) -> Tensor:
    return boxes.clamp(min=0).minimum(grid.get_extent(shape, boxes).repeat(2))
