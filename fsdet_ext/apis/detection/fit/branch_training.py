"""Initializes and trains a pixel branch, and chooses its weights in the fusion with the prototype head."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import product
from statistics import fmean
from typing import Any

import torch
from mmdet.structures import DetDataSample
from mmengine.config import Config
from mmengine.structures import InstanceData
from torch.utils.data import Dataset

from fsdet_ext.apis.detection.fit.augmented_copies import Augmentations
from fsdet_ext.apis.detection.fit.encoded_samples import EncodedSample, iterate_chunks
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.fit.schedule import interpolate_table
from fsdet_ext.apis.detection.fit.training import keep_update_fraction, limit_negatives
from fsdet_ext.datasets.subsampling import subsample_evenly
from fsdet_ext.engine.config import copy_config
from fsdet_ext.engine.runner import train_module
from fsdet_ext.engine.tensor_store import TensorStore
from fsdet_ext.evaluation.coco import compute_coco_scores
from fsdet_ext.models.detectors.class_group import UNIT_SHAPE, ClassGroup, build_detections
from fsdet_ext.models.pixel import fusion
from fsdet_ext.models.pixel.branch import PixelBranch, compute_log_sizes
from fsdet_ext.models.pixel.fusion import Candidates
from fsdet_ext.models.prototype.batching import detect_in_features
from fsdet_ext.models.prototype.head import PrototypeHead
from fsdet_ext.structures import grid

type FusionWeights = tuple[float, float]  # of the pixel branch, in a box and in a score
type CandidatePair = tuple[Candidates, Candidates]  # of the prototype head and of the pixel branch

MIN_ITERATIONS = 50  # after fewer, the branch does not tell the classes apart
_LEARNING_RATE_BY_ITERATIONS = {100: 0.004, 400: 0.01}
_UPDATE_FRACTION_BY_IMAGE_COUNT = {1: 0.3, 6: 1.0}  # few images are overfitted
_SCORE_WEIGHT_BY_IMAGES_PER_CLASS = {1: 0.15, 6: 0.6}
_BOX_WEIGHTS = 1.0, 0.5, 0.0
_SCORE_WEIGHTS = 0.0, 0.3, 0.6, 0.85
_DEVIATION_COST = 0.1  # in AP, per weight that leaves its default, divided by the square root of the box count
_MAX_PROJECTION_SAMPLES = 100
_IMAGE_PATCH_COUNT = 3000  # to which the projection is fitted, besides
_OBJECT_PATCH_COUNT = 4000
_MAX_PROPOSAL_CLASSES = 3  # per training image, which bounds the time that finding the proposals takes
_MIN_NEGATIVE_WEIGHT = 0.1  # of an image without objects, to which its best false positive's score is added


@torch.no_grad()
def fit_input_statistics(branch: PixelBranch, encoded: Sequence[EncodedSample], classes: Sequence[str]) -> None:
    """Fit the branch's input statistics to the samples with boxes of `classes`."""
    positives = subsample_evenly([item for item in encoded if item.has_any_class(classes)], _MAX_PROJECTION_SAMPLES)
    patches, log_sizes = [], []
    for item in positives:
        bboxes = item.bboxes[item.get_labels(classes) >= 0]
        coverage = grid.normalize_weights(grid.compute_coverage(bboxes, item.grid_shape)).sum(0)
        indices = [
            torch.multinomial(weights, math.ceil(count / len(positives)), replacement=True)
            for weights, count in ((coverage, _OBJECT_PATCH_COUNT), (torch.ones_like(coverage), _IMAGE_PATCH_COUNT))
        ]
        features = item.features.flatten(0, 1)
        patches.append(features[torch.cat(indices).to(features.device)].float())
        log_sizes.append(compute_log_sizes(grid.to_grid(bboxes, item.grid_shape, UNIT_SHAPE), item.grid_shape))
    branch.fit_projection(torch.cat(patches))
    branch.mean_log_size.fill_(torch.cat(log_sizes).mean())


