"""Opening a model in a command, which, unlike a library, may freeze the garbage collector and skip imports."""

from __future__ import annotations

import argparse
import gc
import sys
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdet_ext.apis.loading import build_predictor, is_onnx_path, load
from fsdet_ext.cli.device_options import add_device_arguments
from fsdet_ext.compat.slow_imports import pause_garbage_collection, skip_tracking_imports
from fsdet_ext.errors import FsdetError

if TYPE_CHECKING:
    from fsdet_ext.apis.predictor import Predictor
    from fsdet_ext.engine.model_file import StoredModel


def add_model_arguments(parser: argparse.ArgumentParser, name: str = "model") -> None:
    """Add the arguments that `load_model` reads."""
    parser.add_argument(
        name, type=Path, help="a model.safetensors or model.onnx; with --config, also a .pth checkpoint"
    )
    parser.add_argument("--config", help="build the model from this config, which may name your own components")
    add_device_arguments(parser)
    parser.add_argument(
        "--precision",
        choices=("auto", "fp32", "bf16", "fp16"),
        default="auto",
        help="auto, the default, is the fastest type that the device has",
    )


def load_model(args: argparse.Namespace) -> Predictor[Any]:
    if args.config or is_onnx_path(args.model):
        return load(args.model, args.device, args.batch_size, args.config, args.precision)
    with pause_garbage_collection():
        return build_predictor(read_model(args.model), args.model, args.device, args.precision, args.batch_size)


def read_model(path: Path) -> StoredModel:
    if is_onnx_path(path):
        raise FsdetError(f"{path} is an exported model. This command needs the .safetensors file that it came from.")
    with pause_garbage_collection():
        from fsdet_ext.engine.model_file import read_model_file

        stored = read_model_file(path)
        if stored.info.get("task") == "detection" and "mmdet.models" not in sys.modules:
            with skip_tracking_imports():
                import_module("mmdet.models")
            gc.freeze()  # otherwise the next collection would traverse every imported object
    return stored
