"""Atomic writes, JSON, digests and the cache directory."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

from filelock import FileLock
from platformdirs import user_cache_path

from fsdet_ext.errors import FsdetError

MAX_LABEL_BYTES = 16 << 20
_UUID_PATTERN = "[0-9a-f]" * 32
PARTIAL_FILE_PATTERN = f".*.{_UUID_PATTERN}.partial*"  # the temporary files of release 0.1.0, which had no lock
_PARTIAL_DIRECTORY_PREFIX = ".partial-"
_MAX_SAMPLED_FILES = 256
_DIGEST_LENGTH = 16  # hexadecimal digits


class WriteObserver(Protocol):
    def before_replace(self, path: Path, partial_path: Path) -> None:
        """Called before `atomic_write` renames `partial_path` to `path`. An exception cancels the write."""


write_observers: list[WriteObserver] = []  # the output directories that this process holds


@contextmanager
def atomic_write(path: Path, suffix: str = "") -> Iterator[Path]:
    """Yield a temporary path that ends in `suffix`. It replaces `path` once it is complete and synced to disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_partial_files_once(path.parent.absolute())
    try:
        # A directory, because safetensors creates another temporary file beside the path that it is given.
        with create_partial_directory(path.parent) as directory:
            partial_path = directory / f"partial{suffix}"
            partial_path.touch()
            mode = partial_path.stat().st_mode
            yield partial_path
            partial_path.chmod(mode)  # safetensors makes its files private, whatever the umask
            with partial_path.open("rb+") as file:
                os.fsync(file.fileno())
            for observer in tuple(write_observers):
                observer.before_replace(path, partial_path)
            partial_path.replace(path)
    except OSError as error:
        if error.errno and not error.filename:  # a full disk names no file
            error.filename = str(path)
        raise


@contextmanager
def create_partial_directory(parent: Path) -> Iterator[Path]:
    """Yield a hidden temporary directory in `parent`. If the process is killed, `remove_partial_files` deletes it."""
    directory = parent / f"{_PARTIAL_DIRECTORY_PREFIX}{uuid.uuid4().hex}"
    with hold_lock(directory.with_suffix(".lock")):
        try:
            directory.mkdir()
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def hold_lock(path: Path, timeout: float = -1) -> Iterator[None]:
    """Lock `path`, and delete it on release. Raise `filelock.Timeout` after `timeout` seconds, unless negative."""
    with FileLock(path).acquire(timeout):
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file
                path.unlink()


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files that killed processes left in `directory`. A live writer's files are locked."""
    for lock_path in directory.glob(f"{_PARTIAL_DIRECTORY_PREFIX}{_UUID_PATTERN}.lock"):
        with suppress(OSError), hold_lock(lock_path, timeout=0):  # `Timeout` is an OSError
            shutil.rmtree(lock_path.with_suffix(""), ignore_errors=True)
    for path in directory.glob(PARTIAL_FILE_PATTERN):
        with suppress(OSError):  # another user's file
            path.unlink()


# Listing a directory for each of the N files that are written to it would take quadratic time.
_remove_partial_files_once = lru_cache(maxsize=1024)(remove_partial_files)


def write_json(path: Path, value: object, indent: int | None = 2) -> None:
    write_text(path, json.dumps(value, indent=indent, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def check_writable(directory: Path) -> None:
    """Create `directory`, raise if it is read-only, and delete the temporary files of killed processes in it."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise FsdetError(f"{directory} is not writable ({error.strerror}). Choose another directory.") from error
    remove_partial_files(directory)


def read_json(path: Path, max_bytes: int = 2 << 30) -> Any:
    check_size(path, max_bytes)
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FsdetError(f"{path} is not valid JSON: {error}. Restore or export it again.") from error


def read_lines(path: Path) -> list[str]:
    """Return the stripped, non-blank lines of a label file or a list."""
    return [line.strip() for line in read_text(path).splitlines() if line.strip()]


def read_text(path: Path) -> str:
    check_size(path, MAX_LABEL_BYTES)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise FsdetError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def check_size(path: Path, max_bytes: int) -> None:
    if path.stat().st_size > max_bytes:
        raise FsdetError(f"{path} is over the limit of {max_bytes >> 20} MiB for this kind of file.")


def check_format(path: Path, header: object, format_name: str, max_version: int) -> None:
    """Reject a stored file that is not of the format `format_name`, or that a newer release wrote."""
    if not isinstance(header, Mapping) or header.get("format") != format_name:
        raise FsdetError(f"{path} is not a file of the format {format_name!r}.")
    version = header.get("format_version")
    if type(version) is not int or not 1 <= version <= max_version:
        raise FsdetError(
            f"{path} has format version {version!r}, and this release reads versions up to {max_version}. "
            "Upgrade fsdet-ext."
        )


def digest_json(value: object) -> str:
    """Return a short digest of JSON-serializable data, independent of the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:_DIGEST_LENGTH]


def hash_file(path: Path) -> str:
    """Return the content hash by which a model identifies a training image."""
    return hash_content(path.read_bytes())


def hash_content(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def digest_files(paths: Sequence[Path]) -> str:
    """Return a digest of every file's size and of a sample's content. Copying the files does not change it."""
    content = hashlib.sha256()
    stride = 1 + len(paths) // _MAX_SAMPLED_FILES  # checkpoints store the digest, so the sample must not change
    for path in paths[::stride]:
        content.update(path.read_bytes())
    return digest_json([content.hexdigest(), [path.stat().st_size for path in paths]])


def get_cache_directory(configured: str | None = None) -> Path:
    """Return the cache of base stages and banks: `configured`, else `$FSDET_CACHE`, else the user's cache."""
    return Path(configured or os.environ.get("FSDET_CACHE") or user_cache_path("fsdet_ext")).expanduser().resolve()
