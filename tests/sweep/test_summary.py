import json

import pytest
from PIL import Image

from fsdet_ext.errors import FsdetError
from fsdet_ext.protocols import Experiment
from fsdet_ext.sweep.jobs import Job
from fsdet_ext.sweep.outputs import write_outputs
from fsdet_ext.sweep.published import build_published_rows
from fsdet_ext.sweep.summary import estimate_mean, summarize_results
from fsdet_ext.visualization.tables import Table, format_latex, format_markdown

FULL_VOC_PROTOCOL = {
    "dataset": "voc",
    "protocol": "generalized",
    "train_sets": ["2007/trainval", "2012/trainval"],
    "test_set": "2007/test",
    "test_pictures": 4952,
    "metric": "voc07",
    "shot_source": "published lists",
}


def build_scores(novel_ap50):
    return {"novel": {"AP50": novel_ap50}, "base": {"AP50": None}, "overall": {"AP50": novel_ap50}}


def write_job(directory, shot, seed, novel_ap50, **extra_metrics):
    """Return a started job, which is finished unless `novel_ap50` is None."""
    experiment = Experiment("voc", "root", ["train"], "test", shot=shot, support_seed=seed)
    job = Job("a_b", experiment, "settings", directory / experiment.name)
    job.directory.mkdir()
    job.config_path.write_text(job.config_text)
    if novel_ap50 is not None:
        protocol = {**FULL_VOC_PROTOCOL, "test_set": "$5_<b>"}
        metrics = {**build_scores(novel_ap50), "protocol": protocol, "environment": {}, **extra_metrics}
        job.metrics_path.write_text(json.dumps(metrics))
    return job


def test_the_interval_matches_a_worked_example():
    assert estimate_mean([10, 12, 14]) == {"mean": 12, "ci95": pytest.approx(4.3027 * 2 / 3**0.5, abs=1e-3), "draws": 3}
    assert estimate_mean([7]) == {"mean": 7, "ci95": None, "draws": 1}


def test_a_mean_over_shots_uses_only_complete_seeds(tmp_path):
    ap50_by_shot_and_seed = {(1, 0): 10, (5, 0): 30, (1, 1): 20, (5, 1): 50, (1, 2): 90, (5, 2): None}
    jobs = [write_job(tmp_path, shot, seed, ap50) for (shot, seed), ap50 in ap50_by_shot_and_seed.items()]
    results = summarize_results("c.py", jobs, {jobs[-1].name: "out of | memory"})
    means = {mean["shot"]: (mean["novel"]["AP50"]["mean"], mean["novel"]["AP50"]["draws"]) for mean in results["means"]}
    assert means == {1: (40, 3), 5: (40, 2), "all": (27.5, 2)}
    write_outputs(tmp_path, results)
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    assert r"| a\_b | 1 | 40.0 ± 108.3 | 40.0 ± 127.1 (n=2) | 27.5 ± 95.3 (n=2) |" in text
    assert r"out of \| memory" in text and r"\$5\_\<b\>" in text and "Base AP50" not in text
    assert r"a\_b & 1 & 40.0 $\pm$ 108.3 &" in (tmp_path / "results.tex").read_text(encoding="utf-8")
    assert Image.open(tmp_path / "results.png").width > 500
    assert json.loads((tmp_path / "results.json").read_text())["unfinished"] == {jobs[-1].name: "out of | memory"}


def test_a_sweep_without_results_lists_its_errors(tmp_path):
    job = write_job(tmp_path, 1, 0, None)
    write_outputs(tmp_path, summarize_results("c.py", [job], {job.name: "killed"}))
    assert "| killed |" in (tmp_path / "results.md").read_text() and (tmp_path / "results.png").is_file()


def test_a_calibrated_test_gives_two_rows(tmp_path):
    results = summarize_results("c.py", [write_job(tmp_path, 1, 0, 35, without_calibration=build_scores(30))], {})
    assert [(mean["label"], mean["novel"]["AP50"]["mean"]) for mean in results["means"]] == [
        ("a_b", 30),
        ("a_b + calibration", 35),
    ]


def test_a_result_under_other_settings_is_neither_used_nor_overwritten(tmp_path):
    job = write_job(tmp_path, 1, 0, 35)
    with pytest.raises(FsdetError, match="under other settings"):
        Job(job.variant, job.experiment, "other settings", job.directory).is_finished()


def test_published_rows_list_their_differences():
    def list_differences(**overrides):
        return [row["differs"] for row in build_published_rows([{**FULL_VOC_PROTOCOL, **overrides}])]

    assert list_differences()[:4] == [[], [], ["other protocol (novel)"], ["protocol not confirmed"]]
    assert all("other data (the full benchmark)" in row for row in list_differences(test_set="2007/val"))
    assert list_differences(shot_source="seeded draw")[0] == ["other shots"] and list_differences(dataset="coco") == []


def test_tables_escape_markup():
    table = Table("50% & more", ["a"], [[r"[x] \input{y} ^~#"]])
    assert r"\caption{50\% \& more}" in format_latex(table)
    assert r"{[}x{]} \textbackslash{}input\{y\} \textasciicircum{}\textasciitilde{}\# \\" in format_latex(table)
    assert format_markdown(table) == "50% \\& more\n\n| a |\n| --- |\n| \\[x\\] \\\\input{y} ^\\~# |\n"
