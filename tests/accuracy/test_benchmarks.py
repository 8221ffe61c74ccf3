"""Accuracy floors of the two-stage and the frozen detector on short schedules."""

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.pretrained]


def test_the_two_stage_detector_learns_the_demo(fsdet, tmp_path, read):
    options = "base_stage.train_cfg.max_iters=130", "train_cfg.max_iters=60", "model.calibration.size=(256,192)"
    assert "novel AP50" in fsdet("demo", "-o", tmp_path, "--cfg-options", *options).out
    metrics = read(tmp_path / "metrics.json")
    assert metrics["base"]["AP50"] > 50 and metrics["novel"]["AP50"] > 50
    assert len(list(tmp_path.glob("pictures/*.jpg"))) == metrics["protocol"]["test_pictures"]
    scenes = tmp_path / "scenes/VOC2007"
    output = tmp_path / "predictions"
    fsdet("predict", tmp_path / "model.safetensors", scenes / "JPEGImages/test0000.jpg", "-o", output)
    top_label = read(output / "predictions.json")[0]["detections"][0]["label"]
    assert f">{top_label}<" in (scenes / "Annotations/test0000.xml").read_text()


def test_the_frozen_detector_on_voc(real_data, fsdet, tmp_path, read):
    """400 training and 150 test images of VOC-mini, at 5 shots and about a third of the default patch count."""
    source = real_data / "VOCdevkit/VOC2007"
    year = tmp_path / "VOCdevkit/VOC2007"
    (year / "ImageSets/Main").mkdir(parents=True)
    for name in ("Annotations", "JPEGImages"):
        (year / name).symlink_to(source / name)
    for split, count in (("train", 400), ("val", 150)):
        names = (source / f"ImageSets/Main/{split}.txt").read_text().split()[:count]
        (year / f"ImageSets/Main/{split}.txt").write_text("\n".join(names))
    data = "--data-root", year.parent, "--train-sets", "2007/train", "--test-set", "2007/val", "--shot", 5
    options = "--cfg-options", "model.backbone.patches=300", "base_stage.train_cfg.max_iters=300"
    fsdet("train", "fsod/frozen/voc_split1_1shot.py", *data, "--work-dir", tmp_path / "run", *options)
    metrics = read(tmp_path / "run/metrics.json")
    assert metrics["base"]["AP50"] > 43 and metrics["novel"]["AP50"] > 44  # measured: 47.2 and 48.5
