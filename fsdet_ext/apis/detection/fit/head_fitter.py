"""Fits a prototype head to a group of classes: its initialization, its schedule and its training."""

import copy
import math
from collections.abc import Callable, Sequence

import torch
from mmengine.config import Config
from torch.nn import functional as F

from fsdet_ext.apis.detection.fit import schedule as scheduling
from fsdet_ext.apis.detection.fit import training
from fsdet_ext.apis.detection.fit.base_heads import ADAPTER_PREFIX, read_base_head
from fsdet_ext.apis.detection.fit.encoded_samples import (
    Copies,
    EncodedSample,
)
from fsdet_ext.apis.detection.fit.estimate import score_group
from fsdet_ext.apis.detection.fit.schedule import Schedule
from fsdet_ext.datasets.subsampling import subsample_evenly
from fsdet_ext.engine.config import copy_config
from fsdet_ext.engine.precision import choose_precision, get_default_device
from fsdet_ext.engine.runner import load_state
from fsdet_ext.models.detectors.class_group import ClassGroup
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.models.prototype.episodes import SupportBank
from fsdet_ext.models.prototype.head import PrototypeHead

# A base class with this cosine to one of the user's is the same class, and as a negative class would cancel it.
_SAME_CLASS_SIMILARITY = 0.9
_SHOT_NOISE = 0.5  # the relative variance of a one-shot prototype, for which the cosine is corrected
_SAMPLED_PATCH_COUNT = 12_000
_MAX_PROBE_SAMPLES = 24  # on which the untrained head is scored
_MAX_ADAPTER_SAMPLES = 240
_PARTIAL_LABELS_IGNORE_SCORE = 0.25


class HeadFitter:
    """`cfg` is a config like configs/fit/detector.py. The heads that it returns are not yet part of `detector`."""

    def __init__(self, cfg: Config, detector: FrozenDetector) -> None:
        self.cfg = copy_config(cfg)
        self.cfg.precision = choose_precision(cfg.precision, get_default_device())
        self.detector = detector
        self.base_state = read_base_head(cfg.load_from, detector.backbone.name) if cfg.load_from else None

    def get_semantic_axes(self) -> torch.Tensor:
        return self._get_base_state()["projections.semantic.axes"]

    def choose_schedule(self, encoded: Sequence[Copies], classes: Sequence[str]) -> Schedule:
        """Choose from the data whatever the config leaves None."""
        iterations = self.cfg.train_cfg.max_iters
        update_fraction = 1.0
        if iterations is None:
            positives = [copies[0] for copies in encoded if copies[0].has_any_class(classes)]
            head, _ = self.initialize_head(positives, classes)
            probes = subsample_evenly(positives, _MAX_PROBE_SAMPLES)
            domain_shift = scheduling.compute_domain_shift(
                score_group(ClassGroup(head), probes, classes).compute_mean_score(),
                scheduling.compute_feature_shift(head.projections, [item.features for item in probes]),
                scheduling.compute_color_shift(item.sample.image for item in probes),
                self.cfg.own_data.partial_labels,
            )
            box_count = scheduling.count_boxes([item.class_names for item in positives], classes)
            patch_count = self.detector.backbone.patches
            iterations = scheduling.compute_iteration_count(domain_shift, box_count, len(classes), patch_count)
            iterations = scheduling.extend_for_large_sets(iterations, len(encoded), self.cfg.train_cfg.effective_batch)
            update_fraction = (1 + domain_shift) / 2
        learning_rate = self.cfg.optim_wrapper.optimizer.lr or scheduling.choose_learning_rate(iterations)
        return Schedule(iterations, learning_rate, self.cfg.get("learned_share") or update_fraction)

    @torch.no_grad()
    def initialize_head(
        self, encoded: Sequence[EncodedSample], classes: Sequence[str]
    ) -> tuple[PrototypeHead, SupportBank]:
        """Return the base-trained head with the prototypes of `classes`. Its base classes become negative classes."""
        torch.manual_seed(self.cfg.randomness.seed)
        device = self.detector.backbone.mean.device
        head = self.detector.build_head(len(classes)).to(device).eval()
        state = dict(self._get_base_state())
        for key in ("prototypes.means", "prototypes.shots"):
            state[key] = torch.cat([state[key].new_zeros(len(classes), *state[key].shape[1:]), state[key]])
        load_state(head, state, optional_prefixes=(ADAPTER_PREFIX,))
        if head.adapter is not None:
            selected = subsample_evenly(encoded, _MAX_ADAPTER_SAMPLES)
            count = math.ceil(_SAMPLED_PATCH_COUNT / len(selected))
            patches = (item.features.flatten(0, 1) for item in selected)
            sampled = [x[torch.randperm(len(x))[:count].to(device, non_blocking=True)] for x in patches]
            head.adapter.fit(torch.cat(sampled).float())
        support_bank = training.build_support_bank(head, encoded, classes)
        head.prototypes.fit(support_bank.boxes)
        _remove_duplicate_negatives(head)
        return head, support_bank

    def train_head(
        self,
        items: Sequence[EncodedSample],
        classes: Sequence[str],
        schedule: Schedule,
        initial_head: PrototypeHead | None,
        step_callback: Callable[[], None],
    ) -> PrototypeHead:
        """Return a trained copy of `initial_head`, by default of the base-trained head."""
        if initial_head is None:
            head, support_bank = self.initialize_head(items, classes)
        else:
            head = copy.deepcopy(initial_head)
            support_bank = training.build_support_bank(head, items, classes)
            head.prototypes.fit(support_bank.boxes, overwrite=True)
        head.train_cfg["spare_above"] = _PARTIAL_LABELS_IGNORE_SCORE if self.cfg.own_data.partial_labels else 1.0
        stage = copy_config(self.cfg)
        stage.train_cfg.max_iters = schedule.iterations
        stage.optim_wrapper.optimizer.lr = schedule.learning_rate
        with training.keep_update_fraction(head, schedule.update_fraction):
            training.train_head(stage, head, training.EncodedDataset(items, classes), support_bank, step_callback)
        return head

    def _get_base_state(self) -> dict[str, torch.Tensor]:
        if self.base_state is None:
            self.base_state = read_base_head(None, self.detector.backbone.name)
        return self.base_state


def _remove_duplicate_negatives(head: PrototypeHead) -> None:
    prototypes = head.prototypes
    semantic = F.normalize(prototypes.means[:, : head.projections.semantic.out_channels], dim=1)
    noise_correction = (1 + _SHOT_NOISE / prototypes.shots[: head.num_classes].clamp(min=1)).sqrt()
    is_kept = (semantic @ semantic[: head.num_classes].T * noise_correction).amax(1) < _SAME_CLASS_SIMILARITY
    is_kept[: head.num_classes] = True
    prototypes.set_rows(prototypes.means[is_kept], prototypes.shots[is_kept])
