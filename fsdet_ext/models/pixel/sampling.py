"""The boxes on which the pixel branch trains, as fractions of the image's size."""

import torch
from mmengine.structures import InstanceData
from torch import Tensor
from torchvision.ops import box_iou

from fsdet_ext.models.pixel.crops import clip_boxes
from fsdet_ext.models.pixel.network import EDGE_STD
from fsdet_ext.structures import grid

# The fractions of an image's boxes. The others are ground-truth boxes with a detector's typical error.
_RANDOM_FRACTION = 0.1
_DISPLACED_FRACTION = 0.1
_PROPOSAL_FRACTION = 0.25
_DISPLACED_STD = 0.45  # this and the next are fractions of the box size
_PROPOSAL_STD = 0.05
_EDGE_STD_FACTORS = 0.2, 1.3
_LOG_SIZE_STD = 0.3
_MIN_PROPOSAL_WEIGHT = 0.1  # of a correct proposal; a false positive has 1 more


def sample_boxes(gt_instances: InstanceData, proposals: InstanceData, typical_size: Tensor, count: int) -> Tensor:
    """Return `count` boxes: perturbed ground truth, the prototype head's errors, and random boxes.

    Args:
        gt_instances: `bboxes`, and the sampling `weights` of those.
        proposals: `bboxes` and `scores`.
        typical_size: The (width, height) of the random boxes of an image without objects.
    """
    kinds = torch.rand(count, 1)
    has_objects = bool(len(gt_instances.bboxes))
    random_fraction = _RANDOM_FRACTION if has_objects else 1
    proposal_fraction = _PROPOSAL_FRACTION if has_objects else 1 - _PROPOSAL_FRACTION
    if has_objects:
        bboxes = gt_instances.bboxes[torch.multinomial(gt_instances.weights, count, replacement=True)]
    else:
        bboxes = torch.cat([torch.zeros(2), typical_size]).expand(count, 4)

    centers = torch.rand(count, 2)
    half_sizes = grid.get_sizes(bboxes) / 2 * (_LOG_SIZE_STD * torch.randn(count, 1)).exp()
    random_bboxes = torch.cat([centers - half_sizes, centers + half_sizes], 1)
    stds = EDGE_STD * torch.empty(count, 1).uniform_(*_EDGE_STD_FACTORS)
    stds = stds.masked_fill(kinds < _RANDOM_FRACTION + _DISPLACED_FRACTION, _DISPLACED_STD)
    bboxes = random_bboxes.where(kinds < random_fraction, _perturb_boxes(bboxes, stds))

    if len(proposals.scores):
        ious = box_iou(proposals.bboxes, gt_instances.bboxes).amax(1) if has_objects else 0
        weights = proposals.scores.sqrt() * (1 + _MIN_PROPOSAL_WEIGHT - ious)
        selected = proposals.bboxes[torch.multinomial(weights, count, replacement=True)]
        bboxes = _perturb_boxes(selected, _PROPOSAL_STD).where(kinds > 1 - proposal_fraction, bboxes)
    return clip_boxes(bboxes)


def _perturb_boxes(bboxes: Tensor, stds: Tensor | float) -> Tensor:
    return bboxes + stds * torch.randn(bboxes.shape) * grid.get_sizes(bboxes).tile(2)
