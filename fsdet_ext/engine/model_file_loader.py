"""Lets mmengine load a model file as a checkpoint: in `init_detector`, `DetInferencer`, `get_model` and `load_from`."""

import re
from pathlib import Path
from typing import Any

import torch
from mmengine.runner import CheckpointLoader
from torch.serialization import MAP_LOCATION

from fsdet_ext.engine.model_file import read_model_file

_SCHEME = r"(?!.*://).*\.safetensors$"  # a local file
_METADATA_MARKER = b'"fsdet_ext"'
_HEADER_PREFIX_SIZE = 4096  # a safetensors header starts with its metadata


@CheckpointLoader.register_scheme(prefixes=_SCHEME)
def load_from_fsdet(filename: str, map_location: MAP_LOCATION = None) -> Any:
    """Return a model file in the layout of a checkpoint. Any other file goes to the loader that it would have had."""
    path = Path(filename).expanduser()
    if not _is_model_file(path):
        schemes = CheckpointLoader._schemes
        scheme = next(scheme for scheme in schemes if scheme != _SCHEME and re.match(scheme, filename))
        return schemes[scheme](filename, map_location)
    stored = read_model_file(path)
    device = map_location if isinstance(map_location, str | torch.device) else "cpu"
    dataset_meta: dict[str, object] = {"classes": stored.info["classes"], "intensity": stored.info.get("intensity")}
    if stored.info.get("task") == "detection":
        dataset_meta["palette"] = "random"  # mmdet's default, which it otherwise applies with a warning
    return {
        "state_dict": {name: tensor.to(device) for name, tensor in stored.state.items()},
        "meta": {"dataset_meta": dataset_meta},
    }


def _is_model_file(path: Path) -> bool:
    """The header is not parsed, so that `read_model_file` reports a truncated model file."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _METADATA_MARKER in file.read(_HEADER_PREFIX_SIZE)
