"""The record of a detector's protocol and training, which its model file stores and `metrics.json` repeats."""

from pathlib import Path
from typing import Any

from mmengine.config import Config

from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.engine.record import describe_training
from fsdet_ext.engine.stages import get_backbone_weights
from fsdet_ext.protocols import Experiment
from fsdet_ext.structures.annotations import count_boxes

BASE_CROPS = "box crops of the base classes"
_HELD_OUT = "held-out training images"


def strip_local_path(name: str) -> str:
    """Return the name of a set or a file without local directories, since records are distributed with models."""
    path = Path(name)
    return path.name if path.is_absolute() or ".." in path.parts else name


def get_test_set_name(experiment: Experiment) -> str:
    return strip_local_path(experiment.test_set) if experiment.holdout is None else _HELD_OUT


def get_validation_set_name(experiment: Experiment) -> str:
    return strip_local_path(experiment.val_set) if experiment.val_set else _HELD_OUT


def describe_base_protocol(experiment: Experiment) -> dict[str, Any]:
    return {
        "dataset": experiment.dataset,
        "split": experiment.split,
        "base_classes": list(experiment.base),
        "novel_classes": list(experiment.novel),
        "train_sets": [strip_local_path(name) for name in experiment.train_sets],
        "holdout": experiment.holdout,
    }


def describe_finetune_protocol(experiment: Experiment, shots: BoxList, is_published: bool) -> dict[str, Any]:
    return describe_base_protocol(experiment) | {
        "protocol": experiment.protocol,
        "shot": experiment.shot,
        "support_seed": experiment.support_seed,
        "shot_source": "published lists" if is_published else "seeded draw",
        "shot_counts": count_boxes(shots.images, shots.classes),
    }


def describe_bank(stage: Config) -> str | None:
    bank = next((hook["bank"] for hook in stage.custom_hooks if hook.get("bank")), None)
    if isinstance(bank, str):
        return f"class directories in {Path(bank).resolve().name}"
    return BASE_CROPS if bank else None


def describe_stage(stage: Config) -> dict[str, Any]:
    backbone_weights = strip_local_path(get_backbone_weights(stage.model) or "random")
    return describe_training(stage, backbone_weights=backbone_weights, bank=describe_bank(stage))


def describe_calibration(stage: Config) -> dict[str, Any] | None:
    settings = stage.model.get("calibration")
    return settings and {**settings, "weights": strip_local_path(settings.get("weights", "pretrained") or "random")}
