"""Lists the files that a data argument refers to, and excludes those that are neither source images nor labels."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fsdet_ext.datasets.archives import extract_zip
from fsdet_ext.datasets.derived_images import find_derived_images
from fsdet_ext.datasets.media.images import SUFFIXES, find_images, walk_files
from fsdet_ext.datasets.path_names import is_image_directory, is_structural_directory, search_split
from fsdet_ext.datasets.resolver.dataset_yaml import (
    YAML_SUFFIXES,
    DatasetYaml,
    choose_dataset_yaml,
    find_enclosing_yaml,
    read_dataset_yaml,
)
from fsdet_ext.datasets.resolver.findings import DOCUMENTATION, Findings
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import get_cache_directory
from fsdet_ext.outputs.legacy import read_prefix

MODEL_LABELED = (
    "files not used: model-labelled by `fsdet predict` or `fsdet select`. Once they are corrected, pass their "
    "directory as the data, or delete the 'Model-labelled by fsdet' remark from their data.yaml or label file"
)
PREDICTIONS = "files not used: a model's predictions"
DERIVED_IMAGES = "images left out: masks, previews or thumbnails"

_DOCUMENT_NAME = re.compile(r"(readme|licen[sc]e|copying|citation|changelog)\b.*|.*\.md", re.IGNORECASE)
_MODEL_LABELED_MARKER = re.compile(rb"""(#|<!--|"description"\s*:\s*")\s*Model-labell?ed by fsdet (predict|select)""")
_MODEL_LABELED_NAMES = ("data.yaml", "annotations.json", "annotations.xml", "labels.csv")
_PARENT_SEARCH_DEPTH = 2  # `train/labels` finds the images and the data.yaml of its data set


@dataclass
class Inventory:
    root: Path
    images: list[Path] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)  # the candidates for label files and split lists
    yaml_files: list[DatasetYaml] = field(default_factory=list)
    image_root: Path | None = None  # the directory of the images, if it is not `root`
    label_file: Path | None = None  # the label file that the user named


def build_inventory(path: Path, image_directory: Path | None, findings: Findings) -> Inventory:
    """`path` is a directory, a zip archive, a data set's YAML file or a label file."""
    if path.is_file() and path.suffix.casefold() == ".zip":
        path = _skip_wrapper_directories(extract_zip(path, get_cache_directory()))
    named_yaml = None
    if path.is_file() and path.suffix.casefold() in YAML_SUFFIXES:
        named_yaml = read_dataset_yaml(path, is_argument=True)
        if named_yaml is None:
            raise FsdetError(f"{path} has none of the keys names, train and val. Pass the data directory instead.")
        directories = named_yaml.list_directories()
    else:
        directories = [path if path.is_dir() else path.parent]
    inventory = Inventory(Path(os.path.commonpath(directories)))
    for directory in directories:
        _add_directory(inventory, directory, findings)
    if not inventory.files and all(image.parent == path for image in inventory.images):
        inventory.files = _find_mirrored_labels(inventory.root)
    if named_yaml:
        inventory.yaml_files = [named_yaml]
    else:
        inventory.yaml_files = _find_yaml_files(inventory, findings)
    if path.is_file() and not named_yaml:
        findings.unused.clear()  # the other files were not asked for
        inventory.label_file = path
        inventory.files = [path]
    if image_directory or not inventory.images:
        _add_external_images(inventory, image_directory, findings)
    return inventory


def _skip_wrapper_directories(directory: Path) -> Path:
    """Descend into the directory that an archive was made from. A lone directory of images is a class."""
    entries = [path for path in directory.iterdir() if path.name[0] != "." and path.name != "__MACOSX"]
    if len(entries) != 1 or not entries[0].is_dir() or set(find_images(entries[0])) >= set(entries[0].glob("[!.]*")):
        return directory
    return entries[0]


def _find_mirrored_labels(directory: Path) -> list[Path]:
    """Return the YOLO files in `labels/val` for `images/val`, or in `labels` for `images`."""
    for candidate in (directory, directory.parent):
        if candidate.name == "images":
            return sorted((candidate.with_name("labels") / directory.relative_to(candidate)).glob("[!.]*.txt"))
    return []


def _add_directory(inventory: Inventory, directory: Path, findings: Findings) -> None:
    paths = list(walk_files(directory))
    export_directories = {path.parent for path in paths if path.parent != directory and _is_model_labeled(path)}
    source_images = set(find_images(directory))
    image_stems = {path.stem for path in source_images}
    images = []
    files = []
    for path in paths:
        if export_directories and not export_directories.isdisjoint(path.parents):
            findings.mark_unused([path], MODEL_LABELED)
        elif path in source_images:
            images.append(path)
        elif path.name.lower().endswith(SUFFIXES) or (path.stem == "predictions" and path.stem not in image_stems):
            findings.mark_unused([path], PREDICTIONS)
        elif (_DOCUMENT_NAME.fullmatch(path.name) and path.stem not in image_stems) or _is_command_record(path):
            findings.mark_unused([path], DOCUMENTATION)
        else:
            files.append(path)
    inventory.images += _drop_derived_images(images, directory, files, findings)
    inventory.files += files


def _is_model_labeled(path: Path) -> bool:
    if path.name not in _MODEL_LABELED_NAMES or not path.is_file():
        return False
    return bool(_MODEL_LABELED_MARKER.search(path.read_bytes()))


def _is_command_record(path: Path) -> bool:
    """The records of `select` and `check --model` name images, and are no labels."""
    return path.name in ("selection.json", "label_issues.json") and '"format": "fsdet_ext.' in read_prefix(path)


def _drop_derived_images(images: Sequence[Path], root: Path, files: Sequence[Path], findings: Findings) -> list[Path]:
    derived = find_derived_images(images, root, files)
    findings.mark_unused(derived, DERIVED_IMAGES)
    return [path for path in images if path not in derived]


def _find_yaml_files(inventory: Inventory, findings: Findings) -> list[DatasetYaml]:
    """Return at most one YAML file per directory; without one in the root, an enclosing data set's."""
    candidates = defaultdict(list)
    for path in inventory.files:
        if path.suffix.casefold() in YAML_SUFFIXES:
            with findings.collect_errors():
                if candidate := read_dataset_yaml(path):
                    candidates[path.parent].append(candidate)
    chosen = [choose_dataset_yaml(siblings) for siblings in candidates.values()]
    if inventory.root not in candidates:
        enclosing = find_enclosing_yaml(inventory.root, inventory.root.parents[:_PARENT_SEARCH_DEPTH])
        chosen += [enclosing] if enclosing else []
    return chosen


def _add_external_images(inventory: Inventory, directory: Path | None, findings: Findings) -> None:
    """Take the images from `directory`, or else from beside a directory that holds only labels."""
    if directory:
        findings.mark_unused(
            (path for path in inventory.images if not path.is_relative_to(directory)),
            "images left out: not under --images",
        )
        inventory.image_root = directory
        inventory.images = _drop_derived_images(find_images(directory), directory, inventory.files, findings)
        return
    for parent in inventory.root.parents[:_PARENT_SEARCH_DEPTH] if inventory.files else ():
        siblings = [path for path in sorted(parent.iterdir()) if is_image_directory(path.name)]
        if not siblings and parent == inventory.root.parent and is_structural_directory(inventory.root.name):
            siblings = [path for path in sorted(parent.iterdir()) if search_split(path.name)]  # COCO's train2017
        images = [path for sibling in siblings for path in find_images(sibling)]
        if images:
            inventory.image_root = parent
            inventory.images = _drop_derived_images(images, parent, inventory.files, findings)
            return
