"""A stream's output directory: the model's versions, the update log, and the state from which it resumes.

`state/state.json` is written atomically and last: what it names is on disk, and what it does not name is discarded.
"""

import csv
import filecmp
import json
import operator
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fsdet_ext.apis.model_config import get_config_path, write_model_config
from fsdet_ext.continual.replay import ReplayFrame
from fsdet_ext.engine.model_file import (
    FILE_NAME,
    StoredModel,
    get_examples_path,
    read_model_file,
    write_examples_file,
    write_weights_only,
)
from fsdet_ext.errors import FsdetError, validate_choice
from fsdet_ext.files import atomic_write, check_format, read_json, remove_partial_files, write_json
from fsdet_ext.outputs import OutputDirectory, open_output_directory
from fsdet_ext.outputs.manifest import compute_checksum

FORMAT = "fsdet_ext.stream"
VERSION = 2
CORRECTIONS_DIRECTORY = "corrections"  # exists only in a directory of `fsdet serve`
_ROLLBACK_LOCK_TIMEOUT = 5  # seconds; `fsdet serve` holds the lock only while it stores a version
_LOG_NAME = "updates.csv"
_LOG_COLUMNS = ("update", "frame", "outcome", "version", "pictures", "step", "before", "after", "seconds", "reason")
_VERSION_PATTERN = "versions/[0-9]*.safetensors"
_RELEASED_OUTPUTS = (
    *(FILE_NAME, _LOG_NAME, _VERSION_PATTERN),
    *("predictions.json", "predictions.csv", "metrics.json", "accuracy.png", "*.detections.mp4"),
)


@dataclass
class StreamState:
    frame_count: int = 0
    record_bytes: int = 0  # the valid length of `records.jsonl`
    version: int = 0  # in use
    versions: list[int] = field(default_factory=lambda: [0])
    updates: list[dict[str, Any]] = field(default_factory=list)
    replay_frames: list[ReplayFrame] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "format_version": VERSION,
            "frames": self.frame_count,
            "recorded": self.record_bytes,
            "version": self.version,
            "versions": self.versions,
            "updates": self.updates,
            "lessons": [frame.to_json() for frame in self.replay_frames],
        }


class StreamDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model_path = path / FILE_NAME
        self._state_path = path / "state" / "state.json"
        self._records_path = path / "state" / "records.jsonl"
        self._scratch_path = path / "state" / "update"
        self._output: OutputDirectory | None = None

    @property
    def is_started(self) -> bool:
        return self._state_path.is_file()

    @property
    def is_served(self) -> bool:
        """Whether `fsdet serve` writes the versions. A stream's directory may hold a user's `corrections` too."""
        has_records = self._records_path.is_file() and self._records_path.stat().st_size > 0
        return self.is_started and (self.path / CORRECTIONS_DIRECTORY).is_dir() and not has_records

    @property
    def output(self) -> OutputDirectory:
        """Available after `open`."""
        assert self._output is not None
        return self._output

    @contextmanager
    def open(
        self,
        inputs: Iterable[Path] = (),
        names: Iterable[str] = (),
        patterns: Iterable[str] = (),
        lock_timeout: float = 0,
    ) -> Iterator[StreamState]:
        """Lock the directory, claim the stream's files and those of `names` and `patterns`, and yield the state."""
        with open_output_directory(
            self.path, "stream", inputs, adopt=self._is_released_output, lock_timeout=lock_timeout
        ) as output:
            self._output = output
            names = FILE_NAME, get_examples_path(self.model_path).name, _LOG_NAME, *names
            output.claim(names, [_VERSION_PATTERN, *patterns])
            if not self.is_started:  # later, the user may edit it
                output.claim([get_config_path(self.model_path).name])
            remove_partial_files(self._state_path.parent)
            shutil.rmtree(self._scratch_path, ignore_errors=True)
            yield self._read_state() if self.is_started else StreamState()

    def initialize(self, first_model: StoredModel, state: StreamState) -> None:
        """Write the files that do not depend on the version in use, where they are missing."""
        is_new = not self.is_started
        if is_new:
            write_weights_only(self.get_version_path(0), first_model)
        if is_new or not get_config_path(self.model_path).exists():
            write_model_config(self.model_path, first_model.info)
        self._state_path.parent.mkdir(exist_ok=True)
        self.save_state(state)
        if first_model.examples and not get_examples_path(self.model_path).exists():
            write_examples_file(self.model_path, first_model.examples)

    @contextmanager
    def open_scratch_directory(self) -> Iterator[str]:
        """Yield an update's work directory. It holds copies of frames, so it lies inside the output directory."""
        self._scratch_path.mkdir(exist_ok=True)
        try:
            yield str(self._scratch_path.resolve())
        finally:
            shutil.rmtree(self._scratch_path, ignore_errors=True)

    def get_version_path(self, version: int) -> Path:
        return self.path / "versions" / f"{version}.safetensors"

    def save_state(self, state: StreamState) -> None:
        with self._records_path.open("ab") as records:
            os.fsync(records.fileno())
            state.record_bytes = records.tell()
        write_json(self._state_path, state.to_json(), indent=None)

    def publish(self, state: StreamState) -> None:
        """Make the model, the update log and the versions match a saved state.

        A version from `fsdet serve` has its own examples file, which is published and removed with it.
        """
        assert self._output is not None
        version_path = self.get_version_path(state.version)
        if get_examples_path(version_path).is_file():
            _copy_file(get_examples_path(version_path), get_examples_path(self.model_path))
        _copy_file(version_path, self.model_path)
        with (
            atomic_write(self.path / _LOG_NAME) as partial_path,
            partial_path.open("w", encoding="utf-8", newline="") as file,
        ):
            writer = csv.DictWriter(file, _LOG_COLUMNS, extrasaction="ignore")
            writer.writeheader()
            writer.writerows(state.updates)
        # An update that is running concurrently writes a higher number than any in the log.
        dropped_paths = list(map(self.get_version_path, set(range(len(state.updates) + 1)) - set(state.versions)))
        self._output.remove([*dropped_paths, *map(get_examples_path, dropped_paths)])

    def append_record(self, record: dict[str, Any]) -> None:
        with self._records_path.open("a", encoding="utf-8") as records:
            records.write(json.dumps(record) + "\n")

    def read_records(self) -> Iterator[dict[str, Any]]:
        with self._records_path.open(encoding="utf-8") as records:
            try:
                yield from map(json.loads, records)
            except ValueError as error:
                raise self._create_corruption_error(self._records_path, "is corrupt") from error

    def _read_state(self) -> StreamState:
        """Also discards the records that were written after the state, and migrates a version 1 directory."""
        stored = read_json(self._state_path)
        check_format(self._state_path, stored, FORMAT, VERSION)
        try:
            state = _parse_state(stored)
        except (ArithmeticError, KeyError, TypeError, ValueError) as error:
            raise self._create_corruption_error(self._state_path, f"is corrupt ({error!r})") from error
        with self._records_path.open("ab") as records:
            if records.tell() < state.record_bytes:
                raise self._create_corruption_error(self._records_path, "is truncated")
            records.truncate(state.record_bytes)
        if stored["format_version"] == 1:
            self._migrate_version_1(state)
        return state

    def _migrate_version_1(self, state: StreamState) -> None:
        """Every version of the model embeds the examples. They move to one file beside the model in use."""
        assert self._output is not None
        for path in (path for pattern in _RELEASED_OUTPUTS for path in self.path.glob(pattern)):
            if self._output.is_replaceable(path):
                self._output.record(path, compute_checksum(path))
        for version in state.versions:
            path = self.get_version_path(version)
            model = read_model_file(path)
            if model.examples:
                write_examples_file(self.model_path, model.examples)
                write_weights_only(path, model)
        self.publish(state)
        self.save_state(state)

    def _is_released_output(self, path: Path) -> bool:
        """Release 0.1.0 kept no manifest. The model in use must still be a copy of one of its versions."""
        stored = read_json(self._state_path) if self.is_started else None
        if not isinstance(stored, dict) or "origin" not in stored:
            return False
        if not any(path.match(pattern) for pattern in _RELEASED_OUTPUTS):
            return False
        versions = self.path.glob(_VERSION_PATTERN)
        return path != self.model_path or any(filecmp.cmp(path, version, shallow=False) for version in versions)

    def _create_corruption_error(self, path: Path, problem: str) -> FsdetError:
        return FsdetError(f"{path} {problem}. Stream {self.model_path} into a new directory.")


def _copy_file(source: Path, destination: Path) -> None:
    with atomic_write(destination) as partial_path:
        shutil.copyfile(source, partial_path)


def _parse_state(stored: dict[str, Any]) -> StreamState:
    state = StreamState(
        frame_count=stored["frames"],
        record_bytes=stored["recorded"],
        version=stored["version"],
        versions=sorted(stored["versions"]),
        updates=list(map(dict, stored["updates"])),
        replay_frames=list(map(ReplayFrame.from_json, stored["lessons"])),
    )
    counts = state.frame_count, state.record_bytes, state.version, *state.versions
    update_frames = [update["frame"] for update in state.updates]
    if min(map(operator.index, [*counts, *update_frames])) < 0:
        raise ValueError("a count is negative")
    if not {0, state.version} <= set(state.versions) or state.versions[-1] > len(state.updates):
        raise ValueError("its versions do not match its updates")
    json.dumps(state.to_json(), allow_nan=False)
    return state


def roll_back(path: Path, version: int | None) -> int:
    """Put an earlier version in use, by default the previous one, and return its number.

    Frames that were buffered after that version are dropped unless they are corrected: the next update would
    otherwise train on them again.
    """
    directory = StreamDirectory(path)
    if not directory.is_started:
        raise FsdetError(f"{path} is not the output directory of `fsdet stream` or `fsdet serve`.")
    with directory.open(lock_timeout=_ROLLBACK_LOCK_TIMEOUT) as state:
        if version is None and not state.version:
            raise FsdetError(f"{path} is at version 0, the first model.")
        if version is None:
            version = max(earlier for earlier in state.versions if earlier < state.version)
        state.version = validate_choice("version", version, state.versions)
        end_frame = state.updates[version - 1]["frame"] if version else 0
        state.replay_frames = [frame for frame in state.replay_frames if frame.index < end_frame or frame.is_corrected]
        state.updates.append(
            {"update": len(state.updates) + 1, "frame": state.frame_count, "outcome": "rolled back", "version": version}
        )
        directory.save_state(state)
        directory.publish(state)
    return version
