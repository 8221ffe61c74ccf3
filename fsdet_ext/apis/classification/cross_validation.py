"""A classifier's scores for its own supports, each from a head that is adapted without it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.apis.classification.predictor import Classifier
from fsdet_ext.apis.classification.supports import SAME_IMAGE_SIMILARITY
from fsdet_ext.models.cls_heads.base import FewShotHead, encode_one_hot

_FOLD_COUNT = 5


@torch.no_grad()
def cross_validate(head: FewShotHead[Any], features: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the held-out (images, classes) scores, and which images have any: those whose class has a second image.

    `features` are on the head's device, and `labels` and the results on the host.
    """
    targets = encode_one_hot(labels, int(labels.max()) + 1)
    class_sizes = targets.sum(0)[labels]
    indices_in_class = (targets.cumsum(0) * targets).sum(1) - 1
    is_tested = class_sizes > 1
    folds = indices_in_class * _FOLD_COUNT // class_sizes  # contiguous, since adjacent files are often similar
    scores = torch.zeros(targets.shape)
    for fold in range(_FOLD_COUNT):
        held_out = is_tested & (folds == fold)
        if held_out.any():
            adapted = head.adapt(features[None, ~held_out], targets[~held_out].to(features))
            scores[held_out] = head.predict(adapted, features[None, held_out])[0].cpu().float()
    return scores, is_tested


@torch.no_grad()
def score_held_out(model: Classifier, paths: Sequence[Path], is_training_image: Sequence[bool]) -> Tensor:
    """Return (images, classes) scores on the host. An image that is a support is scored held out."""
    features = model.embed_files(paths)
    scores = model.model.score_features(features).cpu().float()
    if not any(is_training_image):
        return scores
    supports = model.model.supports
    support_scores, is_tested = cross_validate(model.model.head, supports.features, supports.labels.cpu())
    similarities = F.normalize(features.flatten(1).float()) @ F.normalize(supports.features.flatten(1).float()).T
    best_similarities, nearest = similarities.cpu().max(1)
    is_support = torch.tensor(is_training_image) & (best_similarities > SAME_IMAGE_SIMILARITY) & is_tested[nearest]
    return torch.where(is_support[:, None], support_scores[nearest], scores)
