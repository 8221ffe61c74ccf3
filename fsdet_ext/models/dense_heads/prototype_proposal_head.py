"""The frozen detector's first stage: a small U-Net, run per class, that predicts a box and its IoU at every patch.

Boxes are distances to the four edges, as in FCOS (Tian et al., 2019). Scores use the quality focal loss (Li et al.,
2020).
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.engine.precision import autocast
from fsdet_ext.models.prototype import geometry
from fsdet_ext.models.prototype.layers import ResidualConv, build_conv, init_output_layer
from fsdet_ext.models.prototype.matching import MAP_COUNT, SimilarityMaps
from fsdet_ext.structures import grid

FEATURE_CHANNELS = 16
NMS_IOU_THRESHOLD = 0.7
_MIN_CANDIDATES = 96  # per class, before NMS
_CANDIDATES_PER_PROPOSAL = 6
_PRIOR_LOGIT = -4
_PRIOR_DISTANCE = 4  # in patches
_CENTER_SIGMA = 0.2  # as a fraction of the box size
_REFERENCE_POSITIVE_COUNT = 30  # a box with this many positive patches has a score loss weight of 1
_MAX_SCORE_WEIGHT = 6
_SCORE_LOSS_WEIGHT = 1 / 8
_BOX_LOSS_WEIGHT = 3


class DensePredictions(NamedTuple):
    logits: Tensor  # (images, classes, patches)
    bboxes: Tensor  # (images, classes, patches, 4)
    features: Tensor  # (images, classes, patches, FEATURE_CHANNELS), for the refinement head


class PrototypeProposalHead(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.channels = channels
        middle_channels = channels * 4 // 3
        coarse_channels = channels * 2
        self.geometry_conv = build_conv(geometry.CHANNELS + 2, channels)
        self.similarity_conv = build_conv(MAP_COUNT, channels)
        self.fine = ResidualConv(channels)
        self.middle = nn.Sequential(
            nn.ReLU(), build_conv(channels, middle_channels, stride=2), ResidualConv(middle_channels)
        )
        self.coarse = nn.Sequential(
            nn.ReLU(),
            build_conv(middle_channels, coarse_channels, stride=2),
            ResidualConv(coarse_channels),
            ResidualConv(coarse_channels, dilation=2),
        )
        self.global_context = nn.Linear(coarse_channels, coarse_channels)
        self.to_middle = build_conv(coarse_channels, middle_channels, 1)
        self.middle_decoder = ResidualConv(middle_channels)
        self.to_fine = build_conv(middle_channels, channels, 1)
        self.fine_decoder = ResidualConv(channels)
        self.out = build_conv(channels, 5, 1)
        self.feature_conv = build_conv(channels, FEATURE_CHANNELS, 1)
        init_output_layer(self.out, _PRIOR_LOGIT)

    def forward(self, similarity: SimilarityMaps, residual: Tensor | None = None) -> DensePredictions:
        """`residual` (images, classes, channels, rows, columns) is added to the first layer's output."""
        patches = similarity.patches
        pair_shape = similarity.classes.shape  # (images, classes)
        dtype = patches.semantic.dtype
        centers = grid.get_patch_centers(patches.shape, similarity.maps.device)
        positions = (2 * centers / grid.get_extent(patches.shape, centers) - 1).expand(pair_shape[0], -1, -1)

        def to_maps(x: Tensor) -> Tensor:
            return x.unflatten(1, patches.shape).permute(0, 3, 1, 2)

        def to_patches(x: Tensor) -> Tensor:
            return x.flatten(2).mT.unflatten(0, pair_shape)

        with autocast(centers.device, dtype):
            x = self.similarity_conv(to_maps(similarity.maps.flatten(0, 1))).unflatten(0, pair_shape)
            x = x + self.geometry_conv(to_maps(torch.cat([patches.geometry, positions.to(dtype)], 2)))[:, None]
            fine = self.fine((x if residual is None else x + residual).flatten(0, 1))
            middle = self.middle(fine)
            coarse = self.coarse(middle)
            coarse = coarse + self.global_context(F.relu(coarse).mean((2, 3)))[..., None, None]
            middle = self.middle_decoder(middle + F.interpolate(self.to_middle(coarse), middle.shape[2:]))
            fine = F.relu(self.fine_decoder(fine + F.interpolate(self.to_fine(middle), fine.shape[2:])))
            outputs = to_patches(self.out(fine)).float()
            features = to_patches(self.feature_conv(fine))
        distances = _PRIOR_DISTANCE * outputs[..., 1:].clamp(-5, 3).exp()  # left, top, right, bottom
        bboxes = torch.cat([centers - distances[..., :2], centers + distances[..., 2:]], 3)
        return DensePredictions(outputs[..., 0], bboxes, features)


