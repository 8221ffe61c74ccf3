"""Conversion between a detector's metadata and an mmdet config."""

from typing import Any

from mmdet.registry import MODELS
from mmdet.utils import get_test_pipeline_cfg
from mmengine.config import Config
from mmengine.registry import DefaultScope

from fsdet_ext.apis.detection.benchmark.stages import get_class_heads
from fsdet_ext.datasets.transforms.loading import remove_annotation_loader, restore_tuples
from fsdet_ext.structures.metadata import ModelMetadata

_LOADER_TYPES = ("LoadImage", "LoadImageFromFile")


def build_config(metadata: ModelMetadata) -> dict[str, Any]:
    """Return the settings that `init_detector` and `DetInferencer` read."""
    steps = restore_tuples([step for step in metadata["pipeline"] if step["type"] not in _LOADER_TYPES])
    if metadata.get("tile"):
        steps = [{"type": "PackTiles", "tile": metadata["tile"], "transforms": steps}]
    pipeline = [
        {"type": "LoadImageFromFile", "color_type": "unchanged"},  # mmdet requires this step, and replaces it
        {"type": "LoadImage", "intensity": metadata.get("intensity")},
        *steps,
    ]
    dataset = {"type": "BaseDetDataset", "metainfo": {"classes": metadata["classes"]}, "pipeline": pipeline}
    return {
        "custom_imports": {"imports": ["fsdet_ext.det"]},
        "default_scope": "mmdet",
        "model": metadata["model"],
        "test_dataloader": {"dataset": dataset},
        "visualizer": {"type": "DetLocalVisualizer", "name": "visualizer"},
    }


def apply_config(metadata: ModelMetadata, cfg: Config) -> ModelMetadata:
    """Return `metadata` with the model and the test pipeline of `cfg`. The class count comes from `metadata`."""
    with DefaultScope.overwrite_default_scope("mmdet"):
        model_class = MODELS.get(cfg.model.type) if isinstance(cfg.model.type, str) else cfg.model.type
    if hasattr(model_class, "complete_config"):
        model_class.complete_config(cfg)
    for head in get_class_heads(cfg.model):
        head["num_classes"] = len(metadata["classes"])
    steps = [step.to_dict() for step in get_test_pipeline_cfg(cfg) if step["type"] not in _LOADER_TYPES]
    steps = remove_annotation_loader(steps)
    configured: ModelMetadata = {**metadata, "model": cfg.model.to_dict()}
    if steps and steps[-1]["type"] == "PackTiles":
        tiling_step = steps.pop()
        configured["tile"] = tiling_step["tile"]
        steps += tiling_step["transforms"]
    configured["pipeline"] = [{"type": "LoadImage"}, *steps]
    return configured
