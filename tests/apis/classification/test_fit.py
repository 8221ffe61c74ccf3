import csv
import shutil
import tarfile

import cv2
import numpy as np
import pytest
import torch
from PIL import Image

import fsdet_ext
from fsdet_ext.apis.classification.cross_validation import cross_validate
from fsdet_ext.apis.classification.fit import _add_estimate
from fsdet_ext.cli import main
from fsdet_ext.engine.model_file import StoredModel, read_model_file
from fsdet_ext.models.cls_heads.ridge import RidgeHead

CLASS_NAMES = ["=1+1", "<b>", "$a_$", "划痕"]
TINY_OPTIONS = ["model.backbone.name=test_vit", "model.backbone.weights=None", "model.size=32", "precision=fp32"]


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, write_class_images):
    root = tmp_path_factory.mktemp("fitted")
    for index, name in enumerate(CLASS_NAMES):
        write_class_images(root / "data/train" / name, 2 * index + 1, 1 if index == 3 else 5)
        write_class_images(root / "data/valid" / name, 2 * index + 1, 2, start=10)
    assert main(["fit", str(root / "data"), "-o", str(root / "m.safetensors"), "--cfg-options", *TINY_OPTIONS]) == 0
    return root


def make_unknown_image():
    return np.random.default_rng(0).integers(0, 2, (8, 8, 3), dtype=np.uint8) * np.uint8(255)


def test_fit_predicts_its_classes_and_omits_one_shot_classes_from_the_estimate(fitted):
    model = fsdet_ext.load(fitted / "m.safetensors")
    assert [model.predict(fitted / "data/valid" / name / "10.png")["label"] for name in CLASS_NAMES] == CLASS_NAMES
    estimate = model.stored.info["run"]["estimate"]
    assert (estimate["pictures"], estimate["value"], estimate["per_class"]["划痕"]) == (15, 100, None)
    assert model.predict(make_unknown_image())["label"] is None
    assert model.predict(make_unknown_image(), 0)["label"] in CLASS_NAMES


def test_predict_writes_json_csv_and_images(fitted, fsdet, tmp_path, read):
    Image.fromarray(make_unknown_image()).save(tmp_path / "unknown.png")
    fsdet(
        "predict",
        fitted / "m.safetensors",
        fitted / "data/valid/=1+1",
        tmp_path / "unknown.png",
        "-o",
        tmp_path / "out",
    )
    records = read(tmp_path / "out/predictions.json")
    assert [record["label"] for record in records] == ["=1+1", "=1+1", None]
    assert set(records[0]) == {"image", "label", "score"}
    with (tmp_path / "out/predictions.csv").open(encoding="utf-8-sig") as file:
        assert [row["label"] for row in csv.DictReader(file)] == ["'=1+1", "'=1+1", ""]
    assert len(list((tmp_path / "out").glob("*.detections.jpg"))) == 3


def test_eval_scores_held_out_images_and_flags_seen_ones(fitted, fsdet, tmp_path, read):
    data = shutil.copytree(fitted / "data/valid", tmp_path / "data")
    (data / "other").mkdir()
    Image.fromarray(make_unknown_image()).save(data / "other/unknown.png")
    shutil.copy(data / "<b>/10.png", data / "划痕/wrong.png")
    assert "learned from" not in fsdet("eval", fitted / "m.safetensors", data, "-o", tmp_path).out
    metrics = read(tmp_path / "metrics.json")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert metrics["overall"]["accuracy"] == pytest.approx(800 / 9) and metrics["unknown"]["none_of_these"] == 100
    assert "&lt;b&gt;" in page and "<b>" not in page and "wrong.png" in page
    assert "learned from 16" in fsdet("eval", fitted / "m.safetensors", fitted / "data/train", "-o", tmp_path).out


