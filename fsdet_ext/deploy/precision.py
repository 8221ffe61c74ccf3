"""Converts the network stage of an export to fp16, or to int8 by static quantization."""

import logging
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import onnx
import onnx_ir
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto

import fsdet_ext.compat.onnx_runtime  # noqa: F401 (must precede onnxruntime)
from fsdet_ext.errors import FsdetError

_MAX_FIRST_FP32_CONVOLUTIONS = 7
_FP32_OPERATORS = ["ReduceL2"]  # a sum of squares can overflow in fp16
_MATRIX_OPERATORS = "MatMul", "Gemm"
_CONNECTING_OPERATORS = "Add", "Clip", "Concat", "MaxPool", "Relu", "Resize"


def convert_to_fp16(network: ModelProto) -> ModelProto:
    """The inputs and outputs stay in fp32."""
    from onnxruntime.transformers import float16

    blocked_operators = [*float16.DEFAULT_OP_BLOCK_LIST, *_FP32_OPERATORS]
    converted = float16.convert_float_to_float16(network, keep_io_types=True, op_block_list=blocked_operators)
    model = onnx_ir.from_proto(converted)
    model.graph.sort()  # the converter appends its casts
    return onnx_ir.to_proto(model)


class _CalibrationReader:
    def __init__(self, inputs: Iterable[dict[str, NDArray[Any]]]) -> None:
        self._inputs = iter(inputs)

    def get_next(self) -> dict[str, NDArray[Any]] | None:
        return next(self._inputs, None)


def quantize_to_int8(network: ModelProto, calibration_inputs: Iterable[dict[str, NDArray[Any]]]) -> ModelProto:
    """Return a QDQ graph with a weight scale per output channel, and the activation ranges of the inputs.

    The weights have 7 bits: without VNNI, x86 adds two products in 16 bits, which 8-bit weights would saturate.
    """
    from onnxruntime import quantization

    quantization.quant_utils.add_pre_process_metadata(network)  # the trace has folded its constants and batch norms
    with TemporaryDirectory() as directory, _keep_root_logger():
        path = Path(directory, "network.onnx")
        onnx.save(network, path)
        quantization.quantize_static(
            path,
            path,
            _CalibrationReader(calibration_inputs),
            op_types_to_quantize=["Conv", *_MATRIX_OPERATORS, *_CONNECTING_OPERATORS],
            nodes_to_quantize=_select_nodes(network.graph),
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            extra_options={"OpTypesToExcludeOutputQuantization": _MATRIX_OPERATORS},
        )
        return onnx.load(path)


@contextmanager
def _keep_root_logger() -> Iterator[None]:
    """The quantizer calls `logging.info`, which would install a handler on a root logger that has none."""
    handler = logging.NullHandler()
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)


def _select_nodes(graph: GraphProto) -> list[str]:
    """Return the names of the layers with weights, and of the operators that connect convolutions.

    The first convolutions and those that compute an output stay in fp32. In MobileNetV4, the first seven would cause
    over four fifths of the squared error.
    """
    weight_names = {initializer.name for initializer in graph.initializer}
    convolutions = [node for node in graph.node if node.op_type == "Conv"]
    first_convolutions = convolutions[: min(_MAX_FIRST_FP32_CONVOLUTIONS, math.ceil(len(convolutions) / 4))]
    fp32_tensors = {node.output[0] for node in first_convolutions} | {value.name for value in graph.output}
    quantized_tensors: set[str] = set()
    selected = []
    for node in graph.node:
        if node.op_type in _MATRIX_OPERATORS and node.input[1] in weight_names:
            selected.append(node.name)
            continue
        data_inputs = node.input if node.op_type in ("Add", "Concat") else node.input[:1]
        is_connecting = node.op_type in _CONNECTING_OPERATORS and quantized_tensors.issuperset(data_inputs)
        if (node.op_type == "Conv" or is_connecting) and fp32_tensors.isdisjoint(node.output):
            selected.append(node.name)
            quantized_tensors.update(node.output)
    if not selected:
        raise FsdetError("The network has no layer that int8 applies to. Export it in fp32 or fp16.")
    return selected
