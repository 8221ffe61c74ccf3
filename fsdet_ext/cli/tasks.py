"""Selects a few-shot config's task. Each task is imported on demand, since it loads mmdet or mmpretrain."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fsdet_ext.apis.tasks import get_config_task_name

if TYPE_CHECKING:
    from mmengine.config import Config

    from fsdet_ext.engine.task import BenchmarkTask


def get_benchmark_task(cfg: Config) -> BenchmarkTask[Any]:
    """Return the task of `cfg`, with its components registered."""
    if get_config_task_name(cfg) == "classification":
        from fsdet_ext.apis.classification.benchmark.task import ClassificationTask

        return ClassificationTask()
    if "reviewer" in cfg:
        from fsdet_ext.continual.benchmark.task import ContinualTask

        return ContinualTask()

    from fsdet_ext.apis.detection.benchmark.task import DetectionTask

    return DetectionTask()
