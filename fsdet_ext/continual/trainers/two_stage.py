"""Trains MCNN, or another anchor-based mmdet detector, at batch size 1 (Chen et al., section 2.2).

A calibration module stays unchanged.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from mmengine.config import Config

from fsdet_ext.apis.detection.benchmark import stages, weights
from fsdet_ext.apis.detection.fit.samples import Sample, select_examples
from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.continual.partial_labels import select_training_boxes
from fsdet_ext.continual.trainers.base import DetectFunction, StepCallback, Trainer, Weights
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.transforms.loading import restore_tuples
from fsdet_ext.engine.config import copy_config
from fsdet_ext.engine.runner import load_state, run_short_training
from fsdet_ext.structures.annotations import ImageRecord


class TwoStageTrainer(Trainer):
    config_key = "two_stage"

    def __init__(self, model: Detector, examples: Sequence[Sample], cfg: Config) -> None:
        super().__init__(model, examples, cfg)
        self.candidate = Detector(model.stored, Path("The model"), str(model.device), model.precision, model.batch_size)
        cfg = self.cfg
        cfg.model = stages.remove_training_modules(model.stored.info["model"], calibrated=False)
        is_two_stage = "roi_head" in cfg.model
        cfg.model.train_cfg = cfg.assigning if is_two_stage else cfg.one_stage_train_cfg
        train_cfg = cfg.model.train_cfg
        for head_cfg in (train_cfg.rpn, train_cfg.rcnn) if is_two_stage else (train_cfg,):
            head_cfg.assigner.update(type="PartialAssigner", ignore_nested=len(model.classes) > 1)
        load, resize, *_ = restore_tuples(model.stored.info["pipeline"])
        cfg.train_dataloader.dataset.pipeline = [load, dict(type="LoadAnnotations"), resize, *cfg.augmenting]
        if cfg.model.type != "MCNN":
            cfg.custom_hooks = [hook for hook in cfg.custom_hooks if hook.type != "GuidanceHook"]

    def is_trainable(self, name: str) -> bool:
        return not name.startswith(weights.CALIBRATION_PREFIX)

    def train(
        self, start: Weights, new: Sequence[ImageRecord], old: Sequence[ImageRecord], step_callback: StepCallback
    ) -> Weights:
        classes = self.model.classes
        directory = Path(self.cfg.work_dir)
        records = []
        for index, sample in enumerate(self._draw_samples(new, old)):
            file_name = f"{index}.bmp"
            sample.image.save(directory / file_name)
            records.append(ImageRecord(file_name, *sample.image.size, select_training_boxes(sample, classes)))
        boxes = stages.BoxFile.write_to_cache(BoxList(classes, (), records), directory, directory)
        stage = stages.build_training_config(copy_config(self.cfg), boxes)
        prepare = partial(weights.prepare_stage, stage=stage)
        return run_short_training(stage, prepare, partial(load_state, state=start), step_callback).state_dict()

    def build_detector(self, weights: Weights) -> DetectFunction:
        self.candidate.model.load_state_dict(weights, strict=False)
        return lambda samples: list(self.candidate.detect_images([sample.image for sample in samples]))

    def _draw_samples(self, new: Sequence[ImageRecord], old: Sequence[ImageRecord]) -> list[Sample]:
        """Return one image per iteration: a third each from the examples, the new frames and the old frames."""
        rng = np.random.default_rng(self.cfg.randomness.seed)
        count = max(1, self.cfg.train_cfg.max_iters // 3)
        drawn = [self.examples[index] for index in np.resize(rng.permutation(len(self.examples)), count)]
        for records in (new or old, old or new):
            frames = select_examples([records[index] for index in rng.permutation(len(records))[:count]])
            drawn += [replace(frames[index % len(frames)], partial=True) for index in range(count) if frames]
        return drawn
