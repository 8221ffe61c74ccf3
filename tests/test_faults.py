"""The commands, in separate processes, under SIGKILL, SIGINT, a full disk and no network.

FSDET_KILLS sets how often each command is killed.
"""

import multiprocessing
import os
import random
import runpy
import shutil
import signal
import time
from pathlib import Path

import pytest

from fsdet_ext.engine.checkpoints import read_stored_model
from fsdet_ext.engine.model_file import digest_tensors
from fsdet_ext.files import read_json
from fsdet_ext.outputs.checkpoint_files import list_checkpoints, parse_iteration

COMMAND_SCRIPT = Path(__file__).with_name("command_process.py")
KILL_COUNT = int(os.environ.get("FSDET_KILLS", "1"))
FIT_OPTIONS = "model.backbone.weights=None", "model.backbone.patches=36", "views=1", "folds=2", "train_cfg.max_iters=6"
STREAM_OPTIONS = (
    *("two_stage.update_after=3", "two_stage.train_cfg.max_iters=2", "guards.trusted.pictures=4"),
    *(f"guards.trusted.{key}=100" for key in ("tolerance", "class_tolerance", "f1_tolerance")),
)


@pytest.fixture
def log_path(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def start_command(log_path):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["fsdet_ext.continual.streaming"])

    def start_process(arguments, max_file_size=0):
        log_path.write_text("")
        script_globals = {"TASK": (arguments, dict(os.environ), log_path, max_file_size)}
        process = context.Process(target=runpy.run_path, args=(str(COMMAND_SCRIPT), script_globals))
        process.start()
        return process

    return start_process


@pytest.fixture
def run_command(start_command):
    """Run a command to its end, and return its exit code."""

    def run_process(arguments, max_file_size=0):
        process = start_command(arguments, max_file_size)
        process.join()
        return process.exitcode

    return run_process


@pytest.fixture
def build_arguments(tiny_config, frozen_config, trained, scenes):
    """Return a subcommand's arguments for an output directory."""
    model = trained / "model.safetensors"
    stream_flags = "--reviewer", "none", "--foreground", "--trusted", scenes
    return lambda subcommand, output: {
        "train": ["train", tiny_config, "--work-dir", output, "--resume", "--cfg-options", "train_cfg.max_iters=10"],
        "sweep": ["sweep", frozen_config, "--shots", 1, 2, "--support-seeds", 0, 1, "-o", output],
        "fit": ["fit", scenes, "-o", output / "model.safetensors", "--cfg-options", *FIT_OPTIONS],
        "stream": ["stream", model, scenes, "-o", output, *stream_flags, "--cfg-options", *STREAM_OPTIONS],
        "predict": ["predict", model, scenes, "-o", output],
    }[subcommand]


def read_checksums(directory):
    """Read every file that has its final name, and return the checksums of the models and checkpoints."""
    files = [path for path in directory.rglob("[!.]*") if path.is_file()]
    assert all(read_json(path) is not None for path in files if path.suffix == ".json")
    models = [path for path in files if path.suffix in (".pth", ".safetensors") and ".examples" not in path.suffixes]
    return {str(path.relative_to(directory)): digest_tensors(read_stored_model(path).state) for path in models}


def read_final_checksums(directory):
    return {name: digest for name, digest in read_checksums(directory).items() if name.endswith("model.safetensors")}


def list_finished_work(subcommand, directory):
    if subcommand == "stream":
        state_path = directory / "state/state.json"
        return read_json(state_path)["updates"] if state_path.exists() else []
    return [(path, path.stat().st_mtime_ns) for path in directory.rglob("metrics.json") if subcommand == "sweep"]


def wait_for_file(pattern, directory, process):
    while not any(directory.glob(pattern)):
        assert process.is_alive(), f"The process exited without writing {pattern}"
        time.sleep(0.01)


def read_last_message(log_path):
    log = log_path.read_text()
    assert "Traceback" not in log, log
    return log.splitlines()[-1]


