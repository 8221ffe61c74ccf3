"""Chooses each class's augmentations, and encodes the samples with their augmented copies."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from mmengine.config import Config
from torch import Tensor

from fsdet_ext.apis.detection.fit import orientation, symmetry
from fsdet_ext.apis.detection.fit.encoded_samples import EncodedSample, augment_sample, encode_samples, rotate_sample
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.fit.time_budget import TimeBudget
from fsdet_ext.engine.tensor_store import TensorStore
from fsdet_ext.errors import format_list, validate_choice
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.visualization.progress import track_steps

log = logging.getLogger(__name__)

_COPY_BUDGET_FRACTION = 0.25  # of the time that a budget has left after the first encoding


@dataclass
class Augmentations:
    """The classes that keep their label in a mirror, and those that keep it when rotated by 90 degrees."""

    mirrored: list[str] = field(default_factory=list)
    rotated: list[str] = field(default_factory=list)

    def get_flippable_axes(self, class_names: Sequence[str]) -> tuple[bool, bool]:
        """Return whether an image of these classes can be flipped horizontally, and vertically."""
        is_mirrored = set(class_names) <= set(self.mirrored)
        return is_mirrored, is_mirrored and set(class_names) <= set(self.rotated)


class SampleEncoder:
    """`cfg` is a config like configs/fit/detector.py. `get_semantic_axes` returns the base head's."""

    def __init__(
        self, cfg: Config, detector: FrozenDetector, store: TensorStore, get_semantic_axes: Callable[[], Tensor]
    ) -> None:
        self.cfg = cfg
        self.detector = detector
        self.store = store
        self.get_semantic_axes = get_semantic_axes
        self.batch_size = cfg.get("inference_batch_size")
        self.augmentations = Augmentations()  # this and the next are set by `encode_with_copies`
        self.seconds_per_sample = 0.0

    def encode_with_copies(self, samples: Sequence[Sample], budget: TimeBudget) -> list[list[EncodedSample]]:
        """Return each sample and as many augmented copies as `cfg.views`, `cfg.most_patches` and `budget` allow."""
        start_seconds = budget.get_elapsed_seconds()
        encoded = [[item] for item in self.encode(samples, "Encoding the images")]
        self.seconds_per_sample = (budget.get_elapsed_seconds() - start_seconds) / len(samples)
        positive_indices = [index for index, sample in enumerate(samples) if sample.boxes]
        max_count = self.cfg.most_patches // self.detector.backbone.patches - len(samples)
        max_count = min(max_count, _COPY_BUDGET_FRACTION * budget.get_remaining_seconds() / self.seconds_per_sample)
        copy_count = min(self.cfg.views - 1, int(max_count) // max(1, len(positive_indices)))
        self.augmentations = self._choose_augmentations([copies[0] for copies in encoded], copy_count > 0)
        for copy_index in range(1, copy_count + 1 if positive_indices else 0):
            originals = [samples[index] for index in positive_indices]
            description = f"Encoding augmented copies ({copy_index}/{copy_count})"
            copies = self.encode(originals, description, copy_index)
            for index, item in zip(positive_indices, copies, strict=True):
                encoded[index].append(item)
        return encoded

    def encode(self, samples: Sequence[Sample], description: str, copy_index: int = 0) -> list[EncodedSample]:
        """Encode the samples themselves, or with a positive `copy_index` an augmented copy of each."""
        pairs = ((sample, self._augment(sample, seed, copy_index)) for seed, sample in enumerate(samples))
        encoded = []
        with track_steps(description, len(samples)) as step_callback:
            for item in encode_samples(self.detector, pairs, self.batch_size, self.store):
                encoded.append(item)
                step_callback()
        return encoded

    def _augment(self, sample: Sample, seed: int, copy_index: int) -> Sample:
        if not copy_index:
            return sample
        class_names = {box.label for box in sample.boxes}
        is_mirrored = copy_index % 2 == 1 and class_names <= set(self.augmentations.mirrored)
        augmented = augment_sample(sample, is_mirrored, np.random.default_rng([seed, copy_index]))
        return rotate_sample(augmented, copy_index) if class_names <= set(self.augmentations.rotated) else augmented

    def _choose_augmentations(self, encoded: Sequence[EncodedSample], has_copies: bool) -> Augmentations:
        crops = symmetry.collect_crops(item.sample for item in encoded)
        classes = sorted(crops)
        mirrored = _read_class_setting(self.cfg, "mirror", classes)
        if mirrored is None:
            mirrored = sorted(set(classes) - symmetry.find_confusable_classes(crops, [symmetry.mirror_crops]))
        rotated = _read_class_setting(self.cfg, "rotate", classes)
        if rotated is None and has_copies:
            axes = self.get_semantic_axes()
            shifts = orientation.compute_rotation_shifts(self.detector, encoded, axes, self.batch_size)
            confusable = symmetry.find_confusable_classes(crops, symmetry.ROTATIONS)
            rotated = sorted(set(orientation.select_unoriented_classes(shifts)) - confusable)
        unmirrored = [name for name in classes if name not in mirrored]
        log.info(
            "Augmentation: mirroring for %s; 90-degree rotations for %s",
            f"every class except {format_list(unmirrored)}" if unmirrored else "every class",
            format_list(rotated) if rotated else "no class",
        )
        return Augmentations(mirrored, rotated or [])


def _read_class_setting(cfg: Config, key: str, classes: list[str]) -> list[str] | None:
    """The setting is None (choose from the data), True, False, a class name or several."""
    requested = cfg.get(key)
    if requested is None:
        return None
    if isinstance(requested, bool):
        return classes if requested else []
    names = requested if isinstance(requested, list | tuple) else [requested]
    return [validate_choice(f"class to {key}", str(name), classes) for name in names]
