"""Trains a frozen detector: its semantic prototypes absorb the pseudo-labels, and its heads are fine-tuned.

Every update starts from the first model, so a wrong pseudo-label acts only while its frame is in the replay buffer.
"""

import copy
import hashlib
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
from mmengine.config import Config
from mmengine.structures import InstanceData

from fsdet_ext.apis.detection.fit import samples, training
from fsdet_ext.apis.detection.fit.encoded_samples import (
    EncodedSample,
    augment_sample,
    detect_in_samples,
    encode_samples,
    is_labeled_for,
)
from fsdet_ext.apis.detection.fit.samples import BACKGROUND_LABEL, Sample
from fsdet_ext.apis.detection.fit.schedule import scale_iterations
from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.continual.trainers.base import StepCallback, Trainer, Weights
from fsdet_ext.engine.config import copy_config
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.models.prototype.head import PrototypeHead
from fsdet_ext.structures.annotations import ImageRecord

_HEADS_PREFIX = "heads."


class FeatureStore:
    """Encodes samples, and keeps their features for as long as updates use them."""

    def __init__(self, detector: FrozenDetector, batch_size: int, unmirrored_classes: Collection[str] = ()) -> None:
        self.unmirrored_classes = unmirrored_classes
        self.detector = detector
        self.batch_size = batch_size
        self._features: dict[tuple[bytes, int], EncodedSample] = {}

    def encode_samples(
        self, samples: Sequence[Sample], copy_count: int = 1, step_callback: StepCallback = lambda: None
    ) -> list[EncodedSample]:
        """Return `copy_count` items per sample: the sample itself, and then augmented copies."""
        entries = []
        for sample in samples:
            image_hash = _hash_image(sample)
            can_mirror = not any(box.label in self.unmirrored_classes for box in sample.boxes)
            for index in range(copy_count):
                rng = np.random.default_rng([*image_hash[:4], index])
                augmented = augment_sample(sample, can_mirror and index % 2 == 1, rng) if index else sample
                entries.append(((image_hash, index), (sample, augmented)))
        new_pairs = {key: pair for key, pair in entries if key not in self._features}
        for key, item in zip(
            new_pairs, encode_samples(self.detector, new_pairs.values(), self.batch_size), strict=True
        ):
            self._features[key] = item
            step_callback()
        return [self._features[key].relabel(*pair) for key, pair in entries]

    def retain_samples(self, samples: Sequence[Sample]) -> None:
        image_hashes = set(map(_hash_image, samples))
        self._features = {key: features for key, features in self._features.items() if key[0] in image_hashes}


class HeadTrainer(Trainer):
    config_key = "heads"

    def __init__(self, model: Detector, examples: Sequence[Sample], cfg: Config) -> None:
        super().__init__(model, examples, cfg)
        self.detector: FrozenDetector = model.model
        self.heads = copy.deepcopy(self.detector.heads)
        mirrored_classes = model.stored.info["run"]["training"].get("fit", {}).get("mirror", model.classes)
        self.training_features = FeatureStore(self.detector, model.batch_size, {*model.classes} - {*mirrored_classes})
        self.validation_features = FeatureStore(self.detector, model.batch_size)

    def is_trainable(self, name: str) -> bool:
        return name.startswith(_HEADS_PREFIX)

    def get_start(self, current: Weights) -> Weights:
        return self.first_weights

    def train(
        self, start: Weights, new: Sequence[ImageRecord], old: Sequence[ImageRecord], step_callback: StepCallback
    ) -> Weights:
        frames = samples.cut_samples(
            [*new, *old],
            samples.get_working_patch_count(self.detector),
            self.model.tile,
            self.cfg.replay_pictures,
            partial=True,
        )
        frames = [replace(frame, partial=True) for frame in frames]
        self.training_features.retain_samples([*frames, *self.examples])
        encoded_frames = self.training_features.encode_samples(frames, step_callback=step_callback)
        # A head that `fit` left untrained loses by training on pseudo-labels, unless some of those mark background.
        is_trained = self.model.stored.info["run"]["training"].get("fit", {}).get("iterations")
        has_background = any(frame.has_any_class([BACKGROUND_LABEL]) for frame in encoded_frames)
        encoded_examples = self._encode_examples(step_callback) if is_trained or has_background else []
        self._load_weights(start)
        for head, classes in zip(self.heads, self.detector.split_classes(self.model.classes), strict=True):
            self._train_head(head, classes, encoded_frames, encoded_examples, step_callback)
        return {name: tensor.clone() for name, tensor in self.heads.state_dict(prefix=_HEADS_PREFIX).items()}

    def build_detector(self, weights: Weights) -> Callable[[Sequence[Sample]], list[InstanceData]]:
        self._load_weights(weights)
        groups = [group._replace(head=head) for group, head in zip(self.detector.get_groups(), self.heads, strict=True)]
        return lambda samples: detect_in_samples(groups, self.validation_features.encode_samples(samples))

    def _load_weights(self, weights: Weights) -> None:
        self.heads.load_state_dict({name: weights[_HEADS_PREFIX + name] for name in self.heads.state_dict()})

    def _encode_examples(self, step_callback: StepCallback) -> list[EncodedSample]:
        max_count = self.cfg.max_example_copies
        examples = samples.select_balanced(self.examples, lambda sample: sample.boxes, max_count)
        examples += [sample for sample in self.examples if not sample.boxes][: max_count // 4]
        copy_count = max(1, min(self.cfg.copies_per_example, max_count // max(1, len(examples))))
        return self.training_features.encode_samples(examples, copy_count, step_callback)

    def _train_head(
        self,
        head: PrototypeHead,
        classes: Sequence[str],
        frames: Sequence[EncodedSample],
        examples: Sequence[EncodedSample],
        step_callback: StepCallback,
    ) -> None:
        positives = [frame for frame in frames if frame.has_any_class(classes)]
        negatives = [
            frame for frame in frames if frame.has_any_class([BACKGROUND_LABEL]) and not frame.has_any_class(classes)
        ]
        if positives:
            pseudo_labels = training.build_support_bank(head, positives, classes).boxes
            head.prototypes.absorb_pseudo_labels(pseudo_labels, self.cfg.pseudo_label_weight)
        frames = positives + negatives
        examples = [example for example in examples if is_labeled_for(example, classes)]
        if not frames or not any(example.class_names for example in examples):
            return
        stage = copy_config(self.cfg)
        iterations = scale_iterations(stage.train_cfg.max_iters, self.detector.backbone.patches)
        stage.train_cfg.max_iters = math.ceil(iterations * min(1, len(frames) / stage.update_after))
        repeat_count = max(1, round(stage.example_ratio * len(frames) / len(examples)))
        dataset = training.EncodedDataset(examples * repeat_count + frames, classes)
        support_bank = training.build_support_bank(head, dataset.encoded, classes)
        training.train_head(stage, head, dataset, support_bank, step_callback)


def _hash_image(sample: Sample) -> bytes:
    return hashlib.sha256(sample.image.tobytes()).digest()