def test_add_needs_no_old_images(fitted, fsdet, tmp_path, write_class_images):
    write_class_images(tmp_path / "new/blue", 18, 3)
    write_class_images(tmp_path / "new/<B>", 3, 2, start=20)
    before = (fitted / "m.safetensors").read_bytes()
    fsdet("add", fitted / "m.safetensors", tmp_path / "new", "-o", tmp_path / "m.safetensors")
    model = fsdet_ext.load(tmp_path / "m.safetensors")
    assert model.stored.info["run"]["counts"] == {"$a_$": 5, "<b>": 7, "=1+1": 5, "划痕": 1, "blue": 3}
    assert [
        model.predict(path)["label"] for path in (tmp_path / "new/blue/0.png", fitted / "data/valid/$a_$/10.png")
    ] == ["blue", "$a_$"]
    assert (fitted / "m.safetensors").read_bytes() == before


def test_the_written_config_repeats_the_run(fitted, fsdet, tmp_path):
    fsdet("train", fitted / "m.config.py", "--work-dir", tmp_path)
    first, second = (
        fsdet_ext.load(path).predict(make_unknown_image(), 0)
        for path in (fitted / "m.safetensors", tmp_path / "model.safetensors")
    )
    assert first == second


def test_fit_rejects_a_single_class(fsdet, tmp_path, write_class_images):
    write_class_images(tmp_path / "data/only", 1)
    assert "needs two" in fsdet("fit", tmp_path / "data", "-o", tmp_path / "m.safetensors", status=1).err


def test_the_onnx_model_predicts_known_and_unknown_classes(exporter, fitted, fsdet, tmp_path):
    fsdet("export", fitted / "m.safetensors", "-o", tmp_path / "m.onnx", "--check-on", fitted / "data/valid")
    session = exporter.InferenceSession(tmp_path / "m.onnx")
    images = np.asarray(Image.open(fitted / "data/valid/<b>/10.png")), make_unknown_image()
    assert [int(session.run(None, {"image": image})[0]) for image in images] == [1, -1]


def read_run(path):
    return read_model_file(path).info["run"]


def test_add_replaces_known_images(fitted, fsdet, tmp_path):
    shutil.copytree(fitted / "data/train", tmp_path / "again")
    Image.open(tmp_path / "again/<b>/0.png").save(tmp_path / "again/<b>/resaved.bmp")
    fsdet("add", fitted / "m.safetensors", tmp_path / "again", "-o", tmp_path / "m.safetensors")
    before = read_run(fitted / "m.safetensors")
    after = read_run(tmp_path / "m.safetensors")
    assert (after["counts"], after["estimate"]) == (before["counts"], before["estimate"])


def test_the_newest_label_wins(fitted, fsdet, tmp_path):
    shutil.copytree(fitted / "data/train/划痕", tmp_path / "new/scratch")
    shutil.copy(fitted / "data/train/<b>/0.png", tmp_path / "new/scratch/relabeled.png")
    model = fsdet_ext.load(fitted / "m.safetensors")
    new_model = model.add(tmp_path / "new")
    assert new_model.stored.info["run"]["counts"] == {"$a_$": 5, "<b>": 4, "=1+1": 5, "scratch": 2}
    assert "=1+1" in new_model.score_changes
    assert model.stored.info["run"]["counts"] == {"$a_$": 5, "<b>": 5, "=1+1": 5, "划痕": 1}


def test_add_relabels_an_image_of_a_version_1_model(repo, fsdet, tmp_path):
    with tarfile.open(repo / "tests/fixtures/version_1.tar.xz") as archive:
        members = [member for member in archive if member.name.startswith(("classifier/", "colors/novel/"))]
        archive.extractall(tmp_path, members, filter="data")
    (tmp_path / "new/c3").mkdir(parents=True)
    shutil.copy(tmp_path / "colors/novel/c2/1.png", tmp_path / "new/c3")
    fsdet("add", tmp_path / "classifier/model.safetensors", tmp_path / "new", "-o", tmp_path / "m.safetensors")
    old = read_model_file(tmp_path / "classifier/model.safetensors").state["supports.features"]
    new = read_model_file(tmp_path / "m.safetensors")
    assert new.info["run"]["counts"] == {"c2": 2, "c3": 4}
    torch.testing.assert_close(new.state["supports.features"], old[[0, 2, 3, 4, 5, 1]], atol=1e-4, rtol=0)


