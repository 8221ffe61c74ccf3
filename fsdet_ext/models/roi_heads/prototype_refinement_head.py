"""The frozen detector's second stage: pools each proposal with its context, and predicts its final box and score."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.engine.precision import autocast
from fsdet_ext.models.dense_heads.prototype_proposal_head import FEATURE_CHANNELS
from fsdet_ext.models.prototype.layers import ResidualConv, build_conv, init_output_layer
from fsdet_ext.models.prototype.matching import POOLED_MAP_COUNT, SimilarityMaps, select_positive_and_negative
from fsdet_ext.models.prototype.prototypes import LAYOUT_COUNT
from fsdet_ext.structures import grid

_BIN_COUNT = 10
_CONTEXT_SCALE = 1.5
_HIDDEN_CHANNELS = 192
_ROI_CHANNELS = FEATURE_CHANNELS + POOLED_MAP_COUNT + 4  # with the grid's mask and three self-similarity maps
_SUMMARY_CHANNELS = LAYOUT_COUNT + 10
_PRIOR_LOGIT = -1
_OFFSET_SCALE = 0.25  # as a fraction of the proposal's size
_MIN_POSITIVE_IOU = 0.3
_FULL_SCORE_IOU = 0.8
_LOSS_WEIGHT = 2


class PrototypeRefinementHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.roi_layers = nn.Sequential(
            build_conv(_ROI_CHANNELS, 32),
            nn.ReLU(),
            build_conv(32, 64, stride=2),
            nn.ReLU(),
            ResidualConv(64),
            nn.ReLU(),
            build_conv(64, 24, 1),
            nn.Flatten(),
            nn.Linear(24 * (_BIN_COUNT // 2) ** 2, _HIDDEN_CHANNELS),
        )
        self.summary = nn.Linear(_SUMMARY_CHANNELS, _HIDDEN_CHANNELS)
        self.mlp = nn.Sequential(nn.ReLU(), nn.Linear(_HIDDEN_CHANNELS, _HIDDEN_CHANNELS), nn.ReLU())
        self.out = nn.Linear(_HIDDEN_CHANNELS, 5)
        init_output_layer(self.out, _PRIOR_LOGIT)

    def forward(self, similarity: SimilarityMaps, features: Tensor, proposals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits and the refined boxes of `proposals` (images, classes, proposals, 4)."""
        patches = similarity.patches
        sizes = grid.get_sizes(proposals)
        weights = grid.normalize_weights(grid.compute_coverage(proposals, patches.shape, sigma=0.3))
        weights = weights.flatten(1, 2).to(patches.semantic)  # (images, classes * proposals, patches)
        embeddings = patches.semantic, *patches.centered
        box_means = [weights @ x for x in embeddings]
        # The similarity to the box's content shows where an object ends and its neighbor begins.
        self_similarity = [
            2 * F.normalize(mean, dim=2, eps=1e-6) @ x.mT for mean, x in zip(box_means, embeddings, strict=True)
        ]
        proposal_maps = torch.stack(self_similarity, 2).view(*proposals.shape[:3], len(embeddings), *patches.shape)
        grid_mask = torch.ones_like(features[..., :1])
        class_maps = torch.cat([features, similarity.maps[..., :POOLED_MAP_COUNT].to(features), grid_mask], 3)
        rois = _pool_rois(class_maps, proposal_maps, proposals, patches.shape)
        summary = _summarize_boxes(similarity, box_means[0].float(), (weights @ patches.localization).float(), sizes)
        with autocast(proposals.device, patches.semantic.dtype):
            x = self.roi_layers(rois.flatten(0, 2).permute(0, 3, 1, 2)) + self.summary(summary.flatten(0, 2))
            x = self.mlp(x)
        outputs = self.out(x.float()).unflatten(0, proposals.shape[:3])
        bboxes = proposals + _OFFSET_SCALE * outputs[..., 1:] * sizes.tile(2)
        return outputs[..., 0], grid.clip_boxes(bboxes, patches.shape)


def _pool_rois(class_maps: Tensor, proposal_maps: Tensor, proposals: Tensor, shape: grid.Shape) -> Tensor:
    """Return (images, classes, proposals, bins, bins, channels), from per-class and per-proposal maps."""
    centers = grid.get_centers(proposals)
    half_sizes = grid.get_sizes(proposals) * _CONTEXT_SCALE / 2 + 0.5
    contexts = torch.cat([centers - half_sizes, centers + half_sizes], 3)
    y_weights, x_weights = (x.to(proposal_maps) for x in grid.compute_bin_weights(contexts, shape, _BIN_COUNT))
    pooled_rows = y_weights.flatten(2, 3) @ class_maps.unflatten(2, shape).flatten(3)
    class_rois = x_weights[:, :, :, None] @ pooled_rows.view(*y_weights.shape[:4], shape[1], -1)
    proposal_rois = y_weights[:, :, :, None] @ proposal_maps @ x_weights[:, :, :, None].mT
    return torch.cat([class_rois, proposal_rois.movedim(3, -1)], -1)


def _summarize_boxes(similarity: SimilarityMaps, semantic: Tensor, localization: Tensor, sizes: Tensor) -> Tensor:
    """Return (images, classes, proposals, _SUMMARY_CHANNELS): how each whole box compares with its class."""
    templates = similarity.templates
    classes = similarity.classes
    semantic = semantic.unflatten(1, sizes.shape[1:3])
    localization = localization.unflatten(1, sizes.shape[1:3])
    class_similarity = F.normalize(semantic, dim=3) @ templates.semantic.T
    positive, negative = select_positive_and_negative(class_similarity, classes[..., None])
    aspect_error = (sizes[..., 0] / sizes[..., 1]).log() - templates.log_aspect_ratio[classes, None]
    values = [  # each of about unit scale
        4 * positive,
        4 * negative,
        (10 * (positive - negative)).tanh(),
        3 * positive / templates.semantic.norm(dim=1).clamp(min=1e-3)[classes, None],
        2 * semantic.norm(dim=3),  # high where the box is homogeneous
        aspect_error,
        aspect_error.abs(),
        templates.uncertainty[classes, None].expand_as(positive),
    ]
    layouts = 3 * F.normalize(localization, dim=3) @ templates.layouts[classes].mT
    return torch.cat([torch.stack(values, 3), sizes.log() - 2, layouts], 3)


def compute_refinement_losses(
    logits: Tensor, bboxes: Tensor, proposals: Tensor, gt_bboxes: Tensor, is_ignored: Tensor
) -> dict[str, Tensor]:
    """`gt_bboxes` is (images, classes, boxes, 4), padded with zeros. An ignored proposal has no score loss."""
    proposal_iou, gt_indices = grid.compute_overlaps(proposals[:, :, :, None], gt_bboxes[:, :, None])[0].max(3)
    iou, giou = grid.compute_overlaps(bboxes, gt_bboxes.take_along_dim(gt_indices[..., None], 2))
    targets = ((iou.detach() - _MIN_POSITIVE_IOU) / (_FULL_SCORE_IOU - _MIN_POSITIVE_IOU)).clamp(0, 1)
    box_weights = proposal_iou * (proposal_iou > _MIN_POSITIVE_IOU)
    score_loss = F.binary_cross_entropy_with_logits(logits, targets, (~is_ignored).float())
    box_loss = ((1 - giou) * box_weights).sum() / box_weights.sum().clamp(min=len(gt_bboxes) / 2)
    return {"loss_score": _LOSS_WEIGHT * score_loss, "loss_box": _LOSS_WEIGHT * box_loss}