class BranchDataset(Dataset[dict[str, Any]]):
    """Encoded samples as the inputs and data samples of `PixelBranch.loss`, weighted toward rare classes."""

    def __init__(
        self,
        branch: PixelBranch,
        encoded: Sequence[EncodedSample],
        classes: Sequence[str],
        augmentations: Augmentations,
        store: TensorStore,
    ) -> None:
        self.encoded = encoded
        self.classes = classes
        self.augmentations = augmentations
        with torch.no_grad():
            self.feature_loaders = [store.add(branch.project_features(item.features)) for item in encoded]
        self.source_count = len({item.sample.source for item in encoded if item.has_any_class(classes)})
        self.box_counts = Counter(name for item in encoded for name in item.class_names)
        self.proposals = [InstanceData(bboxes=torch.zeros(0, 4), scores=torch.zeros(0))] * len(encoded)

    def find_proposals(self, head: PrototypeHead) -> None:
        """Run `head` on every sample. Its errors become hard examples, and decide how often a negative is drawn."""
        settings = head.test_cfg
        head.test_cfg = settings | {"max_classes": _MAX_PROPOSAL_CLASSES}
        try:
            self.proposals = [
                detections.cpu()
                for chunk in iterate_chunks(self.encoded)
                for detections in detect_in_features(
                    [head], [item.features for item in chunk], [UNIT_SHAPE] * len(chunk)
                )
            ]
        finally:
            head.test_cfg = settings

    @property
    def sampling_probabilities(self) -> list[float]:
        weights = [
            math.sqrt(sum(self.box_counts[name] ** -1 for name in item.class_names))
            or _MIN_NEGATIVE_WEIGHT + float(proposals.scores[:1].sum())
            for item, proposals in zip(self.encoded, self.proposals, strict=True)
        ]
        return limit_negatives(weights, [item.has_any_class(self.classes) for item in self.encoded])

    def __len__(self) -> int:
        return len(self.encoded)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item = self.encoded[index]
        data_sample = DetDataSample(
            metainfo=dict(
                is_partial=item.sample.partial, is_flippable=self.augmentations.get_flippable_axes(item.class_names)
            ),
            gt_instances=InstanceData(
                bboxes=grid.to_grid(item.bboxes, item.grid_shape, UNIT_SHAPE),
                labels=item.get_labels(self.classes),
                weights=item.box_weights * torch.tensor([self.box_counts[name] ** -0.5 for name in item.class_names]),
            ),
            proposals=self.proposals[index],
        )
        return {
            "inputs": {"image": item.pixels, "features": self.feature_loaders[index]()},
            "data_samples": data_sample,
        }


def train_branch(
    cfg: Config, branch: PixelBranch, dataset: BranchDataset, iterations: int, step_callback: Callable[[], None]
) -> None:
    """Train the unfrozen parameters of `branch`, and freeze them. `cfg.pixel_training` overrides the rest of `cfg`."""
    stage = copy_config(cfg)
    stage.merge_from_dict(stage.pop("pixel_training").to_dict())
    stage.train_cfg.max_iters = iterations
    branch.test_signs.copy_(1 - 2 * torch.tensor(dataset.augmentations.get_flippable_axes(dataset.classes)).float())
    optimizer = stage.optim_wrapper.optimizer
    optimizer.lr = optimizer.lr or interpolate_table(iterations, _LEARNING_RATE_BY_ITERATIONS)
    try:
        with keep_update_fraction(branch, interpolate_table(dataset.source_count, _UPDATE_FRACTION_BY_IMAGE_COUNT)):
            train_module(stage, branch, dataset, step_callback)
    finally:
        branch.requires_grad_(False).eval()


@torch.no_grad()
def predict_candidates(group: ClassGroup, item: EncodedSample) -> CandidatePair:
    head, branch = group
    assert branch is not None
    features = item.features
    (detections,) = detect_in_features([head], [features], [UNIT_SHAPE])
    image = item.pixels.to(features.device)
    return branch.predict_candidates(image, features, detections.bboxes, detections.scores, detections.labels)


def fuse_in_samples(
    samples: Sequence[Sample], candidates: Sequence[CandidatePair], weights: FusionWeights
) -> list[InstanceData]:
    return [
        build_detections(*fusion.fuse_candidates(*pair, *weights), sample.size[::-1])
        for sample, pair in zip(samples, candidates, strict=True)
    ]


def choose_default_weights(encoded: Sequence[EncodedSample], classes: Sequence[str], is_trained: bool) -> FusionWeights:
    """Refining boxes is learned on the base classes. Scoring them needs several images of each class."""
    pairs = {(item.sample.source, name) for item in encoded for name in item.class_names if name in classes}
    return 1.0, interpolate_table(len(pairs) / len(classes), _SCORE_WEIGHT_BY_IMAGES_PER_CLASS) if is_trained else 0.0


def choose_fusion_weights(
    samples: Sequence[Sample], candidates: Sequence[CandidatePair], classes: Sequence[str], defaults: FusionWeights
) -> FusionWeights:
    """Return the weights with the best COCO AP on held-out `samples`. Few boxes need a large gain over `defaults`."""
    records = [sample.to_record(classes) for sample in samples]
    box_count = sum(len(record.boxes) for record in records)
    if not box_count:
        return defaults

    def compute_objective(weights: FusionWeights) -> float:
        scores = compute_coco_scores(records, fuse_in_samples(samples, candidates, weights), classes, None)
        deviation_count = sum(weight != default for weight, default in zip(weights, defaults, strict=True))
        mean_ap = fmean(row["AP"] for row in scores.values() if row["AP"] is not None)
        return mean_ap - _DEVIATION_COST * deviation_count / math.sqrt(box_count)

    score_weights = sorted({*_SCORE_WEIGHTS, defaults[1]}) if defaults[1] else [0.0]  # 0 for an untrained branch
    return max(product(_BOX_WEIGHTS, score_weights), key=compute_objective)
