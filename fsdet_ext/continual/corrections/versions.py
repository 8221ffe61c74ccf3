"""The versions of a served model. They are kept as a stream's are, so that `fsdet rollback` applies to them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import Timeout

from fsdet_ext.apis.model_config import get_config_path
from fsdet_ext.continual.directory import CORRECTIONS_DIRECTORY, StreamDirectory, StreamState
from fsdet_ext.engine.model_file import (
    StoredModel,
    digest_tensors,
    get_examples_path,
    read_model_file,
    write_model_file,
)
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import hold_lock

_LOCK_TIMEOUT = 60  # seconds; `fsdet rollback` holds the lock while it copies a model


class VersionDirectory:
    """The stream's lock is held only during a method, so that `fsdet rollback` works while the server runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.corrections_path = path / CORRECTIONS_DIRECTORY
        self._stream = StreamDirectory(path)
        self.model_path = self._stream.model_path
        self.get_version_path = self._stream.get_version_path

    @contextmanager
    def claim(self, model: StoredModel, model_path: Path, other_inputs: Sequence[Path] = ()) -> Iterator[None]:
        """Start or resume the versions of `model`, and exclude other servers until the block ends."""
        stream = self._stream
        if stream.is_started and not stream.is_served:
            raise FsdetError(f"{self.path} is the output directory of `fsdet stream`. Choose another -o.")
        is_published = stream.is_started and self.model_path.is_file() and model_path.samefile(self.model_path)
        inputs = [*other_inputs] if is_published else [model_path, get_examples_path(model_path), *other_inputs]
        with ExitStack() as locks:
            with stream.open(inputs, lock_timeout=_LOCK_TIMEOUT) as state:
                self.corrections_path.mkdir(exist_ok=True)
                try:
                    locks.enter_context(hold_lock(self.corrections_path / ".lock", timeout=0))
                except Timeout:
                    raise FsdetError(f"Another `fsdet serve` is running in {self.path}. Choose another -o.") from None
                if not stream.is_started:
                    self._initialize(model, state)
                elif not is_published and not _has_same_weights(read_model_file(self.get_version_path(0)), model):
                    raise FsdetError(f"{self.path} holds the versions of another model. Choose another -o.")
                stream.publish(state)  # also completes a commit that a kill interrupted
            yield

    def read_state(self) -> StreamState:
        with self._stream.open(lock_timeout=_LOCK_TIMEOUT) as state:
            return state

    def commit_update(
        self, entry: dict[str, Any], model: StoredModel | None, update_count: int, max_versions: int
    ) -> dict[str, Any]:
        """Log `entry`, and put `model` in use if there is one. Return the entry as it is logged.

        `update_count` is the length of the log when the update began. A rollback since then cancels the update.
        """
        with self._stream.open(lock_timeout=_LOCK_TIMEOUT) as state:
            number = len(state.updates) + 1
            if model and len(state.updates) != update_count:
                entry = entry | {"outcome": "cancelled", "reason": "the model was rolled back during the update"}
            elif model:
                write_model_file(self.get_version_path(number), _set_version(model, number))
                state.version = number
                state.versions = [0, *[*state.versions[1:], number][-max_versions:]]
            state.updates.append(entry | {"update": number, "frame": 0, "version": state.version})
            self._stream.save_state(state)
            self._stream.publish(state)
            return state.updates[-1]

    def _initialize(self, model: StoredModel, state: StreamState) -> None:
        first_model = _set_version(model, 0)
        write_model_file(self.get_version_path(0), first_model)  # with its examples, from which every update starts
        self._stream.initialize(first_model, state)
        get_config_path(self.model_path).unlink()  # it fixes the number of classes, which a version may change


def get_version(model: StoredModel) -> int:
    return int(model.info["run"]["training"].get("serve", {}).get("version", 0))


def _set_version(model: StoredModel, version: int) -> StoredModel:
    run = model.info["run"]
    training = run["training"] | {"serve": {"version": version}}
    return replace(model, info=model.info | {"run": run | {"training": training}})


def _has_same_weights(first: StoredModel, second: StoredModel) -> bool:
    return digest_tensors(first.state) == digest_tensors(second.state)
