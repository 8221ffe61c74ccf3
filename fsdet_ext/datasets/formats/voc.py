"""PASCAL VOC XML: one file per image. An object with another shape than <bndbox> counts as its enclosing box."""

import math
import re
from pathlib import Path
from xml.etree.ElementTree import Element

from fsdet_ext.datasets.formats.labels import ImageLabels, parse_size, read_xml, translate_errors
from fsdet_ext.datasets.formats.shapes import (
    Corners,
    convert_center_box,
    enclose_ellipse,
    enclose_points,
    enclose_rotated_box,
)
from fsdet_ext.files import MAX_LABEL_BYTES
from fsdet_ext.structures.annotations import Box

_FORMAT_NAME = "VOC annotation"
_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_NON_SHAPE_TAGS = ("part", "parts", "attributes", "actions")


def read_annotation(path: Path) -> ImageLabels:
    return parse_annotation(read_xml(path, MAX_LABEL_BYTES, _FORMAT_NAME), path)


def parse_annotation(root: Element, path: Path) -> ImageLabels:
    with translate_errors(path, _FORMAT_NAME):
        if root.tag != "annotation":
            raise ValueError(f"its root is <{root.tag}>, not <annotation>")
        size = parse_size(root.findtext("size/width"), root.findtext("size/height"))
        objects = [element for element in root.findall("object") if element.findtext("deleted", "").strip() != "1"]
        boxes = tuple(map(_parse_object, objects))
        return ImageLabels(root.findtext("filename", "").strip(), size, boxes, is_sidecar=True)


def _parse_object(element: Element) -> Box:
    is_difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
    return Box(_get_text(element, "name"), _parse_shape(element), is_difficult)


def _parse_shape(element: Element) -> Corners:
    if any(element.find(f"bndbox/{tag}") is not None for tag in _CORNER_TAGS):
        return _convert_to_edges(*(float(_get_text(element, f"bndbox/{tag}")) for tag in _CORNER_TAGS))
    shapes = [child for child in element if len(child) and child.tag not in _NON_SHAPE_TAGS]
    if not shapes:
        raise ValueError("an <object> has no <bndbox> or other shape")
    return max(map(_enclose_shape, shapes), key=lambda box: (box[2] - box[0]) * (box[3] - box[1]))


def _enclose_shape(shape: Element) -> Corners:
    def get_numbers(*tags: str) -> list[float]:
        return [float(_get_text(shape, tag)) for tag in tags]

    def find_numbers(pattern: str) -> list[float]:
        return [float(child.text or "") for child in shape.iter() if re.fullmatch(pattern, child.tag)]

    tags = {child.tag for child in shape}
    if tags >= {"cx", "cy", "w", "h"}:  # roLabelImg's <robndbox>, with the angle in radians
        angle = math.degrees(float(shape.findtext("angle") or 0))
        return enclose_rotated_box(convert_center_box(*get_numbers("cx", "cy", "w", "h")), angle)
    if tags >= {"cx", "cy", "r"}:
        return enclose_ellipse(*get_numbers("cx", "cy", "r", "r"))
    if tags >= {"cx", "cy", "rx", "ry"}:
        return enclose_ellipse(*get_numbers("cx", "cy", "rx", "ry"))
    xs = find_numbers(r"x(\d*|min|max|_\w+)")
    ys = find_numbers(r"y(\d*|min|max|_\w+)")
    if not xs:
        xs = [float(point.text.split(",")[0]) for point in shape if point.text and "," in point.text]
        ys = [float(point.text.split(",")[1]) for point in shape if point.text and "," in point.text]
    if not xs:
        raise ValueError(f"an <object> has no <bndbox>, and its <{shape.tag}> has no x and y coordinates")
    return enclose_points(zip(xs, ys, strict=True))


def _get_text(element: Element, tag: str) -> str:
    text = element.findtext(tag, "").strip()
    if not text:
        raise ValueError(f"an <{element.tag}> has no <{tag}>")
    return text


def _convert_to_edges(x1: float, y1: float, x2: float, y2: float) -> Corners:
    """Convert VOC's inclusive, 1-based pixel indices to 0-based edges: the lower value of each pair loses 1.

    An equal pair, which an accidental click produces, keeps its zero area.
    """
    return x1 - (x1 < x2), y1 - (y1 < y2), x2 - (x2 < x1), y2 - (y2 < y1)
