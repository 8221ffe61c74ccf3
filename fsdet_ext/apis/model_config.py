"""`NAME.config.py`, with which mmdet's and mmpretrain's inference APIs run `NAME.safetensors`."""

from pathlib import Path
from pprint import pformat

from fsdet_ext.apis.tasks import get_task
from fsdet_ext.outputs.configs import write_generated_config
from fsdet_ext.structures.metadata import ModelMetadata


def get_config_path(model_path: Path) -> Path:
    return model_path.with_suffix(".config.py")


def format_model_config(metadata: ModelMetadata) -> str:
    """Return a config for inference only. The config of `fit` can also repeat the training."""
    settings = get_task(metadata["task"]).build_config(metadata)
    return "".join(f"{key} = {pformat(value, width=100, sort_dicts=False)}\n" for key, value in settings.items())


def write_model_config(model_path: Path, metadata: ModelMetadata) -> None:
    write_generated_config(get_config_path(model_path), format_model_config(metadata))
