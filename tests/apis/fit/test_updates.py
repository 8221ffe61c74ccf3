"""`add` and `stream` on a fitted detector."""

import csv
import shutil

import numpy as np
import pytest
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from PIL import Image

import fsdet_ext
from fsdet_ext.continual.reviewers.base import Reviewer
from fsdet_ext.engine.model_file import read_model_file

pytestmark = pytest.mark.pretrained
QUICK = "--cfg-options", "views=1", "folds=2", "train_cfg.max_iters=4"


@MODELS.register_module(force=True)
class ClassSwappingReviewer(Reviewer):
    def review(self, image, detections, track_lengths):
        return InstanceData(bboxes=detections.bboxes, scores=np.ones(len(detections)), labels=1 - detections.labels)


@pytest.fixture
def add(small_fit, fsdet, tmp_path):
    """Returns the stored models before and after."""

    def run(data, *options):
        paths = small_fit / "m.safetensors", tmp_path / "new.safetensors"
        fsdet("add", paths[0], data, "-o", paths[1], *QUICK, *options)
        return tuple(map(read_model_file, paths))

    return run


def count_labels(model):
    labels = [box["label"] for example in model.examples for box in example.annotation["boxes"]]
    return {name: labels.count(name) for name in model.info["classes"]}


def test_known_images_change_neither_the_counts_nor_the_estimate(add, small_fit):
    old, new = add(small_fit / "data")
    assert len(new.examples) == len(old.examples) and new.info["run"]["counts"] == old.info["run"]["counts"]
    assert new.info["run"]["estimate"]["value"] == pytest.approx(old.info["run"]["estimate"]["value"], abs=0.5)


def test_the_newest_label_wins(add, small_fit, tmp_path):
    (data := tmp_path / "data").mkdir()
    shutil.copy(small_fit / "data/train/0_0.png", data)
    labels = (small_fit / "data/train/0_0.xml").read_text()
    (data / "0_0.xml").write_text(labels.replace("star", "disc"))
    old, new = add(data)
    corrected = labels.count("star")
    expected = {"disc": count_labels(old)["disc"] + corrected, "star": count_labels(old)["star"] - corrected}
    assert corrected and count_labels(new) == new.info["run"]["counts"] == expected


def test_more_images_refit_the_thresholds_and_the_estimate(add, write_shapes, tmp_path):
    old, new = add(write_shapes(tmp_path / "more", ["star", "disc"], 2, 4))
    assert "groups" not in new.info["model"] and len(new.examples) == 6
    assert (old.info["run"]["estimate"]["pictures"], new.info["run"]["estimate"]["pictures"]) == (4, 6)
    assert all(np.not_equal(old.info["class_thresholds"], new.info["class_thresholds"]))


@pytest.mark.parametrize("option", ["tile=128", "model.backbone.patches=400", "model.test_cfg.nms_iou=0.2"])
def test_add_rejects_settings_that_fit_has_fixed(small_fit, fsdet, tmp_path, option):
    command = "add", small_fit / "m.safetensors", small_fit / "data", "-o", tmp_path / "m.safetensors"
    assert f"cannot change {option.partition('=')[0]}" in fsdet(*command, "--cfg-options", option, status=1).err


def test_add_names_a_missing_examples_file(small_fit, fsdet, tmp_path):
    model = shutil.copy(small_fit / "m.safetensors", tmp_path)
    assert (
        "m.examples.safetensors"
        in fsdet("add", model, small_fit / "data", "-o", tmp_path / "n.safetensors", status=1).err
    )


def test_a_fitted_model_serves_as_load_from(small_fit):
    options = (
        f"load_from={small_fit / 'm.safetensors'}",
        "model.backbone.patches=108",
        "train_cfg.max_iters=0",
        "views=1",
    )
    state = fsdet_ext.fit(small_fit / "data", cfg_options=options).stored.state
    name = "heads.0.proposal_head.similarity_conv.weight"
    assert state[name].equal(read_model_file(small_fit / "m.safetensors").state[name])


def test_a_detector_of_12_bit_images_ignores_a_hot_pixel(small_fit, tmp_path):
    def to_raw(path):  # a narrow range at a large offset, as from a radiometric camera
        return 2800 + 2 * np.asarray(Image.open(path).convert("L")).astype(np.uint16)

    shutil.copytree(small_fit / "data/train", data := tmp_path / "data")
    for path in data.glob("*.png"):
        Image.fromarray(to_raw(path)).save(path)
    options = "model.backbone.patches=108", "train_cfg.max_iters=0", "views=1", "folds=2"
    fsdet_ext.fit(data, cfg_options=options).save(tmp_path / "m.safetensors")
    model = fsdet_ext.load(tmp_path / "m.safetensors")
    raw = to_raw(small_fit / "data/test/1_0.png")
    expected = model.predict(raw)[0]
    raw[0, 0] = 65535
    assert expected["score"] > 0.5 and model.predict(raw)[0]["box"] == pytest.approx(expected["box"], abs=1.5)


@pytest.fixture
def stream(small_fit, write_shapes, fsdet, tmp_path):
    """Streams six images under a reviewer that swaps the two classes. Returns the update log."""
    inputs = write_shapes(tmp_path / "inputs", ["star", "disc"], 6, 7)

    def run(name, *flags, options=()):
        options = (
            "reviewers.none.type=ClassSwappingReviewer",
            "heads.pseudo_label_weight=30",
            "heads.copies_per_example=1",
            *options,
        )
        flags = "-o", tmp_path / name, "--reviewer", "none", "--no-pictures", *flags
        fsdet("stream", small_fit / "m.safetensors", inputs, *flags, "--cfg-options", *options)
        with (tmp_path / name / "updates.csv").open() as file:
            return list(csv.DictReader(file))

    return run


@pytest.mark.slow
def test_a_worse_model_does_not_take_over(stream, small_fit, fsdet, tmp_path, read):
    """The control run, with the gate open, shows that this update really is worse."""
    trusted = "--trusted", small_fit / "data"
    (rejected,) = stream("gated", *trusted, options=["guards.trusted.steps=[1.0]"])
    assert rejected["outcome"] == "refused" and "validation AP50" in rejected["reason"]
    assert (
        fsdet_ext.load(tmp_path / "gated/model.safetensors").stored.info
        == read_model_file(small_fit / "m.safetensors").info
    )
    (taken,) = stream("open", *trusted, options=["guards.trusted.tolerance=100", "guards.trusted.f1_tolerance=100"])
    assert taken["outcome"] == "taken"
    fsdet("eval", tmp_path / "open/model.safetensors", small_fit / "data", "-o", tmp_path / "scores")
    assert read(tmp_path / "scores/metrics.json")["overall"]["AP50"] < float(rejected["before"]) - 15


def test_a_fitted_detector_is_not_updated_without_trusted_images(stream, tmp_path, read):
    assert stream("out") == [] and read(tmp_path / "out/state/state.json")["version"] == 0
