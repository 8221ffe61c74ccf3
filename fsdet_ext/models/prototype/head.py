"""The trainable part of the frozen detector: it turns an image's features into detections of one group of classes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.model import BaseModel
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from fsdet_ext.errors import FsdetError, validate_choice
from fsdet_ext.models.dense_heads.prototype_proposal_head import (
    NMS_IOU_THRESHOLD,
    DensePredictions,
    PrototypeProposalHead,
    compute_proposal_losses,
    select_proposals,
)
from fsdet_ext.models.prototype import augmentation, matching
from fsdet_ext.models.prototype.adapter import FeatureAdapter
from fsdet_ext.models.prototype.episodes import SupportBank
from fsdet_ext.models.prototype.projections import Projections
from fsdet_ext.models.prototype.prototypes import ClassPrototypes
from fsdet_ext.models.roi_heads.prototype_refinement_head import PrototypeRefinementHead, compute_refinement_losses
from fsdet_ext.structures import grid

_TRAIN_DEFAULTS = {"zoom": 0.6, "crop": None, "classes_per_picture": 2, "proposals": 12, "spare_above": 1.0}
_TEST_DEFAULTS = {
    "max_classes": None,
    "min_presence": 0.01,
    "min_proposals": 16,
    "likely_score_ratio": None,
    "nms_iou": 0.45,
    "score_thr": 0.005,
}
_PROPOSAL_JITTER = 0.08  # as a fraction of the box size
_LIKELY_SCORE = 0.3
_MIN_LIKELY_SCORE = 0.04
_PROPOSAL_COUNT_STEP = 8  # few distinct counts, since convolution libraries plan anew for each input shape
_VOTING_IOU = 0.6


class BatchDetections(NamedTuple):
    """The detections of a batch, unordered. Each tensor has one row per detection."""

    image_indices: Tensor
    bboxes: Tensor  # on the patch grid
    scores: Tensor
    labels: Tensor


@MODELS.register_module()
class PrototypeHead(BaseModel):
    """A model whose inputs are feature maps, so that `fit` can train it on images that it encodes only once.

    Args:
        in_channels: The channels of the encoder's three maps.
        channels: The width of the proposal head.
        adapter: The arguments of a `FeatureAdapter`, or None for a class-agnostic head.
        train_cfg, test_cfg: See docs/frozen.md.
    """

    def __init__(
        self,
        in_channels: Sequence[int],
        num_classes: int,
        channels: int = 48,
        adapter: Mapping[str, Any] | None = None,
        train_cfg: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.train_cfg = _merge_settings("train_cfg", _TRAIN_DEFAULTS, train_cfg)
        self.test_cfg = _merge_settings("test_cfg", _TEST_DEFAULTS, test_cfg)
        max_classes = self.test_cfg["max_classes"]
        if max_classes is not None and (not isinstance(max_classes, int) or max_classes < 1):
            raise FsdetError(f"test_cfg.max_classes must be a positive integer or None, not {max_classes!r}.")
        self.projections = Projections(in_channels[1:])
        self.prototypes = ClassPrototypes(self.projections, num_classes)
        self.proposal_head = PrototypeProposalHead(channels).to(memory_format=torch.channels_last)
        self.refinement_head = PrototypeRefinementHead().to(memory_format=torch.channels_last)
        self.adapter = None if adapter is None else FeatureAdapter(sum(in_channels), channels, num_classes, **adapter)
        self.support_bank: SupportBank | None = None  # set for the duration of a training

    def forward(self, inputs: Any, data_samples: Sequence[DetDataSample] = (), mode: str = "predict") -> Any:
        return self.loss(inputs, data_samples) if mode == "loss" else self.predict(inputs)

    def loss(self, features: Sequence[Tensor], data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """Return the losses of one episode on `features`, each (rows, columns, channels).

        A data sample has `gt_instances` in the pixels of `img_shape`, an `img_path` that identifies its image in the
        support bank, and optionally `is_partial`: its unlabeled regions may hold objects.
        """
        if self.support_bank is None:
            raise FsdetError("FrozenDetector trains with dict(type='PrototypeHook') in custom_hooks.")
        batch = self._augment_batch(features, data_samples)
        support = self.support_bank.sample_support([sample.img_path for sample in data_samples])
        templates = self.prototypes.compute_episode_templates(support).shift_aspect_ratio(math.log(batch.aspect_scale))
        patches = self.projections(batch.features)
        similarity = matching.compute_similarity(patches, templates)
        presence = matching.compute_presence(similarity, patches)[:, : self.num_classes]
        classes = self.support_bank.sample_classes(presence, batch.gt_labels, self.train_cfg["classes_per_picture"])
        maps = matching.compute_similarity_maps(patches, templates, similarity, classes)
        gt_bboxes = batch.select_boxes(classes)
        ignore_scores = [-1 if sample.get("is_partial") else self.train_cfg["spare_above"] for sample in data_samples]
        ignore_thresholds = torch.tensor(ignore_scores).to(presence, non_blocking=True)[:, None, None]

        def find_ignored(logits: Tensor, bboxes: Tensor) -> Tensor:
            return (logits.sigmoid() > ignore_thresholds) & batch.find_unlabeled(bboxes.detach(), gt_bboxes)

        dense = self._propose(maps, batch.features)
        is_ignored = find_ignored(dense.logits, dense.bboxes)
        losses = compute_proposal_losses(dense.logits, dense.bboxes, gt_bboxes, patches.shape, is_ignored)
        proposals = self._sample_proposals(dense, patches.shape)
        logits, bboxes = self.refinement_head(maps, dense.features, proposals)
        return losses | compute_refinement_losses(logits, bboxes, proposals, gt_bboxes, find_ignored(logits, bboxes))

    def predict(self, features: Tensor) -> BatchDetections:
        """Detect in `features` (images, rows, columns, channels). An image's result is independent of the others."""
        templates = self.prototypes.get_templates()
        patches = self.projections(features)
        similarity = matching.compute_similarity(patches, templates)
        presence = (matching.compute_presence(similarity, patches) * (self.prototypes.shots > 0))[:, : self.num_classes]
        presence, classes = presence.topk(min(self.test_cfg["max_classes"] or self.num_classes, self.num_classes))
        is_present = presence > self.test_cfg["min_presence"]
        if not torch.compiler.is_compiling():  # an ONNX export runs the absent classes too, and discards their boxes
            class_count = int(is_present.sum(1).max())
            if not class_count:
                return BatchDetections(classes[0, :0], presence.new_zeros(0, 4), presence[0, :0], classes[0, :0])
            classes = classes[:, :class_count]
            is_present = is_present[:, :class_count]

        maps = matching.compute_similarity_maps(patches, templates, similarity, classes)
        dense = self._propose(maps, features)
        counts = self._count_proposals(dense, is_present)
        max_count: Any = counts.max().item()
        torch._check(max_count > 1)
        proposals = select_proposals(dense.logits, dense.bboxes, patches.shape, max_count, counts)
        logits, bboxes = self.refinement_head(maps, dense.features, proposals)
        ranks = torch.arange(logits.shape[2], device=logits.device)
        is_valid = is_present[..., None] & (ranks < counts[:, None, None])
        return self._merge_boxes(bboxes, logits.sigmoid() * is_valid, classes)

    def _augment_batch(
        self, features: Sequence[Tensor], data_samples: Sequence[DetDataSample]
    ) -> augmentation.FeatureBatch:
        instances = [sample.gt_instances for sample in data_samples]
        bboxes = pad_sequence([item.bboxes for item in instances], batch_first=True)
        labels = pad_sequence([item.labels for item in instances], True, augmentation.NO_CLASS)
        bboxes = F.pad(bboxes, (0, 0, 0, 1))  # a batch without boxes still needs an entry to reduce over
        labels = F.pad(labels, (0, 1), value=augmentation.NO_CLASS)
        grid_shapes = torch.tensor([x.shape[:2] for x in features])
        scales = grid_shapes / torch.tensor([sample.img_shape for sample in data_samples])
        bboxes = bboxes * scales.flip(1).tile(2)[:, None].to(bboxes, non_blocking=True)
        if self.train_cfg["crop"] is None:
            return augmentation.zoom_and_mirror(features, bboxes, labels, self.train_cfg["zoom"])
        return augmentation.crop_around_objects(features, bboxes, labels, self.train_cfg["crop"])

    def _propose(self, maps: matching.SimilarityMaps, features: Tensor) -> DensePredictions:
        return self.proposal_head(maps, None if self.adapter is None else self.adapter(features, maps.classes))

    @torch.no_grad()
    def _sample_proposals(self, dense: DensePredictions, shape: grid.Shape) -> Tensor:
        """Every other proposal is jittered: those of a novel class are less accurate than those of a base class."""
        count = self.train_cfg["proposals"]
        counts = torch.full(dense.logits.shape[:1], count, device=dense.logits.device)
        proposals = select_proposals(dense.logits, dense.bboxes, shape, count, counts)
        jittered = proposals[:, :, 1::2]
        jittered += _PROPOSAL_JITTER * torch.randn_like(jittered) * grid.get_sizes(jittered).tile(2)
        return grid.clip_boxes(proposals, shape)

    def _count_proposals(self, dense: DensePredictions, is_present: Tensor) -> Tensor:
        """Return (images,): enough proposals for every distinct likely box of the image's most crowded class."""
        scores = dense.logits.sigmoid() * is_present[..., None]
        min_score: Tensor | float = _LIKELY_SCORE
        if ratio := self.test_cfg["likely_score_ratio"]:  # a briefly trained head gives every object a low score
            min_score = (ratio * scores.amax((1, 2), keepdim=True)).clamp(_MIN_LIKELY_SCORE, _LIKELY_SCORE)
        box_counts = grid.compute_nms_mask(dense.bboxes, scores, scores > min_score, NMS_IOU_THRESHOLD).sum(2)
        counts = (box_counts.amax(1) + _PROPOSAL_COUNT_STEP - 1) // _PROPOSAL_COUNT_STEP * _PROPOSAL_COUNT_STEP
        return counts.clamp(min=self.test_cfg["min_proposals"]).clamp(max=scores.shape[2])

    def _merge_boxes(self, bboxes: Tensor, scores: Tensor, classes: Tensor) -> BatchDetections:
        """Apply NMS and box voting (Gidaris and Komodakis, 2015) within each image and class."""
        is_valid = scores > max(0, self.test_cfg["score_thr"])
        is_kept = grid.compute_nms_mask(bboxes, scores, is_valid, self.test_cfg["nms_iou"])
        images, slots, ranks = is_kept.nonzero().unbind(1)
        voters = bboxes[images, slots]  # (detections, proposals, 4)
        ious, _ = grid.compute_overlaps(bboxes[images, slots, ranks][:, None], voters)
        votes = grid.normalize_weights((ious > _VOTING_IOU) * scores[images, slots].square())
        merged = (votes[..., None] * voters).sum(1)
        return BatchDetections(images, merged, scores[images, slots, ranks], classes[images, slots])


def predict_with_heads(heads: Sequence[PrototypeHead], features: Tensor) -> BatchDetections:
    """Return the detections of all `heads`. Each head's labels follow those of the heads before it."""
    results = []
    first_label = 0
    for head in heads:
        detections = head.predict(features)
        results.append(detections._replace(labels=detections.labels + first_label))
        first_label += head.num_classes
        torch._check(detections.scores.shape[0] < 1 << 24)  # in ONNX, a sum of unbounded counts overflows
    return BatchDetections(*map(torch.cat, zip(*results, strict=True)))


def _merge_settings(name: str, defaults: Mapping[str, Any], settings: Mapping[str, Any] | None) -> dict[str, Any]:
    for key in settings or ():
        validate_choice(f"FrozenDetector {name} setting", key, defaults)
    return {**defaults, **(settings or {})}
