"""Assigns each image to a split: by declarations first, and by directory names last."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fsdet_ext.datasets.formats.labels import ImageLabels
from fsdet_ext.datasets.image_index import ImageIndex, parse_image_reference
from fsdet_ext.datasets.path_names import ALL, HELD_OUT_SPLITS, TRAIN, VAL, parse_split, search_split, split_words
from fsdet_ext.datasets.resolver.dataset_yaml import DatasetYaml
from fsdet_ext.datasets.resolver.findings import Findings
from fsdet_ext.datasets.resolver.inventory import Inventory
from fsdet_ext.datasets.resolver.label_files import LabelFile
from fsdet_ext.datasets.resolver.unsupported_labels import read_head
from fsdet_ext.errors import format_list
from fsdet_ext.files import read_text

_LIST_SUFFIXES = (".txt", ".lst", ".list", ".csv")
_TRAILING_INTEGER = re.compile(r"[\s,;]+-?\d+$")  # VOC's presence flag, or a class id


@dataclass
class _Declaration:
    """The splits that one source declares for the images under `scopes`."""

    source: str
    scopes: Sequence[Path]
    images: dict[str, set[Path]] = field(default_factory=lambda: defaultdict(set))

    def get_splits(self, image: Path) -> set[str]:
        return {split for split, images in self.images.items() if image in images}


class SplitResolver:
    """In order of precedence: a data set's YAML file, split lists, the label files, and directory names."""

    def __init__(self, inventory: Inventory, index: ImageIndex, findings: Findings) -> None:
        self.list_files: set[Path] = set()  # the split lists that were read
        self._index = index
        self._findings = findings
        self._inventory = inventory
        self._declarations = [self._read_yaml(dataset_yaml) for dataset_yaml in inventory.yaml_files]
        self._declarations += self._read_split_lists()

    def add_table(self, table: LabelFile) -> None:
        """Add the splits of a table whose other columns are not used."""
        declaration = _Declaration(table.path.name, [])
        for labels in table.images:
            split = get_declared_split(labels, table.path)
            if split and (image := self._index.find_image(labels, table.path)):
                declaration.images[split].add(image)
                self.list_files.add(table.path)
        self._declarations.append(declaration)

    def resolve_split(self, image: Path, label_splits: Collection[str], directory_split: str | None) -> str | None:
        """Return the image's split, or None if it is unused because a declaration of the training images omits it.

        `label_splits` are the splits that the image's label files declare.
        """
        excluding_source = None
        is_declared_train = False
        for declaration in self._declarations:
            splits = declaration.get_splits(image)
            if splits and not declaration.images.keys().isdisjoint(HELD_OUT_SPLITS) and not excluding_source:
                return self._choose_split(splits)
            if splits.intersection(HELD_OUT_SPLITS):
                return self._choose_split(splits)
            # Exporters call a data set without splits "train", so that alone overrides no held-out split.
            is_declared_train |= bool(splits) and not excluding_source
            if not splits and declaration.images.get(TRAIN) and any(map(image.is_relative_to, declaration.scopes)):
                excluding_source = excluding_source or declaration.source
        split = self._choose_split(label_splits) if label_splits else directory_split
        if split in HELD_OUT_SPLITS:
            return split
        if excluding_source and not is_declared_train:
            self._findings.mark_unused([image], f"images left out: in no split of {excluding_source}")
            return None
        return split or ALL

    def _choose_split(self, splits: Collection[str]) -> str:
        chosen = next((split for split in HELD_OUT_SPLITS if split in splits), TRAIN)
        if len(splits) > 1:
            self._findings.notes[f"images are listed in {' and '.join(sorted(splits))}: used only in {chosen}"] += 1
        return chosen

    def _read_yaml(self, dataset_yaml: DatasetYaml) -> _Declaration:
        declaration = _Declaration(dataset_yaml.path.name, dataset_yaml.list_directories())
        for split, paths in dataset_yaml.split_paths.items():
            for path in paths:
                if path.is_dir():
                    images = {image for image in self._inventory.images if _is_in_split_directory(image, path)}
                else:
                    images = self._read_list(path) if path.suffix.casefold() in _LIST_SUFFIXES else set()
                if images or not path.is_relative_to(self._inventory.root):
                    declaration.images[split] |= images
        if dataset_yaml.missing_paths:
            self._findings.warnings.append(
                f"{dataset_yaml.path} names paths that do not exist ({format_list(dataset_yaml.missing_paths)}). "
                "Correct them if those splits should be used."
            )
        return self._drop_repeated_training_set(declaration)

    def _read_split_lists(self) -> list[_Declaration]:
        """Read VOC's ImageSets and files such as `train.txt`. The lists of one directory are one declaration."""
        lists_by_directory = defaultdict(list)
        for path in self._list_candidate_files():
            if path.suffix.casefold() in _LIST_SUFFIXES and path not in self.list_files and _get_list_split(path):
                lists_by_directory[path.parent].append(path)
        declarations = []
        for directory, paths in lists_by_directory.items():
            image_sets = next((path for path in (directory, directory.parent) if _is_image_sets(path)), None)
            if image_sets:
                if directory.name.casefold() != "main" and image_sets / "Main" in lists_by_directory:
                    continue  # the subsets for segmentation, layout and actions
                paths = [path for path in paths if "_" not in path.stem] or paths  # else one list per class
            declaration = self._read_lists(paths, image_sets.parent if image_sets else directory)
            declarations.append(self._drop_repeated_training_set(declaration))
        return declarations

    def _list_candidate_files(self) -> list[Path]:
        """Include the lists beside a named label file, and beside a named `Annotations` or `labels` directory."""
        inventory = self._inventory
        paths = list(inventory.files)
        for directory in (inventory.root if inventory.label_file else None, inventory.image_root):
            if directory and inventory.root.is_relative_to(directory):
                paths += sorted([*directory.glob("*.txt"), *directory.glob("ImageSets/Main/*.txt")])
        return [path for path in dict.fromkeys(paths) if path != inventory.label_file]

    def _read_lists(self, paths: Iterable[Path], scope: Path) -> _Declaration:
        images_by_split: dict[str, set[Path]] = defaultdict(set)
        trainval: set[Path] = set()
        names = []
        for path in paths:
            with self._findings.collect_errors():
                if self._is_image_list(path) and (images := self._read_list(path)):
                    names.append(path.name)
                    if "trainval" in split_words(path.stem):
                        trainval |= images
                    else:
                        images_by_split[_get_list_split(path) or TRAIN] |= images
        if trainval:
            images_by_split[TRAIN] |= trainval - images_by_split.get(VAL, set())
        return _Declaration(format_list(names, 4), [scope], images_by_split)

    def _is_image_list(self, path: Path) -> bool:
        text = read_head(path)
        if path.suffix.casefold() == ".csv" and re.search(r"\S[,;\t] *\w", text):
            return False  # a table with further columns
        return any(self._index.has_name(parse_image_reference(name).name) for name in self._parse_names(text))

    def _parse_names(self, text: str) -> list[str]:
        names = []
        for line in text.splitlines():
            name = line.strip().strip("\ufeff\"'")
            if name and not name.startswith("# "):
                is_known = self._index.has_name(parse_image_reference(name).name)
                names.append(name if is_known else _TRAILING_INTEGER.sub("", name))
        return names

    def _read_list(self, path: Path) -> set[Path]:
        self.list_files.add(path)
        images = set()
        missing_count = 0
        for name in self._parse_names(read_text(path)):
            labels = ImageLabels(name)
            image = self._index.find_image(labels, path)
            if image and not self._index.is_unrelated(image, labels, path):
                images.add(image)
            else:
                missing_count += 1
        if missing_count and path.is_relative_to(self._inventory.root):
            self._findings.notes[f"lines of {path.name} name no image that exists"] += missing_count
        return images

    def _drop_repeated_training_set(self, declaration: _Declaration) -> _Declaration:
        """A held-out split that contains every training image, as with `val: images`, holds none of them out."""
        training_images = declaration.images.get(TRAIN)
        for split in HELD_OUT_SPLITS:
            if training_images and training_images <= declaration.images.get(split, set()):
                self._findings.notes[
                    f"training images are also the {split} split of {declaration.source}: used only for training"
                ] += len(training_images)
                declaration.images[split] -= training_images
                if not declaration.images[split]:
                    del declaration.images[split]
        return declaration


def get_declared_split(labels: ImageLabels, label_file: Path) -> str | None:
    """Return the split that a label file gives an image: in a field, or by a name such as `instances_val.json`."""
    return search_split(labels.subset) or (None if labels.is_sidecar else search_split(label_file.stem))


def _is_in_split_directory(image: Path, directory: Path) -> bool:
    return image.parts[: len(directory.parts)] == directory.parts


def _is_image_sets(directory: Path) -> bool:
    return directory.name.casefold() == "imagesets"


def _get_list_split(path: Path) -> str | None:
    """In VOC's lists per class the last word decides, as in `train_val.txt` for the class `train`."""
    if _is_image_sets(path.parent.parent) and "_" in path.stem:
        return parse_split(path.stem.rpartition("_")[2]) or search_split(path.stem)
    return search_split(path.stem)
