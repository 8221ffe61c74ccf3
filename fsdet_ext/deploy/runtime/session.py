"""An exported model's graph in onnxruntime. The file is untrusted input."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fsdet_ext.compat.onnx_runtime import onnxruntime
from fsdet_ext.deploy.runtime.metadata import CANDIDATE_NAMES, OnnxMetadata
from fsdet_ext.deploy.runtime.providers import choose_providers, format_device
from fsdet_ext.errors import FsdetError

_INPUT_NAME = "image"
_OUTPUT_NAMES = {"detection": ("boxes", "scores", "labels"), "classification": ("label", "score")}
_MAX_FILE_SIZE = 2**31  # in bytes; protobuf's limit
_MAX_FIXED_BATCH_SIZE = 1024
_MAX_MESSAGE_LENGTH = 300
_FATAL_LOG_LEVEL = 4  # an error is raised, and need not be printed as well

# Field numbers in onnx.proto. Importing the `onnx` package for them would add a fifth to the start-up time.
_MODEL_GRAPH_FIELD = 7
_GRAPH_OUTPUT_FIELD = 12
_VALUE_NAME_FIELD = 1
_NODE_OUTPUT_FIELD = 2
_LENGTH_DELIMITED = 2


class OnnxSession:
    """`has_candidates` is whether `run` returns the results before the graph's thresholds, and not after them."""

    def __init__(self, path: Path, device: str | None = None) -> None:
        self.path = path
        self._session = _create_session(path, device)
        self.device = format_device(self._session.get_providers()[0])
        try:
            self.metadata = OnnxMetadata.from_properties(self._session.get_modelmeta().custom_metadata_map, path)
            self._read_input()
            self._read_outputs()
        except UnicodeError as error:
            raise self.build_corruption_error("its names or metadata are not UTF-8") from error

    def _read_input(self) -> None:
        inputs = self._session.get_inputs()
        expected_type = "tensor(float)" if self.metadata.intensity else "tensor(uint8)"
        signature = [(item.name, item.type, len(item.shape)) for item in inputs]
        if signature not in ([(_INPUT_NAME, expected_type, rank)] for rank in (3, 4)):
            raise self.build_corruption_error(f"its input must be `{_INPUT_NAME}`, a {expected_type} of rank 3 or 4")
        *batch_shape, _, _, _ = inputs[0].shape
        self.is_batched = bool(batch_shape)
        self.fixed_batch_size = next((size for size in batch_shape if isinstance(size, int)), None)
        if self.fixed_batch_size is not None and not 1 <= self.fixed_batch_size <= _MAX_FIXED_BATCH_SIZE:
            raise self.build_corruption_error(f"its batch size must be from 1 to {_MAX_FIXED_BATCH_SIZE}")

    def _read_outputs(self) -> None:
        available_names = {item.name for item in self._session.get_outputs()}
        names = _OUTPUT_NAMES[self.metadata.task]
        if not available_names.issuperset(names):
            raise self.build_corruption_error(f"its outputs must include {', '.join(names)}")
        candidate_names = [CANDIDATE_NAMES.get(name, name) for name in names]
        self.has_candidates = available_names.issuperset(candidate_names)
        self._output_names = candidate_names if self.has_candidates else list(names)

    def build_corruption_error(self, cause: str) -> FsdetError:
        return FsdetError(f"{self.path} is corrupt: {cause}. Export the model again.")

    def run(self, images: Sequence[NDArray[Any]]) -> list[Sequence[NDArray[Any]]]:
        """Return the outputs for each of `images`, which have one shape. A detector's may include padding."""
        if not self.is_batched:
            return [self._run_graph(image) for image in images]
        batch_size = self.fixed_batch_size or len(images)
        results: list[Sequence[NDArray[Any]]] = []
        for start in range(0, len(images), batch_size):
            batch = images[start : start + batch_size]
            outputs = self._run_graph(np.stack([*batch, *[batch[-1]] * (batch_size - len(batch))]))
            if any(output.shape[:1] != (batch_size,) for output in outputs):
                raise self.build_corruption_error("its outputs must have the batch axis of its input")
            results += [[output[index] for output in outputs] for index in range(len(batch))]
        return results

    def _run_graph(self, inputs: NDArray[Any]) -> list[NDArray[Any]]:
        try:
            outputs = self._session.run(self._output_names, {_INPUT_NAME: inputs})
        except Exception as error:  # onnxruntime's errors have no common base class
            raise FsdetError(
                f"{self.path} fails on an input of shape {inputs.shape}: {_format_error(error)}"
            ) from error
        if not all(isinstance(output, np.ndarray) and output.dtype.kind in "uif" for output in outputs):
            raise self.build_corruption_error("its outputs must be numeric tensors")
        return outputs


def _create_session(path: Path, device: str | None) -> onnxruntime.InferenceSession:
    providers = choose_providers(device)
    if not path.is_file():
        raise FsdetError(f"The model {path} {'is not a file' if path.exists() else 'does not exist'}.")
    if not 0 < path.stat().st_size < _MAX_FILE_SIZE:
        raise FsdetError(f"{path} is not an ONNX model: it has {path.stat().st_size} bytes.")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_LOG_LEVEL
    options.intra_op_num_threads = _choose_thread_count()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle cores decode and draw
    content = _expose_candidates(path.read_bytes())
    # A graph can name other files as the source of its weights. They are looked up in this empty directory.
    with tempfile.TemporaryDirectory() as empty_directory:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", empty_directory)
        try:
            session = onnxruntime.InferenceSession(
                content,
                options,
                providers,
                enable_fallback=device is None and len(providers) > 1,
                read_config_from_model=False,
            )
        except Exception as error:  # onnxruntime's errors have no common base class
            raise FsdetError(
                f"onnxruntime cannot load {path} on {format_device(providers[0][0])}. "
                f"The file may be corrupt or truncated: {_format_error(error)}"
            ) from error
    if device is not None and session.get_providers()[0] != providers[0][0]:
        raise FsdetError(f"onnxruntime cannot initialize the device {device!r}. Check its driver and libraries.")
    return session


def _choose_thread_count() -> int:
    """Return 0 for onnxruntime's default, one thread per physical core, which ignores the process's CPU affinity."""
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdecimal():
        return int(requested)
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) != os.cpu_count():
        return len(os.sched_getaffinity(0))
    return 0


def _expose_candidates(content: bytes) -> bytes:
    """Return the serialized model with its candidate tensors as outputs. Concatenated protobuf messages merge."""
    outputs = [
        _encode_field(_MODEL_GRAPH_FIELD, _encode_field(_GRAPH_OUTPUT_FIELD, _encode_field(_VALUE_NAME_FIELD, name)))
        for name in map(str.encode, CANDIDATE_NAMES.values())
        if _encode_field(_NODE_OUTPUT_FIELD, name) in content
    ]
    return b"".join([content, *outputs])


def _encode_field(field_number: int, payload: bytes) -> bytes:
    """For a `field_number` below 16 and a `payload` below 128 bytes, whose varints are single bytes."""
    return bytes([field_number << 3 | _LENGTH_DELIMITED, len(payload)]) + payload


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split())[:_MAX_MESSAGE_LENGTH]
