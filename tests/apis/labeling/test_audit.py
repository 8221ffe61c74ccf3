import json
import shutil
from pathlib import Path

import pytest

import fsdet_ext
from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.files import hash_file
from fsdet_ext.structures.annotations import Box

TINY_OPTIONS = ["model.backbone.name=test_vit", "model.backbone.weights=None", "model.size=32", "precision=fp32"]


@pytest.fixture
def data(patch_detector, create_patch_image):
    """The model detects a dent in every image."""
    Path("data").mkdir()
    for index, (name, labels) in enumerate(
        {"right": ["Dent"], "wrong": ["<crack>"], "no": [], "new": ["rust"]}.items()
    ):
        image = create_patch_image(index, 0.8)
        image.save(f"data/{name}.png")
        write_annotation(Path(f"data/{name}.xml"), image.size, [Box(label, (0, 0, 16, 16)) for label in labels])
    return Path("data")


def test_check_ranks_and_draws_the_issues(fsdet, data, patch_detector, read):
    patch_detector.training_hashes = [hash_file(data / "no.png")]
    text = fsdet("check", data, "--model", "model").out
    assert "2 possible issues among 2 labels" in text and "learned from 1" in text and "no class rust" in text
    issues = read("label_audit/label_issues.json")["label_issues"]
    keys = ("image", "kind", "label", "predicted_label", "trained_on")
    assert [[issue[key] for key in keys] for issue in issues] == [
        ["wrong.png", "wrong class", "<crack>", "dent", False],
        ["no.png", "missing label", None, "dent", True],
    ]
    page = Path("label_audit/label_issues.html").read_text()
    assert page.count("data:image/jpeg") == 2 and "&lt;crack&gt;" in page and "<crack>" not in page
    for _ in range(2):  # the second run has the first one's files among the data
        report = json.loads(fsdet("check", data, "--model", "model", "--json", "-o", data / "audit").out)
        assert report["usable"] and report["label_issues"] == issues


def test_check_audits_only_readable_data_and_with_a_model(fsdet, data, patch_detector):
    assert "need --model" in fsdet("check", data, "-o", "out", status=1).err
    (data / "right.png").write_text("corrupt")
    assert "not audited" in fsdet("check", data, "--model", "model", status=1).out
    assert not patch_detector.image_count and not Path("label_audit").exists()


def test_a_classifier_scores_its_own_training_images_held_out(fsdet, tmp_path, write_class_images, read):
    for class_index, name in ((2, "red"), (6, "green")):
        write_class_images(tmp_path / "data" / name, class_index)
    wrong_path = shutil.move(tmp_path / "data/red/0.png", tmp_path / "data/green/wrong.png")
    model = fsdet_ext.fit(tmp_path / "data", cfg_options=TINY_OPTIONS)
    model.save(tmp_path / "model.safetensors")
    fsdet("check", tmp_path / "data", "--model", tmp_path / "model.safetensors", "-o", tmp_path / "out")
    (issue,) = read(tmp_path / "out/label_issues.json")["label_issues"]
    assert (issue["image"], issue["predicted_label"], issue["trained_on"]) == ("green/wrong.png", "red", True)
    fitted_scores = model.model.score_features(model.embed_files([wrong_path]))[0]
    assert issue["suspicion"] > fitted_scores[1] - fitted_scores[0] + 0.05
    outcome = fsdet("select", tmp_path / "model.safetensors", tmp_path / "data", "-o", tmp_path / "new", status=1)
    assert "12 are learned from" in outcome.err
