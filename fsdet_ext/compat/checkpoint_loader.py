"""`torch.load` rejects the stock Runner's checkpoints. Allow the types that they hold, and nothing else.

Remove when mmengine saves checkpoints that load with `weights_only=True`.
"""

import pickle
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine.logging import HistoryBuffer
from mmengine.runner import CheckpointLoader
from mmengine.runner.checkpoint import load_from_local
from torch.serialization import MAP_LOCATION

from fsdet_ext.errors import FsdetError

type _SafeGlobal = Callable[..., Any] | tuple[Callable[..., Any], str]

_LOCAL_SCHEME = ""
_SAFE_GLOBALS_LOCK = threading.RLock()  # PyTorch has one allow-list per process


def _get_statistic_method(owner: object, name: str) -> Any:
    """Replaces `getattr`, by which a pickled HistoryBuffer references its methods."""
    if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
        raise pickle.UnpicklingError(f"getattr({owner!r}, {name!r}) is not allowed")
    return getattr(HistoryBuffer, name)


def _list_runner_globals() -> list[_SafeGlobal]:
    constructors: list[Any] = [value.__reduce__()[0] for value in (np.empty(0), np.float64(0))]
    return [
        HistoryBuffer,
        (_get_statistic_method, "builtins.getattr"),
        np.ndarray,
        np.dtype,
        *{type(np.dtype(code)) for code in "?bhilqBHILQefd"},
        *(
            (constructor, f"numpy.{core}.multiarray.{constructor.__name__}")
            for constructor in constructors
            for core in ("core", "_core")
        ),
    ]


def _get_pickled_name(entry: _SafeGlobal) -> str:
    return entry[1] if isinstance(entry, tuple) else f"{entry.__module__}.{entry.__qualname__}"


@contextmanager
def _allow_runner_globals() -> Iterator[None]:
    """`safe_globals` removes its entries on exit, so it must get none that the caller has registered."""
    with _SAFE_GLOBALS_LOCK:
        registered = set(map(_get_pickled_name, torch.serialization.get_safe_globals()))
        missing = [entry for entry in _list_runner_globals() if _get_pickled_name(entry) not in registered]
        with torch.serialization.safe_globals(missing):
            yield


def load_checkpoint(filename: str | Path, map_location: MAP_LOCATION = "cpu") -> Any:
    """`torch.load` that never unpickles code, regardless of environment variables."""
    with Path(filename).expanduser().open("rb") as file, _allow_runner_globals():
        try:
            return torch.load(file, map_location=map_location, weights_only=True)
        except Exception as error:  # a corrupt pickle can raise nearly anything
            raise FsdetError(
                f"{filename} is corrupt, is not a checkpoint, or holds Python objects that are not safe to load."
            ) from error


@wraps(load_from_local)  # mmengine logs the loader's name
def _load_with_runner_globals(filename: str, map_location: MAP_LOCATION) -> Any:
    with _allow_runner_globals():
        return load_from_local(filename, map_location)


def install() -> None:
    """Extend mmengine's loader of local files. A loader that the caller has registered stays."""
    if CheckpointLoader._schemes[_LOCAL_SCHEME] is load_from_local:
        CheckpointLoader.register_scheme(prefixes=_LOCAL_SCHEME, loader=_load_with_runner_globals, force=True)
