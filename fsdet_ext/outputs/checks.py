"""Checks that an output path is not an input."""

from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NoReturn

from fsdet_ext.errors import FsdetError
from fsdet_ext.files import check_writable


class InputFiles:
    """A set of files, compared by device and inode, so that links and letter case cannot hide a match."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._paths = list(paths)

    def __contains__(self, path: Path) -> bool:
        file_id = _get_file_id(path)
        return file_id is not None and file_id in self._file_ids

    def check_output(self, path: Path) -> None:
        if path in self:
            raise FsdetError(f"{path} is an input of this command, and would be overwritten. Choose another output.")

    @cached_property
    def _file_ids(self) -> set[tuple[int, int] | None]:
        return set(map(_get_file_id, self._paths))


def check_output_file(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Raise unless `path`, a file that the user named, is writable and is none of `inputs`."""
    if path.is_dir():
        raise FsdetError(f"{path} is a directory, and the output is a file. Choose another name.")
    InputFiles(inputs).check_output(path)
    check_writable(path.parent)


def reject_overwrite(path: Path, reason: str) -> NoReturn:
    raise FsdetError(f"{path} would be overwritten, but it {reason}. Move or delete it, or choose another output.")


def _get_file_id(path: Path) -> tuple[int, int] | None:
    with suppress(OSError, ValueError):  # ValueError: a null byte
        status = path.stat()
        return status.st_dev, status.st_ino
    return None
