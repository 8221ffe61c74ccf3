"""Traces a model into an ONNX graph that takes an image of any size.

The graph is traced in stages and then joined. The network is a stage of its own, so that it alone changes precision and
processes a whole batch at once, while resizing and NMS stay in fp32 and run per image.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor, nn
from torch.export import Dim

from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.deploy.preprocessing import PortableAntialiasing, map_intensity

if TYPE_CHECKING:
    from onnx import ModelProto

OPSET = 18
_TRACED_IMAGE_SHAPE = 375, 500, 3
_MIN_TRACED_LENGTH = 2  # PyTorch would make a dimension of length 1 a constant


@dataclass(frozen=True)
class ExportSpec:
    """What to trace. `image` is RGB as uint8 (height, width, 3), and `sizes` are the integers from `compute_sizes`.

    Args:
        model: The module whose weights the functions use.
        preprocess: Maps (image, *sizes) to the network's input, (1, channels, rows, columns).
        run_network: Maps a batch of those inputs to features whose first axis is the batch.
        postprocess: Maps (image, the features of a batch of one, *sizes) to the results, one per output and then one
            per candidate tensor of `deploy.runtime.metadata.CANDIDATE_NAMES`.
        output_names: The graph's outputs.
        compute_sizes: Maps the image's (height, width) to an integer tensor, such as the shape after resizing.
        size_divisor: A divisor of the rows and columns of the network's input.
    """

    model: nn.Module
    preprocess: Callable[..., Tensor]
    run_network: Callable[[Tensor], Sequence[Tensor]]
    postprocess: Callable[..., tuple[Tensor, ...]]
    output_names: Sequence[str]
    compute_sizes: Callable[[Tensor], Tensor] | None = None
    size_divisor: int = 1


class Exporter[Model](Protocol):
    """The functions of `deploy.detector` and `deploy.classifier`."""

    def build_export_spec(self, predictor: Model) -> ExportSpec:
        """Do not use `predictor` afterward."""

    def compute_reference(self, predictor: Model, images: Sequence[Image.Image]) -> Any:
        """Return PyTorch's results, for `measure_agreement`."""

    def measure_agreement(self, reference: Any, outputs: Sequence[Sequence[NDArray[Any]]]) -> dict[str, float]:
        """Return figures of `deploy.agreement`, from each image's ONNX outputs."""


@dataclass(frozen=True)
class Stages:
    """The graphs of an export, in order. An input is the output of the same name of an earlier stage."""

    input: ModelProto  # from `image` to 8-bit levels and the sizes
    preprocess: ModelProto
    network: ModelProto
    postprocess: ModelProto


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Sequence[Tensor]], model: nn.Module | None = None) -> None:
        super().__init__()
        self.function = function
        self.model = model

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with PortableAntialiasing():
            return tuple(self.function(*inputs))


