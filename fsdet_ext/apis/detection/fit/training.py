"""Trains one head on encoded samples, for `fit`, `add` and `stream`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.structures import InstanceData
from torch import nn
from torch.utils.data import Dataset

from fsdet_ext.apis.detection.fit.encoded_samples import EncodedSample
from fsdet_ext.apis.detection.fit.samples import select_balanced
from fsdet_ext.datasets.box_list_dataset import compute_sampling_probabilities
from fsdet_ext.engine.runner import train_module
from fsdet_ext.models.prototype.augmentation import NO_CLASS
from fsdet_ext.models.prototype.episodes import SupportBank
from fsdet_ext.models.prototype.head import PrototypeHead
from fsdet_ext.models.prototype.prototypes import BoxEmbeddings, embed_boxes
from fsdet_ext.structures import grid

_MAX_SUPPORT_BOXES = 30  # per class and encoded sample
_MAX_SUPPORT_SAMPLES = 320  # more would not change a prototype
_PORTRAIT_RATIO = 1.2
_MAX_NEGATIVE_RATIO = 0.5  # of negatives to positives in a batch


def limit_negatives(weights: Sequence[float], is_positive: Sequence[bool]) -> list[float]:
    """Return sampling probabilities in proportion to `weights`, except that many negatives cannot fill the batches."""
    values = np.array(weights)
    is_negative = ~np.array(is_positive)
    if is_negative.any() and not is_negative.all():
        values[is_negative] *= min(1, _MAX_NEGATIVE_RATIO * values[~is_negative].sum() / values[is_negative].sum())
    return (values / values.max()).tolist()


class EncodedDataset(Dataset[dict[str, Any]]):
    """Encoded samples as the inputs and data samples of `PrototypeHead.loss`, balanced by class."""

    def __init__(self, encoded: Sequence[EncodedSample], classes: Sequence[str]) -> None:
        self.encoded = encoded
        self.metainfo = {"classes": classes}
        weights = compute_sampling_probabilities([item.sample.to_record() for item in encoded])
        self.sampling_probabilities = limit_negatives(weights, [bool(item.class_names) for item in encoded])
        self.is_portrait = [item.grid_shape[0] > _PORTRAIT_RATIO * item.grid_shape[1] for item in encoded]

    def __len__(self) -> int:
        return len(self.encoded)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self.encoded[index]
        data_sample = DetDataSample(
            metainfo=dict(img_path=item.sample.source, img_shape=item.grid_shape, is_partial=item.sample.partial),
            gt_instances=InstanceData(bboxes=item.bboxes, labels=item.get_labels(self.metainfo["classes"])),
        )
        return {"inputs": item.features, "data_samples": data_sample}


@torch.no_grad()
def build_support_bank(head: PrototypeHead, encoded: Sequence[EncodedSample], classes: Sequence[str]) -> SupportBank:
    """Embed the boxes of `classes`. The tiles and augmented copies of one file count as one image."""
    if len(encoded) > _MAX_SUPPORT_SAMPLES:
        encoded = select_balanced(encoded, lambda item: item.sample.boxes, max(_MAX_SUPPORT_SAMPLES, 4 * len(classes)))
    sources = list(dict.fromkeys(item.sample.source for item in encoded))
    embedded = []
    for item in encoded:
        labels = item.get_labels(classes)
        ranks_in_class = (labels[:, None] == labels).tril().sum(1)
        is_used = (labels != NO_CLASS) & (ranks_in_class <= _MAX_SUPPORT_BOXES)
        if not is_used.any():
            continue
        bboxes = item.bboxes[is_used]
        features = item.features.float()
        embeddings = embed_boxes(head.projections, features, bboxes.to(features, non_blocking=True))
        image_indices = torch.full((len(bboxes),), sources.index(item.sample.source))
        sizes = grid.get_sizes(bboxes).prod(1).sqrt()
        embedded.append(BoxEmbeddings(embeddings, labels[is_used], image_indices, sizes, item.box_weights[is_used]))
    boxes = BoxEmbeddings.concatenate(embedded)
    image_labels = (boxes.image_indices * len(classes) + boxes.labels).unique() % len(classes)
    device = boxes.embeddings.device
    return SupportBank(boxes.to(device), sources, image_labels.bincount(minlength=len(classes)).float().to(device))


@contextmanager
def keep_update_fraction(module: nn.Module, fraction: float) -> Iterator[None]:
    """On exit, move the module's weights back to `fraction` of the way from their values on entry."""
    initial_state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    yield
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point():
            tensor.lerp_(initial_state[name], 1 - fraction)


def train_head(
    cfg: Config,
    head: PrototypeHead,
    dataset: EncodedDataset,
    support_bank: SupportBank,
    step_callback: Callable[[], None],
) -> None:
    """Train `head` in place for `cfg.train_cfg.max_iters` updates, and call `step_callback` after each."""
    if not cfg.train_cfg.max_iters:
        return
    head.train_cfg["crop"] = cfg.crop
    head.support_bank = support_bank
    try:
        train_module(cfg, head.requires_grad_(), dataset, step_callback)
    finally:
        head.support_bank = None
        head.requires_grad_(False).eval()
