"""A training loop that counts weight updates at a fixed effective batch size."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import torch
from mmengine.dist import get_dist_info
from mmengine.hooks import EMAHook
from mmengine.registry import DATASETS, LOOPS
from mmengine.runner import BaseLoop, Runner

from fsdet_ext.datasets.samplers import SeededDataset, derive_seed, seed_host_generators, split_batch
from fsdet_ext.engine.checkpoints import swap_ema_weights
from fsdet_ext.engine.duration import DurationEstimator
from fsdet_ext.engine.precision import get_default_device
from fsdet_ext.errors import FsdetError


@LOOPS.register_module()
class UpdateLoop(BaseLoop):
    """One iteration is one update on `effective_batch` samples, so a schedule is independent of the device count.

    The dataloader's `batch_size` is the maximum per device and step; gradients are accumulated over the steps. Every
    sample and step is seeded by its index in the run, so resuming needs no stored random state and replays no batch.

    Args:
        val_begin: The first iteration at which validation can run.
        val_interval: The number of iterations between validations. The last iteration is validated too.
        dynamic_intervals: (iteration, interval) pairs. Each replaces `val_interval` from that iteration on.
    """

    def __init__(
        self,
        runner: Runner,
        dataloader: dict[str, Any],
        max_iters: int,
        effective_batch: int,
        val_begin: int = 1,
        val_interval: int = 1000,
        dynamic_intervals: Sequence[tuple[int, int]] | None = None,
    ) -> None:
        self.val_begin = val_begin
        self.val_intervals = {0: val_interval, **dict(dynamic_intervals or ())}
        if min(self.val_intervals.values()) < 1:
            raise FsdetError("train_cfg.val_interval and the intervals in dynamic_intervals must be 1 or more.")
        self.rank, world_size = get_dist_info()
        batch_size, self.accumulation_steps = split_batch(effective_batch, world_size, dataloader["batch_size"])
        dataset = _build_dataset(dataloader["dataset"])
        if hasattr(dataset, "metainfo"):
            runner.visualizer.dataset_meta = dataset.metainfo
        sampler = dict(type="UpdateSampler", effective_batch=effective_batch, updates=max_iters, seed=runner.seed)
        dataloader = {**dataloader, "dataset": SeededDataset(dataset), "batch_size": batch_size, "sampler": sampler}
        if dataloader.get("pin_memory") is None:
            dataloader["pin_memory"] = get_default_device().type == "cuda"
        super().__init__(runner, dataloader)

        # The Runner and its hooks use these names.
        self.iter = 0
        self.max_iters = max_iters
        self.epoch = 0
        self.max_epochs = 1
        self.stop_training = False

    def is_validation_due(self, iteration: int) -> bool:
        """Return whether validation follows the update that completes `iteration` iterations."""
        if self.runner.val_loop is None:
            return False
        interval = self.val_intervals[max(start for start in self.val_intervals if start <= iteration)]
        return iteration == self.max_iters or (iteration >= self.val_begin and iteration % interval == 0)

    def run(self) -> torch.nn.Module:
        runner = self.runner
        runner.optim_wrapper.defer_updates(self.accumulation_steps)
        runner.call_hook("before_train")
        runner.call_hook("before_train_epoch")
        _rebuild_ema_models(runner)
        self.dataloader.sampler.start = self.iter
        batches = iter(self.dataloader)
        runner.model.train()
        estimator = DurationEstimator(runner.cfg, (self.max_iters - self.iter) * self.accumulation_steps)
        while self.iter < self.max_iters and not self.stop_training:
            self._run_update(batches, estimator)
            self.iter += 1
            if self.is_validation_due(self.iter):
                runner.val_loop.run()
                runner.model.train()
        swap_ema_weights(runner)  # the averaged weights are the result
        runner.call_hook("after_train_epoch")
        runner.call_hook("after_train")
        return runner.model

    def _run_update(self, batch_iterator: Iterator[object], estimator: DurationEstimator) -> None:
        runner = self.runner
        batches = list(islice(batch_iterator, self.accumulation_steps))
        runner.call_hook("before_train_iter", batch_idx=self.iter, data_batch=batches[0])
        logs = []
        try:
            for step_index, batch in enumerate(batches, self.rank * self.accumulation_steps):
                seed = derive_seed(runner.seed, self.iter, step_index)
                seed_host_generators(seed)
                torch.manual_seed(seed)  # also the devices' generators
                with estimator.time_step():
                    step_log = runner.model.train_step(batch, optim_wrapper=runner.optim_wrapper)
                logs.append({name: torch.as_tensor(value).detach() for name, value in step_log.items()})
            mean_log = {name: sum(log.get(name, 0) for log in logs) / len(logs) for name in logs[0]}
            outputs = runner.optim_wrapper.finish_update(mean_log)
        except FloatingPointError as error:
            raise FsdetError(
                f"Stopped at iteration {self.iter + 1}: {error}. That update was not applied, and earlier "
                "checkpoints are intact. Lower the learning rate, or try precision='fp32'."
            ) from error
        runner.call_hook("after_train_iter", batch_idx=self.iter, data_batch=batches[-1], outputs=outputs)


def _rebuild_ema_models(runner: Runner) -> None:
    """EMAHook copies the model before it is initialized, and before hooks resize its buffers. Copy it again."""
    for hook in runner.hooks:
        if isinstance(hook, EMAHook):
            resumed_state = hook.ema_model.state_dict()
            hook.before_run(runner)
            if runner.iter:
                hook.ema_model.load_state_dict(resumed_state)


def _build_dataset(dataset: Any) -> Any:
    if isinstance(dataset, dict):
        dataset = DATASETS.build(dataset)
    if hasattr(dataset, "full_init"):
        dataset.full_init()
    return dataset
