import json
import shutil

import numpy as np
import onnx
import pytest
import torch
from mmdet.structures import DetDataSample
from PIL import Image

import fsdet_ext
from fsdet_ext.deploy import exporting
from fsdet_ext.engine.model_file import read_model_file, write_model_file

EMPTY_DETECTOR = """
<ir_version: 10, opset_import: ["" : 18]>
detector (uint8[height, width, 3] image) => (float[1, 4] boxes, float[1] scores, int64[1] labels) {
    boxes = Constant<value = float[1, 4] {0, 0, 0, 0}>()
    scores = Constant<value = float[1] {0}>()
    labels = Constant<value = int64[1] {-1}>()
}"""


def test_the_calibrated_detector_exports_to_standard_operators(exporter, trained, scenes, fsdet, tmp_path):
    images = scenes / "VOC2007/JPEGImages"
    output = fsdet("export", trained / "model.safetensors", "-o", tmp_path / "m.onnx", "--check-on", images).out
    model = onnx.load(tmp_path / "m.onnx")
    assert "AP50 100.0" in output and {node.domain for node in model.graph.node} == {""}
    metadata = {entry.key: json.loads(entry.value) for entry in model.metadata_props}
    assert metadata["classes"] == fsdet_ext.load(trained / "model.safetensors").classes
    assert b"site-packages" not in (tmp_path / "m.onnx").read_bytes()
    session = exporter.InferenceSession(tmp_path / "m.onnx")
    boxes, _, _ = session.run(None, {"image": np.asarray(Image.open(images / "test0000.jpg").resize((50, 170)))})
    assert len(boxes) and (boxes[:, 2:] <= (50.01, 170.01)).all()


def test_an_export_that_disagrees_is_not_written(exporter, trained, fsdet, tmp_path, monkeypatch):
    monkeypatch.setattr(
        exporting, "_serialize_model", lambda *_: onnx.parser.parse_model(EMPTY_DETECTOR).SerializeToString()
    )
    outcome = fsdet("export", trained / "model.safetensors", "-o", tmp_path / "m.onnx", "--device", "cpu", status=1)
    assert "AP 0.0" in outcome.err and "nothing was written" in outcome.err
    assert not list(tmp_path.iterdir())


def test_tied_anchors_are_selected_in_index_order_as_in_onnx(trained):
    """An RPN with zero weights scores every position equally, so the proposals come from the top left, row by row."""
    model = fsdet_ext.load(trained / "model.safetensors").model
    for weights in model.rpn_head.parameters():
        weights.zero_()
    model.rpn_head.rpn_cls.bias[0] = 1
    model.rpn_head.test_cfg.update(nms_pre=8, nms=dict(type="nms", iou_threshold=1.0))
    sample = DetDataSample(metainfo={"img_shape": (480, 480)})
    (proposals,) = model.rpn_head.predict([torch.zeros(1, 64, 30, 30)], [sample])
    assert sorted(proposals.bboxes[:, 2].tolist()) == [12 + 16 * column for column in range(8)]


def test_a_safetensors_copy_takes_the_threshold_and_no_examples(trained, fsdet, tmp_path):
    stored = read_model_file(trained / "model.safetensors")
    stored.info["class_thresholds"] = [0.1] * 4
    write_model_file(tmp_path / "model.safetensors", stored)
    fsdet("export", tmp_path / "model.safetensors", "-o", tmp_path / "out/m.safetensors", "--score-threshold", 0.7)
    model = fsdet_ext.load(tmp_path / "out/m.safetensors")
    assert (model.score_threshold, model.thresholds) == (0.7, [0.7] * 4)
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["m.safetensors"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.safetensors", ["--one-tile"]),
        ("m.safetensors", ["--device", "cpu"]),
        ("m.safetensors", ["--check-on", "."]),
        ("m.safetensors", ["--batch"]),
        ("m.safetensors", ["--precision", "fp16"]),
        ("m.onnx", ["--one-tile"]),
        ("m.onnx", ["--calibrate-on", "."]),
    ],
)
def test_an_option_without_effect_is_rejected(trained, fsdet, tmp_path, name, options):
    error = fsdet("export", trained / "model.safetensors", "-o", tmp_path / name, *options, status=1).err
    assert f"{options[0]} applies only" in error
    assert not list(tmp_path.iterdir())


def test_the_model_is_not_overwritten(trained, fsdet, tmp_path):
    path = shutil.copy(trained / "model.safetensors", tmp_path / "model.safetensors")
    (tmp_path / "link.onnx").symlink_to(path)
    for output in (path, tmp_path / "link.onnx"):
        assert output.name in fsdet("export", path, "-o", output, status=1).err
    assert path.read_bytes() == (trained / "model.safetensors").read_bytes()
