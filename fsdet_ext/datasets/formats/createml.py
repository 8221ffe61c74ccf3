"""CreateML JSON: a list of images, each with boxes given by center and size in pixels."""

from pathlib import Path
from typing import Any

from fsdet_ext.datasets.formats.labels import ImageLabels, parse_class_name, translate_errors
from fsdet_ext.datasets.formats.shapes import convert_center_box
from fsdet_ext.structures.annotations import Box

_IMAGE_KEYS = ("image", "imagefilename", "imageFilename")
_ANNOTATION_KEYS = ("annotations", "annotation")


def is_createml(entries: list[dict[str, Any]]) -> bool:
    objects = [_get_value(entry, _ANNOTATION_KEYS) for entry in entries if _get_value(entry, _IMAGE_KEYS)]
    lists = [items for items in objects if isinstance(items, list)]
    items = [item for items in lists for item in items]
    return bool(lists) and (not items or any(isinstance(item, dict) and "coordinates" in item for item in items))


def parse_annotations(entries: list[dict[str, Any]], path: Path) -> list[ImageLabels]:
    with translate_errors(path, "CreateML file"):
        return [_parse_entry(entry) for entry in entries]


def _parse_entry(entry: dict[str, Any]) -> ImageLabels:
    name = _get_value(entry, _IMAGE_KEYS)
    if not name:
        raise KeyError("image")
    objects = _get_value(entry, _ANNOTATION_KEYS)
    boxes = []
    for item in objects or ():
        values = (float(item["coordinates"][key]) for key in ("x", "y", "width", "height"))
        boxes.append(Box(parse_class_name(item["label"]), convert_center_box(*values)))
    return ImageLabels(str(name), boxes=tuple(boxes), is_annotated=objects is not None)


def _get_value(entry: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((entry[key] for key in keys if key in entry), None)
