"""onnxruntime's official builds upload usage events unless ORT_DISABLE_TELEMETRY is set before it initializes.

Import `onnxruntime` from here, so that running a model makes no network request and a missing package names the fix.
Remove when its telemetry is opt-in.
"""

import os

from fsdet_ext.errors import FsdetError

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

try:
    import onnxruntime
except ImportError as error:
    raise FsdetError(
        f"An ONNX model needs onnxruntime ({error}). Run `pip install onnxruntime`, or `onnxruntime-gpu` for CUDA."
    ) from error

__all__ = ["onnxruntime"]
