from pathlib import Path

import pytest

from fsdet_ext.apis.fitting import fit_config
from fsdet_ext.engine.config import read_config
from fsdet_ext.sweep.jobs import Outcome, run_job

TINY_FIT = "--cfg-options", "model.backbone.patches=108", "views=1", "folds=0", "train_cfg.max_iters=0"


@pytest.fixture(scope="module")
def datasets(tmp_path_factory, write_shapes):
    """Two data sets whose directories have the same name."""
    parent = tmp_path_factory.mktemp("domains")
    roots = [parent / "first/shapes", parent / "second/shapes"]
    for index, root in enumerate(roots):
        write_shapes(root / "train", ["star", "disc"], 4, 2 * index)
        write_shapes(root / "val", ["star", "disc"], 2, 2 * index + 1)
    return roots


@pytest.mark.pretrained
def test_an_experiment_fits_the_support_set_scores_as_eval_does_and_resumes(
    fsdet, datasets, tmp_path, read, monkeypatch
):
    def run_in_process(jobs, command, *_):
        return ((job, run_job(job, command, keep_model=True, wait_for_lock=False)) for job in jobs)

    def record_fit(cfg, data):
        fit_inputs.append(([image.path for image in data.boxes["train"]], cfg.own_data.unlabeled))
        cfg.own_data.unlabeled = None  # self-training is slow, and has its own tests
        return fit_config(cfg, data)

    fit_inputs = []
    monkeypatch.setattr("fsdet_ext.sweep.workers.run_jobs", run_in_process)
    monkeypatch.setattr("fsdet_ext.apis.detection.domain_experiment.fit_config", record_fit)
    flags = "--datasets", datasets[0], "--shots", 1, "--unlabeled-rest", "-o", tmp_path / "out"
    command = "sweep", "fit/detector.py", *flags, *TINY_FIT
    assert "TIDE" in fsdet(*command).out
    [(support, unlabeled)] = fit_inputs
    assert unlabeled and sorted(map(Path, support + unlabeled)) == sorted(datasets[0].glob("train/*.png"))

    [experiment] = read(tmp_path / "out/results.json")["experiments"]
    directory = tmp_path / "out" / experiment["name"]
    assert [image["path"] for image in read(directory / "shots.json")["pictures"]] == support
    fsdet("eval", directory / "model.safetensors", datasets[0], "-o", tmp_path / "eval")
    values = experiment["values"]
    assert values["AP"] == pytest.approx(read(tmp_path / "eval/metrics.json")["overall"]["AP"]) and values["AP"] > 0
    assert values["fit_seconds"] > 0 and values["seconds_per_image"] > 0 and values["estimate"] is None

    assert "of which 1 are finished" in fsdet(*command, "--batch-size", 2).out and len(fit_inputs) == 1
    assert "under other settings" in fsdet(*command, "score_threshold=0.4", status=1).err


@pytest.mark.slow
@pytest.mark.pretrained
def test_worker_processes_run_a_grid(fsdet, datasets, tmp_path, read):
    flags = "--datasets", *datasets, "--shots", "all", "--no-models", "-o", tmp_path
    fsdet("sweep", "fit/detector.py", *flags, *TINY_FIT, "folds=2")
    results = read(tmp_path / "results.json")
    assert [mean["dataset"] for mean in results["means"]] == ["first/shapes", "second/shapes", None]
    assert results["estimate_agreement"][0]["experiments"] == 2 and not list(tmp_path.rglob("*.safetensors"))


def test_the_grid_becomes_one_config_per_experiment(fsdet, datasets, tmp_path, monkeypatch):
    def fail_jobs(jobs, *_):
        planned_jobs.extend(jobs)
        return ((job, Outcome(error="Not started.")) for job in jobs)

    planned_jobs = []
    monkeypatch.setattr("fsdet_ext.sweep.workers.run_jobs", fail_jobs)
    grid = "--datasets", *datasets, datasets[0], "--shots", 1, "all", "--support-seeds", 1, 2, "--shot-unit", "boxes"
    variants = "--variant", "auto", "--variant", "complete", "own_data.partial_labels=False"
    outcome = fsdet("sweep", "fit/detector.py", *grid, *variants, "-o", tmp_path / "out", status=1)
    assert "12 of 12 experiments failed" in outcome.err and len({job.directory for job in planned_jobs}) == 12
    partial_labels = {}
    for job in planned_jobs[:8]:
        (tmp_path / "job.py").write_text(job.config_text)
        cfg = read_config(tmp_path / "job.py")
        partial_labels[job.variant, cfg.domain.shot] = cfg.own_data.partial_labels
    assert partial_labels == {
        ("auto", 1): True,
        ("complete", 1): False,
        ("auto", "all"): False,
        ("complete", "all"): False,
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shots", "0"], "or `all`"),
        (["--support-seeds", "-1"], "support_seed must be"),
        (["--holdout", "1"], "between 0 and 1"),
        (["--holdout", "0.99"], "0 support images"),
        (["--splits", "1"], "--splits does not apply"),
        (["--data-root", "x"], "--data-root does not apply"),
        (["--datasets", "nowhere"], "does not exist"),
        (["--cfg-options", "own_data.negatives=x"], "own_data.negatives would have no effect"),
        (["--variant", "a", "model.chanels=8"], "no setting 'model.chanels'"),
    ],
)
def test_a_bad_grid_is_rejected_before_any_experiment(fsdet, datasets, tmp_path, flags, message):
    command = "sweep", "fit/detector.py", "--datasets", datasets[0], "-o", tmp_path / "out"
    assert message in fsdet(*command, *flags, status=1).err
    assert not (tmp_path / "out").exists()


def test_the_kind_of_config_must_match_the_flags(fsdet, datasets):
    few_shot_config = "fsod/frozen/voc_split1_1shot.py"
    assert "pass --datasets" in fsdet("sweep", "fit/detector.py", status=1).err
    assert "`fit` config" in fsdet("sweep", few_shot_config, "--datasets", *datasets, status=1).err
    assert "needs --datasets" in fsdet("sweep", few_shot_config, "--unlabeled-rest", status=1).err
