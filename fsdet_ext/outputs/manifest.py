"""An output directory's record of which command wrote each file, and with which checksum."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from fsdet_ext.files import check_format, write_text

FORMAT = "fsdet_ext.outputs"
VERSION = 1
FILE_NAME = ".fsdet-outputs.jsonl"
_MAX_SUPERSEDED_LINES = 1000


@dataclass(frozen=True)
class Entry:
    """`checksums` ends with the newest. A kill before a recorded write takes effect leaves the one before it."""

    owner: str
    checksums: tuple[str, ...]


class Manifest:
    """A JSON Lines log: a header, then one line per write. `entries` maps relative POSIX paths to their records."""

    def __init__(self, directory: Path) -> None:
        self.path = directory / FILE_NAME
        self.entries: dict[str, Entry] = {}
        self._line_count = 0
        self._is_appendable = False  # a kill may have truncated the last line, so the first change rewrites the file
        self._is_modified = False
        if self.path.exists():
            self._read()

    def add(self, name: str, entry: Entry) -> None:
        """Record `entry` on disk. Call it before the write that it describes."""
        self.entries[name] = entry
        self._is_modified = True
        if not self._is_appendable or self._line_count > len(self.entries) + _MAX_SUPERSEDED_LINES:
            self._rewrite()
            return
        self._is_appendable = False
        with self.path.open("a", encoding="utf-8") as file:
            file.write(_format_line(name, entry))
        self._is_appendable = True
        self._line_count += 1

    def discard(self, name: str) -> None:
        self.entries.pop(name, None)
        self._is_modified = True

    def compact(self) -> None:
        """Drop superseded lines and the entries of deleted files. An empty manifest is deleted."""
        if not self._is_modified:
            return
        existing = {}
        for name, entry in self.entries.items():
            with suppress(OSError):
                (self.path.parent / name).lstat()
                existing[name] = entry
        self.entries = existing
        if self.entries:
            self._rewrite()
        else:
            self.path.unlink(missing_ok=True)

    def _rewrite(self) -> None:
        header = json.dumps({"format": FORMAT, "format_version": VERSION}) + "\n"
        write_text(self.path, header + "".join(_format_line(name, entry) for name, entry in self.entries.items()))
        self._line_count = len(self.entries)
        self._is_appendable = True

    def _read(self) -> None:
        for line in self.path.read_bytes().splitlines():
            with suppress(ValueError, TypeError, KeyError):  # a corrupt line only makes its file unknown
                record = json.loads(line)
                if "format" in record:
                    check_format(self.path, record, FORMAT, VERSION)
                elif _is_inside_directory(record["name"]):
                    self.entries[record["name"]] = Entry(record["owner"], tuple(record["sha256"]))


def compute_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _format_line(name: str, entry: Entry) -> str:
    return json.dumps({"name": name, "owner": entry.owner, "sha256": entry.checksums}) + "\n"


def _is_inside_directory(name: str) -> bool:
    return not Path(name).anchor and ".." not in PurePosixPath(name).parts
