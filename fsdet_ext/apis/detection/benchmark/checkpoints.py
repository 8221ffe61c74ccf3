"""Reads a detector's weights from our model files and checkpoints, and from ordinary mmdet checkpoints."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from urllib.error import URLError
from urllib.parse import urlsplit

import torch
from mmengine.config import Config

from fsdet_ext.apis.detection.benchmark import record, stages
from fsdet_ext.engine.checkpoints import is_stock_checkpoint, read_stock_checkpoint, read_stored_model
from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.engine.runner import run_on_rank_zero
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import digest_json, get_cache_directory
from fsdet_ext.protocols import Experiment, respell_classes
from fsdet_ext.structures.metadata import RunRecord

log = logging.getLogger(__name__)

_CHECKPOINT_SUFFIXES = (".pth", ".pt")
_URL_PREFIXES = ("http://", "https://")


def fetch_weights_file(location: str, cfg: Config) -> Path:
    """Return the local path of `location`. A URL is downloaded to the cache once."""
    if not location.startswith(_URL_PREFIXES):
        return Path(location).expanduser()
    path = get_cache_directory(cfg.cache_dir) / "downloads" / digest_json(location) / Path(urlsplit(location).path).name
    run_on_rank_zero(partial(_download_once, location, path))
    return path


def is_mmdet_checkpoint(path: Path) -> bool:
    return path.suffix in _CHECKPOINT_SUFFIXES and is_stock_checkpoint(path)


def read_mmdet_checkpoint(
    path: Path, cfg: Config, experiment: Experiment, default_classes: Sequence[str]
) -> StoredModel:
    """Return the weights of `path` as a model of `cfg`. `default_classes` apply if the file has no class names."""
    state, classes = read_stock_checkpoint(path)
    if not classes:
        classes = list(default_classes)
        log.warning(
            "%s has no class names. Assuming the %d classes %s, in this order. Novel-class leakage cannot be checked.",
            *(path, len(classes), format_list(classes)),
        )
    classes = respell_classes(classes, experiment.base + experiment.novel)
    run = RunRecord(
        protocol=record.describe_base_protocol(experiment) | {"train_sets": [], "shot_source": "mmdet checkpoint"},
        training={"base": {"checkpoint": path.name}},
    )
    return StoredModel(state, stages.build_metadata(cfg, classes, "", run))


def read_detector(path: Path) -> StoredModel:
    """Read one of our model files or checkpoints."""
    model = read_stored_model(path)
    if model.info["task"] != "detection":
        raise FsdetError(f"{path} is a model for {model.info['task']}, and the config is for a detector.")
    return model


def _download_once(url: str, path: Path) -> None:
    """mmengine's loader for URLs would unpickle arbitrary objects."""
    if path.is_file():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    log.info("Downloading %s to %s", url, path)
    try:
        torch.hub.download_url_to_file(url, str(path), progress=False)
    except URLError as error:
        raise FsdetError(f"Could not download {url} ({error.reason}). Download it, and give its path.") from error
