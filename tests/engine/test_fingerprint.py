"""A cached result is reused only by the code and options that computed it."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.model import ImgDataPreprocessor
from PIL import Image
from torch import nn

from fsdet_ext.engine.feature_cache import FeatureCache
from fsdet_ext.engine.fingerprint import describe_external_inputs
from fsdet_ext.engine.hooks.sample_amplification_hook import SampleAmplificationHook
from fsdet_ext.models.roi_heads.calibration import ClassificationCalibration, ClassifierEncoder

ENCODER = dict(name="test_vit", weights=None, patches=16)


class NegatedClassifierEncoder(ClassifierEncoder):
    def forward(self, rgb):
        return -super().forward(rgb)


class NegatedConvolution(nn.Conv2d):
    def forward(self, x):
        return (-super().forward(x),)


class PlainConvolution(nn.Conv2d):
    def forward(self, x):
        return (super().forward(x),)


@pytest.fixture
def image_path(tmp_path):
    for class_name in "ab":
        path = tmp_path / "bank" / class_name / "image.png"
        path.parent.mkdir(parents=True)
        Image.effect_noise((40, 40), 50).save(path)
    return path


def test_a_changed_classifier_gets_a_separate_calibration_map(tmp_path):
    calibration = ClassificationCalibration(backbone="test_convnext", weights=None, size=(32, 32))
    inputs = 255 * torch.rand(3, 32, 32), torch.tensor([[0.0, 0, 32, 32]])
    negated = NegatedClassifierEncoder("test_convnext")
    negated.load_state_dict(calibration.encoder.state_dict())
    for encoder in (calibration.encoder, negated):
        calibration.encoder = encoder
        calibration.feature_cache = None
        expected = calibration.embed_boxes(*inputs)
        calibration.feature_cache = FeatureCache(tmp_path, 1, "fp32")
        assert torch.equal(calibration.embed_boxes(*inputs), expected)


def test_a_changed_backbone_gets_a_separate_bank(tmp_path, image_path):
    hook = SampleAmplificationHook(str(tmp_path / "bank"), size=8, cache=str(tmp_path))
    runner = SimpleNamespace(cfg=Config(dict(model={})), logger=SimpleNamespace(info=print))
    means = []
    for backbone_class in (PlainConvolution, NegatedConvolution):
        torch.manual_seed(0)
        preprocessor = ImgDataPreprocessor(mean=[0] * 3, std=[1] * 3)
        detector = SimpleNamespace(backbone=backbone_class(3, 2, 1), data_preprocessor=preprocessor)
        means.append(hook._load_or_build_bank(detector, runner)["0.means"])
    assert means[0].any() and torch.equal(means[1], -means[0])


METHOD = """
from mmdet.registry import MODELS
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from method_constants import SCALE

@MODELS.register_module(force=True)
class EditedDetector(FrozenDetector):
    def combine_maps(self, maps, luminance):
        return super().combine_maps(maps, luminance) * SCALE
"""


def test_editing_a_custom_component_retrains_the_base_stage(fsdet, frozen_config, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setitem(MODELS.module_dict, "EditedDetector", None)
    (tmp_path / "method.py").write_text(METHOD)
    base_directories = []

    def record_base_directory(name, stage, directory):
        base_directories.append(directory)
        raise KeyboardInterrupt

    monkeypatch.setattr("fsdet_ext.engine.driver.train_once", record_base_directory)
    for scale in (1, 1, 2):
        (tmp_path / "method_constants.py").write_text(f"SCALE = {scale}")
        for name in ("method", "method_constants"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.import_module("method")
        option = "model.type=EditedDetector"
        fsdet("train", frozen_config, "--work-dir", tmp_path / "run", "--cfg-options", option, status=130)
    assert base_directories[0] == base_directories[1] != base_directories[2]


def test_a_stage_key_covers_local_weight_files_and_no_built_in_code(tmp_path):
    settings = dict(type="FrozenDetector", backbone=dict(type="FrozenEncoder", **ENCODER))
    assert describe_external_inputs(settings, "mmdet") == {}
    settings["head"] = dict(init_cfg=dict(type="Pretrained", checkpoint=str(tmp_path / "head.pth")))
    descriptions = []
    for content in ("first", "other"):
        (tmp_path / "head.pth").write_text(content)
        descriptions.append(describe_external_inputs(settings, "mmdet"))
    assert descriptions[0] != descriptions[1]
