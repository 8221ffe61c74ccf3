"""YOLO26n with random weights, for timing only. `ultralytics` is under the AGPL, so it is an optional import."""

import os
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from fsdet_ext.compat.onnx_runtime import onnxruntime
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import atomic_write

DEFAULT_SHAPE = 640, 640


def load_peer(directory: Path, class_count: int, shape: tuple[int, int], thread_count: int) -> Callable[[], object]:
    """Return a function that runs the network once, on noise of this (height, width). `directory` caches its file."""
    path = directory / f"yolo26n_{class_count}_classes.onnx"
    if not path.exists():
        _export_peer(path, class_count)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # as in our runtime
    for name, length in zip(("height", "width"), shape, strict=True):
        options.add_free_dimension_override_by_name(name, length)  # so that it is optimized as a static graph
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return partial(session.run, None, {"images": np.random.default_rng(0).random((1, 3, *shape), np.float32)})


@torch.no_grad()
def _export_peer(path: Path, class_count: int) -> None:
    """Write the fused network with its NMS-free head, whose output is the 300 best boxes."""
    if not find_spec("ultralytics"):
        raise FsdetError(f"{path} does not exist, and building it needs `ultralytics`. See docs/speed.md.")
    with TemporaryDirectory() as settings_directory:
        os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0", YOLO_CONFIG_DIR=settings_directory)
        thread_count = torch.get_num_threads()
        from ultralytics.nn.tasks import DetectionModel

        torch.set_num_threads(thread_count)
        model = DetectionModel("yolo26n.yaml", nc=class_count, verbose=False)
    images = torch.rand(2, 3, 128, 128)
    torch.optim.swa_utils.update_bn(
        [images], model
    )  # or the activations would decay to denormal numbers, which are slow
    model.end2end = True
    model = model.eval().fuse(verbose=False)
    head = model.model[-1]
    head.export = head.dynamic = True
    head.format = "onnx"
    with atomic_write(path) as partial_path:
        torch.onnx.export(
            model,
            (images[:1],),
            partial_path,
            input_names=["images"],
            dynamic_axes={"images": {2: "height", 3: "width"}},
            opset_version=18,
            dynamo=False,  # as `ultralytics` exports it
        )
