"""A classifier from `fit`: its normalization, the caller's process, and its use in `test` and `load_from`."""

import multiprocessing
import os
import random
import resource
from importlib import import_module

import numpy as np
import pytest
import torch
from mmengine.logging import MessageHub, MMLogger
from mmengine.registry import DefaultScope, init_default_scope
from mmengine.visualization import Visualizer
from PIL import Image

import fsdet_ext
from fsdet_ext.compat.opencv import cv2
from fsdet_ext.engine.model_file import read_model_file
from fsdet_ext.engine.process_state import preserve_process_state

OPTIONS = ["model.backbone.name=test_vit", "model.backbone.weights=None", "model.size=32", "precision=fp32"]
IMAGENET_MEAN = [123.675, 116.28, 103.53]


@pytest.fixture(scope="module")
def root(tmp_path_factory, write_class_images):
    root = tmp_path_factory.mktemp("fitted_classifier")
    for index, name in enumerate("ab"):
        write_class_images(root / "data/train" / name, 4 * index, 3)
        write_class_images(root / "data/test" / name, 4 * index, 2, start=10)
    model = fsdet_ext.fit(root / "data", cfg_options=OPTIONS)
    model.save(root / "model.safetensors")
    (root / "model.config.py").write_text(model.config_text)
    return root


def test_a_timm_backbone_is_normalized_with_its_pretraining_statistics(root):
    model = fsdet_ext.load(root / "model.safetensors")
    inputs = []
    model.model.backbone.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    model.predict(Image.new("RGB", (32, 32), (255, 0, 51)))
    assert inputs[0].mean((0, 2, 3)).tolist() == pytest.approx([1, -1, -0.6], abs=1e-4)  # mean = std = 0.5
    assert model.stored.info["model"]["data_preprocessor"]["mean"] == [127.5] * 3


def test_explicit_statistics_hold_and_follow_the_weights(root, tmp_path):
    explicit = f"model.data_preprocessor.mean={IMAGENET_MEAN}"
    fsdet_ext.fit(root / "data", cfg_options=[*OPTIONS, explicit]).save(tmp_path / "first.safetensors")
    options = *OPTIONS, f"load_from={tmp_path / 'first.safetensors'}", "randomness.seed=1"
    second = fsdet_ext.fit(root / "data", cfg_options=options).stored
    assert second.info["model"]["data_preprocessor"]["mean"] == IMAGENET_MEAN
    torch.testing.assert_close(second.state, read_model_file(tmp_path / "first.safetensors").state)


def get_process_state():
    return {
        "random": random.getstate(),
        "numpy": repr(np.random.get_state()),
        "torch": torch.get_rng_state().tolist(),
        "start method": multiprocessing.get_start_method(allow_none=True),
        "threads": (cv2.getNumThreads(), torch.get_num_threads()),
        "environment": dict(os.environ),
        "cudnn": (torch.backends.cudnn.benchmark, torch.backends.cudnn.deterministic),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "open files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "mmengine": [list(kind._instance_dict.values()) for kind in (DefaultScope, MMLogger, MessageHub, Visualizer)],
    }


def test_fit_leaves_the_callers_state_unchanged_and_does_not_depend_on_it(root, monkeypatch):
    def import_with_side_effects(name):
        os.environ["FSDET_SET_ON_IMPORT"] = str(random.random())
        return import_module(name)

    monkeypatch.setattr("fsdet_ext.apis.tasks.import_module", import_with_side_effects)
    with preserve_process_state():
        multiprocessing.set_start_method("spawn", force=True)
        cv2.setNumThreads(3)
        torch.backends.cudnn.benchmark = True
        resource.setrlimit(resource.RLIMIT_NOFILE, (1000, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        init_default_scope("mmdet")
        expected = get_process_state()
        model = fsdet_ext.fit(root / "data", cfg_options=[*OPTIONS, "randomness.deterministic=True"])
        assert get_process_state() == expected
    torch.testing.assert_close(model.stored.state, read_model_file(root / "model.safetensors").state, rtol=0, atol=0)


def test_its_config_scores_the_test_split(root, fsdet, tmp_path, read):
    command = "test", root / "model.config.py", root / "model.safetensors", "--work-dir", tmp_path
    fsdet(*command)
    metrics = read(tmp_path / "metrics.json")
    assert (metrics["overall"]["accuracy"], metrics["protocol"]["test_pictures"]) == (100, 4)
    assert "no test or validation split" in fsdet(*command, "--data-root", root / "data/train", status=1).err
    assert "would have no effect" in fsdet(*command, "--cfg-options", "max_per_class=1", status=1).err


def test_an_episodic_config_tests_it_and_starts_from_it(root, color_dataset, fsdet, tmp_path, read):
    path = root / "model.safetensors"
    flags = "--data-root", color_dataset, "--way", 2, "--episodes", 5, "--cfg-options", *OPTIONS, "few_shot.queries=2"
    fsdet("test", "fewshot_cls/frozen.py", path, "--work-dir", tmp_path / "test", *flags)
    fsdet("train", "fewshot_cls/frozen.py", "--work-dir", tmp_path / "train", *flags, f"load_from={path}")
    tested, trained = (read(tmp_path / name / "metrics.json") for name in ("test", "train"))
    assert tested["per_class"] == trained["per_class"] and tested["protocol"]["episodes"] == 5
    assert "estimate" not in read_model_file(tmp_path / "train/model.safetensors").info["run"]
