"""The checkpoint format: written atomically, verified on reading, and free of code and config text."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from mmengine.hooks import EMAHook
from mmengine.model import is_model_wrapper
from mmengine.runner import Runner
from torch import Tensor, nn

from fsdet_ext.compat.checkpoint_loader import load_checkpoint
from fsdet_ext.engine.model_file import StoredModel, read_model_file
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import check_format
from fsdet_ext.outputs.checkpoint_files import FORMAT, POINTER_NAME, list_checkpoints, parse_iteration
from fsdet_ext.structures.migrations import migrate_metadata, migrate_state
from fsdet_ext.structures.migrations.runtime import migrate_optimizer_state

VERSION = 2


def unwrap_model(runner: Runner) -> Any:
    """Return the Runner's model without its distributed wrapper."""
    model: nn.Module = runner.model
    return model.module if is_model_wrapper(model) else model


def swap_ema_weights(runner: Runner) -> None:
    """Exchange the model's weights with those that an EMAHook has averaged. Without that hook, do nothing."""
    for hook in runner.hooks:
        if isinstance(hook, EMAHook):
            hook._swap_ema_parameters()


def list_latest_checkpoints(directory: Path) -> list[Path]:
    """Return the checkpoints, newest first, without those of higher iterations that an earlier run has left."""
    paths = list_checkpoints(directory)
    pointer_path = directory / POINTER_NAME
    if not pointer_path.is_file():
        return paths
    last_iteration = parse_iteration(Path(pointer_path.read_text(encoding="utf-8").strip()))
    return [path for path in paths if parse_iteration(path) <= last_iteration] if last_iteration else paths


def is_intact(path: Path) -> bool:
    """Verify the checksums of a checkpoint's zip archive, which `torch.load` ignores."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.testzip() is None
    except (zipfile.BadZipFile, ValueError, NotImplementedError, EOFError):
        return False


def build_checkpoint(state: Mapping[str, Tensor], info: Mapping[str, Any], iteration: int) -> dict[str, Any]:
    """Return the entries that every checkpoint has. `info` is the model's metadata."""
    meta = {
        "format": FORMAT,
        "format_version": VERSION,
        "iter": iteration,
        "info": info,
        "dataset_meta": {"classes": info["classes"]},  # for mmdet's tools
    }
    return {"meta": meta, "state_dict": state}


def save_checkpoint(checkpoint: Mapping[str, Any], path: Path) -> None:
    """`torch.save`, but raising the underlying OSError, which it wraps, if the disk is full."""
    with path.open("wb") as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:
            raise error.__context__ or error from None


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not is_intact(path):
        raise FsdetError(f"{path} is corrupt, or is not a checkpoint.")
    checkpoint = load_checkpoint(path)
    check_format(path, checkpoint.get("meta") if isinstance(checkpoint, dict) else None, FORMAT, VERSION)
    if checkpoint["meta"]["format_version"] < VERSION:
        _migrate_version_1(checkpoint)
    return checkpoint


def _migrate_version_1(checkpoint: dict[str, Any]) -> None:
    checkpoint["state_dict"] = migrate_state(checkpoint["state_dict"])
    checkpoint["meta"]["info"] = migrate_metadata(checkpoint["meta"]["info"])
    states = checkpoint.get("optimizer", {}).get("state", {})
    states.update({index: migrate_optimizer_state(state) for index, state in states.items()})
    best = checkpoint.pop("best", {})
    if "state" in best:
        state = migrate_state(best["state"])
        checkpoint["best"] = {"score": best["accuracy"], "iteration": best["iteration"], "state": state}


def read_stored_model(path: Path) -> StoredModel:
    """Read a checkpoint (`.pth`) or a model file."""
    if path.suffix != ".pth":
        return read_model_file(path)
    checkpoint = read_checkpoint(path)
    return StoredModel(checkpoint["state_dict"], checkpoint["meta"]["info"])


def read_stock_checkpoint(path: Path) -> tuple[dict[str, torch.Tensor], list[str]]:
    """Return the weights in a checkpoint of mmengine's Runner, and its class names, if it has any."""
    checkpoint = load_checkpoint(path)
    state = checkpoint.get("state_dict", checkpoint) if isinstance(checkpoint, Mapping) else None
    if not (isinstance(state, Mapping) and state and all(map(torch.is_tensor, state.values()))):
        raise FsdetError(f"{path} is not an mmdet checkpoint: it has no `state_dict`.")
    meta = checkpoint.get("meta") or {}
    dataset_meta = {key.lower(): value for key, value in (meta.get("dataset_meta") or {}).items()}
    classes = dataset_meta.get("classes") or meta.get("CLASSES") or []  # the second before mmdet 3
    state = {key.removeprefix("module."): tensor for key, tensor in state.items()}  # saved inside a DDP wrapper
    return state, [classes] if isinstance(classes, str) else list(classes)


def is_stock_checkpoint(path: Path) -> bool:
    checkpoint = load_checkpoint(path, map_location="meta")
    return not (isinstance(checkpoint, Mapping) and (checkpoint.get("meta") or {}).get("format") == FORMAT)
