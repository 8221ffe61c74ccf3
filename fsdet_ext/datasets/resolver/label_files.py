"""Recognizes each label file, and reads it with its format's reader."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fsdet_ext.datasets.class_names import is_name_list, read_name_list, read_name_lists
from fsdet_ext.datasets.formats import coco, createml, cvat, label_studio, labelme, tables, voc, yolo
from fsdet_ext.datasets.formats.labels import ImageLabels, read_xml
from fsdet_ext.datasets.image_index import ImageIndex
from fsdet_ext.datasets.path_names import is_structural_directory, search_split, split_words
from fsdet_ext.datasets.resolver.dataset_yaml import YAML_SUFFIXES, DatasetYaml
from fsdet_ext.datasets.resolver.findings import Findings
from fsdet_ext.datasets.resolver.inventory import PREDICTIONS, Inventory
from fsdet_ext.datasets.resolver.unsupported_labels import list_image_names, read_head
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import read_json, read_text

# Of two files that agree, the earlier format is kept, because it stores more.
BOX_FORMATS = ("VOC", "COCO", "CVAT", "LabelMe", "Label Studio", "CreateML", "box CSV", "YOLO")
CLASS_TABLE = "class CSV"
SPLIT_TABLE = "split CSV"

_MAX_XML_BYTES = 256 << 20
_TABLE_SUFFIXES = (".csv", ".tsv")
_OTHER_COCO_TASK = re.compile(r"^(captions|person_keypoints|panoptic|stuff)_")


@dataclass(frozen=True)
class LabelFile:
    path: Path
    format: str
    images: list[ImageLabels]


class LabelReader:
    def __init__(self, inventory: Inventory, index: ImageIndex, findings: Findings) -> None:
        self.name_lists: set[Path] = set()  # the lists of class names that were used
        self._inventory = inventory
        self._index = index
        self._findings = findings
        self._names_by_directory: dict[Path, Mapping[int, str] | None] = {}
        self._lists_by_directory: dict[Path, list[Path]] = {}

    def read_file(self, path: Path) -> LabelFile | None:
        """Return None if no reader recognizes the file."""
        suffix = path.suffix.casefold()
        if suffix == ".xml":
            return self._read_xml(path)
        if suffix == ".json":
            return self._read_json(path)
        if suffix in _TABLE_SUFFIXES:
            return self._read_table(path)
        if suffix == ".txt" and self._is_yolo_file(path):
            return self._read_yolo(path)
        return None

    def _read_xml(self, path: Path) -> LabelFile | None:
        root = read_xml(path, _MAX_XML_BYTES, "XML file")
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]  # without the namespace
        if root.tag == "annotation":
            return LabelFile(path, "VOC", [voc.parse_annotation(root, path)])
        if root.tag == "annotations" and any(child.tag in ("image", "track", "meta") for child in root):
            frame_indices = self._frame_indices if root.find("track") is not None else []
            if root.find("track") is not None and not frame_indices:
                raise FsdetError(
                    f"{path} holds video tracks, but there are no images named like frame_000000.png. "
                    "Export the task again with 'Save images', or pass their directory as --images."
                )
            return LabelFile(path, "CVAT", cvat.parse_annotations(root, path, self._findings.notes, frame_indices))
        return None

    @cached_property
    def _frame_indices(self) -> list[int]:
        matches = (re.fullmatch(rf"{cvat.FRAME_PREFIX}(\d+)", path.stem) for path in self._inventory.images)
        return sorted({int(match[1]) for match in matches if match})

    def _read_json(self, path: Path) -> LabelFile | None:
        instances_file = path.with_name(_OTHER_COCO_TASK.sub("instances_", path.name))
        if instances_file != path and instances_file in self._inventory.files:
            self._findings.mark_unused([path], "files not used: COCO labels for another task than detection")
            return None
        document = read_json(path)
        notes = self._findings.notes
        if isinstance(document, dict):
            if "shapes" in document:
                return LabelFile(path, "LabelMe", [labelme.parse_annotation(document, path, notes)])
            if "images" in document and ("categories" in document or _lists_coco_images(document)):
                return LabelFile(path, "COCO", coco.parse_annotations(document, path))
            document = [document]
        if not isinstance(document, list) or not all(isinstance(entry, dict) for entry in document):
            return None
        if label_studio.is_label_studio(document):
            return LabelFile(path, "Label Studio", label_studio.parse_annotations(document, path, notes))
        if createml.is_createml(document):
            images = createml.parse_annotations(document, path)
            if len(images) == 1 and self._index.has_name(path.stem):  # as labelImg writes them
                images = [replace(images[0], is_sidecar=True)]
            return LabelFile(path, "CreateML", images)
        return None

    def _read_table(self, path: Path) -> LabelFile | None:
        try:
            table = tables.read_table(path)
        except FsdetError:
            if self._inventory.label_file or list_image_names(read_head(path)):
                raise
            return None
        if table is None:
            return None
        if table.holds_predictions and path != self._inventory.label_file:
            self._findings.mark_unused([path], f"{PREDICTIONS}, with scores. To use them, pass the file as the data")
            return None
        if table.skipped_row_count:
            self._findings.notes[f"rows of {path.name} left out: they name no image"] += table.skipped_row_count
        if table.box_columns:
            return LabelFile(path, "box CSV", tables.parse_table(table))
        names = (re.split(r"[/\\]", row["image"])[-1] for row in table.rows.values())
        if not any(map(self._index.has_name, names)):  # such as a table of class ids and names
            return None
        return LabelFile(path, CLASS_TABLE if "class" in table.columns else SPLIT_TABLE, tables.parse_table(table))

    def _is_yolo_file(self, path: Path) -> bool:
        if self._index.has_name(path.stem):
            # `test.txt` may list the test images, of which one is `test.jpg`.
            return not (search_split(path.stem) and re.match(r"\s*\S*[^\d\s.]", read_text(path)))
        if is_name_list(path) or search_split(path.stem):
            return False
        directories = [directory for directory in path.parents[:2] if directory.is_relative_to(self._inventory.root)]
        is_in_label_directory = any({"labels", "obj"} & set(split_words(directory.name)) for directory in directories)
        return is_in_label_directory and bool(re.match(r"\s*(\d+\s+[\d.]|$)", read_text(path)))

    def _read_yolo(self, path: Path) -> LabelFile:
        dataset_yaml = self._get_yaml(path.parent)
        names = self._get_names(path.parent)
        labels = yolo.read_annotation(path, names, bool(dataset_yaml and dataset_yaml.has_keypoints))
        if names is None and labels.boxes:
            self._findings.notes["YOLO files have no classes.txt or data.yaml: their classes are named by id"] += 1
        return LabelFile(path, "YOLO", [labels])

    def _get_yaml(self, directory: Path) -> DatasetYaml | None:
        """Return the innermost YAML file whose data set contains `directory`."""
        matches = [
            (len(scope.parts), dataset_yaml)
            for dataset_yaml, scope in self._yaml_scopes
            if directory.is_relative_to(scope)
        ]
        return max(matches, key=lambda match: match[0])[1] if matches else None

    @cached_property
    def _yaml_scopes(self) -> list[tuple[DatasetYaml, Path]]:
        return [
            (dataset_yaml, scope)
            for dataset_yaml in self._inventory.yaml_files
            for scope in dataset_yaml.list_directories()
        ]

    def _get_names(self, directory: Path) -> Mapping[int, str] | None:
        if directory not in self._names_by_directory:
            self._names_by_directory[directory] = self._find_names(directory)
        return self._names_by_directory[directory]

    def _find_names(self, directory: Path) -> Mapping[int, str] | None:
        dataset_yaml = self._get_yaml(directory)
        for paths in self._list_name_lists(directory):
            if dataset_yaml and dataset_yaml.names:
                for path in paths:
                    if read_name_list(path) == dataset_yaml.names:
                        self.name_lists.add(path)
                    else:
                        reason = (
                            f"files not used: their class names differ from {dataset_yaml.path.name}, which decides"
                        )
                        self._findings.mark_unused([path], reason)
            elif names := read_name_lists(paths):
                self.name_lists.update(paths)
                return names
        return dataset_yaml.names if dataset_yaml and dataset_yaml.names else None

    def _list_name_lists(self, directory: Path) -> Iterator[list[Path]]:
        """Yield the lists in `directory` and in each of its parents that can belong to the same data set."""
        root = self._inventory.root
        outermost = root.parent.parent if is_structural_directory(root.parent.name) else root.parent
        for parent in (directory, *directory.parents):
            if not parent.is_relative_to(outermost):
                return
            if parent not in self._lists_by_directory:
                self._lists_by_directory[parent] = self._scan_directory(parent)
            yield self._lists_by_directory[parent]

    def _scan_directory(self, directory: Path) -> list[Path]:
        paths = [path for path in sorted(directory.iterdir()) if path.name[0] != "."]
        root = self._inventory.root
        is_outside = not directory.is_relative_to(root) and not is_structural_directory(root.name)
        if is_outside and any(path.suffix in YAML_SUFFIXES and path.stem == "data" for path in paths):
            return []  # another data set's directory
        return [path for path in paths if is_name_list(path) and path.is_file() and not self._index.has_name(path.stem)]


def _lists_coco_images(document: dict[str, object]) -> bool:
    """Return whether this is a COCO test file, which may have neither annotations nor categories."""
    images = document["images"]
    if document.get("annotations") or not isinstance(images, list) or not images:
        return False
    return isinstance(images[0], dict) and {"id", "file_name"} <= images[0].keys()
