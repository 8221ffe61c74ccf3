"""`fsdet_ext.fit`, and the steps that it shares with `fsdet add` and `fsdet train`."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdet_ext.apis.loading import PathArgument, build_predictor
from fsdet_ext.apis.tasks import get_config_task_name, get_task
from fsdet_ext.bundled import get_configs_directory
from fsdet_ext.compat.import_effects import preserve_random_and_environment
from fsdet_ext.errors import FsdetError, validate_choice
from fsdet_ext.files import check_writable, create_partial_directory, get_cache_directory

if TYPE_CHECKING:
    from mmengine.config import Config

    from fsdet_ext.apis.torch_predictor import TorchPredictor
    from fsdet_ext.datasets.user_data import UserData
    from fsdet_ext.engine.model_file import StoredModel

log = logging.getLogger(__name__)

PRESETS = "accurate", "realtime"


def fit(
    data: PathArgument,
    images: PathArgument | None = None,
    negatives: PathArgument | None = None,
    partial_labels: bool = False,
    cfg_options: Sequence[str] = (),
    device: str | None = None,
    batch_size: int | None = None,
    unlabeled: PathArgument | Sequence[PathArgument] = (),
    time_budget: float | None = None,
    preset: str = PRESETS[0],
) -> TorchPredictor[Any]:
    """Fit a detector to labeled boxes, or a classifier to one directory per class, as `fsdet fit` does.

    `batch_size` is the number of images per forward pass of the encoder, here and in the result's `predict`.
    A detector also self-trains on the `unlabeled` images, videos or directories, and scales its training to end
    within `time_budget` seconds. `preset="realtime"` distills it into a small convolutional detector.
    The caller's random generators, thread settings and other process-wide state are the same afterwards.
    """
    with preserve_random_and_environment():
        validate_choice("preset", preset, PRESETS)
        user_data = read_validated_data(data, images, negatives)
        if preset != PRESETS[0] and user_data.task != "detection":
            raise FsdetError(f"The preset {preset!r} is for detectors, and {data} has no boxes.")
        get_task(user_data.task)  # imports PyTorch, only after the data is known to be valid

        from fsdet_ext.engine.config import format_config
        from fsdet_ext.engine.precision import use_device
        from fsdet_ext.engine.process_state import preserve_process_state

        with (
            preserve_process_state(),
            use_device(device),
            open_fit_config(
                user_data.task, data, images, negatives, partial_labels, cfg_options, batch_size, preset
            ) as cfg,
        ):
            _apply_detector_arguments(cfg, user_data, unlabeled, time_budget)
            model = build_predictor(fit_config(cfg, user_data), Path("The new model"), batch_size=batch_size)
    model.config_text = format_config(cfg)
    return model


def _apply_detector_arguments(
    cfg: Config, data: UserData, unlabeled: PathArgument | Sequence[PathArgument], time_budget: float | None
) -> None:
    paths = [unlabeled] if isinstance(unlabeled, str | PathLike) else unlabeled
    if data.task != "detection" and (paths or time_budget is not None):
        raise FsdetError(f"Only a detector takes unlabeled images or a time budget, and {data.root} has no boxes.")
    if paths:
        cfg.own_data.unlabeled = [str(Path(path).resolve()) for path in paths]
    if time_budget is not None:
        cfg.time_budget = time_budget


@contextmanager
def open_fit_config(
    task_name: str,
    data: PathArgument,
    images: PathArgument | None,
    negatives: PathArgument | None,
    partial_labels: bool,
    cfg_options: Sequence[str],
    batch_size: int | None = None,
    preset: str = PRESETS[0],
) -> Iterator[Config]:
    """Yield the task's config from `configs/fit`, with a work directory that lasts as long as the context."""
    from fsdet_ext.apis.predictor import validate_batch_size
    from fsdet_ext.engine.config import apply_options, parse_options, read_config

    validate_batch_size(batch_size)
    config_name = get_task(task_name).fit_config_name if preset == PRESETS[0] else f"{preset}.py"
    cfg = read_config(get_configs_directory() / "fit" / config_name)
    paths = {"data": data, "images": images, "negatives": negatives}
    cfg.own_data.update({key: path and str(Path(path).resolve()) for key, path in paths.items()})
    cfg.own_data.partial_labels = partial_labels
    if batch_size is not None:
        cfg.inference_batch_size = int(batch_size)
    apply_options(cfg, parse_options(cfg_options))
    temporary_root = get_cache_directory() / "tmp"
    check_writable(temporary_root)
    with create_partial_directory(temporary_root) as work_directory:
        cfg.work_dir = str(work_directory)
        yield cfg


def get_preset(stored: StoredModel) -> str:
    return "realtime" if "distillation" in stored.info["run"]["training"] else PRESETS[0]


def fit_config(cfg: Config, data: UserData | None = None) -> StoredModel:
    """Run a config with an `own_data` block, and fill in the settings that it leaves to the data."""
    data = data or read_validated_data(cfg.own_data.data, cfg.own_data.images, cfg.own_data.negatives)
    if data.task != get_config_task_name(cfg):
        raise FsdetError(f"{data.root} is labeled for {data.task}, and this config is not.")
    task = get_task(data.task)

    import torch
    from mmengine.runner import set_random_seed

    set_random_seed(cfg.randomness.seed)  # the model is built before any Runner seeds the generators
    with torch.inference_mode(False), torch.enable_grad():
        return task.fit(cfg, data)


def read_validated_data(
    data: PathArgument,
    images: PathArgument | None,
    negatives: PathArgument | None,
    testing: bool = False,
    task: str | None = None,
) -> UserData:
    """Read labeled data with the checks of `fsdet check`: raise its errors and log its notes.

    `task` is that of the model that the data is for. With None, the data must suffice to fit a new model.
    """
    from fsdet_ext.datasets.user_data import read_data

    user_data = read_data(Path(data), Path(images) if images else None, Path(negatives) if negatives else None)
    if task is None:
        user_data.validate_for_training()
    user_data.raise_errors()
    if task not in (None, user_data.task):
        raise FsdetError(f"The model is for {task}, and {data} is labeled for {user_data.task}.")
    splits = user_data.get_splits(testing)
    image_count, label_counts = user_data.count_labels(splits)
    log.info("%d images of %d classes, labeled as %s", image_count, len(label_counts), " and ".join(user_data.formats))
    unused_splits = [split for split in user_data.images_by_split or user_data.boxes if split not in splits]
    if unused_splits:
        log.info("Using %s, and not %s", " and ".join(splits), " or ".join(unused_splits))
    for note in user_data.format_notes():
        log.info("%s", note)
    return user_data
