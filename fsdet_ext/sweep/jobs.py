"""One experiment of a sweep, and the state of its directory. Several sweeps may share that directory."""

import contextlib
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fsdet_ext.datasets.domains import DomainExperiment
from fsdet_ext.errors import FsdetError
from fsdet_ext.outputs import open_output_directory
from fsdet_ext.outputs.checkpoint_files import remove_checkpoints
from fsdet_ext.outputs.configs import check_config_output, read_generated_config, write_generated_config
from fsdet_ext.protocols import AnyExperiment

Command = Callable[[Sequence[str]], int]  # takes a command line, returns its exit status

_MODEL_NAMES = ("model.safetensors", "model.examples.safetensors")
_ERROR_PREFIX = "fsdet: error: "


@dataclass(frozen=True)
class Job[E: AnyExperiment | DomainExperiment]:
    variant: str
    experiment: E
    config_text: str  # the text of a config that needs no flags
    directory: Path
    config_name: str = "config.py"  # the file name of the sweep's config

    @property
    def name(self) -> str:
        return f"{self.variant}/{self.experiment.name}"

    @property
    def metrics_path(self) -> Path:
        return self.directory / "metrics.json"

    @property
    def log_path(self) -> Path:
        return self.directory / "run.log"

    @property
    def config_path(self) -> Path:
        return self.directory / f"cell_{self.config_name}"

    @property
    def command_line(self) -> list[str]:
        """The arguments of the `fsdet` command that runs the experiment."""
        arguments = [str(self.config_path), f"--work-dir={self.directory}"]
        if isinstance(self.experiment, DomainExperiment):
            return ["sweep", *arguments, "--run-experiment"]
        return ["train", *arguments, "--resume"]

    @property
    def is_started(self) -> bool:
        """Whether the run in the directory was started with exactly these settings."""
        return self.config_path.is_file() and read_generated_config(self.config_path) == self.config_text

    def is_finished(self) -> bool:
        """Raise if the directory holds a result of other settings, or an edited config that a run would replace."""
        if self.is_started:
            return self.metrics_path.is_file()
        if self.metrics_path.is_file():
            raise FsdetError(
                f"{self.directory} holds a result under other settings. "
                "Choose another --work-dir or variant name, or delete that directory."
            )
        check_config_output(self.config_path)
        return False


@dataclass(frozen=True)
class Outcome:
    seconds: float = 0.0
    error: str | None = None
    is_locked: bool = False  # another sweep holds its lock


def run_job(job: Job[Any], command: Command, keep_model: bool, wait_for_lock: bool) -> Outcome:
    """Train and test the experiment, from its newest checkpoint if it has one. All output goes to its log."""
    start_time = time.monotonic()
    job.directory.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(job.directory / ".lock").acquire(blocking=wait_for_lock):
            if not job.is_finished() and not _run_training(job, command):
                return Outcome(error=_read_error(job.log_path))
            remove_checkpoints(job.directory)
            if not keep_model:
                with open_output_directory(job.directory, "train") as output:
                    output.remove(job.directory / name for name in _MODEL_NAMES)
    except Timeout:
        return Outcome(is_locked=True)
    return Outcome(time.monotonic() - start_time)


def _run_training(job: Job[Any], command: Command) -> bool:
    if not job.is_started:
        remove_checkpoints(job.directory)  # trained under other settings
        write_generated_config(job.config_path, job.config_text)
    with (
        job.log_path.open("w", buffering=1, encoding="utf-8") as log_file,
        contextlib.redirect_stdout(log_file),
        contextlib.redirect_stderr(log_file),
    ):
        try:
            return command(job.command_line) == 0
        except Exception:  # the other experiments continue after any error
            traceback.print_exc()
            return False


def _read_error(log_path: Path) -> str:
    """Return the command's error message, or else the last line of its traceback."""
    lines = log_path.read_text(encoding="utf-8").strip().splitlines()
    messages = [line for line in lines if line.startswith("fsdet: ")]
    last_line = messages[-1] if messages and _ERROR_PREFIX in messages[-1] else lines[-1]
    return last_line.removeprefix(_ERROR_PREFIX)
