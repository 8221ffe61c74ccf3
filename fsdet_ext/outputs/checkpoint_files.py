"""The checkpoint files of a work directory. They are identified by content, so that a corrupt one can be replaced."""

import zipfile
import zlib
from pathlib import Path

from fsdet_ext.outputs.checks import InputFiles, reject_overwrite

FORMAT = "fsdet_ext.checkpoint"
POINTER_NAME = "last_checkpoint"
_ZIP_SIGNATURE = b"PK"
_PICKLE_PREFIX_BYTES = 1024  # `meta.format` is the first value in the pickle


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the `iter_N.pth` files, highest iteration first."""
    return sorted(filter(parse_iteration, directory.glob("iter_*.pth")), key=parse_iteration, reverse=True)


def parse_iteration(path: Path) -> int:
    """Return N of `iter_N.pth`, or 0 for another name."""
    digits = path.stem.removeprefix("iter_")
    return int(digits) if digits.isdecimal() else 0


def check_checkpoints_replaceable(directory: Path, inputs: InputFiles) -> None:
    """Raise if a training run in `directory` could overwrite an input, or a checkpoint of another program."""
    for path in list_checkpoints(directory):
        inputs.check_output(path)
        if _is_foreign(path):
            reject_overwrite(path, "is not a checkpoint of a few-shot config")


def remove_checkpoints(directory: Path) -> None:
    for path in list_checkpoints(directory):
        if not _is_foreign(path):
            path.unlink(missing_ok=True)
    (directory / POINTER_NAME).unlink(missing_ok=True)


def _is_foreign(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            pickle_names = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            if not pickle_names:
                return True
            with archive.open(pickle_names[0]) as pickle_file:
                return FORMAT.encode() not in pickle_file.read(_PICKLE_PREFIX_BYTES)
    except (zipfile.BadZipFile, zlib.error, ValueError, NotImplementedError, EOFError):
        with path.open("rb") as file:  # a truncated archive cannot be loaded by anyone
            return not _ZIP_SIGNATURE.startswith(file.read(len(_ZIP_SIGNATURE)))
