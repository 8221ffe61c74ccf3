import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import fsdet_ext
from fsdet_ext.cli import main
from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.data.scenes import write_scenes
from fsdet_ext.datasets.voc import VocData
from fsdet_ext.engine.checkpoints import read_stored_model
from fsdet_ext.models.backbones.frozen_encoder import FrozenEncoder


@pytest.fixture(scope="module")
def run(tmp_path_factory, frozen_config, cache):
    directory = tmp_path_factory.mktemp("frozen")
    assert main(["train", str(frozen_config), "--work-dir", str(directory)]) == 0
    return directory


@pytest.fixture
def train(fsdet, frozen_config, tmp_path):
    """Trains in a directory of that name. Returns the log and the weights."""

    def call(name, *flags):
        log = fsdet("train", frozen_config, "--work-dir", tmp_path / name, *flags).out
        return log, read_stored_model(tmp_path / name / "model.safetensors").state

    return call


def are_states_equal(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def test_a_later_experiment_encodes_no_image_again(run, train, monkeypatch, read, tmp_path):
    monkeypatch.setattr(FrozenEncoder, "forward", None)
    log, _ = train("again")
    assert "Reusing the base stage" in log
    assert read(tmp_path / "again/metrics.json")["per_class"] == read(run / "metrics.json")["per_class"]


def test_the_cache_changes_no_result(run, train, tmp_path):
    _, state = train("cold", "--no-test", "--cfg-options", f"cache_dir={tmp_path}", "feature_cache_gb=0")
    assert (
        are_states_equal(state, read_stored_model(run / "model.safetensors").state)
        and not (tmp_path / "features").exists()
    )


def test_no_novel_label_reaches_the_base_stage(run, train, scenes, tmp_path):
    root = shutil.copytree(scenes, tmp_path / "data")
    swap = {"star": "moon", "moon": "star"}
    for image in VocData(root).read_set("2007/train"):
        boxes = [type(box)(swap[box.label], (1, 1, 30, 30)) if box.label in swap else box for box in image.boxes]
        path = (root / image.path.replace("JPEGImages", "Annotations")).with_suffix(".xml")
        write_annotation(path, (image.width, image.height), boxes)
    _, state = train(
        "moved", "--no-test", "--data-root", root, "--cfg-options", f"cache_dir={tmp_path}", "train_cfg.max_iters=0"
    )
    _, reference = train("reference", "--no-test", "--cfg-options", "train_cfg.max_iters=0")
    assert {key for key in state if "examples" not in key and not torch.equal(state[key], reference[key])} <= {
        "heads.0.prototypes.means",
        "heads.0.prototypes.shots",
    }
    assert (state["heads.0.prototypes.means"] != reference["heads.0.prototypes.means"]).any(1).tolist() == [
        False,
        False,
        True,
        True,
    ]


def test_under_the_novel_protocol_base_classes_are_negative_classes_only(run, train, tmp_path, scenes):
    _, state = train("novel", "--protocol", "novel", "--no-test")
    assert torch.allclose(
        state["heads.0.prototypes.means"],
        read_stored_model(run / "model.safetensors").state["heads.0.prototypes.means"][[2, 3, 0, 1]],
        atol=1e-6,
    )
    model = fsdet_ext.load(tmp_path / "novel/model.safetensors")
    model.model.heads[0].test_cfg["min_presence"] = -1
    assert {detection["label"] for detection in model.predict(scenes / "VOC2007/JPEGImages/test0000.jpg")} == {
        "star",
        "moon",
    }


def test_fine_tuning_changes_only_the_head_and_resumes_exactly(train, tmp_path):
    flags = "--no-test", "--cfg-options", "train_cfg.max_iters=4"
    _, untuned = train("none", *flags, "train_cfg.max_iters=0")
    _, tuned = train("whole", *flags)
    assert {key.split(".")[2] for key in tuned if not torch.equal(tuned[key], untuned[key])} == {
        "proposal_head",
        "refinement_head",
    }
    log, resumed = train("resumed", "--resume", tmp_path / "whole/iter_2.pth", *flags)
    assert "Resumed from iteration 2" in log and are_states_equal(resumed, tuned)


def test_the_model_file_predicts_any_image_and_caches_none(run, scenes, cache):
    model = fsdet_ext.load(run / "model.safetensors")
    entries = set((cache / "features").iterdir())
    model.model.heads[0].test_cfg["min_presence"] = -1
    noise = np.random.default_rng(0).integers(0, 256, (700, 30, 3), dtype=np.uint8)
    for image in (
        Image.open(scenes / "VOC2007/JPEGImages/test0001.jpg"),
        Image.new("RGB", (1, 1)),
        Image.fromarray(noise),
    ):
        detections = model.predict(image)
        scores = [detection["score"] for detection in detections]
        boxes = np.array([detection["box"] for detection in detections])
        assert scores and scores == sorted(scores, reverse=True)
        assert (boxes >= 0).all() and (boxes <= image.size * 2).all() and (boxes[:, 2:] > boxes[:, :2]).all()
    assert set((cache / "features").iterdir()) == entries


def test_coco_with_absent_classes(fsdet, real_data, tmp_path, read):
    data = "--data-root", real_data / "coco", "--train-sets", "instances_val2017.json", "--holdout", "0.2"
    tiny = "model.backbone.name=test_vit", "model.backbone.weights=None", "model.backbone.patches=48"
    options = "--cfg-options", *tiny, "base_stage.train_cfg.max_iters=2", "train_cfg.max_iters=1"
    fsdet("train", "fsod/frozen/coco_1shot.py", *data, "--work-dir", tmp_path, *options)
    metrics = read(tmp_path / "metrics.json")
    state = read_stored_model(tmp_path / "model.safetensors").state
    assert len(metrics["per_class"]) == 80 and metrics["novel"]["AP"] is not None
    assert (state["heads.0.prototypes.shots"] > 0).tolist() == [
        n > 0 for n in metrics["protocol"]["shot_counts"].values()
    ]


@pytest.mark.pretrained
@pytest.mark.slow
def test_it_detects_shapes_that_its_head_never_trained_on(fsdet, tmp_path, read):
    base = ["disc", "square", "triangle", "cross"]
    novel = ["star", "moon"]
    write_scenes(tmp_path, {"train": [base] * 30 + [novel] * 6, "test": [base + novel] * 16})
    classes = f"few_shot.base_classes=[{','.join(base)}]", f"few_shot.novel_classes=[{','.join(novel)}]"
    small = "model.backbone.patches=192", "base_stage.train_cfg.max_iters=120", "base_stage.train_cfg.effective_batch=4"
    data = "--data-root", tmp_path, "--train-sets", "2007/train", "--test-set", "2007/test", "--shot", 3
    fsdet(
        "train",
        "fsod/frozen/voc_split1_1shot.py",
        *data,
        "--work-dir",
        tmp_path,
        "--cfg-options",
        *classes,
        *small,
        "schedule_scale=0",
    )
    metrics = read(tmp_path / "metrics.json")
    assert metrics["novel"]["AP50"] > 60 and metrics["base"]["AP50"] > 60


@pytest.mark.slow
def test_the_onnx_export_matches_pytorch(exporter, run, fsdet, scenes, tmp_path):
    fsdet("export", run / "model.safetensors", "-o", tmp_path / "model.onnx")
    image = Image.open(scenes / "VOC2007/JPEGImages/test0001.jpg")
    _, scores, _ = exporter.InferenceSession(tmp_path / "model.onnx").run(None, {"image": np.asarray(image)})
    expected = fsdet_ext.load(run / "model.safetensors", precision="fp32").predict(image)
    assert expected and scores[0] == pytest.approx(expected[0]["score"], abs=0.01)
