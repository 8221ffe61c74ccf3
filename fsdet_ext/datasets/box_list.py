"""The box list: the JSON format of a stage's annotations, such as a run's `shots.json`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fsdet_ext.errors import FsdetError
from fsdet_ext.files import check_format, read_json
from fsdet_ext.structures.annotations import Box, ImageRecord

FORMAT = "fsdet_ext.boxes"
VERSION = 1
_OPTIONAL_BOX_FIELDS = ("difficult", "crowd", "area")


@dataclass(frozen=True)
class BoxList:
    classes: Sequence[str]
    novel_classes: Sequence[str]
    images: Sequence[ImageRecord]

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "format_version": VERSION,
            "classes": list(self.classes),
            "novel_classes": list(self.novel_classes),
            "pictures": [_record_to_json(record) for record in self.images],
        }

    @classmethod
    def from_json(cls, stored: Any, source: Path) -> Self:
        check_format(source, stored, FORMAT, VERSION)
        try:
            images = [_record_from_json(entry) for entry in stored["pictures"]]
            box_list = cls(stored["classes"], stored["novel_classes"], images)
            for record in images:
                _validate_record(record, box_list.classes)
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise FsdetError(f"{source} holds a corrupt box list: {error!r}.") from error
        return box_list

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.from_json(read_json(path), path)


def _validate_record(record: ImageRecord, classes: Sequence[str]) -> None:
    if not (isinstance(record.path, str) and record.width > 0 and record.height > 0):
        raise ValueError(f"image {record.path!r} needs a path and a positive size, not {record.width}x{record.height}")
    for box in record.boxes:
        if box.label not in classes:
            raise ValueError(f"label {box.label!r} of {record.path} is not in classes")
        if len(box.xyxy) != 4 or not all(map(math.isfinite, box.xyxy)):
            raise ValueError(f"box {box.xyxy} of {record.path} is not four finite numbers")


def _record_to_json(record: ImageRecord) -> dict[str, Any]:
    boxes = [_box_to_json(box) for box in record.boxes]
    return {"path": record.path, "width": record.width, "height": record.height, "boxes": boxes}


def _record_from_json(stored: dict[str, Any]) -> ImageRecord:
    return ImageRecord(stored["path"], stored["width"], stored["height"], tuple(map(_box_from_json, stored["boxes"])))


def _box_to_json(box: Box) -> dict[str, Any]:
    optional = {name: getattr(box, name) for name in _OPTIONAL_BOX_FIELDS if getattr(box, name)}
    return {"label": box.label, "box": list(box.xyxy), **optional}


def _box_from_json(stored: dict[str, Any]) -> Box:
    optional = {name: stored[name] for name in _OPTIONAL_BOX_FIELDS if name in stored}
    return Box(stored["label"], tuple(stored["box"]), **optional)