@torch.no_grad()
def trace_stages(
    spec: ExportSpec, result_names: Sequence[str], intensity: IntensityMapping | None, batch: bool
) -> Stages:
    """With `batch`, the input stage and the network have a dynamic batch axis. The others always take one image.

    PyTorch cannot trace sizes that come from a square root, so the input stage passes them on as tensor lengths.
    """

    def prepare_inputs(image: Tensor) -> tuple[Tensor, ...]:
        sizes = spec.compute_sizes(torch.tensor(list(image.shape[-3:-1]))).tolist() if spec.compute_sizes else []
        return map_intensity(image, intensity).byte() if intensity else image.clone(), *map(torch.zeros, sizes)

    def preprocess(levels: Tensor, *size_tensors: Tensor) -> tuple[Tensor]:
        return (spec.preprocess(levels, *(tensor.shape[0] for tensor in size_tensors)),)

    def postprocess(levels: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return spec.postprocess(levels, tensors[len(sizes) :], *(tensor.shape[0] for tensor in tensors[: len(sizes)]))

    image = torch.zeros(_TRACED_IMAGE_SHAPE, dtype=torch.float32 if intensity else torch.uint8)
    levels, *sizes = prepare_inputs(image)
    image_inputs = {"levels": levels} | {f"size{index}": size for index, size in enumerate(sizes)}
    (network_input,) = preprocess(levels, *sizes)
    features = {f"features{index}": tensor for index, tensor in enumerate(spec.run_network(network_input))}

    if batch:
        image = torch.stack([image] * _MIN_TRACED_LENGTH)
        network_input = torch.cat([network_input] * _MIN_TRACED_LENGTH)
    image_axes = dict.fromkeys(range(image.ndim - 1), Dim.DYNAMIC)
    input_stage = trace_function(prepare_inputs, {"image": image}, list(image_inputs), {"image": image_axes})
    preprocess_stage = trace_function(preprocess, image_inputs, ["network_input"])
    network_axes = _find_dynamic_axes(preprocess_stage)
    if batch:
        network_axes["network_input"][0] = Dim.DYNAMIC
    if spec.size_divisor > 1:
        network_axes["network_input"] |= {2: spec.size_divisor * Dim("rows"), 3: spec.size_divisor * Dim("columns")}
    network_stage = trace_function(
        spec.run_network, {"network_input": network_input}, list(features), network_axes, spec.model
    )
    feature_axes = _find_dynamic_axes(network_stage)
    features = {name: _create_example(tensor, feature_axes[name]) for name, tensor in features.items()}
    postprocess_stage = trace_function(postprocess, image_inputs | features, result_names, feature_axes, spec.model)
    return Stages(input_stage, preprocess_stage, network_stage, postprocess_stage)


def _find_dynamic_axes(stage: ModelProto) -> dict[str, dict[int, object]]:
    """Return each output's dynamic axes, other than the batch axis."""
    shapes = {output.name: output.type.tensor_type.shape.dim for output in stage.graph.output}
    return {
        name: {axis: Dim.DYNAMIC for axis in range(1, len(shape)) if not shape[axis].dim_value}
        for name, shape in shapes.items()
    }


def _create_example(tensor: Tensor, dynamic_axes: Collection[int]) -> Tensor:
    shape = [max(size, _MIN_TRACED_LENGTH) if axis in dynamic_axes else size for axis, size in enumerate(tensor.shape)]
    return tensor.new_zeros(shape)


def trace_function(
    function: Callable[..., Sequence[Tensor]],
    inputs: Mapping[str, Tensor],
    output_names: Sequence[str],
    dynamic_axes: Mapping[str, Mapping[int, object]] | None = None,
    model: nn.Module | None = None,
) -> ModelProto:
    """Trace `function`, which uses the weights of `model`. By default an input's first two axes are dynamic."""
    from onnxscript import optimizer, rewriter
    from onnxscript.rewriter.rules import common as rules

    for name in ("torch.onnx", "onnx_ir"):
        logging.getLogger(name).setLevel(logging.ERROR)
    dynamic_shapes = tuple(
        (dynamic_axes or {}).get(name, dict.fromkeys(range(min(2, tensor.ndim)), Dim.DYNAMIC))
        for name, tensor in inputs.items()
    )
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _FunctionModule(function, model).eval(),
            tuple(inputs.values()),
            dynamo=True,
            dynamic_shapes=(dynamic_shapes,),
            input_names=list(inputs),
            output_names=list(output_names),
            opset_version=OPSET,
            optimize=False,
            verbose=False,
        )
    assert program is not None
    # The default optimization with two rewrite rules. The others take a third of an export and gain no speed.
    optimizer.inline(program.model)
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    optimizer.optimize(program.model, num_iterations=0)
    rewriter.rewrite(program.model, [rules.remove_optional_bias_from_conv_rule])  # shared zeros prevent the next rule
    rewriter.rewrite(program.model, [rules.fuse_batchnorm_into_conv_rule])
    onnx_model = program.model_proto
    graph = onnx_model.graph
    for element in (graph, *graph.node, *graph.input, *graph.output, *graph.initializer):
        del element.metadata_props[:]  # stack traces, which contain local paths
    return onnx_model
