"""`metrics.json`, and the training and environment records in it."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import mmcv
import torch
from mmengine import dist
from mmengine.config import Config

from fsdet_ext.engine.model_file import StoredModel, digest_tensors
from fsdet_ext.engine.precision import get_default_device
from fsdet_ext.files import write_json
from fsdet_ext.outputs.legacy import METRICS_FORMAT, METRICS_NAME
from fsdet_ext.structures.metadata import METRICS_VERSION
from fsdet_ext.version import __version__

FILE_NAME = METRICS_NAME
_PACKAGES = ("torch", "torchvision", "mmengine", "mmdet", "mmpretrain", "timm")


def write_metrics(path: Path, content: dict[str, Any], model: StoredModel, precision: str) -> dict[str, Any]:
    metrics = build_metrics(content, model, precision)
    write_json(path, metrics)
    return metrics


def build_metrics(content: dict[str, Any], model: StoredModel, precision: str) -> dict[str, Any]:
    return {
        "format": METRICS_FORMAT,
        "format_version": METRICS_VERSION,
        **content,
        "training": model.info["run"]["training"],
        "weights_sha256": digest_tensors(model.state),
        "environment": describe_environment(precision),
    }


def describe_training(stage: Config, **details: object) -> dict[str, Any]:
    return {
        "config": Path(stage.filename).name,
        "seed": stage.randomness.seed,
        "iterations": stage.train_cfg.max_iters,
        "effective_batch": stage.train_cfg.effective_batch,
        **details,
        "environment": describe_environment(stage.precision),
    }


def describe_environment(precision: str) -> dict[str, Any]:
    device = get_default_device()
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"{platform.machine()} CPU",
        "threads": torch.get_num_threads(),
        "processes": dist.get_world_size(),
        "precision": precision,
        "versions": {
            "fsdet_ext": __version__,
            "python": platform.python_version(),
            "mmcv": mmcv.__version__,
            **{name: version(name) for name in _PACKAGES},
        },
    }
