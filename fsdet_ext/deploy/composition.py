"""Joins the stages of an export into one graph. For a batch, the stages that take one image run in a `Loop`."""

from collections.abc import Collection, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, compose, helper, numpy_helper
from onnx.helper import make_node
from onnx.helper import make_tensor_value_info as declare_tensor

from fsdet_ext.deploy.onnx_export import OPSET, Stages

PADDING_LABEL = -1


def join_stages(stages: Stages, output_names: Collection[str], batch: bool) -> ModelProto:
    """Return the whole model. The results that are not in `output_names` remain as named internal tensors."""
    graphs = {
        name: compose.add_prefix_graph(stage.graph, f"{name}/", rename_inputs=False, rename_outputs=False)
        for name, stage in vars(stages).items()
    }
    if batch:
        feature_names = [output.name for output in graphs["network"].output]
        graphs["preprocess"] = _map_over_batch(graphs["preprocess"], "preprocess", [])
        graphs["postprocess"] = _map_over_batch(graphs["postprocess"], "postprocess", feature_names)
    (image,) = graphs["input"].input
    outputs = [output for output in graphs["postprocess"].output if output.name in output_names]
    _name_axes(image, ["batch"] * batch + ["height", "width"])
    for output in outputs:
        _name_axes(output, ["batch"] * batch + ["detections"])
    nodes = [node for graph in graphs.values() for node in graph.node]
    initializers = [initializer for graph in graphs.values() for initializer in graph.initializer]
    return helper.make_model(
        helper.make_graph(nodes, "fsdet_ext", [image], outputs, initializers),
        ir_version=stages.input.ir_version,
        opset_imports=[helper.make_opsetid("", OPSET)],
        producer_name="fsdet_ext",
    )


def _name_axes(value: ValueInfoProto, names: Sequence[str]) -> None:
    for axis, name in zip(value.type.tensor_type.shape.dim, names, strict=False):
        axis.dim_param = name


def _make_constant(name: str, value: object, dtype: np.dtype | type = np.int64) -> NodeProto:
    return make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value, dtype)))


def _map_over_batch(stage: GraphProto, name: str, feature_names: Collection[str]) -> GraphProto:
    """Return a graph that runs `stage` on each image of `levels`, and on its batch of one of each feature.

    The outputs keep their names. Scalars become a vector. The network's inputs, from the stage without features, become
    a batch. Lists of detections are padded to the longest and stacked.
    """
    scope = f"{name}_loop/"
    zero, axes, true, shape, count, index, indices, condition, next_condition = (
        scope + word for word in ("zero", "axes", "true", "shape", "count", "index", "indices", "condition", "next")
    )
    nodes = [
        _make_constant(zero, 0),
        _make_constant(true, True, np.bool_),
        make_node("Shape", ["levels"], [shape]),
        make_node("Gather", [shape, zero], [count]),
    ]
    body = helper.make_graph(
        [make_node("Identity", [condition], [next_condition]), _make_constant(axes, [0])],
        name,
        [declare_tensor(index, TensorProto.INT64, []), declare_tensor(condition, TensorProto.BOOL, [])],
        [declare_tensor(next_condition, TensorProto.BOOL, [])],
    )
    if feature_names:
        body.node.append(make_node("Unsqueeze", [index, axes], [indices]))
    selectors = {"levels": index} | dict.fromkeys(feature_names, indices)
    for value in stage.input:
        if value.name in selectors:
            body.node.append(make_node("Gather", [value.name, selectors[value.name]], [scope + value.name]))
        else:
            body.node.append(make_node("Identity", [value.name], [scope + value.name]))
    renamed = compose.add_prefix_graph(stage, scope, rename_nodes=False)
    body.node.extend(renamed.node)
    body.initializer.extend(renamed.initializer)

    loop_inputs = [count, true]
    outputs = []
    for output in stage.output:
        result = scope + output.name
        element_type = output.type.tensor_type.elem_type
        item_shape = [axis.dim_value or None for axis in output.type.tensor_type.shape.dim]
        if not item_shape:
            body.output.append(declare_tensor(result, element_type, []))
        elif not feature_names:
            del item_shape[0]
            body.node.append(make_node("Squeeze", [result, axes], [f"{result}/item"]))
            body.output.append(declare_tensor(f"{result}/item", element_type, item_shape))
        else:
            dtype = helper.tensor_dtype_to_np_dtype(element_type)
            item_shape[0] = None
            nodes += [  # not a constant, since OpenVINO reads an empty one as a scalar
                _make_constant(f"{result}/empty_shape", [0, 0, *item_shape[1:]]),
                _make_constant(f"{result}/zero", 0, dtype),
                make_node("Expand", [f"{result}/zero", f"{result}/empty_shape"], [f"{result}/empty"]),
            ]
            loop_inputs.append(f"{result}/empty")
            body.node.extend(_append_padded(result, axes, len(item_shape) + 1, dtype))
            body.input.append(declare_tensor(f"{result}/previous", element_type, [None, *item_shape]))
            body.output.append(declare_tensor(f"{result}/stacked", element_type, [None, *item_shape]))
        outputs.append(declare_tensor(output.name, element_type, [None, *item_shape]))
    nodes.append(make_node("Loop", loop_inputs, [output.name for output in outputs], name, body=body))
    return helper.make_graph(nodes, name, [], outputs)


def _append_padded(result: str, first_axis: str, rank: int, dtype: np.dtype) -> list[NodeProto]:
    """Return nodes that append the tensor `result` to `result/previous`, of this rank, as `result/stacked`."""
    previous, current, fill, length = (f"{result}/{name}" for name in ("previous", "current", "fill", "length"))
    nodes = [
        _make_constant(f"{result}/padded_end", np.arange(2 * rank) == rank + 1),  # in `pads`, the end of axis 1
        _make_constant(fill, PADDING_LABEL if dtype.kind == "i" else 0, dtype),
        make_node("Unsqueeze", [result, first_axis], [current]),
        *(make_node("Shape", [name], [f"{name}_length"], start=1, end=2) for name in (previous, current)),
        make_node("Max", [f"{previous}_length", f"{current}_length"], [length]),
    ]
    for name in (previous, current):
        nodes += [
            make_node("Sub", [length, f"{name}_length"], [f"{name}_padding"]),
            make_node("Mul", [f"{name}_padding", f"{result}/padded_end"], [f"{name}_pads"]),
            make_node("Pad", [name, f"{name}_pads", fill], [f"{name}_padded"]),
        ]
    return [*nodes, make_node("Concat", [f"{previous}_padded", f"{current}_padded"], [f"{result}/stacked"], axis=0)]
