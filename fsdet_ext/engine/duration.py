"""Warns if a training schedule would take days on the default device."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from mmengine.config import Config

from fsdet_ext.engine.precision import get_default_device

log = logging.getLogger(__name__)

_SECONDS_PER_DAY = 86_400
_CUDA_WARMUP_STEPS = 8  # these load and tune kernels, and take many times as long as the rest


class DurationEstimator:
    """Times one step (a forward and backward pass) of a stage that has `step_count` steps left."""

    def __init__(self, cfg: Config, step_count: int) -> None:
        self.cfg = cfg
        self.step_count = step_count
        self.on_cuda = get_default_device().type == "cuda"
        self.steps_until_measurement = _CUDA_WARMUP_STEPS if self.on_cuda else 0

    @contextmanager
    def time_step(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self.steps_until_measurement == 0:
            if self.on_cuda:
                torch.cuda.synchronize()
            self._warn_if_long(time.perf_counter() - start)
        self.steps_until_measurement -= 1

    def _warn_if_long(self, step_seconds: float) -> None:
        days = step_seconds * self.step_count / _SECONDS_PER_DAY
        if days >= 1:
            log.warning(
                "This stage will take about %s days on this %s: %s steps of %.2f s. %s",
                f"{days:,.1f}",
                "GPU" if self.on_cuda else "CPU",
                f"{self.step_count:,}",
                step_seconds,
                self._suggest_alternatives(),
            )

    def _suggest_alternatives(self) -> str:
        if not self.cfg.get("few_shot"):
            return "Lower train_cfg.max_iters to shorten it."
        if self.on_cuda:
            return "tools/dist_train.sh trains on several GPUs."
        if self.cfg.default_scope == "mmpretrain":
            return "Use a GPU, or a CPU-sized config: configs/fewshot_cls/frozen.py, or configs/fewshot_cls/small/."
        name = "coco_1shot.py" if self.cfg.few_shot.get("dataset") == "coco" else "voc_split1_1shot.py"
        return f"Use a GPU, or a CPU-sized config: configs/fsod/frozen/{name} or configs/fsod/small/{name}."