@pytest.mark.parametrize("subcommand", ["train", "sweep", "fit", "stream"])
def test_a_kill_corrupts_nothing_and_loses_no_finished_work(
    subcommand, start_command, run_command, build_arguments, log_path, tmp_path
):
    process = start_command(build_arguments(subcommand, tmp_path / "uninterrupted"))
    start_time = time.monotonic()
    process.join()
    duration = time.monotonic() - start_time
    assert process.exitcode == 0, log_path.read_text()
    expected_checksums = read_final_checksums(tmp_path / "uninterrupted")
    for seed in range(KILL_COUNT):
        output = tmp_path / str(seed)
        arguments = build_arguments(subcommand, output)
        process = start_command(arguments)
        process.join(duration * random.Random(f"{subcommand}{seed}").uniform(0.25, 0.9))
        process.kill()
        process.join()
        read_checksums(output)
        finished_work = list_finished_work(subcommand, output)
        checkpoints = list_checkpoints(output)

        assert run_command(arguments) == 0, log_path.read_text()
        assert all(item in list_finished_work(subcommand, output) for item in finished_work)
        if checkpoints:
            assert f"Resumed from iteration {parse_iteration(checkpoints[0])}" in log_path.read_text()
        if subcommand == "stream":
            assert len(read_json(output / "predictions.json")) == 17
            assert read_checksums(output)
        else:
            assert read_final_checksums(output) == expected_checksums
        shutil.rmtree(output)


def test_a_resumed_stream_deletes_the_temporary_files_of_a_killed_run(
    start_command, run_command, build_arguments, tmp_path
):
    output = tmp_path / "output"
    arguments = build_arguments("stream", output)
    process = start_command(arguments)
    wait_for_file("state/update/*.bmp", output, process)
    process.kill()
    process.join()
    (output / f".run.mp4.{'a' * 32}.partial.mp4").touch()
    foreign_path = output / ".notes.partial"
    foreign_path.touch()
    assert run_command(arguments) == 0
    assert [*output.rglob("*.bmp"), *output.glob(".*partial*")] == [foreign_path]


@pytest.mark.parametrize("subcommand", ["train", "fit", "stream", "predict"])
def test_a_full_disk_leaves_earlier_outputs_intact(
    subcommand, run_command, build_arguments, trained, scenes, fsdet, log_path, tmp_path
):
    output = tmp_path / "output"
    if subcommand == "predict":
        fsdet("predict", trained / "model.safetensors", scenes / "VOC2007/JPEGImages/test0000.jpg", "-o", output)
    elif subcommand != "stream":
        shutil.copytree(trained, output, ignore=shutil.ignore_patterns("*.pth", "last_checkpoint"))
    expected = {path: path.read_bytes() for path in output.glob("[!.]*") if path.is_file() and path.suffix != ".py"}
    max_file_size = 4000 if subcommand == "predict" else 100_000
    assert run_command(build_arguments(subcommand, output), max_file_size) == 1
    assert "too large" in read_last_message(log_path)
    assert {path: path.read_bytes() for path in expected} == expected
    assert not list(output.rglob(".*partial*"))
    read_checksums(output)


@pytest.mark.parametrize("subcommand", ["train", "stream"])
def test_sigint_exits_with_one_message(subcommand, start_command, build_arguments, log_path, tmp_path):
    output = tmp_path / "output"
    process = start_command(build_arguments(subcommand, output))
    wait_for_file("iter_2.pth" if subcommand == "train" else "versions/1.safetensors", output, process)
    os.kill(process.pid, signal.SIGINT)
    process.join()
    assert process.exitcode == 130
    assert "interrupted" in read_last_message(log_path)
    assert read_checksums(output)


@pytest.mark.parametrize("subcommand", ["train", "sweep", "fit", "stream", "predict"])
def test_a_read_only_directory_is_reported_before_any_work(subcommand, fsdet, build_arguments, tmp_path):
    read_only_path = tmp_path / "read_only"
    if os.geteuid():
        read_only_path.mkdir(0o500)
    else:  # root ignores permissions, but cannot create a directory in a file
        read_only_path.touch()
    outcome = fsdet(*build_arguments(subcommand, read_only_path / "run"), status=1)
    assert str(read_only_path) in outcome.err
    assert len(outcome.err.splitlines()) == 1
    assert "Iter(train)" not in outcome.out


def test_an_offline_first_use_names_the_file_to_download(fsdet, scenes, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert "fetch model.safetensors from" in fsdet("fit", scenes, "-o", tmp_path / "m.safetensors", status=1).err
