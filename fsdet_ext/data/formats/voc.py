"""Writes PASCAL VOC XML annotations."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

from fsdet_ext.structures.annotations import Box


def write_annotation(xml: Path, size: tuple[int, int], boxes: Sequence[Box]) -> None:
    """Write `boxes` for an image of `size` (width, height), in VOC's 1-based inclusive pixel coordinates."""
    root = ElementTree.Element("annotation")
    _append_element(root, "size", width=size[0], height=size[1], depth=3)
    for box in boxes:
        x1, y1, x2, y2 = (int(value) if value == int(value) else value for value in box.xyxy)
        element = _append_element(root, "object", name=box.label, difficult=int(box.difficult))
        _append_element(element, "bndbox", xmin=x1 + 1, ymin=y1 + 1, xmax=x2, ymax=y2)
    ElementTree.ElementTree(root).write(xml, encoding="utf-8")


def _append_element(parent: ElementTree.Element, tag: str, **children: object) -> ElementTree.Element:
    element = ElementTree.SubElement(parent, tag)
    for name, value in children.items():
        ElementTree.SubElement(element, name).text = str(value)
    return element
