"""Similarity maps between images and classes. Without an adapter, the heads see only these and the geometry."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.models.prototype.projections import PatchFeatures
from fsdet_ext.models.prototype.prototypes import LAYOUT_COUNT, Templates

POOLED_MAP_COUNT = 4 + LAYOUT_COUNT  # the first maps, which the refinement head pools too
MAP_COUNT = POOLED_MAP_COUNT + 5
_MIN_PEAK = 0.02


@dataclass(frozen=True)
class SimilarityMaps:
    """A batch of images, each compared with the same number of classes."""

    patches: PatchFeatures
    templates: Templates
    classes: Tensor  # (images, classes): indices into the templates
    maps: Tensor  # (images, classes, patches, MAP_COUNT)


def compute_similarity(patches: PatchFeatures, templates: Templates) -> Tensor:
    """Return the semantic similarity as (images, all classes, patches)."""
    return (patches.semantic @ templates.semantic.T.to(patches.semantic)).mT.float()


def compute_presence(similarity: Tensor, patches: PatchFeatures) -> Tensor:
    """Return (images, all classes): above 0 where 2x2 patches are at least half as similar to a class as to any."""
    margin = similarity - 0.5 * similarity.amax(1, keepdim=True).clamp(min=0)
    return F.avg_pool2d(margin.unflatten(2, patches.shape), 2, 1).amax((2, 3))


def select_positive_and_negative(similarity: Tensor, classes: Tensor) -> tuple[Tensor, Tensor]:
    """From (..., all classes), return the value of `classes` (...), and the maximum of the others and 0."""
    best, second_best = F.pad(similarity, (0, 2)).topk(2).values.unbind(-1)
    similarity, classes = torch.broadcast_tensors(similarity, classes[..., None])
    positive = similarity.gather(-1, classes[..., :1])[..., 0]
    return positive, second_best.where(positive >= best, best)


def compute_similarity_maps(
    patches: PatchFeatures, templates: Templates, similarity: Tensor, classes: Tensor
) -> SimilarityMaps:
    """The constant factors bring each map to about unit scale."""
    positive, negative = select_positive_and_negative(similarity.mT[:, None], classes[..., None])
    peak = positive.amax(2, keepdim=True).clamp(min=_MIN_PEAK)
    relative = positive / peak  # (images, classes, patches)
    layouts = templates.layouts[classes].flatten(1, 2).to(patches.localization) @ patches.localization.mT
    layouts = layouts.float().unflatten(1, (-1, LAYOUT_COUNT))  # (images, classes, LAYOUT_COUNT, patches)
    saliency = layouts[:, :, 1] / layouts[:, :, 1].amax(2, keepdim=True).clamp(min=_MIN_PEAK)
    maps = [
        4 * positive,
        4 * negative,
        2 * _compute_self_support(10 * relative, patches.semantic),
        2 * _compute_self_support(3 * (relative + saliency), patches.centered[1]),
        *(3 * layouts).unbind(2),
        2 * relative.clamp(min=-2),
        (20 * (positive - negative)).tanh(),
        4 * peak,
        templates.uncertainty[classes, None],
        templates.log_aspect_ratio[classes, None],
    ]
    return SimilarityMaps(patches, templates, classes, torch.stack(torch.broadcast_tensors(*maps), 3))


def _compute_self_support(logits: Tensor, features: Tensor) -> Tensor:
    """Return the similarity to the image's best-matching patches, which depict its object better than the shots do."""
    prototype = F.normalize(logits.softmax(2).to(features) @ features, dim=2, eps=1e-6)
    return (prototype @ features.mT).float()
