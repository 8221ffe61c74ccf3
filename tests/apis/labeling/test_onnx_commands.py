"""`eval`, `select` and `check --model` on an exported model."""

import subprocess
import sys

import pytest

pytest.importorskip("onnxruntime")

import fsdet_ext
from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.structures.annotations import Box
from tests.deploy.onnx_graphs import draw_object, write_graph

SCRIPT = """
import sys
from fsdet_ext.cli import main
for command in ("eval model.onnx data", "select model.onnx data", "check data --model model.onnx"):
    assert main(command.split()) == 0
assert "torch" not in sys.modules
"""


@pytest.fixture
def model_path(tmp_path):
    """The model scores the object in `data`, which is labeled as a stain, 0.9 as a dent and 0.8 as a scratch."""
    image = draw_object()
    (tmp_path / "data").mkdir()
    image.save(tmp_path / "data/a.png")
    write_annotation(tmp_path / "data/a.xml", image.size, [Box("stain", (10, 20, 40, 30))])
    return write_graph(tmp_path / "model.onnx", overlapping_classes=[])


def test_the_commands_run_without_pytorch(model_path, tmp_path, repo, read, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(repo))
    subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, check=True)
    assert read(tmp_path / "evaluation/metrics.json")["confusion"][2] == [1, 0, 0, 0]
    assert (tmp_path / "selection/labels/a.txt").read_text().split()[::5] == ["0"]
    assert read(tmp_path / "label_audit/label_issues.json")["label_issues"][0]["predicted_label"] == "dent"


@pytest.mark.parametrize(("score_threshold", "expected_count"), [(None, 1), (0.7, 2), (0.1, 3)])
def test_eval_counts_the_detections_that_predict_returns(model_path, tmp_path, score_threshold, expected_count):
    model = fsdet_ext.load(model_path)
    overall = model.evaluate(tmp_path / "data", score_threshold=score_threshold)["overall"]
    assert overall["found"] + sum(overall["false"].values()) == expected_count
    assert len(model.predict(tmp_path / "data/a.png", score_threshold)) == expected_count
