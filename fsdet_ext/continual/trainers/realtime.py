"""Fine-tunes the real-time detector on views of its examples and of the buffered frames."""

from collections.abc import Sequence
from functools import partial

from mmdet.registry import MODELS
from mmengine.config import Config, ConfigDict

from fsdet_ext.apis.detection.fit import samples
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.apis.detection.realtime import training
from fsdet_ext.apis.detection.realtime.soft_labels import (
    SoftSample,
    build_soft_sample,
    list_unlabeled_classes,
    mix_samples,
)
from fsdet_ext.continual.trainers.base import DetectFunction, StepCallback, Trainer, Weights
from fsdet_ext.structures.annotations import ImageRecord


class RealtimeTrainer(Trainer):
    config_key = "realtime"

    def __init__(self, model: Detector, examples: Sequence[Sample], cfg: Config) -> None:
        super().__init__(model, examples, cfg)
        self.candidate = MODELS.build(ConfigDict(model.stored.info["model"])).to(model.device).eval()
        self.candidate.load_state_dict(model.stored.state)

    def is_trainable(self, name: str) -> bool:
        return not name.startswith("backbone.")

    def train(
        self, start: Weights, new: Sequence[ImageRecord], old: Sequence[ImageRecord], step_callback: StepCallback
    ) -> Weights:
        classes = self.model.classes
        patch_count = samples.get_working_patch_count(self.candidate)
        frames = samples.cut_samples([*new, *old], patch_count, self.model.tile, self.cfg.replay_pictures, True)
        sources = mix_samples(
            list(map(self._convert_example, self.examples)),
            [build_soft_sample(frame, classes, unlabeled_classes=classes) for frame in frames],
            self.cfg.example_fraction,
        )
        trainer = training.StudentTrainer(self.cfg, classes, training.read_augmentations(self.model.stored.info))
        trainer.stage.optim_wrapper.optimizer.lr *= training.FINE_TUNING_LR_FACTOR
        self.candidate.load_state_dict(start, strict=False)
        dataset = trainer.build_dataset(self.candidate, sources)
        trainer.train(self.candidate, dataset, trainer.stage.train_cfg.max_iters, step_callback)
        return {name: tensor.clone() for name, tensor in self.select_weights(self.candidate.state_dict()).items()}

    def build_detector(self, weights: Weights) -> DetectFunction:
        self.candidate.load_state_dict(weights, strict=False)
        return partial(training.detect_in_samples, self.candidate)

    def _convert_example(self, sample: Sample) -> SoftSample:
        return build_soft_sample(sample, self.model.classes, list_unlabeled_classes(sample, self.model.stored.info))
