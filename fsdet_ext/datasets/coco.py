"""A COCO directory: its annotation files, the images that they name, and the published shot lists."""

import os
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from fsdet_ext.datasets.formats.coco import parse_annotations
from fsdet_ext.datasets.formats.labels import ImageLabels, parse_class_name
from fsdet_ext.datasets.image_index import ImageIndex
from fsdet_ext.datasets.media.images import find_images, read_image_size
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import read_json
from fsdet_ext.structures.annotations import ImageRecord

type CocoId = int | str


class CocoData:
    """Reads annotation files. An image set is named by its file.

    Args:
        image_prefixes: The image directory of a set, relative to `root`. Other sets' images may be anywhere under it.

    Attributes:
        image_ids: The COCO id of each image that has been read, by its path. The file read last takes precedence.
        category_ids: Likewise the id of each category, by its name.
    """

    def __init__(self, root: Path, image_prefixes: Mapping[str, str] | None = None) -> None:
        self.root = root
        self.image_prefixes = image_prefixes or {}
        self.image_ids: dict[str, CocoId] = {}
        self.category_ids: dict[str, CocoId] = {}

    def get_set_file(self, name: str) -> Path:
        candidates = self.root / name, self.root / "annotations" / name, Path(name)
        return next(filter(Path.is_file, candidates), candidates[0])

    def get_shot_file(self, class_name: str, shot: int, seed: int) -> Path:
        directory = self.root / "cocosplit" / (f"seed{seed}" if seed else "")
        return directory / f"full_box_{shot}shot_{class_name}_trainval.json"

    def read_set(self, name: str) -> list[ImageRecord]:
        return self._read_file(self.get_set_file(name), self.image_prefixes.get(name))

    def read_shots(self, path: Path) -> list[ImageRecord]:
        return self._read_file(path, None)

    @cached_property
    def _index(self) -> ImageIndex:
        return ImageIndex(find_images(self.root), [self.root])

    def _read_file(self, path: Path, image_prefix: str | None) -> list[ImageRecord]:
        document = read_json(path)
        all_labels = parse_annotations(document, path)
        images = [self._locate_image(labels, path, image_prefix) for labels in all_labels]
        ids_by_file_name = {str(image["file_name"]): image["id"] for image in document["images"]}
        for image, labels in zip(images, all_labels, strict=True):
            self.image_ids[image.path] = ids_by_file_name[labels.name]
        if document.get("annotations"):  # else the parser has not validated the categories
            self.category_ids |= {parse_class_name(row["name"]): row["id"] for row in document["categories"]}
        return images

    def _locate_image(self, labels: ImageLabels, annotation_path: Path, image_prefix: str | None) -> ImageRecord:
        directory = self.root / (image_prefix or "")
        path = self._index.find_image(labels, annotation_path) if image_prefix is None else directory / labels.name
        if not (path and path.is_file()):
            raise FsdetError(
                f"{annotation_path} names the image {labels.name!r}, which is not under {directory}. "
                f"Correct --data-root, or run `fsdet download coco --data-root {self.root}`."
            )
        width, height = labels.size if min(labels.size) > 0 else read_image_size(path)
        return ImageRecord(Path(os.path.relpath(path, self.root)).as_posix(), width, height, labels.boxes)
