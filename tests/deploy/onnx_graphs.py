"""Tiny ONNX files with the interface of `fsdet export`, whose results can be computed by hand."""

import json

import pytest
from PIL import Image

from fsdet_ext.deploy.runtime.metadata import OnnxMetadata

onnx = pytest.importorskip("onnx")

CLASSES = ["dent", "scratch", "stain"]

# The bounding box of the pixels above 128, once per class, with the scores 0.2, 0.9 and 0.8.
_DETECTOR = """
    limit = Constant<value_float=128.0>()
    values = Cast<to=1>(batch)
    gray = ReduceMin<axes=[3], keepdims=0>(values)
    is_bright = Greater(gray, limit)
    mask = Cast<to=1>(is_bright)
    columns = ReduceMax<axes=[1], keepdims=0>(mask)
    rows = ReduceMax<axes=[2], keepdims=0>(mask)
    left = ArgMax<axis=1>(columns)
    top = ArgMax<axis=1>(rows)
    right = ArgMax<axis=1, select_last_index=1>(columns)
    bottom = ArgMax<axis=1, select_last_index=1>(rows)
    indices = Concat<axis=1>(left, top, right, bottom)
    corners = Cast<to=1>(indices)
    second_axis = Constant<value_ints=[1]>()
    box = Unsqueeze(corners, second_axis)
    offsets = Constant<value=float[3, 4] {0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 1, 1}>()
    all_boxes = Add(box, offsets)
    has_object = ReduceMax<axes=[1]>(rows)
    class_scores = Constant<value_floats=[0.2, 0.9, 0.8]>()
    all_scores = Mul(has_object, class_scores)
    shape = Shape(all_scores)
    class_indices = Constant<value_ints=[2, 0, 1]>()
    all_labels = Expand(class_indices, shape)
    candidate_boxes = SELECT(all_boxes)
    candidate_scores = SELECT(all_scores)
    candidate_labels = SELECT(all_labels)
    threshold = Constant<value_float=0.5>()
    keep = GreaterOrEqual(candidate_scores, threshold)
"""
_SINGLE_OUTPUTS = "".join(
    f"{name} = Compress<axis=0>(candidate_{name}, keep)\n" for name in ("boxes", "scores", "labels")
)
_BATCH_OUTPUTS = """
    zero = Constant<value_float=0.0>()
    boxes = Identity(candidate_boxes)
    scores = Where(keep, candidate_scores, zero)
    labels = Identity(candidate_labels)
"""
# The class is the brightest channel, and the score is its mean as a fraction of 255.
_CLASSIFIER = """
    values = Cast<to=1>(batch)
    means = ReduceMean<axes=[1, 2], keepdims=0>(values)
    white = Constant<value_float=255.0>()
    fractions = Div(means, white)
    all_labels = ArgMax<axis=1, keepdims=0>(fractions)
    all_scores = ReduceMax<axes=[1], keepdims=0>(fractions)
    candidate_label = SELECT(all_labels)
    score = SELECT(all_scores)
    threshold = Constant<value_float=0.5>()
    keep = GreaterOrEqual(score, threshold)
    unknown = Constant<value_int=-1>()
    label = Where(keep, candidate_label, unknown)
"""


def build_graph(task="detection", batch=None, **metadata):
    """`batch` is None, a size, or the name of a dynamic axis. The keywords are fields of `OnnxMetadata`."""
    if task == "detection":
        outputs = "boxes, scores, labels"
        body = _DETECTOR + (_BATCH_OUTPUTS if batch else _SINGLE_OUTPUTS)
    else:
        outputs = "label, score"
        body = _CLASSIFIER
    if batch:
        body = "batch = Identity(image)\n" + body.replace("SELECT", "Identity")
    else:
        body = "first_axis = Constant<value_ints=[0]>()\nbatch = Unsqueeze(image, first_axis)\n" + body
        for name in ("all_boxes", "all_scores", "all_labels"):
            body = body.replace(f"SELECT({name})", f"Squeeze({name}, first_axis)")
    dtype = "float" if metadata.get("intensity") else "uint8"
    shape = f"{batch}, height, width, 3" if batch else "height, width, 3"
    header = f'<ir_version: 10, opset_import: ["": 17]> test ({dtype}[{shape}] image) => ({outputs})'
    model = onnx.parser.parse_model(f"{header} {{ {body} }}")
    fields = {"task": task, "classes": CLASSES, "score_threshold": 0.5} | metadata
    onnx.helper.set_model_props(model, OnnxMetadata(**fields).to_properties())
    return model


def write_graph(path, task="detection", batch=None, **metadata):
    onnx.save(build_graph(task, batch, **metadata), path)
    return path


def write_version_1_graph(path, task="detection"):
    """Release 0.1.0 wrote three keys, and no candidate tensors."""
    model = build_graph(task)
    for node in model.graph.node:
        for names in (node.input, node.output):
            names[:] = [name.replace("candidate", "unfiltered") for name in names]
    metadata = {"task": task, "classes": CLASSES, "tile": 0}
    onnx.helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    onnx.save(model, path)
    return path


def draw_object(box=(10, 20, 40, 30), size=(96, 64)):
    image = Image.new("RGB", size)
    image.paste("white", box)
    return image
