import json
import shutil

import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from PIL import Image

import fsdet_ext
from fsdet_ext.apis.detection.realtime import training
from fsdet_ext.cli import main
from fsdet_ext.errors import FsdetError

pytestmark = pytest.mark.pretrained

TEACHER_OPTIONS = ["teacher_model.backbone.patches=108", "views=1", "folds=2", "train_cfg.max_iters=0"]
STUDENT_OPTIONS = ["model.image_size=128", "student.train_cfg.effective_batch=4"]


@pytest.fixture(scope="module")
def student(tmp_path_factory, write_shapes):
    """A directory with `m.safetensors`, and the sources of each of its training views."""
    root = tmp_path_factory.mktemp("student")
    write_shapes(root / "data/train", ["star", "disc"], 6, 0)
    write_shapes(root / "data/test", ["star", "disc"], 8, 1)
    write_shapes(root / "unlabeled", ["star", "disc"], 6, 2)
    shutil.copy(root / "data/train/0_0.png", root / "unlabeled")
    options = *TEACHER_OPTIONS, "pixel_training.train_cfg.max_iters=1", "student.train_cfg.max_iters=96"
    arguments = ["--preset", "realtime", "--unlabeled", str(root / "unlabeled"), "-o", str(root / "m.safetensors")]
    view_sources = []
    draw_layers = training.ViewDataset.draw_layers

    def record_layers(dataset, rng):
        layers = draw_layers(dataset, rng)
        view_sources.append({layer.source.sample.source for layer in layers})
        return layers

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training.ViewDataset, "draw_layers", record_layers)
        assert main(["fit", str(root / "data"), *arguments, "--cfg-options", *options, *STUDENT_OPTIONS]) == 0
    return root, view_sources


def test_the_student_learns_and_holds_no_teacher(student):
    root, _ = student
    assert main(["eval", str(root / "m.safetensors"), str(root / "data"), "-o", str(root / "report")]) == 0
    assert json.loads((root / "report/metrics.json").read_text())["overall"]["AP50"] > 0.5
    assert (root / "m.safetensors").stat().st_size < 16 << 20
    record = fsdet_ext.load(root / "m.safetensors").stored.info["run"]["training"]["distillation"]
    assert record["unlabeled_images"] == 6  # without the copy of a labeled image
    assert record["teacher_score"] > 0


def test_the_held_out_images_train_only_after_they_are_scored(student):
    root, view_sources = student
    run = fsdet_ext.load(root / "m.safetensors").stored.info["run"]
    before_validation = set().union(*view_sources[: 72 * 4])
    assert len(set(run["sources"]) - before_validation) == run["estimate"]["pictures"] > 0
    assert set(run["sources"]) < set().union(*view_sources[72 * 4 :])


def test_mmdet_runs_the_student_from_its_config(student):
    root, _ = student
    image = root / "data/test/1_0.png"
    detector = init_detector(str(root / "m.config.py"), str(root / "m.safetensors"), device="cpu")
    (expected,) = fsdet_ext.load(root / "m.safetensors", device="cpu").detect_images([Image.open(image)])
    actual = inference_detector(detector, str(image)).pred_instances
    torch.testing.assert_close(actual.bboxes[0], expected.bboxes[0], atol=0.05, rtol=0)


def test_add_learns_a_class_and_keeps_the_others(student, write_shapes, tmp_path):
    root, _ = student
    model = fsdet_ext.load(root / "m.safetensors")
    options = ["student.train_cfg.max_iters=48", STUDENT_OPTIONS[1]]
    extended = model.add(write_shapes(tmp_path / "new", ["square"], 4, 3), cfg_options=options)
    assert extended.classes == [*model.classes, "square"]
    assert len(extended.stored.examples) == 10
    old_score = model.evaluate(root / "data")["overall"]["AP50"]
    assert extended.evaluate(root / "data")["overall"]["AP50"] > old_score - 0.15
    assert extended.evaluate(write_shapes(tmp_path / "test", ["square"], 4, 4))["per_class"]["square"]["AP50"] > 0.4
    with pytest.raises(FsdetError, match=r"cannot change model\.image_size"):
        model.add(tmp_path / "new", cfg_options=["model.image_size=256"])


def test_a_stream_validates_its_updates_of_the_student(student, fsdet, tmp_path):
    root, _ = student
    options = "reviewer=none", "spacing=1", "realtime.update_after=4", "realtime.student.train_cfg.max_iters=3"
    flags = "--trusted", root / "data/test", "--foreground", "--no-pictures", "--cfg-options", *options
    tolerances = [f"guards.trusted.{name}=100" for name in ("tolerance", "class_tolerance", "f1_tolerance")]
    fsdet("stream", root / "m.safetensors", root / "unlabeled", "-o", tmp_path / "stream", *flags, *tolerances)
    assert "validation" in (tmp_path / "stream/updates.csv").read_text()
    first, updated = (fsdet_ext.load(path) for path in (root / "m.safetensors", tmp_path / "stream/model.safetensors"))
    changed = {name for name, tensor in first.stored.state.items() if not tensor.equal(updated.stored.state[name])}
    assert {name.partition(".")[0] for name in changed} == {"neck", "bbox_head"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(preset="fast"), "realtime"),
        (dict(preset="realtime", cfg_options=["model.backbone.name=resnet18"]), "MobileNets"),
        (dict(preset="realtime", cfg_options=["student.view.size=100"]), "multiple of 32"),
        (dict(preset="realtime", cfg_options=["student.tile=10"]), "tile size"),
    ],
)
def test_invalid_settings_are_rejected_before_the_teacher_trains(
    write_shapes, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.delattr("fsdet_ext.apis.detection.fit.fitting.fit_detector")
    with pytest.raises(FsdetError, match=message):
        fsdet_ext.fit(write_shapes(tmp_path / "data", ["star"], 2, 0), **arguments)
