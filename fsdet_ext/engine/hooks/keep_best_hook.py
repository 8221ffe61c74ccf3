"""Selecting a classifier's weights by its accuracy on episodes of the validation classes."""

from typing import Any

import numpy as np
from mmengine import dist
from mmengine.config import ConfigDict
from mmengine.runner import Runner
from mmpretrain.registry import HOOKS

from fsdet_ext.datasets.episodes import EpisodeSampler
from fsdet_ext.engine.checkpoints import swap_ema_weights, unwrap_model
from fsdet_ext.engine.hooks.best_weights_hook import BestWeightsHook
from fsdet_ext.engine.stage_context import StageContext
from fsdet_ext.errors import FsdetError
from fsdet_ext.evaluation.episodes import embed_dataset, run_episodes


@HOOKS.register_module()
class KeepBestHook(BestWeightsHook):
    """Validates every `interval` iterations and at the end, and ends the stage with the best weights.

    Args:
        episodes: The number of validation episodes.
        dataloader: The dataloader config of the validation classes. `configure` sets it.
        episode: The `way`, `shot` and `queries` of an episode. `configure` sets it.
    """

    priority = "BELOW_NORMAL"  # after an EMAHook's update, and before the checkpoint

    def __init__(
        self,
        interval: int,
        episodes: int = 300,
        dataloader: dict[str, Any] | None = None,
        episode: dict[str, Any] | None = None,
    ) -> None:
        if dataloader is None or episode is None:
            raise FsdetError("KeepBestHook needs the validation classes of a few-shot classification config.")
        self.interval = interval
        self.episode_count = episodes
        self.dataloader_cfg = dataloader
        self.episode_cfg = episode

    @classmethod
    def configure(cls, hook_cfg: ConfigDict, stage: StageContext) -> ConfigDict | None:
        if not stage.is_training or stage.validation_dataloader is None:
            return None
        hook_cfg.update(dataloader=stage.validation_dataloader, episode=stage.validation_episode)
        return hook_cfg

    def before_train(self, runner: Runner) -> None:
        self.dataloader = runner.build_dataloader(self.dataloader_cfg)
        sampler = EpisodeSampler(self.dataloader.dataset.class_sizes, **self.episode_cfg, role="validation")
        self.episodes = sampler.draw(self.episode_count, seed=0)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        if not (self.every_n_train_iters(runner, self.interval) or self.is_last_train_iter(runner)):
            return
        iteration = runner.iter + 1
        accuracy = self._compute_accuracy(runner)
        runner.logger.info(f"Validation accuracy at iteration {iteration}: {accuracy:.2f}")
        runner.visualizer.add_scalar("val/accuracy", accuracy, step=iteration)
        if self.best is None or accuracy > self.best["score"]:
            self.record_best_weights(runner, accuracy, iteration)

    def _compute_accuracy(self, runner: Runner) -> float:
        model = unwrap_model(runner).eval()
        for buffer in model.buffers():  # batch norm statistics differ between ranks
            dist.broadcast(buffer)
        swap_ema_weights(runner)
        predictions = run_episodes(model.head, embed_dataset(model, self.dataloader), self.episodes)
        swap_ema_weights(runner)
        model.train()
        labels = np.arange(predictions.shape[1])[:, None]  # predictions: (episodes, way, queries)
        return 100 * float((predictions == labels).mean())
