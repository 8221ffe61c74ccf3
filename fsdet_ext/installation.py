"""Tells the full installation from the one without PyTorch, which runs only ONNX models (docs/install.md)."""

from importlib.util import find_spec

from fsdet_ext.errors import FsdetError

_TRAINING_PACKAGES = "torch", "mmengine"


def find_missing_training_packages() -> list[str]:
    return [name for name in _TRAINING_PACKAGES if find_spec(name) is None]


def require_training_packages() -> None:
    if missing_packages := find_missing_training_packages():
        raise FsdetError(
            f"This operation needs PyTorch and MMDetection, and {missing_packages[0]} is not installed. Without them, "
            "only exported .onnx models run. To install them, run `pip install fsdet-ext`, or `pip install .` in its "
            "checkout, without --no-deps."
        )
