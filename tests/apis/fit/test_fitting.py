"""From a directory to a model, on generated scenes with the bundled head."""

import shutil

import numpy as np
import pytest
from PIL import Image

import fsdet_ext
from fsdet_ext.apis.detection.fit import base_heads
from fsdet_ext.cli import main
from fsdet_ext.datasets.media.video import Video, write_video
from fsdet_ext.datasets.user_data import read_data

pytestmark = pytest.mark.pretrained
QUICK = "--cfg-options", "views=1", "folds=2", "train_cfg.max_iters=4", "pixel_training.train_cfg.max_iters=2"


@pytest.fixture(scope="module")
def root(tmp_path_factory, write_shapes):
    root = tmp_path_factory.mktemp("fitted")
    write_shapes(root / "data/train", ["star", "disc"], 5, 0)
    write_shapes(root / "data/test", ["star", "disc"], 4, 1)
    assert main(["fit", str(root / "data"), "-o", str(root / "m.safetensors"), *QUICK]) == 0
    return root


def test_the_bundled_weights_are_small_and_name_no_directory():
    for path in (base_heads.PATH, base_heads.PIXEL_BRANCH_PATH):
        assert path.stat().st_size < 5e6 and b'\\"/' not in path.read_bytes()[:20000]


def test_fit_then_eval(root, fsdet, tmp_path, read):
    assert "learned from" not in fsdet("eval", root / "m.safetensors", root / "data", "-o", tmp_path).out
    metrics = read(tmp_path / "metrics.json")
    run = fsdet_ext.load(root / "m.safetensors").stored.info["run"]
    assert metrics["overall"]["AP50"] > 80 and metrics["protocol"]["test_pictures"] == 4
    assert run["estimate"]["interval"][0] < run["estimate"]["value"] and run["estimate"]["pictures"] >= 4
    assert "data:image/png" in (tmp_path / "report.html").read_text()
    assert "learned from 5" in fsdet("eval", root / "m.safetensors", root / "data/train", "-o", tmp_path).out


def test_the_written_config_repeats_the_run(root, fsdet, tmp_path):
    fsdet("train", root / "m.config.py", "--work-dir", tmp_path)
    first, second = (fsdet_ext.load(path) for path in (root / "m.safetensors", tmp_path / "model.safetensors"))
    assert first.predict(root / "data/test/1_0.png") == second.predict(root / "data/test/1_0.png") != []


@pytest.mark.parametrize("kind", ["coco", "yolo"])
def test_predictions_come_back_as_labels_and_are_never_overwritten(root, fsdet, tmp_path, read, kind):
    command = "predict", root / "m.safetensors", root / "data/test/1_0.png", "-o", tmp_path, "--labels", kind
    fsdet(*command)
    (record,) = read(tmp_path / "predictions.json")
    (image,) = read_data(tmp_path / "labels").boxes["all"]
    assert [box.label for box in image.boxes] == [detection["label"] for detection in record["detections"]] != []
    np.testing.assert_allclose(
        [b.xyxy for b in image.boxes], [detection["box"] for detection in record["detections"]], atol=0.02
    )
    assert "may hold your corrections" in fsdet(*command, status=1).err


def test_a_truncated_video_is_read_to_its_last_good_frame(root, fsdet, tmp_path, read):
    import cv2

    writer = cv2.VideoWriter(str(cut := tmp_path / "cut.avi"), cv2.VideoWriter.fourcc(*"MJPG"), 5, (160, 120))
    for _ in range(6):
        writer.write(cv2.imread(str(root / "data/test/1_0.png")))
    writer.release()
    cut.write_bytes(cut.read_bytes()[: cut.stat().st_size * 2 // 3])
    (tmp_path / "broken.mp4").write_text("no video")
    outcome = fsdet("predict", root / "m.safetensors", tmp_path, "-o", tmp_path / "out", status=1)
    records = read(tmp_path / "out/predictions.json")
    assert "broken.mp4" in outcome.err and [record["frame"] for record in records] == list(range(len(records)))
    assert 1 < len(records) == len(list(Video(tmp_path / "out/cut.detections.mp4"))) < 6 and records[0]["detections"]
    with write_video(tmp_path / "odd.mp4", 5) as add:
        add(Image.new("RGB", (33, 21)))
    assert [frame.size for frame in Video(tmp_path / "odd.mp4")] == [(32, 20)]


def test_tiles_detect_an_object_that_is_tiny_in_the_whole_image(root):
    model = fsdet_ext.load(root / "m.safetensors")
    large = Image.new("RGB", (2400, 120), (70, 70, 70))
    large.paste(Image.open(root / "data/test/1_0.png"), (1100, 0))
    expected = model.predict(root / "data/test/1_0.png")[0]
    model.tile = 170
    assert any(
        detection["label"] == expected["label"]
        and np.allclose(np.subtract(detection["box"], (1100, 0) * 2), expected["box"], atol=5)
        for detection in model.predict(large)
    )


def test_a_new_class_changes_no_old_detection(root, fsdet, tmp_path, write_shapes):
    shutil.copy(root / "m.safetensors", old := tmp_path / "old.safetensors")
    shutil.copy(root / "m.examples.safetensors", tmp_path / "old.examples.safetensors")
    new = tmp_path / "new.safetensors"
    data = write_shapes(tmp_path / "new", ["moon"], 2, 2)
    photo = root / "data/test/1_1.png"
    assert "another name" in fsdet("add", old, data, "-o", old, status=1).err
    assert "unchanged" in fsdet("add", old, data, "-o", new, *QUICK, "--no-examples").out
    before, after = fsdet_ext.load(old), fsdet_ext.load(new)
    assert old.read_bytes() == (root / "m.safetensors").read_bytes() and after.classes == ["disc", "star", "moon"]
    assert [detection for detection in after.predict(photo, 0) if detection["label"] != "moon"] == before.predict(
        photo, 0
    )
    assert "moon" in [
        detection["label"] for detection in after.predict(write_shapes(tmp_path / "unseen", ["moon"], 1, 3) / "3_0.png")
    ]
    assert not after.stored.examples and not list(tmp_path.glob("new.examples*"))
    assert "saved without" in fsdet("add", new, data, "-o", tmp_path / "3.safetensors", status=1).err
