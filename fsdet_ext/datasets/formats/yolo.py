"""YOLO text: one file per image, with boxes, polygons or poses, each optionally followed by a score and a track id."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from fsdet_ext.datasets.formats.labels import MAX_NORMALIZED_COORDINATE, ImageLabels, translate_errors
from fsdet_ext.datasets.formats.shapes import Corners, convert_center_box, enclose_points
from fsdet_ext.files import read_lines
from fsdet_ext.structures.annotations import Box

_BOX_LENGTH = 4
_TRACKED_BOX_LENGTH = 6  # a box, a score and a track id; also the length of a triangle
_VISIBILITY_FLAGS = {0, 1, 2}


def read_annotation(path: Path, names: Mapping[int, str] | None, has_keypoints: bool = False) -> ImageLabels:
    """Without `names`, each class is named by its id. `has_keypoints` is true if the data set declares `kpt_shape`."""
    with translate_errors(path, "YOLO label file"):
        lines = [line.partition("#")[0].strip() for line in read_lines(path)]
        rows = [_parse_row(line, names) for line in lines if line]
        has_track_ids = _has_track_ids([values for _, values in rows])
        boxes = [Box(label, _convert_values(values, has_keypoints, has_track_ids)) for label, values in rows]
        return ImageLabels("", boxes=tuple(boxes), is_sidecar=True, is_normalized=True)


def _parse_row(line: str, names: Mapping[int, str] | None) -> tuple[str, list[float]]:
    """Return the class name and the remaining numbers."""
    fields = line.split()
    if len(fields) > _BOX_LENGTH:
        fields = [re.sub(r"(?<=\d),(?=\d)", ".", field) for field in fields]  # decimal commas
    expected = f"{line!r} should be a class id, then the center's x and y, the width and the height"
    try:
        class_id, *values = map(float, fields)
    except ValueError:
        raise ValueError(expected) from None
    if len(values) < _BOX_LENGTH or class_id < 0 or not class_id.is_integer():
        raise ValueError(expected)
    if max(map(abs, values[:_BOX_LENGTH])) > MAX_NORMALIZED_COORDINATE:
        raise ValueError(f"{line!r} should give fractions of the image's size from 0 to 1, not pixels")
    if names is None:
        return str(int(class_id)), values
    if not names.get(int(class_id)):
        raise ValueError(f"{line!r} has the class id {int(class_id)}, for which the list of class names has no entry")
    return names[int(class_id)], values


def _has_track_ids(rows: Sequence[Sequence[float]]) -> bool:
    """Return whether every row ends in a score and a track id.

    The ids 0 and 1 are also coordinates, so they count only if no row is longer than a box with these two values.
    """
    if not all(len(values) >= _TRACKED_BOX_LENGTH and values[-1].is_integer() for values in rows):
        return False
    return any(values[-1] > 1 for values in rows) or all(len(values) == _TRACKED_BOX_LENGTH for values in rows)


def _convert_values(values: Sequence[float], has_keypoints: bool, has_track_ids: bool) -> Corners:
    ends_in_track_id = has_track_ids or values[-1] >= MAX_NORMALIZED_COORDINATE
    coordinates = values[:-2] if ends_in_track_id else values
    if has_keypoints or len(coordinates) <= _BOX_LENGTH + 1 or _is_pose(values):
        return convert_center_box(*values[:_BOX_LENGTH])
    return enclose_points(zip(coordinates[::2], coordinates[1::2], strict=False))  # an odd last value is a score


def _is_pose(values: Sequence[float]) -> bool:
    """Return whether (x, y, visibility) triples follow the box. Flags of 0 and 1 alone could be a polygon's."""
    keypoints = values[_BOX_LENGTH:]
    flags = set(keypoints[2::3])
    return len(keypoints) % 3 == 0 and flags <= _VISIBILITY_FLAGS and (2 in flags or len(values) % 2 == 1)