def select_proposals(logits: Tensor, bboxes: Tensor, shape: grid.Shape, max_count: int, counts: Tensor) -> Tensor:
    """Return (images, classes, max_count, 4): the survivors of NMS by descending score, then the suppressed boxes.

    The first `counts` (images,) of an image are its proposals, and do not depend on the other images.
    """
    candidate_count = torch.sym_max(_MIN_CANDIDATES, _CANDIDATES_PER_PROPOSAL * max_count)
    logits, order = logits.topk(torch.sym_min(logits.shape[2], candidate_count))
    bboxes = grid.clip_boxes(_gather_boxes(bboxes, order), shape)
    candidate_counts = (_CANDIDATES_PER_PROPOSAL * counts).clamp(min=_MIN_CANDIDATES)
    ranks = torch.arange(logits.shape[2], device=logits.device)
    is_candidate = (ranks < candidate_counts[:, None, None]).expand_as(logits)
    priority = logits.sigmoid() + grid.compute_nms_mask(bboxes, logits, is_candidate, NMS_IOU_THRESHOLD).float()
    return _gather_boxes(bboxes, priority.topk(torch.sym_min(max_count, logits.shape[2])).indices)


def _gather_boxes(bboxes: Tensor, indices: Tensor) -> Tensor:
    """`take_along_dim` would make the sizes constants in ONNX."""
    return bboxes.gather(2, indices[..., None].expand(-1, -1, -1, 4))


def compute_proposal_losses(
    logits: Tensor, bboxes: Tensor, gt_bboxes: Tensor, shape: grid.Shape, is_ignored: Tensor
) -> dict[str, Tensor]:
    """`gt_bboxes` is (images, classes, boxes, 4), padded with zeros. An ignored negative has no score loss."""
    image_count = len(gt_bboxes)
    is_box = grid.get_sizes(gt_bboxes)[..., 0] > 0
    sizes = grid.get_sizes(gt_bboxes).clamp(min=1.01)[..., None, :]  # so that a tiny box holds a patch center
    offsets = (grid.get_patch_centers(shape, gt_bboxes.device) - grid.get_centers(gt_bboxes)[..., None, :]) / sizes
    is_inside = (offsets.abs().amax(4) < 0.5) & is_box[..., None]
    gaussian = torch.exp(-offsets.square().sum(4) / (2 * _CENTER_SIGMA**2)) * is_inside  # (..., boxes, patches)
    # A patch is assigned to the box in which it has the largest weight: of nested boxes, the smaller.
    patch_weights, gt_indices = grid.normalize_weights(gaussian).max(2)
    positive_counts = gaussian.sum(3).clamp(min=1e-3).gather(2, gt_indices)
    centerness = patch_weights * positive_counts / gaussian.amax(3).clamp(min=1e-6).gather(2, gt_indices)
    iou, giou = grid.compute_overlaps(bboxes, gt_bboxes.take_along_dim(gt_indices[..., None], 2))

    targets = iou.detach() * (2 * centerness).clamp(max=1)
    cross_entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    focal_loss = cross_entropy * (logits.sigmoid() - targets).square()
    # Both weightings keep the many patches of large objects from outweighing small ones.
    positive_weights = (_REFERENCE_POSITIVE_COUNT / positive_counts).sqrt().clamp(max=_MAX_SCORE_WEIGHT)
    score_weights = torch.where(centerness > 0.1, positive_weights, ~is_ignored)
    box_weights = patch_weights * positive_counts**0.25
    score_loss = (focal_loss * score_weights).sum() / is_box.sum().clamp(min=image_count)
    box_loss = ((1 - giou) * box_weights).sum() / box_weights.sum().clamp(min=image_count / 2)
    return {"loss_proposal_score": _SCORE_LOSS_WEIGHT * score_loss, "loss_proposal_box": _BOX_LOSS_WEIGHT * box_loss}
