"""A detector from `fit` in `test` and `load_from`."""

import numpy as np
import pytest
import torch

import fsdet_ext
from fsdet_ext.cli import main
from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.data.scenes import make_scene
from fsdet_ext.engine.model_file import read_model_file
from fsdet_ext.models.prototype.head import PrototypeHead


@pytest.fixture(scope="module")
def root(tmp_path_factory, frozen_config, cache):
    root = tmp_path_factory.mktemp("fitted_detector")
    for seed, split in enumerate(("train", "test")):
        (root / "data" / split).mkdir(parents=True)
        for index in range(2):
            image, boxes = make_scene(np.random.default_rng([seed, index]), ["disc"], (120, 90))
            image.save(root / "data" / split / f"{index}.png")
            write_annotation(root / "data" / split / f"{index}.xml", image.size, boxes)
    assert main(["train", str(frozen_config), "--work-dir", str(root / "frozen"), "--no-test"]) == 0
    encoder = "model.backbone.name=test_vit", "model.backbone.weights=None", "model.backbone.patches=48"
    heads = "model.channels=12", f"load_from={root / 'frozen/model.safetensors'}"
    schedule = "views=1", "folds=2", "train_cfg.max_iters=1", "precision=fp32"
    model = fsdet_ext.fit(root / "data", cfg_options=[*encoder, *heads, *schedule])
    model.save(root / "model.safetensors")
    (root / "model.config.py").write_text(model.config_text)
    return root


def test_its_config_scores_the_test_split_with_the_configs_test_settings(root, fsdet, tmp_path, read, monkeypatch):
    def record_threshold(head, features):
        used_thresholds.append(head.test_cfg["score_thr"])
        return predict(head, features)

    used_thresholds = []
    predict = PrototypeHead.predict
    monkeypatch.setattr(PrototypeHead, "predict", record_threshold)
    command = "test", root / "model.config.py", root / "model.safetensors", "--work-dir", tmp_path
    fsdet(*command, "--cfg-options", "model.test_cfg.score_thr=0.123")
    metrics = read(tmp_path / "metrics.json")
    stored = read_model_file(root / "model.safetensors")
    assert metrics["protocol"]["test_pictures"] == 2
    assert metrics["per_class"]["disc"]["threshold"] == stored.info["class_thresholds"][0]
    assert used_thresholds == [0.123] * len(used_thresholds) != []


def test_a_benchmark_scores_its_classes_or_names_the_cause(root, frozen_config, fsdet, tmp_path, read):
    command = "test", frozen_config, root / "model.safetensors", "--work-dir", tmp_path
    fsdet(*command)
    metrics = read(tmp_path / "metrics.json")
    assert list(metrics["per_class"]) == ["disc"] and metrics["protocol"]["test_pictures"] == 5
    assert metrics["base"]["AP50"] == metrics["per_class"]["disc"]["AP50"] is not None
    assert "none of its classes" in fsdet(*command, "--cfg-options", "few_shot.base_classes=[square]", status=1).err
    assert "shot does not apply" in fsdet(*command, "--shot", 3, status=1).err


def test_a_frozen_config_starts_from_its_heads(root, frozen_config, tiny_config, fsdet, tmp_path):
    flags = "--work-dir", tmp_path, "--no-test", "--cfg-options", f"load_from={root / 'model.safetensors'}"
    fsdet("train", frozen_config, *flags, "train_cfg.max_iters=0")
    state = read_model_file(tmp_path / "model.safetensors").state
    fitted_state = read_model_file(root / "model.safetensors").state
    name = "heads.0.proposal_head.similarity_conv.weight"
    assert torch.equal(state[name], fitted_state[name])
    assert (state["heads.0.prototypes.shots"][:4] > 0).all()  # also for "square", a base class that it lacks
    assert "configs/fsod/frozen/" in fsdet("train", tiny_config, *flags, status=1).err
