import pytest
from filelock import FileLock

from fsdet_ext.protocols import Experiment
from fsdet_ext.sweep.jobs import Job, Outcome, run_job

# A worker that imports this module exits as if it had been killed. The main process is unaffected.
EXIT_IN_WORKER = "import multiprocessing, os\nif multiprocessing.parent_process():\n    os._exit(9)\n"


def test_a_sweep_survives_failures_reuses_its_base_stage_and_resumes(fsdet, frozen_config, tmp_path, read, monkeypatch):
    grid = "--shots", 1, 2, "--support-seeds", 0, 1
    options = "-o", tmp_path / "out", "--cfg-options", f"cache_dir={tmp_path}", "--variant", "good"
    command = "sweep", frozen_config, *options
    log = fsdet(*command, *grid, "--jobs", 2).out
    assert "[4/4]" in log and " left" in log and len(list(tmp_path.glob("base/*"))) == 1
    fsdet("train", frozen_config, "--shot", 2, "--support-seed", 1, "--work-dir", tmp_path / "single_run")
    run_directory = tmp_path / "out/good/split1_2shot_generalized_seed1"
    assert (
        read(run_directory / "shots.json") == read(tmp_path / "single_run/shots.json")
        and (run_directory / "model.safetensors").is_file()
    )
    results = read(tmp_path / "out/results.json")
    scores = [
        read(run_directory.with_name(run_directory.name[:-1] + seed) / "metrics.json")["novel"]["AP50"] for seed in "01"
    ]
    assert [mean["novel"]["AP50"]["mean"] for mean in results["means"] if mean["shot"] == 2] == [sum(scores) / 2]
    assert results["published"] == []  # the classes are not VOC's

    modification_time = (run_directory / "metrics.json").stat().st_mtime_ns
    (tmp_path / "exit_in_worker.py").write_text(EXIT_IN_WORKER)
    monkeypatch.syspath_prepend(tmp_path)
    extra_variants = (
        *("--variant", "bad", "model.backbone.name=nonsense"),
        *("--variant", "after", "model.test_cfg.nms_iou=0.3"),
        *("--variant", "killed", "custom_imports.imports=[exit_in_worker]"),
    )
    outcome = fsdet(*command, *extra_variants, "--shots", 2, "--support-seeds", 1, "--no-models", status=1)
    assert "4 experiments, of which 1 are finished" in outcome.out and "2 of 4 experiments failed" in outcome.err
    results = read(tmp_path / "out/results.json")
    assert [mean["variant"] for mean in results["means"]] == ["good", "after"]
    assert results["unfinished"][f"bad/{run_directory.name}"].startswith("'nonsense' is not a timm model")
    assert results["unfinished"][f"killed/{run_directory.name}"].startswith("Its process was killed")
    assert (run_directory / "metrics.json").stat().st_mtime_ns == modification_time
    assert not list(tmp_path.glob("out/after/*/model.safetensors")) and not list(tmp_path.glob("out/*/*/*.pth"))
    assert "under other settings" in fsdet(*command, "precision=bf16", *grid, status=1).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--splits", "1", "4"], "Unknown VOC split 4"),
        (["--shots", "0"], "shot must be"),
        (["--variant", "../x"], "cannot name"),
        (["--variant", "model.channels=8"], "--variant NAME KEY=VALUE"),
        (["--variant", "a", "--variant", "A"], "named twice"),
        (["--variant", "a", "model.chanels=8"], "model.channels"),
        (["--variant", "a", "few_shot.shot=5"], "not from a variant"),
        (["--data-root", "nowhere"], "fsdet download voc"),
        (["--jobs", "0"], "1 or more"),
    ],
)
def test_a_bad_grid_is_rejected_before_any_experiment(fsdet, frozen_config, tmp_path, flags, message):
    assert message in fsdet("sweep", frozen_config, "-o", tmp_path / "out", *flags, status=1).err
    assert not (tmp_path / "out").exists()


def test_a_locked_experiment_is_skipped_and_an_exception_is_logged(tmp_path):
    def raise_error(command):
        raise KeyError("lost")

    job = Job("a", Experiment("voc", "root", ["train"], "test"), "settings", tmp_path)
    with FileLock(tmp_path / ".lock"):
        assert run_job(job, raise_error, True, wait_for_lock=False) == Outcome(is_locked=True)
    (tmp_path / "iter_5.pth").touch()  # from other settings
    assert run_job(job, raise_error, True, wait_for_lock=False).error == "KeyError: 'lost'"
    assert "Traceback" in job.log_path.read_text() and not (tmp_path / "iter_5.pth").exists()
