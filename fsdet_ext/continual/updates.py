"""One update: train a candidate, validate it, and store it as a new version only if the gate accepts it."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from mmengine.structures import InstanceData

from fsdet_ext.continual.directory import StreamDirectory
from fsdet_ext.continual.gate import ValidationGate, ValidationScore
from fsdet_ext.continual.trainers.base import StepCallback, Trainer, Weights
from fsdet_ext.engine.model_file import write_weights_only
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.annotations import ImageRecord


@dataclass(frozen=True)
class UpdateResult:
    entry: dict[str, Any]  # for the update log
    weights: Weights | None = None  # None: the previous weights are kept


class Updater:
    """Has no mutable state in common with detection, so it can run in a background thread.

    Args:
        step_sizes: The fractions of the trained change of the weights to try, in order.
        current_weights: The weights in use, or None if they are the first model's.
    """

    def __init__(
        self,
        trainer: Trainer,
        gate: ValidationGate,
        step_sizes: Sequence[float],
        directory: StreamDirectory,
        current_weights: Weights | None,
    ) -> None:
        self.trainer = trainer
        self.gate = gate
        self.step_sizes = step_sizes
        self.directory = directory
        self.current_weights = current_weights or trainer.first_weights
        self.validation_sources = {sample.source for sample in gate.samples}
        self._reference_scores: tuple[ValidationScore, ValidationScore] | None = (
            None  # of the first and current weights
        )

    def run_update(
        self,
        number: int,
        frame_count: int,
        new: Sequence[ImageRecord],
        old: Sequence[ImageRecord],
        step_callback: StepCallback,
    ) -> UpdateResult:
        """`number` counts the stream's updates from 1. It is the random seed, and the version if this is accepted."""
        start_time = time.perf_counter()
        entry: dict[str, Any] = {"update": number, "frame": frame_count, "pictures": len(new) + len(old)}
        try:
            with self.directory.open_scratch_directory() as work_directory, torch.enable_grad():
                self.trainer.cfg.work_dir = work_directory
                self.trainer.cfg.randomness.seed = number
                start = self.trainer.get_start(self.current_weights)
                trained = self.trainer.train(start, new, old, step_callback)
            result = self._validate_candidates(start, trained, step_callback)
        except FsdetError as error:  # such as a non-finite loss
            return UpdateResult(entry | {"outcome": "failed", "reason": str(error)})
        if result.weights is not None:
            self._write_version(number, frame_count, result.weights)
        seconds = round(time.perf_counter() - start_time, 1)
        return replace(result, entry=entry | result.entry | {"seconds": seconds})

    def _validate_candidates(self, start: Weights, trained: Weights, step_callback: StepCallback) -> UpdateResult:
        first, current = self._get_reference_scores(step_callback)
        for step_size in self.step_sizes:
            weights = interpolate_weights(start, trained, step_size)
            score = self._score_weights(weights, step_callback)
            regression = self.gate.find_regression(score, first, current)
            if regression is None:
                break
        entry: dict[str, Any] = {"step": step_size, "before": round(current.ap50, 2), "after": round(score.ap50, 2)}
        if regression:
            reason = f"{regression}. The previous weights are kept"
            return UpdateResult(entry | {"outcome": "refused", "reason": reason})
        self.current_weights = weights
        self._reference_scores = first, score
        reason = f"validation AP50 {current.ap50:.1f} to {score.ap50:.1f}, F1 {current.f1:.1f} to {score.f1:.1f}"
        return UpdateResult(entry | {"outcome": "taken", "reason": reason}, weights)

    def _get_reference_scores(self, step_callback: StepCallback) -> tuple[ValidationScore, ValidationScore]:
        if self._reference_scores is None:
            first = self._score_weights(self.trainer.first_weights, step_callback)
            is_first = self.current_weights is self.trainer.first_weights
            current = first if is_first else self._score_weights(self.current_weights, step_callback)
            self._reference_scores = first, current
        return self._reference_scores

    @torch.no_grad()
    def _score_weights(self, weights: Weights, step_callback: StepCallback) -> ValidationScore:
        detect = self.trainer.build_detector(weights)
        batch_size = self.trainer.model.batch_size
        detections: list[InstanceData] = []
        for offset in range(0, len(self.gate.samples), batch_size):
            step_callback()
            detections += detect(self.gate.samples[offset : offset + batch_size])
        return self.gate.compute_score(detections)

    def _write_version(self, number: int, frame_count: int, weights: Weights) -> None:
        first = self.trainer.model.stored
        run = first.info["run"]
        training = run["training"] | {"stream": {"version": number, "frames": frame_count}}
        version = replace(first, state=first.state | weights, info=first.info | {"run": run | {"training": training}})
        write_weights_only(self.directory.get_version_path(number), version)


def interpolate_weights(start: Weights, end: Weights, step_size: float) -> Weights:
    return {
        name: tensor.lerp(end[name].detach(), step_size) if tensor.is_floating_point() else tensor
        for name, tensor in start.items()
    }
