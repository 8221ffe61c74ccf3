"""One export of a small real-time detector with tiles, a batch axis and fp16, since each trace takes many seconds."""

import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from mmdet.registry import MODELS
from mmengine.registry import init_default_scope
from PIL import Image

import fsdet_ext
from fsdet_ext.engine.model_file import StoredModel, write_model_file

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 15) and not find_spec("onnxruntime"), reason="no onnxruntime")

CONFIG = dict(
    type="RealtimeDetector",
    backbone=dict(type="MobileNetStages", name="test_efficientnet", max_stride=16),
    neck=dict(type="TopDownNeck", channels=8, dilations=[[], []]),
    bbox_head=dict(type="SoftLabelHead", box_size=20),
    num_classes=2,
    image_size=128,
)


@pytest.fixture(scope="module")
def image(scenes):
    return Image.open(scenes / "VOC2007/JPEGImages/test0000.jpg").convert("RGB")


@pytest.fixture(scope="module")
def model(tmp_path_factory, image):
    """Random weights, scaled so that a few points of `image` have high scores."""
    init_default_scope("mmdet")
    torch.manual_seed(0)
    detector = MODELS.build(CONFIG)
    pixels = torch.from_numpy(np.array(image.resize((160, 96)))).permute(2, 0, 1)[None]
    inputs = (pixels - detector.data_preprocessor.mean) / detector.data_preprocessor.std
    with torch.no_grad():
        torch.optim.swa_utils.update_bn([inputs], torch.nn.Sequential(detector.backbone, detector.neck))
        detector.bbox_head.conv_cls.weight /= detector.eval()._forward(inputs)[0].std()
    state = {name: tensor.contiguous() for name, tensor in detector.state_dict().items()}
    metadata = dict(task="detection", classes=["a", "b"], model=CONFIG, pipeline=detector.get_test_pipeline())
    metadata |= dict(score_threshold=0.1, overlapping_classes=[], tile=64, run={"training": {}})
    path = tmp_path_factory.mktemp("realtime") / "model.safetensors"
    write_model_file(path, StoredModel(state, metadata))
    return fsdet_ext.load(path)


@pytest.fixture(scope="module")
def exported(tmp_path_factory, model, scenes):
    path = tmp_path_factory.mktemp("exported") / "model.onnx"
    return model.export(path, batch=True, precision="fp16", check_on=scenes)


def test_the_tiled_export_predicts_as_the_model_still_does(model, exported, image):
    expected = model.predict(image)
    runtime = fsdet_ext.load(exported, batch_size=3)
    actual = runtime.predict(image)
    assert (runtime.tile, runtime.precision) == (64, "fp16")
    assert len(expected) >= 3
    assert actual.labels[:3].tolist() == expected.labels[:3].tolist()
    np.testing.assert_allclose(actual.boxes[:3], expected.boxes[:3], atol=0.5)
    np.testing.assert_allclose(actual.scores[:3], expected.scores[:3], atol=0.02)


def test_int8_without_images_is_rejected(model, tmp_path):
    with pytest.raises(fsdet_ext.FsdetError, match="Pass --calibrate-on"):
        model.export(tmp_path / "model.onnx", precision="int8")
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(not find_spec("openvino"), reason="needs openvino")
def test_openvino_agrees_with_onnxruntime(exporter, exported, image, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino_telemetry", None)  # OpenVINO then uses its stub
    import openvino

    compiled = openvino.Core().compile_model(exported, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    session = exporter.InferenceSession(exported)
    for size in ((120, 90), (700, 400)):
        pixels = np.asarray(image.resize(size, Image.Resampling.NEAREST))
        batch = np.stack([pixels, np.full_like(pixels, 115), pixels[::-1]])
        expected = session.run(None, {"image": batch})
        assert (expected[1] > 0).sum() >= 3
        for actual, output, tolerance in zip(compiled(batch).to_tuple(), expected, (0.5, 0.02, 0), strict=True):
            np.testing.assert_allclose(actual[:, :3], output[:, :3], atol=tolerance)
