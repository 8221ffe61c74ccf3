"""Trains a `RealtimeDetector` on soft samples, and scores it on images that it has not yet trained on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmengine.config import Config
from mmengine.dataset import Compose
from mmengine.structures import InstanceData

from fsdet_ext.apis.detection.fit.augmented_copies import Augmentations
from fsdet_ext.apis.detection.fit.estimate import SampleResults
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.realtime.soft_labels import SoftSample
from fsdet_ext.apis.detection.realtime.views import ViewDataset, ViewSettings
from fsdet_ext.datasets.transforms.loading import replace_image_loader
from fsdet_ext.engine.batching import get_default_batch_size
from fsdet_ext.engine.config import copy_config
from fsdet_ext.engine.runner import train_module
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.detectors.realtime_detector import SIZE_DIVISOR, RealtimeDetector
from fsdet_ext.models.task_modules.batched_inference import convert_to_instances, detect_in_batches
from fsdet_ext.structures.metadata import ModelMetadata
from fsdet_ext.visualization.progress import track_steps

FINE_TUNING_LR_FACTOR = 0.3  # a higher rate forgets what the unlabeled images have taught
_BATCH_PIXELS = 450_000
_MIN_BATCH_SIZE = 4
_VALIDATION_PROGRESS = 0.75  # the fraction of the training after which the held-out images are scored, and then join it
_LARGE_BOX_QUANTILE = 0.9
_VIEW_TO_BOX_RATIO = 2.5  # of a view's size to a large box's
_VIEW_SIZE_RANGE = 224, 320
_MOSAIC_PROBABILITY = 0.5
_MAX_MOSAIC_BOX_FRACTION = 0.45  # of the view's size, for a large box


class StudentTrainer:
    """`cfg` has the block of configs/_base_/student.py. `stage` is `cfg` with that block merged into it."""

    def __init__(self, cfg: Config, classes: Sequence[str], augmentations: Augmentations) -> None:
        self.stage = copy_config(cfg)
        settings = self.stage.pop("student").to_dict()
        self.stage.optim_wrapper = settings.pop("optim_wrapper")
        self.stage.merge_from_dict(settings)
        validate_view_size(self.stage.view.size)
        self.classes = classes
        self.augmentations = augmentations

    def build_dataset(self, student: RealtimeDetector, sources: Sequence[SoftSample]) -> ViewDataset:
        """Choose from `sources` the view settings and the batch size that the config leaves None."""
        view = self.stage.view
        large_size = np.quantile(measure_boxes(sources, student.image_size), _LARGE_BOX_QUANTILE)
        if view.size is None:
            size = min(student.image_size, np.clip(_VIEW_TO_BOX_RATIO * large_size, *_VIEW_SIZE_RANGE))
            view.size = round(size / SIZE_DIVISOR) * SIZE_DIVISOR
        if view.mosaic_probability is None:
            view.mosaic_probability = _MOSAIC_PROBABILITY if large_size < _MAX_MOSAIC_BOX_FRACTION * view.size else 0.0
        if self.stage.train_cfg.effective_batch is None:
            self.stage.train_cfg.effective_batch = max(_MIN_BATCH_SIZE, round(_BATCH_PIXELS / view.size**2))
        return ViewDataset(sources, self.classes, self.augmentations, student.image_size, ViewSettings(**view))

    def train(
        self, student: RealtimeDetector, dataset: ViewDataset, iterations: int, step_callback: Callable[[], None]
    ) -> None:
        """Train `student` in place, and leave it in evaluation mode."""
        self.stage.train_cfg.max_iters = iterations
        with student.imitate_features(dataset.feature_channels):
            train_module(self.stage, student, dataset, step_callback)
        student.eval()

    def train_with_validation(
        self, student: RealtimeDetector, sources: Sequence[SoftSample], held_out: Sequence[Sample], iterations: int
    ) -> SampleResults | None:
        """Return the results on `held_out`, whose images train only after they are scored. Those are pessimistic."""
        held_out_sources = {sample.source for sample in held_out}
        dataset = self.build_dataset(student, sources)
        dataset.set_sources([source for source in sources if source.sample.source not in held_out_sources])
        detections: list[InstanceData] = []
        finished_count = 0

        def finish_step() -> None:
            nonlocal finished_count
            advance()
            finished_count += 1
            if finished_count == max(1, round(_VALIDATION_PROGRESS * iterations)):
                detections.extend(detect_in_samples(student, held_out))
                dataset.set_sources(sources)

        with track_steps("Training the real-time detector", iterations) as advance:
            self.train(student, dataset, iterations, finish_step)
        return SampleResults(held_out, detections, self.classes) if detections else None


def validate_view_size(size: int | None) -> None:
    if size is not None and (size < 2 * SIZE_DIVISOR or size % SIZE_DIVISOR):
        raise FsdetError(f"student.view.size must be a multiple of {SIZE_DIVISOR} from 64 on, not {size}.")


def measure_boxes(sources: Sequence[SoftSample], image_size: int) -> list[float]:
    """Return the sizes of the probable objects, in the pixels of the network's input."""
    return [
        image_size * np.sqrt(np.prod(bbox[2:] - bbox[:2]) / np.prod(source.sample.size))
        for source in sources
        for bbox in source.bboxes[source.scores.max(1) >= 0.5]
    ]


def read_augmentations(metadata: ModelMetadata) -> Augmentations:
    record = metadata["run"]["training"].get("fit", {})
    return Augmentations(record.get("mirror", []), record.get("rotate", []))


def detect_in_samples(student: RealtimeDetector, samples: Sequence[Sample]) -> list[InstanceData]:
    pipeline = Compose([{**step, "_scope_": "mmdet"} for step in replace_image_loader(student.get_test_pipeline())])
    device = student.data_preprocessor.device
    images = (sample.image for sample in samples)
    with _use_evaluation_mode(student):
        detections = detect_in_batches(
            student.test_step, pipeline, images, 0, get_default_batch_size(device), device, 0
        )
        return list(map(convert_to_instances, detections))


@contextmanager
def _use_evaluation_mode(model: Any) -> Iterator[None]:
    was_training = model.training
    try:
        with torch.no_grad():
            yield model.eval()
    finally:
        model.train(was_training)
