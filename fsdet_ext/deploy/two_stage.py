"""Faster R-CNN and its calibration, as tensor code with a fixed number of boxes for ONNX export."""

from collections.abc import Sequence
from typing import Any

import torch
from mmdet.models.detectors import TwoStageDetector
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align

from fsdet_ext.deploy.anchor_based import ExportableAnchorDetector, clip_boxes, decode_anchors, scale_to_fit
from fsdet_ext.deploy.preprocessing import resize_as_opencv
from fsdet_ext.models.layers.prototypes import compute_ridge_residuals
from fsdet_ext.models.roi_heads.calibration import ENCODER_STRIDE
from fsdet_ext.models.roi_heads.matmul_roi_extractor import MatmulRoIExtractor
from fsdet_ext.structures import grid


class ExportableTwoStageDetector(ExportableAnchorDetector):
    """The network is the backbone, the neck and the RPN's convolutions. The calibration of `model` is modified."""

    def __init__(self, model: TwoStageDetector, transforms: Sequence[Any]) -> None:
        super().__init__(model, transforms)
        self.calibration = calibration = getattr(model, "calibration", None)
        if calibration and calibration.ridge and calibration.distance == "cosine":  # ONNX has no matrix inverse
            prototypes = calibration.prototypes
            prototypes.means = compute_ridge_residuals(F.normalize(prototypes.means, dim=1), calibration.ridge)
            calibration.ridge = None

    def compute_sizes(self, image_shape: Tensor) -> Tensor:
        """Return the detector's input height and width, followed by the calibration's if there is one."""
        detector_size = super().compute_sizes(image_shape)
        if not self.calibration:
            return detector_size
        map_size = (scale_to_fit(detector_size, self.calibration.size) / ENCODER_STRIDE).round().clamp(min=1)
        return torch.cat([detector_size, ENCODER_STRIDE * map_size.long()])

    def run_network(self, inputs: Tensor) -> Sequence[Tensor]:
        feature_maps = self.model.extract_feat(inputs)
        logits, deltas = self.model.rpn_head(feature_maps)
        return [*feature_maps, *logits, *deltas]

    def detect(self, image: Tensor, features: Sequence[Tensor], *sizes: int) -> tuple[Tensor, Tensor, Tensor]:
        shape = sizes[:2]
        level_count = self.model.rpn_head.prior_generator.num_levels
        proposals = self._propose_boxes(features[level_count:], shape)
        boxes, scores, labels = self._classify_proposals(features[:level_count], proposals, shape)
        if self.calibration:
            if self.calibration.alpha:
                resized = resize_as_opencv(image.float(), *shape).permute(2, 0, 1)
                feature_maps = self.calibration.encode_images([resized], sizes[2:])
                rois = F.pad(grid.to_grid(boxes, shape, feature_maps.shape[2:]), (1, 0))
                scores = self.calibration.rescore_rois(feature_maps, rois, labels, scores) * (scores > 0)
            kept = grid.apply_group_nms(boxes, scores, labels, self.calibration.nms_iou or 1.0)
            boxes, scores, labels = boxes[kept], scores[kept], labels[kept]
        return grid.to_grid(boxes, shape, image.shape[:2]), scores, labels

    def _propose_boxes(self, rpn_maps: Sequence[Tensor], shape: grid.Shape) -> Tensor:
        cfg = self.model.test_cfg.rpn
        boxes, scores, _, levels = decode_anchors(self.model.rpn_head, rpn_maps, cfg.nms_pre, shape)
        kept = grid.apply_group_nms(boxes, scores, levels, cfg.nms.iou_threshold)
        kept = kept[(grid.get_sizes(boxes[kept]) > cfg.min_bbox_size).all(1)]
        return boxes[_pad_indices(kept, cfg.max_per_img)[0]]  # the second NMS removes the repeated boxes

    def _classify_proposals(
        self, feature_maps: Sequence[Tensor], proposals: Tensor, shape: grid.Shape
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a fixed number of detections, padded with scores of 0."""
        head = self.model.roi_head
        cfg = self.model.test_cfg.rcnn
        num_classes = head.bbox_head.num_classes
        pooled = self._pool_rois(feature_maps, F.pad(proposals, (1, 0)))
        logits, deltas = head.bbox_head(head.shared_head(pooled) if head.with_shared_head else pooled)
        boxes = head.bbox_head.bbox_coder.decode(proposals, deltas).unflatten(1, (-1, 4)).expand(-1, num_classes, -1)
        boxes = clip_boxes(boxes.flatten(0, 1), shape)
        scores = logits.softmax(1)[:, :num_classes].flatten()
        labels = torch.arange(scores.shape[0]) % num_classes
        kept, is_valid = _pad_indices(
            grid.apply_group_nms(boxes, scores, labels, cfg.nms.iou_threshold), cfg.max_per_img
        )
        return boxes[kept], scores[kept] * is_valid * (scores[kept] > cfg.score_thr), labels[kept]

    def _pool_rois(self, feature_maps: Sequence[Tensor], rois: Tensor) -> Tensor:
        extractor = self.model.roi_head.bbox_roi_extractor
        if isinstance(extractor, MatmulRoIExtractor):
            return roi_align(feature_maps[0], rois, extractor.output_size, 1 / extractor.stride, 0, aligned=True)
        if hasattr(extractor, "affine"):
            feature_maps = extractor.affine(feature_maps[: extractor.num_inputs])

        def pool_level(level: int, rois: Tensor) -> Tensor:
            layer = extractor.roi_layers[level]
            options = layer.output_size, layer.spatial_scale, layer.sampling_ratio, layer.aligned
            return roi_align(feature_maps[level], rois, *options)

        if extractor.num_inputs == 1:
            return pool_level(0, rois)
        # Every level pools the same number of RoIs. Those of other levels are replaced by a pixel, which costs little.
        roi_levels = extractor.map_roi_levels(rois, extractor.num_inputs)[:, None]
        pixel_roi = torch.tensor([0.0, 0, 0, 1, 1])
        pooled = torch.zeros(())
        for level in range(extractor.num_inputs):
            is_on_level = roi_levels == level
            level_features = pool_level(level, torch.where(is_on_level, rois, pixel_roi))
            pooled = torch.where(is_on_level[..., None, None], level_features, pooled)
        return pooled


def _pad_indices(indices: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return exactly `count` indices, padded by repeating the last, and the mask of those that are not padding."""
    positions = torch.arange(count)
    last_position = torch.ones_like(indices).sum() - 1
    return indices[positions.minimum(last_position)], positions <= last_position
