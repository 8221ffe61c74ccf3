"""The data set blocks of a few-shot config: wrappers, stock data sets, and the box list that a stage reads.

A stage reads a `BoxListDataset`, whose boxes have passed the K-shot sampling and the leakage guards. A stock
`CocoDataset` or `VOCDataset` says where those boxes come from, and keeps its pipeline, filter and wrappers.
"""

import copy
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mmdet.datasets import CocoDataset, VOCDataset
from mmengine.config import Config, ConfigDict

from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.box_list_dataset import BoxListDataset
from fsdet_ext.engine.components import find_components, is_subclass_block
from fsdet_ext.engine.stages import DATALOADER_KEYS
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import digest_json, write_json
from fsdet_ext.protocols import exclude_classes

log = logging.getLogger(__name__)

_STAGE_KEYS = ("type", "ann_file", "image_root", "metainfo")  # a run sets these for each stage
_STOCK_SOURCE_KEYS = ("type", "ann_file", "data_root", "data_prefix", "metainfo", "backend_args")
_SET_KEYS = {"train_dataloader": "train_sets", "val_dataloader": "val_set", "test_dataloader": "test_set"}


@dataclass(frozen=True)
class BoxFile:
    """A box list in the cache, from where every rank reads it. Its image paths are relative to `root`."""

    path: Path
    root: Path
    classes: tuple[str, ...]

    @classmethod
    def write_to_cache(cls, boxes: BoxList, root: Path, cache_directory: Path) -> "BoxFile":
        """Write `boxes` under a hash of their content, unless that file exists."""
        content = boxes.to_json()
        path = cache_directory / "boxes" / f"{digest_json(content)}.json"
        if not path.is_file():
            write_json(path, content, indent=None)
        return cls(path, root, tuple(boxes.classes))

    def build_dataset_config(self) -> dict[str, str]:
        return {"type": "BoxListDataset", "ann_file": str(self.path), "image_root": str(self.root)}


@dataclass(frozen=True)
class _Source:
    """The files that a stock data set names."""

    dataset: str  # a value of `few_shot.dataset`
    root: Path
    annotation_path: Path
    image_directory: Path
    classes: Sequence[str] | None


def get_innermost_dataset(dataset: ConfigDict) -> ConfigDict:
    """Return the data set inside wrappers such as `RepeatDataset` and `MultiImageMixDataset`."""
    while "dataset" in dataset:
        dataset = dataset["dataset"]
    return dataset


def assign_boxes(dataloader: ConfigDict, boxes: BoxFile) -> None:
    dataset = get_innermost_dataset(dataloader.dataset)
    dataset.update(boxes.build_dataset_config(), type=dataset.get("type", "BoxListDataset"))


def describe_dataset(dataloader: ConfigDict) -> dict[str, object]:
    """Return the data set's settings without its files, for a cache key."""
    settings = copy.deepcopy(dataloader.dataset)
    innermost = get_innermost_dataset(settings)
    for key in _STAGE_KEYS:
        if key != "type" or innermost.get(key) == "BoxListDataset":
            innermost.pop(key, None)
    return settings.to_dict()


def convert_stock_datasets(cfg: Config) -> None:
    """Replace each stock data set by a `BoxListDataset`, and move the files that it names to `cfg.few_shot`."""
    sources = {
        set_key: _convert_dataset(cfg[key], key)
        for key, set_key in _SET_KEYS.items()
        if "dataset" in (cfg.get(key) or ())
    }
    for key in DATALOADER_KEYS:
        dataloader = (cfg.get("base_stage") or {}).get(key) or {}
        if "dataset" in dataloader and _convert_dataset(dataloader, f"base_stage.{key}"):
            raise FsdetError(f"base_stage.{key} names an ann_file, but both stages read the top level's. Remove it.")
    sources = {set_key: set_sources for set_key, set_sources in sources.items() if set_sources}
    if sources:
        settings = _describe_sources(sources)
        log.info("The config's stock data sets set %s", ", ".join(f"few_shot.{key}" for key in settings))
        cfg.few_shot.update(settings)
    classes = next((source.classes for source in sources.get("train_sets", ()) if source.classes), None)
    if classes and cfg.few_shot.get("novel_classes") and cfg.few_shot.get("base_classes") is None:
        novel = cfg.few_shot.novel_classes
        cfg.few_shot.base_classes = list(exclude_classes(classes, [novel] if isinstance(novel, str) else novel))


