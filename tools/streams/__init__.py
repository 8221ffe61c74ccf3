"""The runs of tools/stream_experiments.py. Each is made of the commands that a user would type."""

from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

from filelock import FileLock

from fsdet_ext.cli import main
from fsdet_ext.files import read_json


def run_fsdet(directory: Path, *arguments: object) -> None:
    """Run the command that writes to `directory`, unless it has already finished."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    done_path, log_path = (directory.with_name(f"{directory.name}.{suffix}") for suffix in ("done", "log"))
    with FileLock(directory.with_name(f"{directory.name}.lock")):
        if not done_path.exists():
            with log_path.open("w", encoding="utf-8") as file, redirect_stdout(file), redirect_stderr(file):
                status = main(list(map(str, arguments)))
            if status:
                raise RuntimeError(log_path.read_text(encoding="utf-8"))
            done_path.touch()


def run_stream(directory: Path, model: Path, source: Path, options: list[str], *flags: object) -> Path:
    flags = (*flags, "--cfg-options", *options) if options else flags
    run_fsdet(directory, "stream", model, source, "-o", directory, "--no-pictures", *flags)
    return directory / "model.safetensors"


def compute_ap50(model: Path, data: Path) -> float:
    directory = model.parent / "scores"
    run_fsdet(directory, "eval", model, data, "-o", directory)
    return read_json(directory / "metrics.json")["overall"]["AP50"]