def test_duplicates_within_one_fit_count_once(tmp_path, write_class_images):
    write_class_images(tmp_path / "a", 1, 2)
    write_class_images(tmp_path / "b", 3, 3)
    shutil.copy(tmp_path / "a/0.png", tmp_path / "a/copy.png")
    shutil.copy(tmp_path / "b/0.png", tmp_path / "a/conflict.png")
    run = fsdet_ext.fit(tmp_path, cfg_options=TINY_OPTIONS).stored.info["run"]
    assert (run["counts"], run["estimate"]["pictures"]) == ({"a": 2, "b": 2}, 4)


def test_the_unknown_result_is_an_error_in_the_estimate():
    labels = torch.tensor([0] * 5 + [1] * 5)
    features = torch.eye(16)[labels] + 0.02 * torch.randn(10, 16)
    features[0, 15] = 5  # closer to its class than to the other, but far from both
    head = RidgeHead(channels=16, num_classes=0)
    assert cross_validate(head, features, labels)[0].argmax(1).tolist() == labels.tolist()
    model = StoredModel({"supports.features": features, "supports.labels": labels}, {"classes": ["a", "b"], "run": {}})
    assert _add_estimate(model, head).info["run"]["estimate"]["per_class"] == {"a": 80, "b": 100}


def make_thermal_image(class_name, seed):
    """A range of about 200 counts at an offset of 30,000."""
    samples = np.random.default_rng(seed).normal(30_000, 4, (32, 32))
    samples[:, 16:] += {"warm": 100, "cold": -100}[class_name]
    return samples.astype(np.uint16)


@pytest.fixture(scope="module")
def thermal(tmp_path_factory):
    root = tmp_path_factory.mktemp("thermal")
    for class_name in ("cold", "warm"):
        (root / "data" / class_name).mkdir(parents=True)
        for seed in range(3):
            Image.fromarray(make_thermal_image(class_name, seed)).save(root / "data" / class_name / f"{seed}.png")
    fsdet_ext.fit(root / "data", cfg_options=TINY_OPTIONS).save(root / "m.safetensors")
    return root


@pytest.mark.parametrize("class_name", ["cold", "warm"])
def test_every_input_kind_uses_the_stored_intensity_mapping(thermal, tmp_path, class_name):
    model = fsdet_ext.load(thermal / "m.safetensors")
    samples = make_thermal_image(class_name, 9)
    samples[3, 3] = 65535
    cv2.imwrite(str(tmp_path / "color.png"), np.dstack([samples] * 3))
    expected = model.predict(samples, 0)
    assert expected["label"] == class_name
    sources = [tmp_path / "color.png", Image.open(tmp_path / "color.png"), Image.fromarray(samples), samples / 1]
    assert model.predict([*sources, model.read_image(tmp_path / "color.png")], 0) == [expected] * 5


def test_eval_and_add_use_the_stored_intensity_mapping(thermal, fsdet, tmp_path, read):
    for class_name in ("cold", "warm"):
        (tmp_path / "new" / class_name).mkdir(parents=True)
        Image.fromarray(make_thermal_image(class_name, 7)).save(tmp_path / "new" / class_name / "0.tiff")
    fsdet("eval", thermal / "m.safetensors", tmp_path / "new", "-o", tmp_path / "report")
    assert read(tmp_path / "report/metrics.json")["overall"]["answered_right"] == 100
    fsdet("add", thermal / "m.safetensors", tmp_path / "new", "-o", tmp_path / "m.safetensors")
    estimate = read_run(tmp_path / "m.safetensors")["estimate"]
    assert (estimate["value"], estimate["pictures"]) == (100, 8)


def test_the_onnx_model_takes_raw_samples(exporter, thermal, fsdet, tmp_path):
    fsdet("export", thermal / "m.safetensors", "-o", tmp_path / "m.onnx", "--check-on", thermal / "data")
    samples = np.dstack([make_thermal_image("warm", 9)] * 3).astype(np.float32)
    samples[0, 0] = np.nan
    label, score = exporter.InferenceSession(tmp_path / "m.onnx").run(None, {"image": samples})
    assert label == 1
    assert score == pytest.approx(fsdet_ext.load(thermal / "m.safetensors").predict(samples)["score"], abs=1e-3)
