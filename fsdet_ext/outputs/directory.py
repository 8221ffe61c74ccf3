"""A locked output directory, in which a command replaces only its unedited outputs."""

import os
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import lru_cache, partial
from pathlib import Path

from filelock import Timeout

from fsdet_ext.errors import FsdetError
from fsdet_ext.files import check_writable, create_partial_directory, hold_lock, remove_partial_files, write_observers
from fsdet_ext.outputs.checks import InputFiles, reject_overwrite
from fsdet_ext.outputs.manifest import Entry, Manifest, compute_checksum

LOCK_NAME = ".fsdet.lock"
_CACHED_NAME_COUNT = 64  # `predict` records the same few files once per image


class OutputDirectory:
    """Created by `open_output_directory`. Methods take paths that start with `path`, or their resolved form."""

    def __init__(self, path: Path, owner: str, inputs: Iterable[Path], adopt: Callable[[Path], bool] | None) -> None:
        self.path = path
        self.owner = owner
        self._get_name = lru_cache(_CACHED_NAME_COUNT)(partial(_get_relative_name, path.absolute(), path.resolve()))
        self._inputs = InputFiles(inputs)
        self._adopt = adopt
        self._manifest = Manifest(path)
        self._names: set[str] = set()
        self._patterns: list[str] = []
        self._mutex = threading.RLock()
        self._resources = ExitStack()
        self._partial_directory: Path | None = None
        self.written_paths: set[Path] = set()  # by this run, except through `record`
        self._cleaned_directories = {(path / name).parent for name in self._manifest.entries}
        for directory in self._cleaned_directories:
            remove_partial_files(directory)

    def claim(self, names: Iterable[str] = (), patterns: Iterable[str] = ()) -> None:
        """Declare files, by relative POSIX path or glob pattern, that may be written. Raise on the first conflict."""
        names = list(names)
        patterns = list(patterns)
        paths = [self.path / name for name in names]
        paths += [path for pattern in patterns for path in sorted(self.path.glob(pattern))]
        for path in paths:
            self.check_replaceable(path)
        directories = {path.parent for path in paths} - self._cleaned_directories
        for directory in directories:
            remove_partial_files(directory)
        self._cleaned_directories |= directories
        self._names.update(names)
        self._patterns += patterns

    def check_replaceable(self, path: Path) -> None:
        """Raise if `path` exists and is an input, or is not an unedited output of `owner`."""
        if os.path.lexists(path):
            self._inputs.check_output(path)
            if conflict := self._find_conflict(path):
                reject_overwrite(path, conflict)

    def is_replaceable(self, path: Path) -> bool:
        """Return whether `path` exists, is not an input, and is an unedited output of `owner`."""
        return os.path.lexists(path) and path not in self._inputs and not self._find_conflict(path)

    def list_recorded(self) -> list[Path]:
        """Return the files that `owner` wrote, in this run or an earlier one. Some may be edited or deleted."""
        with self._mutex:
            return [self.path / name for name, entry in self._manifest.entries.items() if entry.owner == self.owner]

    def record(self, path: Path, checksum: str) -> None:
        """Record a write that bypasses `atomic_write`, before it happens. `checksum` is the new content's SHA-256."""
        with self._mutex:
            name = self._get_name(path)
            previous = self._manifest.entries.get(name)
            previous_checksums = previous.checksums[-1:] if previous and previous.owner == self.owner else ()
            self._manifest.add(name, Entry(self.owner, (*previous_checksums, checksum)))

    def announce(self, path: Path) -> None:
        """Record that a long write of `path` begins, so that after a kill any later run cleans its directory."""
        if not os.path.lexists(path):
            self.record(path, "")

    def write_bytes(self, path: Path, content: bytes) -> None:
        """Write one of many small files: like `atomic_write`, but without a lock and an fsync per file."""
        with self._mutex:
            if self._partial_directory is None:
                self._partial_directory = self._resources.enter_context(create_partial_directory(self.path))
            partial_path = self._partial_directory / "partial"
            partial_path.write_bytes(content)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._prepare_replacement(path, partial_path)
            shutil.move(partial_path, path)  # a subdirectory may be on another file system

    def move(self, source: Path, destination: Path) -> None:
        """Rename an output within the directory."""
        destination.parent.mkdir(parents=True, exist_ok=True)
        self._prepare_replacement(destination, source)
        source.replace(destination)
        self._remove_entry(source)

    def archive(self, paths: Iterable[Path], directory: Path) -> None:
        """Move the files among `paths`, except inputs, to `directory`, where no later run replaces them."""
        for path in paths:
            if path.is_file() and path not in self._inputs:
                destination = directory / self._get_name(path)
                destination.parent.mkdir(parents=True, exist_ok=True)
                path.rename(destination)
                self._remove_entry(path)

    def remove(self, paths: Iterable[Path]) -> int:
        """Delete the replaceable files among `paths`, and the subdirectories that become empty. Return the count."""
        removed_paths = [path for path in paths if self.is_replaceable(path)]
        for path in removed_paths:
            path.unlink()
            self._remove_entry(path)
        return len(removed_paths)

    def before_replace(self, path: Path, partial_path: Path) -> None:
        """Check a claimed file again, since it may have changed during the run, and record its new content."""
        if self._is_claimed(path):
            self._prepare_replacement(path, partial_path)

    def close(self) -> None:
        self._resources.close()
        with self._mutex, suppress(OSError):  # on a full disk the uncompacted manifest is just as valid
            self._manifest.compact()

    def _prepare_replacement(self, path: Path, source: Path) -> None:
        self.check_replaceable(path)
        # The current checksum stays valid, in case the process is killed before the rename.
        checksums = tuple(compute_checksum(file) for file in (path, source) if file.is_file())
        name = self._get_name(path)
        with self._mutex:
            self._manifest.add(name, Entry(self.owner, checksums))
            self.written_paths.add(self.path / name)

    def _remove_entry(self, path: Path) -> None:
        name = self._get_name(path)
        with self._mutex:
            self._manifest.discard(name)
        with suppress(OSError):  # not empty
            for parent in Path(name).parents[:-1]:
                (self.path / parent).rmdir()

    def _find_conflict(self, path: Path) -> str | None:
        """Return why the existing `path` is not an unedited output of `owner`."""
        entry = self._manifest.entries.get(self._get_name(path))
        if not path.is_file():
            return "is not a regular file"
        if entry is None:
            return None if self._adopt and self._adopt(path) else f"was not written by `fsdet {self.owner}`"
        if entry.owner != self.owner:
            return f"is an output of `fsdet {entry.owner}`"
        return None if compute_checksum(path) in entry.checksums else f"has changed since `fsdet {self.owner}` wrote it"

    def _is_claimed(self, path: Path) -> bool:
        try:
            name = self._get_name(path)
        except ValueError:
            return False
        return name in self._names or any(
            name.count("/") == pattern.count("/") and fnmatchcase(name, pattern) for pattern in self._patterns
        )


