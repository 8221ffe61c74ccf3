"""mmdet's inference APIs on this package's models, and `fsdet predict` on a user's mmdet model."""

import sys
from dataclasses import replace

import cv2
import numpy as np
import pytest
import torch
from mmdet.apis import DetInferencer, inference_detector, init_detector
from mmdet.registry import MODELS
from mmengine.config import Config
from PIL import Image

import fsdet_ext
from fsdet_ext.apis.model_config import get_config_path, write_model_config
from fsdet_ext.cli import main
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.engine.model_file import read_model_file, remove_loader_keys, write_model_file

STOCK_PIPELINE = [
    dict(type="LoadImageFromFile"),
    dict(type="Resize", scale=(100, 100), keep_ratio=True),
    dict(type="PackDetInputs"),
]
USER_MODULE = """
from mmdet.models import RetinaNet
from mmdet.registry import MODELS

@MODELS.register_module(force=True)
class HalvedRetinaNet(RetinaNet):
    def predict(self, *args, **kwargs):
        samples = super().predict(*args, **kwargs)
        for sample in samples:
            sample.pred_instances.scores /= 2
        return samples
"""
USER_CONFIG = """
_base_ = "mmdet::retinanet/retinanet_r18_fpn_1x_coco.py"
custom_imports = dict(imports=["halved_retinanet"])
model = dict(
    type="HalvedRetinaNet",
    backbone=dict(base_channels=8, stem_channels=8, init_cfg=None),
    neck=dict(in_channels=[8, 16, 32, 64], out_channels=8),
    bbox_head=dict(num_classes=2, in_channels=8, feat_channels=8, stacked_convs=1),
    test_cfg=dict(max_per_img=10),
)
_base_.test_dataloader.dataset.pipeline[1].scale = (100, 100)
score_threshold = 0.1
"""


@pytest.fixture
def image_path(scenes):
    return scenes / "VOC2007/JPEGImages/test0000.jpg"


@pytest.fixture(scope="module")
def frozen_run(tmp_path_factory, frozen_config, cache):
    directory = tmp_path_factory.mktemp("frozen_run")
    assert main(["train", str(frozen_config), "--work-dir", str(directory), "--no-test"]) == 0
    return directory


def assert_same_detections(actual, expected):
    for key in ("bboxes", "scores", "labels"):
        np.testing.assert_allclose(actual[key], expected[key], atol=1e-2 if key == "bboxes" else 1e-4)


def check_mmdet_apis(config_path, model_path, image_path, array=None):
    """Assert that mmdet's APIs give the detections of `fsdet predict`, for the file and for its BGR `array`."""
    predictor = fsdet_ext.load(model_path, precision="fp32")
    (expected,) = predictor.detect_images([image_path])
    assert len(expected)
    images = [str(image_path), cv2.imread(str(image_path)) if array is None else array]
    model = init_detector(str(config_path), str(model_path), device="cpu")
    assert list(model.dataset_meta["classes"]) == predictor.classes
    for image in images:
        assert_same_detections(inference_detector(model, image).pred_instances.to_dict(), expected.to_dict())
    inferencer = DetInferencer(str(config_path), str(model_path), "cpu", show_progress=False)
    for prediction in inferencer(images, batch_size=2)["predictions"]:
        assert_same_detections(prediction, expected.to_dict())
    (configured,) = fsdet_ext.load(model_path, config=config_path, precision="fp32").detect_images([image_path])
    assert_same_detections(configured.to_dict(), expected.to_dict())


def save_with_config(path, stored):
    write_model_file(path, stored)
    write_model_config(path, stored.info)
    return get_config_path(path), path


def test_calibrated_detector(trained, image_path):
    check_mmdet_apis(trained / "resolved_config.py", trained / "model.safetensors", image_path)


def test_mcnn(mcnn, image_path, tmp_path):
    check_mmdet_apis(mcnn.with_name("resolved_config.py"), mcnn, image_path)
    check_mmdet_apis(*save_with_config(tmp_path / "m.safetensors", read_model_file(mcnn)), image_path)


def test_frozen_detector(frozen_run, image_path):
    check_mmdet_apis(frozen_run / "resolved_config.py", frozen_run / "model.safetensors", image_path)


def test_tiles_exif_rotation_and_intensity_mapping(frozen_run, image_path, tmp_path):
    mapping = IntensityMapping(black=1000, white=2000, center=1400, scale=300)
    stored = read_model_file(frozen_run / "model.safetensors")
    stored = replace(stored, info={**stored.info, "tile": 80, "intensity": mapping.to_json()})
    samples = mapping.invert(np.asarray(Image.open(image_path).convert("L"))).astype(np.uint16)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(samples)).save(tmp_path / "rotated.png", exif=exif)
    check_mmdet_apis(*save_with_config(tmp_path / "m.safetensors", stored), tmp_path / "rotated.png", samples)


@pytest.mark.pretrained
def test_fit_and_add(small_fit, write_shapes, fsdet, tmp_path):
    image_path = min((small_fit / "data/test").glob("*.png"))
    check_mmdet_apis(small_fit / "m.config.py", small_fit / "m.safetensors", image_path)
    data = write_shapes(tmp_path / "moons", ["moon"], 1, 2)
    options = "--batch-size", 2, "--device", "cpu", "--cfg-options", "views=1", "train_cfg.max_iters=0"
    fsdet("add", small_fit / "m.safetensors", data, "-o", tmp_path / "m.safetensors", *options)
    check_mmdet_apis(tmp_path / "m.config.py", tmp_path / "m.safetensors", image_path)


def test_a_users_detector_needs_its_config(fsdet, image_path, tmp_path, monkeypatch, read):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "halved_retinanet", raising=False)
    (tmp_path / "halved_retinanet.py").write_text(USER_MODULE)
    config_path = tmp_path / "config.py"
    config_path.write_text(USER_CONFIG)
    checkpoint_path = tmp_path / "epoch_1.pth"
    with MODELS.switch_scope_and_registry("mmdet"):
        state = MODELS.build(Config.fromfile(config_path).model).state_dict()
    torch.save({"state_dict": state, "meta": {"dataset_meta": {"classes": ("a", "b")}}}, checkpoint_path)
    expected = inference_detector(init_detector(config_path, str(checkpoint_path), device="cpu"), str(image_path))

    fsdet(
        "predict", checkpoint_path, image_path, "--config", config_path, "--precision", "fp32", "-o", tmp_path / "out"
    )
    (record,) = read(tmp_path / "out/predictions.json")
    scores = [detection["score"] for detection in record["detections"]]
    np.testing.assert_allclose(scores, expected.pred_instances.scores, atol=1e-4)

    model = fsdet_ext.load(checkpoint_path, config=config_path)
    model.save(tmp_path / "m.safetensors")
    assert "may not build" in fsdet("predict", tmp_path / "m.safetensors", image_path, status=1).err
    assert (
        fsdet_ext.load(tmp_path / "m.safetensors", config=config_path, precision="fp32").predict(image_path)
        == record["detections"]
    )

    settings = remove_loader_keys(model.stored.info["model"]) | {"type": "RetinaNet"}
    stock = replace(model.stored, info={**model.stored.info, "model": settings, "pipeline": STOCK_PIPELINE})
    check_mmdet_apis(*save_with_config(tmp_path / "stock.safetensors", stock), image_path)
