"""`fsdet_ext.load`. PyTorch is imported on the first call that needs it."""

from __future__ import annotations

import threading
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdet_ext.apis.tasks import get_config_task_name, get_task
from fsdet_ext.bundled import find_config
from fsdet_ext.compat.import_effects import preserve_random_and_environment
from fsdet_ext.compat.slow_imports import pause_garbage_collection
from fsdet_ext.errors import FsdetError

if TYPE_CHECKING:
    from mmengine.config import Config

    from fsdet_ext.apis.predictor import Predictor
    from fsdet_ext.apis.torch_predictor import TorchPredictor
    from fsdet_ext.engine.model_file import StoredModel

type PathArgument = str | PathLike[str]

_LOAD_LOCK = threading.RLock()  # concurrent first imports of mmdet deadlock
_DEFAULT_SCORE_THRESHOLD = 0.3  # mmdet's, for a checkpoint that stores none


def load(
    path: PathArgument,
    device: str | None = None,
    batch_size: int | None = None,
    config: PathArgument | None = None,
    precision: str = "auto",
) -> Predictor[Any]:
    """Open a model file or an exported `.onnx` model, offline and without running code from it.

    Args:
        device: "cpu", "cuda" or "cuda:INDEX". By default CUDA if it is available. For an ONNX model, also the name
            of any installed execution provider, such as "openvino".
        batch_size: Images or tiles per forward pass. The default depends on the device.
        config: A config that builds the model in place of the file's settings. It is run as code and may name any
            component. With it, `path` may also be a `.pth` checkpoint.
        precision: "fp32", "bf16", "fp16", or "auto" for the fastest type that the device has.
    """
    path = Path(path)
    if is_onnx_path(path):
        return _load_exported(path, device, batch_size, config, precision)
    with _LOAD_LOCK, preserve_random_and_environment(), pause_garbage_collection():
        from fsdet_ext.engine.model_file import read_model_file

        if config is None:
            return build_predictor(read_model_file(path), path, device, precision, batch_size)

        from fsdet_ext.engine.config import read_config

        cfg = read_config(find_config(str(config)))
        return build_predictor(_read_with_config(path, cfg), path, device, precision, batch_size, cfg)


def is_onnx_path(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _load_exported(
    path: Path, device: str | None, batch_size: int | None, config: PathArgument | None, precision: str
) -> Predictor[Any]:
    if config is not None:
        raise FsdetError(f"A config builds a PyTorch model, and {path} is an exported one. Omit the config.")
    with _LOAD_LOCK:
        from fsdet_ext.deploy.runtime.loading import load_onnx

    model = load_onnx(path, device, batch_size)
    if precision not in ("auto", model.precision):
        raise FsdetError(f"{path} runs in {model.precision}, not {precision}. `fsdet export --precision` sets that.")
    return model


def build_predictor(
    stored: StoredModel,
    source: Path,
    device: str | None = None,
    precision: str = "auto",
    batch_size: int | None = None,
    cfg: Config | None = None,
) -> TorchPredictor[Any]:
    predictor_class = get_task(str(stored.info.get("task"))).get_predictor_class()
    return predictor_class(stored, source, device, precision, batch_size, cfg)


def _read_with_config(path: Path, cfg: Config) -> StoredModel:
    from fsdet_ext.engine.model_file import read_model_file

    task_name = get_config_task_name(cfg)
    stored = _read_checkpoint(path, cfg) if path.suffix == ".pth" else read_model_file(path)
    if stored.info.get("task") != task_name:
        raise FsdetError(f"{path} is a model for {stored.info.get('task')}, and {cfg.filename} is for {task_name}.")
    try:
        return replace(stored, info=get_task(task_name).apply_config(stored.info, cfg))
    except (AttributeError, KeyError) as error:
        raise FsdetError(f"{cfg.filename} must define `model` and a pipeline in `test_dataloader`: {error}") from error


def _read_checkpoint(path: Path, cfg: Config) -> StoredModel:
    """Read a checkpoint of this package, or of mmengine's Runner."""
    from fsdet_ext.engine.checkpoints import is_stock_checkpoint, read_stock_checkpoint, read_stored_model
    from fsdet_ext.engine.model_file import StoredModel
    from fsdet_ext.structures.metadata import ModelMetadata

    if not is_stock_checkpoint(path):
        return read_stored_model(path)
    state, classes = read_stock_checkpoint(path)
    if not classes:
        raise FsdetError(f"{path} must hold the class names in `meta.dataset_meta.classes`.")
    metadata = ModelMetadata(
        task=get_config_task_name(cfg),
        classes=classes,
        model={},
        pipeline=[],
        score_threshold=cfg.get("score_threshold", _DEFAULT_SCORE_THRESHOLD),
        run={"training": {}},
    )
    return StoredModel(state, metadata)
