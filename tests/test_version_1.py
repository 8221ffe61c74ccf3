"""Files of release 0.1.0 open whole, predict the same, and resume. fixtures/ has the script that wrote them."""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import fsdet_ext
from fsdet_ext.apis.detection.fit.samples import decode_examples
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.engine.model_file import read_model_file
from fsdet_ext.structures.migrations import migrate_state
from fsdet_ext.structures.migrations.stream import migrate_stream_config

ARCHIVE = Path(__file__).with_name("fixtures") / "version_1.tar.xz"
DETECTORS = ["two_stage", "frozen", "fitted", "mcnn", "stream"]
LENIENT = "guards.trusted.tolerance=100", "guards.trusted.f1_tolerance=100", "precision=fp32"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("version_1")
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(root, filter="data")
    for path in [*root.rglob("*.py"), *root.rglob("last_checkpoint")]:
        path.write_text(path.read_text().replace("@ROOT@", str(root)))
    return root


@pytest.fixture(autouse=True)
def work_in_root(root, monkeypatch):
    monkeypatch.chdir(root)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # the files were written in fp32


def read_raw(path):
    with safe_open(path, "pt") as file:
        return json.loads(file.metadata()["fsdet_ext"]), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def assert_same_predictions(actual, expected):
    actual, expected = ([result] if isinstance(result, dict) else result for result in (actual, expected))
    assert [result["label"] for result in actual] == [result["label"] for result in expected] != []
    for key, tolerance in (("score", 1e-3), ("box", 0.05)):
        values = ([result.get(key, 0) for result in results] for results in (actual, expected))
        np.testing.assert_allclose(*values, atol=tolerance)


@pytest.mark.parametrize("name", [*DETECTORS, "classifier", "episodic"])
def test_a_model_predicts_the_same_before_and_after_saving(name, read, tmp_path):
    expected = read("predictions.json")[name]
    model = fsdet_ext.load(f"{name}/model.safetensors")
    assert_same_predictions(model.predict("shapes/val/0.jpg", 0), expected)
    model.save(tmp_path / "m.safetensors")
    assert_same_predictions(fsdet_ext.load(tmp_path / "m.safetensors").predict("shapes/val/0.jpg", 0), expected)


@pytest.mark.parametrize("name", DETECTORS)
def test_embedded_examples_move_to_the_examples_file_unchanged(name, tmp_path):
    header, tensors = read_raw(f"{name}/model.safetensors")
    fsdet_ext.load(f"{name}/model.safetensors").save(tmp_path / "m.safetensors")
    new_header, new_tensors = read_raw(tmp_path / "m.safetensors")
    examples_header, example_tensors = read_raw(tmp_path / "m.examples.safetensors")
    assert examples_header["examples"] == header["examples"] != [] and "examples" not in new_header
    assert not any(key.startswith("examples") for key in new_tensors)
    assert len(new_tensors | example_tensors) == len(tensors)
    torch.testing.assert_close(new_tensors | example_tensors, migrate_state(tensors), rtol=0, atol=0)
    assert len(decode_examples(read_model_file(tmp_path / "m.safetensors"))) == len(header["examples"])


@pytest.mark.parametrize("name", ["two_stage", "frozen", "mcnn", "episodic"])
def test_a_checkpoint_resumes_to_the_released_weights_and_metrics(name, fsdet, read, root, tmp_path):
    with tarfile.open(ARCHIVE) as archive:  # a copy, since the run replaces the model that other tests read
        archive.extractall(
            tmp_path, [member for member in archive if member.name.startswith(f"{name}/")], filter="data"
        )
    for path in (tmp_path / name).glob("[rl]*"):
        path.write_text(path.read_text().replace("@ROOT@", str(root)))
    output = fsdet("train", f"{name}/resolved_config.py", "--work-dir", tmp_path / name, "--resume").out
    assert "Resumed from iteration 2" in output
    resumed, released = (read_model_file(path / name / "model.safetensors").state for path in (tmp_path, root))
    torch.testing.assert_close(resumed, released, rtol=1e-2, atol=2e-3)
    assert fsdet_ext.load(tmp_path / name / "model.safetensors").predict("shapes/val/0.jpg", 0)
    protocol, released_protocol = (read(path / name / "metrics.json")["protocol"] for path in (tmp_path, root))
    differing_keys = {key for key, value in released_protocol.items() if protocol[key] != value}
    assert differing_keys <= ({"dataset", "test_set"} if name == "episodic" else set())  # descriptions, in words


def test_a_stream_config_takes_the_released_keys():
    cfg = {"heads": {"lesson_weight": 3, "pseudo_label_weight": 1.5, "views": 2}, "guards": {"trusted": {}}}
    migrate_stream_config(cfg)
    assert cfg["heads"] == {"pseudo_label_weight": 3, "copies_per_example": 2}
    assert cfg["guards"]["trusted"]["class_tolerance"] == 5


def test_a_shot_list_opens_whole(read):
    assert BoxList.read(Path("two_stage/shots.json")).to_json() == read("two_stage/shots.json")


def test_a_fitted_detector_takes_new_images_and_streams(fsdet, read, tmp_path):
    options = "--cfg-options", "views=1", "folds=2", "train_cfg.max_iters=1"
    fsdet("add", "fitted/model.safetensors", "shapes/val", "-o", tmp_path / "m.safetensors", *options)
    assert len(read_model_file(tmp_path / "m.safetensors").examples) == 9
    fsdet("stream", "fitted/model.safetensors", "frames", "-o", tmp_path / "out", "--reviewer", "none", "--no-pictures")
    assert len(read(tmp_path / "out/predictions.json")) == 10


def test_a_fitted_classifier_takes_new_classes(fsdet, tmp_path):
    fsdet("add", "classifier/model.safetensors", "colors/base", "-o", tmp_path / "m.safetensors")
    assert fsdet_ext.load(tmp_path / "m.safetensors").classes == ["c2", "c3", "c0", "c1"]


def test_a_stream_resumes_and_rolls_back(fsdet, read, tmp_path):
    shutil.copytree("stream", out := tmp_path / "stream")
    flags = "-o", out, "--reviewer", "none", "--no-pictures", "--trusted", "shapes", "--labels", "shapes"
    options = "--cfg-options", "two_stage.train_cfg.max_iters=3", *LENIENT
    output = fsdet("stream", "mcnn/model.safetensors", "shapes/train", *flags, *options).out
    assert "Resuming after 10 frames, at version 3" in output and "Update 4 taken" in output
    assert read(out / "predictions.json")[:10] == read("stream/predictions.json")
    assert read(out / "metrics.json").keys() == read("stream/metrics.json").keys()
    assert (
        read_model_file(out / "model.safetensors").examples == read_model_file(Path("mcnn/model.safetensors")).examples
    )
    assert not any("examples" in read_raw(path)[0] for path in [out / "model.safetensors", *out.glob("versions/*")])
    fsdet("rollback", out)
    rolled_back = fsdet_ext.load(out / "model.safetensors")
    assert_same_predictions(rolled_back.predict("shapes/val/0.jpg", 0), read("predictions.json")["stream"])


def test_a_sweep_keeps_its_finished_experiments(fsdet, read):
    released = read("sweep/results.json")
    output = fsdet("sweep", "two_stage/resolved_config.py", "--shots", 1, "-o", "sweep", "--no-models").out
    assert "of which 1 are finished" in output and read("sweep/results.json") == released
