"""Exported models in onnxruntime. test_export.py compares real exports with PyTorch."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

pytest.importorskip("onnxruntime")

import fsdet_ext
from fsdet_ext import FsdetError
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.deploy.runtime import providers
from fsdet_ext.deploy.runtime.metadata import OnnxMetadata
from tests.deploy.onnx_graphs import CLASSES, build_graph, draw_object, onnx, write_graph, write_version_1_graph

BOX = [10, 20, 40, 30]
DENT = {"label": "dent", "score": 0.9, "box": BOX}
SCRATCH = {"label": "scratch", "score": 0.8, "box": BOX}
STAIN = {"label": "stain", "score": 0.2, "box": BOX}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("batch", [None, "batch", 2])
def test_thresholds_apply_to_the_candidates(path, batch):
    model = fsdet_ext.load(write_graph(path, batch=batch), batch_size=3)
    blank = Image.new("RGB", (96, 64))
    assert model.predict([draw_object(), blank, draw_object(), blank.resize((5, 7))]) == [[DENT, SCRATCH], []] * 2
    assert model.predict(draw_object(), score_threshold=0) == [DENT, SCRATCH, STAIN]
    assert model.predict(draw_object(), score_threshold=0.85) == [DENT]
    assert model.predict(blank, score_threshold=0) == []


@pytest.mark.parametrize(("batch", "expected_shapes"), [("batch", [3, 1]), (2, [2, 2, 2]), (None, [64] * 4)])
def test_a_graph_with_a_batch_axis_gets_batches(path, monkeypatch, batch, expected_shapes):
    model = fsdet_ext.load(write_graph(path, batch=batch), batch_size=3)
    run_graph = model.session._run_graph
    lengths = []
    monkeypatch.setattr(model.session, "_run_graph", lambda inputs: lengths.append(len(inputs)) or run_graph(inputs))
    model.predict([draw_object()] * 4)
    assert lengths == expected_shapes


@pytest.mark.parametrize(
    ("metadata", "expected"),
    [
        ({"class_thresholds": [0.95, 0.5, 0.1]}, [SCRATCH, STAIN]),
        ({"overlapping_classes": []}, [DENT]),
        ({"overlapping_classes": [["dent", "scratch"]]}, [DENT, SCRATCH]),
        ({"overlapping_classes": [], "class_groups": [1, 2]}, [DENT, SCRATCH]),
    ],
)
def test_class_thresholds_and_exclusion(path, metadata, expected):
    assert fsdet_ext.load(write_graph(path, **metadata)).predict(draw_object()) == expected


@pytest.mark.parametrize("batch", [None, "batch"])
def test_tiles_are_merged_into_image_coordinates(path, batch):
    model = fsdet_ext.load(write_graph(path, batch=batch, tile=100, overlapping_classes=[]), batch_size=4)
    image = draw_object((20, 30, 30, 36), (400, 100))
    image.paste("white", (305, 70, 312, 80))  # in the overlap of two windows
    boxes = [detection["box"] for detection in model.predict(image)]
    assert sorted(boxes) == [[20, 30, 30, 36], [20, 30, 312, 80], [305, 70, 312, 80]]
    model.tile = 0
    assert [detection["box"] for detection in model.predict(image)] == [[20, 30, 312, 80]]


def test_the_graph_of_an_intensity_model_gets_raw_samples(path):
    model = fsdet_ext.load(write_graph(path, intensity=IntensityMapping(0, 1000, 100, 200)))
    samples = np.full((64, 96), 120, np.uint16)
    samples[20:30, 10:40] = 136  # the graph's limit is 128, and both values map to levels below it
    assert model.predict(samples) == [DENT, SCRATCH]


@pytest.mark.parametrize("batch", [None, "batch"])
def test_a_classifier(path, batch):
    model = fsdet_ext.load(write_graph(path, "classification", batch), batch_size=2)
    images = [Image.new("RGB", size, color) for size, color in [((8, 8), (0, 204, 0)), ((9, 8), (0, 0, 51))]]
    assert model.predict(images) == [{"label": "scratch", "score": 0.8}, {"label": None, "score": 0.2}]
    assert model.predict(images[1], score_threshold=0.1) == {"label": "stain", "score": 0.2}


def test_a_file_of_version_1_predicts_at_its_own_thresholds(path, caplog):
    model = fsdet_ext.load(write_version_1_graph(path))
    assert model.predict(draw_object()) == [DENT, SCRATCH] and not caplog.text
    assert model.predict(draw_object(), score_threshold=0.1) == [DENT, SCRATCH]
    assert "applies its own thresholds" in caplog.text
    with pytest.raises(FsdetError, match="Export the model again"):
        model.detect_images([draw_object()])
    classifier = fsdet_ext.load(write_version_1_graph(path, "classification"))
    assert classifier.predict(Image.new("RGB", (8, 8), (0, 0, 51))) == {"label": None, "score": 0.2}


@pytest.mark.parametrize(
    ("key", "text", "message"),
    [
        ("task", '"segmentation"', "`task` must be"),
        ("classes", "['a']", "`classes` must be JSON"),
        ("classes", "[" * 1_000_000, "`classes` must be JSON"),
        ("classes", '["a", "a", "b"]', "`classes` must be distinct"),
        ("classes", '["a", "\\ud800", "b"]', "`classes` must be"),
        ("classes", '["a", "b"]', "a label outside its 2 classes"),
        ("tile", "1", "`tile` must be"),
        ("score_threshold", "NaN", "`score_threshold` must be"),
        ("class_thresholds", "[0.5]", "`class_thresholds` must be"),
        ("class_groups", "[1000000000000]", "`class_groups` must be"),
        ("overlapping_classes", '[["dent", "other"]]', "`overlapping_classes` must be"),
        ("intensity", '{"black": 0}', "intensity must have the keys"),
        ("intensity", '{"black": 0, "white": 9, "center": 1, "scale": 1}', "its input must be"),
        ("task", '"classification"', "its outputs must include label, score"),
        ("format_version", "2", "Upgrade fsdet-ext"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_metadata_names_the_key(path, key, text, message):
    model = build_graph()
    onnx.helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props} | {key: text})
    onnx.save(model, path)
    with pytest.raises(FsdetError, match=message):
        fsdet_ext.load(path).predict(draw_object())


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(CLASSES),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from(CLASSES), values),
)


@pytest.mark.parametrize("key", list(OnnxMetadata.__dataclass_fields__))
@given(value=JSON_VALUES)
def test_any_metadata_value_is_rejected_or_read_unchanged(key, value):
    properties = OnnxMetadata("detection", CLASSES).to_properties() | {key: json.dumps(value)}
    with suppress(FsdetError):
        assert getattr(OnnxMetadata.from_properties(properties, "model.onnx"), key) == value


def test_a_corrupt_file_raises_only_an_fsdet_error(path):
    content = build_graph().SerializeToString()
    generator = np.random.default_rng(0)
    error_count = 0
    for position in generator.integers(len(content), size=40):
        for corrupt in (content[:position], content[:position] + b"\xff" + content[position + 1 :]):
            path.write_bytes(corrupt)
            try:
                fsdet_ext.load(path).predict(draw_object())
            except FsdetError as error:
                assert str(path) in str(error)
                error_count += 1
    assert error_count > 60


def test_other_files_are_rejected(path, tmp_path):
    with pytest.raises(FsdetError, match="does not exist"):
        fsdet_ext.load(path)
    model = build_graph()
    del model.metadata_props[:]
    onnx.save(model, path)
    with pytest.raises(FsdetError, match="not written by `fsdet export`"):
        fsdet_ext.load(path)


def test_a_graph_cannot_read_other_files(path, tmp_path, monkeypatch):
    model = build_graph()
    model.graph.node.remove(next(node for node in model.graph.node if node.output == ["class_scores"]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32([0.2, 0.9, 0.8]), "class_scores"))
    onnx.save(model, path)
    monkeypatch.chdir(tmp_path)
    assert fsdet_ext.load(path).predict(draw_object()) == [DENT, SCRATCH]
    onnx.save(model, path, save_as_external_data=True, location="other.bin", size_threshold=0)
    with pytest.raises(FsdetError, match="cannot load"):
        fsdet_ext.load(path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "tpu"}, "Available devices: .*cpu"),
        ({"device": "azure"}, "not available"),
        ({"device": "cpu:x"}, "not available"),
        ({"precision": "fp16"}, "runs in fp32"),
        ({"config": "a.py"}, "Omit the config"),
        ({"batch_size": 0}, "batch_size must be"),
    ],
)
def test_invalid_options(path, options, message):
    with pytest.raises(FsdetError, match=message):
        fsdet_ext.load(write_graph(path), **options)


@pytest.mark.parametrize("method_name", ["add", "export", "save"])
def test_the_training_methods_name_the_file_that_they_need(path, method_name):
    with pytest.raises(FsdetError, match=f"`{method_name}` needs its .safetensors file"):
        getattr(fsdet_ext.load(write_graph(path)), method_name)("other")


def test_the_device_picks_a_provider(monkeypatch):
    names = [f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "Azure", "CPU")]
    monkeypatch.setattr(providers.onnxruntime, "get_available_providers", lambda: names)
    assert providers.choose_providers(None) == [(names[1], {}), (names[3], {})]
    assert providers.choose_providers("cuda:1") == [(names[1], {"device_id": "1"})]
    assert providers.choose_providers("tensorrt") == providers.choose_providers(names[0]) == [(names[0], {})]
