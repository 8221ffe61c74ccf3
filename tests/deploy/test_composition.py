"""Joining, precision conversion and the check's figures, on small graphs that need no trace."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnx.parser import parse_model

from fsdet_ext.deploy import agreement, classifier, detector
from fsdet_ext.deploy.composition import join_stages
from fsdet_ext.deploy.onnx_export import Stages
from fsdet_ext.structures.annotations import Box, ImageRecord

HEADER = '<ir_version: 10, opset_import: ["" : 18]>'
DETECT = """(float[n] scores, int64[n] labels) <float zero = {0}, int64[1] flat = {-1}> {
    values = Reshape(features0, flat)
    is_positive = Greater(values, zero)
    indices = NonZero(is_positive)
    labels = Reshape(indices, flat)
    scores = Gather(values, labels)
}"""
CLASSIFY = "(float scores) { scores = ReduceMax<keepdims = 0>(features0) }"


def build_session(exporter, postprocess):
    """A batched model whose network negates each pixel's value minus 10."""
    graphs = (
        "(uint8[b, h, w, 1] image) => (uint8[b, h, w, 1] levels) { levels = Identity(image) }",
        """(uint8[h, w, 1] levels) => (float[1, h, w, 1] network_input) <int64[1] axes = {0}> {
            values = Cast<to = 1>(levels)
            network_input = Unsqueeze(values, axes)
        }""",
        """(float[b, h, w, 1] network_input) => (float[b, h, w, 1] features0) <float ten = {10}> {
            features0 = Sub(ten, network_input)
        }""",
        f"(uint8[h, w, 1] levels, float[1, h, w, 1] features0) => {postprocess}",
    )
    model = join_stages(
        Stages(*(parse_model(f"{HEADER} stage {graph}") for graph in graphs)), ["scores", "labels"], True
    )
    onnx.checker.check_model(model)
    return exporter.InferenceSession(model.SerializeToString())


def test_batched_detections_are_padded_to_the_longest(exporter):
    session = build_session(exporter, DETECT)
    images = np.array([[10, 7, 10], [10, 10, 10], [9, 8, 4], [10, 10, 5]], np.uint8).reshape(4, 1, 3, 1)
    scores, labels = session.run(None, {"image": images})
    assert scores.tolist() == [[3, 0, 0], [0, 0, 0], [1, 2, 6], [5, 0, 0]]
    assert labels.tolist() == [[1, -1, -1], [-1, -1, -1], [0, 1, 2], [2, -1, -1]]
    assert [output.shape for output in session.run(None, {"image": images[1:2]})] == [(1, 0), (1, 0)]


def test_batched_scalars_become_a_vector(exporter):
    images = np.array([[10, 7], [9, 4]], np.uint8).reshape(2, 1, 2, 1)
    assert build_session(exporter, CLASSIFY).run(None, {"image": images})[0].tolist() == [3, 6]


@pytest.mark.parametrize(
    ("precision", "weight_type", "tolerance"), [("fp16", np.float16, 0.002), ("int8", np.int8, 0.05)]
)
def test_reduced_precision_approximates_the_network(exporter, precision, weight_type, tolerance):
    from fsdet_ext.deploy.precision import convert_to_fp16, quantize_to_int8

    network = parse_model(f"""{HEADER} network (float[1, 8, h, w] x) => (float[1, 8, h, w] y) {{
        [first] a = Conv(x, first)
        [middle] b = Conv(a, middle)
        [relu] c = Relu(b)
        [last] y = Conv(c, last)
    }}""")
    rng = np.random.default_rng(0)
    for name in ("first", "middle", "last"):
        network.graph.initializer.append(numpy_helper.from_array(rng.standard_normal((8, 8, 1, 1), np.float32), name))
    inputs = {"x": rng.standard_normal((1, 8, 9, 7), np.float32)}
    (expected,) = exporter.InferenceSession(network.SerializeToString()).run(None, inputs)
    converted = convert_to_fp16(network) if precision == "fp16" else quantize_to_int8(network, [inputs])
    onnx.checker.check_model(converted)
    (actual,) = exporter.InferenceSession(converted.SerializeToString()).run(None, inputs)
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max())
    weights = {item.name: numpy_helper.to_array(item) for item in converted.graph.initializer if len(item.dims) == 4}
    reduced = [name.split("_")[0] for name, array in weights.items() if array.dtype == weight_type]
    assert sorted(reduced) == (["first", "last", "middle"] if precision == "fp16" else ["middle"])


def measure_detections(*rows):
    """PyTorch has two detections, and a third whose score is at the threshold."""
    boxes = Box("a", (0, 0, 100, 100)), Box("b", (200, 0, 300, 100)), Box("a", (400, 0, 500, 100), difficult=True)
    reference = detector.Reference([ImageRecord("", 700, 100, boxes)], ["a", "b"], np.array([0.9, 0.8]))
    table = np.array(rows, float).reshape(-1, 6)
    return detector.measure_agreement(reference, [(table[:, :4], table[:, 4], table[:, 5].astype(int))])


FIRST = 0, 0, 100, 100, 0.9, 0
SECOND = 200, 0, 300, 100, 0.8, 1


@pytest.mark.parametrize(
    ("rows", "expected", "accepted_precisions"),
    [
        ([FIRST, SECOND, (0, 0, 0, 0, 0, -1)], [100, 100, 100, 0], ["fp32", "int8"]),
        ([FIRST, SECOND, (400, 0, 500, 100, 0.3, 0)], [100, 100, 100, 0], ["fp32", "int8"]),
        ([FIRST, (200, 0, 300, 82, 0.7, 1)], [85, 100, 100, 0.05], ["int8"]),
        ([FIRST, SECOND, (600, 0, 700, 100, 0.3, 0)], [100, 100, 80, 0], []),
        ([FIRST, (*SECOND[:5], 0)], [50, 50, 50, 0], []),
        ([FIRST, (*SECOND[:4], 0.4, 1)], [100, 100, 100, 0.2], []),
        ([], [0, 0, 0, 0], []),
    ],
)
def test_detection_figures_and_their_limits(rows, expected, accepted_precisions):
    figures = measure_detections(*rows)
    assert list(figures.values()) == pytest.approx(expected)
    assert [
        name for name in ("fp32", "int8") if not agreement.find_violated_limits(figures, name)
    ] == accepted_precisions


def test_a_classifier_score_of_nan_violates_the_limit():
    figures = classifier.measure_agreement([(0, 0.9), (-1, 0.1)], [(0, np.nan), (1, 0.1)])
    assert figures[agreement.SAME_LABEL] == 50
    assert set(agreement.find_violated_limits(figures, "fp16")) == {agreement.SAME_LABEL, agreement.SCORE_ERROR}