def _get_relative_name(absolute_root: Path, resolved_root: Path, path: Path) -> str:
    """Raise ValueError if `path` is outside the directory."""
    path = path.absolute()
    if path.is_relative_to(absolute_root):
        return path.relative_to(absolute_root).as_posix()
    return (path.parent.resolve() / path.name).relative_to(resolved_root).as_posix()


@contextmanager
def open_output_directory(
    path: Path,
    owner: str,
    inputs: Iterable[Path] = (),
    names: Iterable[str] = (),
    patterns: Iterable[str] = (),
    adopt: Callable[[Path], bool] | None = None,
    lock_timeout: float = 0,
) -> Iterator[OutputDirectory]:
    """Create and lock `path`, delete what killed processes left in it, and claim files in it.

    Args:
        owner: The subcommand. It may replace only files that were recorded under the same name.
        inputs: Files that are never replaced or deleted.
        names: Relative POSIX paths of the files that the command may write.
        patterns: Glob patterns, without `**`, for files whose names are not known yet. Every match must be replaceable.
        adopt: Whether an existing file that the manifest does not list is an output of `owner` from release 0.1.0.
        lock_timeout: Seconds to wait for another run that holds the lock.
    """
    with ExitStack() as stack:
        if not path.exists():
            stack.callback(_remove_if_empty, path)
        check_writable(path)
        try:
            stack.enter_context(hold_lock(path / LOCK_NAME, lock_timeout))
        except Timeout:
            raise FsdetError(
                f"Another fsdet command is running in {path}. Wait for it to end, or choose another output directory."
            ) from None
        output = OutputDirectory(path, owner, inputs, adopt)
        output.claim(names, patterns)
        stack.callback(output.close)
        write_observers.append(output)
        stack.callback(write_observers.remove, output)
        yield output


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