def _convert_dataset(parent: ConfigDict, key: str) -> list[_Source]:
    """Convert `parent.dataset` in place, and return the sources that it named."""
    while "dataset" in parent.dataset:
        parent = parent.dataset
    dataset = parent.dataset
    if "type" not in dataset or is_subclass_block(dataset, BoxListDataset, "mmdet"):
        if dataset.get("ann_file"):
            raise FsdetError(f"A run sets the ann_file of {key}. Name the data in `few_shot`, or use a stock data set.")
        return []
    members = dataset.get("datasets") or [dataset]  # ConcatDataset
    sources = [_read_source(member, key) for member in members]
    first, *others = ({name: member[name] for name in member if name not in _STOCK_SOURCE_KEYS} for member in members)
    if any(other != first for other in others):
        raise FsdetError(f"The concatenated data sets of {key} must differ in their files only, not in the pipeline.")
    parent.dataset = ConfigDict(type="BoxListDataset", **first)
    return [source for source in sources if source]


def _read_source(dataset: ConfigDict, key: str) -> _Source | None:
    components = find_components(dataset.get("type"), "mmdet")
    is_coco = CocoDataset in components
    if not (is_coco or VOCDataset in components):
        raise FsdetError(
            f"{key} has a data set of type {dataset.get('type')!r}. A few-shot config takes CocoDataset, VOCDataset, "
            "or BoxListDataset and its subclasses, inside any wrappers."
        )
    if dataset.get("backend_args"):
        raise FsdetError(f"{key} sets backend_args, but a few-shot run reads local files only.")
    if not dataset.get("ann_file"):
        return None
    root = Path(dataset.get("data_root") or "").expanduser().resolve()
    annotation_path = root / dataset.ann_file
    classes = (dataset.get("metainfo") or {}).get("classes")
    if is_coco:
        image_directory = root / (dataset.get("data_prefix") or {}).get("img", "")
        return _Source("coco", root, annotation_path, image_directory, classes)
    if not annotation_path.match("VOC*/ImageSets/Main/*.txt"):
        raise FsdetError(f"The ann_file of {key} must be VOC<year>/ImageSets/Main/<set>.txt, not {dataset.ann_file}.")
    release_directory = annotation_path.parents[2]
    return _Source("voc", release_directory.parent, annotation_path, release_directory, classes)


def _describe_sources(sources: dict[str, list[_Source]]) -> dict[str, object]:
    """Return the `few_shot` settings that name the same files."""
    all_sources = [source for set_sources in sources.values() for source in set_sources]
    dataset = all_sources[0].dataset
    root = Path(os.path.commonpath([path for source in all_sources for path in (source.root, source.image_directory)]))
    if any(source.dataset != dataset or (dataset == "voc" and source.root != root) for source in all_sources):
        raise FsdetError(
            "The config's data sets must all be CocoDataset, or all VOCDataset in one VOCdevkit directory."
        )

    def get_set_name(source: _Source) -> str:
        if dataset == "voc":
            return f"{source.image_directory.name.removeprefix('VOC')}/{source.annotation_path.stem}"
        return os.path.relpath(source.annotation_path, root)

    settings: dict[str, object] = {"dataset": dataset, "data_root": str(root)}
    for set_key, set_sources in sources.items():
        names = list(map(get_set_name, set_sources))
        if set_key != "train_sets" and len(names) > 1:
            raise FsdetError(f"Only train_dataloader may concatenate data sets: few_shot.{set_key} is one set.")
        settings[set_key] = names if set_key == "train_sets" else names[0]
    if dataset == "coco":
        settings["image_prefixes"] = {
            get_set_name(source): os.path.relpath(source.image_directory, root) for source in all_sources
        }
    return settings
