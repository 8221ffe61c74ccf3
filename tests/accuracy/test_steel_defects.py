"""Accuracy floors of `fit` and `stream` on NEU-DET. Each lies a few points below the measured score."""

import json
import shutil

import pytest

from fsdet_ext.cli import main
from fsdet_ext.datasets.shots import shuffle_records
from fsdet_ext.datasets.user_data import read_data
from tools.streams.real import copy_images, select_shots

pytestmark = [pytest.mark.slow, pytest.mark.pretrained]


def compute_ap50(model, data):
    output = model.parent / "evaluation"
    assert main(["eval", str(model), str(data), "-o", str(output)]) == 0
    return json.loads((output / "metrics.json").read_text())["overall"]["AP50"]


@pytest.fixture(scope="module")
def root(real_data, tmp_path_factory):
    """A detector from two images per class, further training images without labels, and a third of `val`."""
    root = tmp_path_factory.mktemp("steel")
    data = read_data(real_data / "neu-det")
    train = shuffle_records(data.list_records(["train"]), "101")
    shots = select_shots(train, 2)
    others = [record for record in train if record not in shots]
    copy_images(root / "shots", shots)
    copy_images(root / "unlabeled", others[:120], with_labels=False)
    copy_images(root / "trusted", others[120:180])
    copy_images(root / "test", data.list_records(["val"])[::3])
    assert main(["fit", str(root / "shots"), "-o", str(root / "fitted/model.safetensors")]) == 0
    return root


@pytest.fixture(scope="module")
def fitted_ap50(root):
    return compute_ap50(root / "fitted/model.safetensors", root / "test")


def test_the_fitted_detector(fitted_ap50):
    assert fitted_ap50 > 33  # measured: 35.6


def test_a_stream_does_not_degrade_the_fitted_detector(root, fitted_ap50, fsdet):
    inputs = root / "fitted/model.safetensors", root / "unlabeled"
    flags = "--trusted", root / "trusted", "--foreground", "--no-pictures"
    fsdet("stream", *inputs, "-o", root / "stream", *flags)
    streamed_ap50 = compute_ap50(root / "stream/model.safetensors", root / "test")
    assert "validation" in (root / "stream/updates.csv").read_text()
    assert streamed_ap50 > fitted_ap50 - 1


def test_the_fitted_classifier(real_data, fsdet, tmp_path, read):
    for split, count in (("train", 5), ("val", 25)):
        paths = sorted((real_data / "neu-det" / split / "IMAGES").iterdir())
        for name in {path.stem.rpartition("_")[0] for path in paths}:
            (directory := tmp_path / "data" / split / name).mkdir(parents=True)
            for path in [path for path in paths if path.stem.rpartition("_")[0] == name][:count]:
                shutil.copy(path, directory)
    fsdet("fit", tmp_path / "data", "-o", tmp_path / "model.safetensors")
    fsdet("eval", tmp_path / "model.safetensors", tmp_path / "data", "-o", tmp_path / "evaluation")
    scores = read(tmp_path / "evaluation/metrics.json")["overall"]
    assert scores["pictures"] == 150
    assert scores["accuracy"] > 89 and scores["answered_right"] > 73  # measured: 92.7 and 78.7
