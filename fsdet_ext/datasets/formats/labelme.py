"""LabelMe JSON: one file per image. A shape with an area counts as its enclosing box."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fsdet_ext.datasets.formats.labels import (
    ImageLabels,
    Notes,
    count_skipped_shape,
    parse_class_name,
    parse_size,
    translate_errors,
)
from fsdet_ext.datasets.formats.shapes import enclose_points
from fsdet_ext.structures.annotations import Box

_RESERVED_LABELS = ("__ignore__", "_background_")
_SHAPES_WITHOUT_AREA = ("point", "points", "line", "linestrip")


def parse_annotation(document: dict[str, Any], path: Path, notes: Notes) -> ImageLabels:
    """Shapes that share a label and a `group_id` are one object, as in LabelMe's COCO export."""
    with translate_errors(path, "LabelMe file"):
        points_by_object: dict[tuple[str, str], list[Sequence[float]]] = defaultdict(list)
        for index, shape in enumerate(document["shapes"]):
            label = parse_class_name(shape["label"])
            shape_type = shape.get("shape_type") or "polygon"
            if label.strip() in _RESERVED_LABELS:
                notes[f"shapes left out: LabelMe's reserved label {label.strip()!r} is not a class"] += 1
            elif shape_type in _SHAPES_WITHOUT_AREA:
                count_skipped_shape(notes, shape_type)
            else:
                group = f"shape {index}" if shape.get("group_id") in (None, "") else f"group {shape['group_id']}"
                points_by_object[label, group] += _get_extreme_points(shape_type, shape["points"])
        return ImageLabels(
            str(document.get("imagePath") or ""),
            parse_size(document.get("imageWidth"), document.get("imageHeight")),
            tuple(Box(label, enclose_points(points)) for (label, _), points in points_by_object.items()),
            is_sidecar=True,
            embedded_image=str(document.get("imageData") or ""),
        )


def _get_extreme_points(shape_type: str, points: Sequence[Sequence[float]]) -> Sequence[Sequence[float]]:
    if shape_type != "circle":
        return points
    x, y = points[0]
    radius = math.dist(*points)
    return [(x - radius, y - radius), (x + radius, y + radius)]
