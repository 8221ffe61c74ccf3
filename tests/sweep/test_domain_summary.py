import json

import pytest

from fsdet_ext.datasets.domains import DomainExperiment
from fsdet_ext.evaluation.error_breakdown import ERROR_TYPES
from fsdet_ext.sweep.domain_summary import name_datasets, summarize_domain_results
from fsdet_ext.sweep.jobs import Job
from fsdet_ext.sweep.outputs import write_outputs


def write_job(directory, root, shot, seed, ap50, estimate=None):
    """Return a started job, which is finished unless `ap50` is None."""
    experiment = DomainExperiment(root, shot, seed)
    job = Job("default", experiment, "settings", directory / experiment.name)
    job.directory.mkdir()
    job.config_path.write_text(job.config_text)
    if ap50 is not None:
        metrics = {
            "overall": {"AP": ap50 / 2, "AP50": ap50, "AP75": ap50 / 5},
            "errors": {name: index for index, name in enumerate(ERROR_TYPES)},
            "estimate": {"value": estimate, "interval": estimate and [estimate - 5, estimate + 5]},
            "fit_seconds": 30,
            "seconds_per_image": 0.25,
            "unscored_classes": ["rare"] if seed == 2 else [],
            "environment": {},
            "protocol": {
                "shot_source": "published ODinW files",
                "shot_unit": "images",
                "support_images": 3 + seed,
                "unlabeled_images": 0,
                "test_set": "val",
                "test_images": 9,
            },
        }
        job.metrics_path.write_text(json.dumps(metrics))
    return job


def test_the_tables_match_worked_values(tmp_path):
    rows = [
        ("/x", "all", 0, 80),
        ("/y", "all", 0, 90),
        ("/x", 1, 0, 10, 20),
        ("/y", 1, 0, 30, 30),
        ("/x", 1, 1, 20),
        ("/y", 1, 1, 50, 46),
        ("/x", 1, 2, 30),
        ("/y", 1, 2, None),
    ]
    jobs = [write_job(tmp_path, *row) for row in rows]
    results = summarize_domain_results("c.py", jobs, {jobs[-1].name: "killed"})
    assert results["grid"]["shot"] == [1, "all"]
    assert results["estimate_agreement"][0]["correlation"] == pytest.approx(520 / (344 * 800) ** 0.5)
    write_outputs(tmp_path, results)
    text = (tmp_path / "results.md").read_text(encoding="utf-8")
    for expected in (
        "Support: published ODinW files. Test: val. Mean ± standard deviation over support seeds 0, 1, 2.",
        "| 1 | x | 10.0 ± 5.0 | 20.0 ± 10.0 | 4.0 ± 2.0 |",
        "| 1 | Mean | 13.8 ± 5.3 (n=2) | 27.5 ± 10.6 (n=2) |",
        "| all | Mean | 42.5 | 85.0 | 17.0 |",
        "| 1 | y | 0.0 | 1.0 | 2.0 | 3.0 | 4.0 | 5.0 |",
        "| 1 | y | 38.0 | 40.0 | 30.0 | 250.0 |",
        "| all | x | n/a | 80.0 |",
        "| 1 | default | +2.0 | 4.7 | 0.99 | 2 of 3 |",
        "| 1 | x | published ODinW files, counting images | val, without the classes rare | 3 to 5 | 0 | 9 |",
        "| killed |",
    ):
        assert expected in text
    assert json.loads((tmp_path / "results.json").read_text()) == results and (tmp_path / "results.png").is_file()


def test_data_sets_with_one_name_are_distinguished():
    roots = ["/a/raw", "/b/c/raw", "/d/c/raw", "/raw", "/a/chess"]
    assert list(name_datasets(roots).values()) == ["a/raw", "b/c/raw", "d/c/raw", "/raw", "chess"]
    assert len({DomainExperiment(root, 1).name for root in roots}) == len(roots)
