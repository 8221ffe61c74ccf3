"""CVAT XML, for images and for video: one file for many images. A shape with an area counts as its enclosing box."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from xml.etree.ElementTree import Element

from fsdet_ext.datasets.formats.labels import ImageLabels, Notes, count_skipped_shape, parse_size, translate_errors
from fsdet_ext.datasets.formats.shapes import (
    Corners,
    convert_xywh_box,
    enclose_ellipse,
    enclose_points,
    enclose_rotated_box,
)
from fsdet_ext.structures.annotations import Box

FRAME_PREFIX = "frame_"


def parse_annotations(root: Element, path: Path, notes: Notes, frame_indices: Sequence[int]) -> list[ImageLabels]:
    """`frame_indices` are the sorted indices of the video frames that exist as image files."""
    with translate_errors(path, "CVAT file"):
        task_subset = root.findtext("meta/task/subset") or root.findtext("meta/job/subset") or ""
        images = [_parse_image(image, task_subset, notes) for image in root.findall("image")]
        tracks_by_subset = defaultdict(list)
        for track in root.findall("track"):
            tracks_by_subset[track.get("subset", task_subset)].append(track)
        for subset, tracks in tracks_by_subset.items():
            images += _parse_tracks(root, tracks, subset, notes, frame_indices)
        return images


def _parse_image(image: Element, task_subset: str, notes: Notes) -> ImageLabels:
    boxes = []
    for shape in image:
        if corners := _parse_shape(shape, notes):
            boxes.append(Box(shape.attrib["label"], corners))
    size = parse_size(image.get("width"), image.get("height"))
    return ImageLabels(image.attrib["name"], size, tuple(boxes), subset=image.get("subset", task_subset))


def _parse_tracks(
    root: Element, tracks: Sequence[Element], subset: str, notes: Notes, frame_indices: Sequence[int]
) -> Iterator[ImageLabels]:
    """Yield every frame of the annotated range. A frame that no track is visible in shows no object."""
    first_frame = int(root.findtext("meta/*/start_frame") or 0)
    last_frame = float(root.findtext("meta/*/stop_frame") or "inf")
    boxes_by_frame: dict[int, list[Box]] = {index: [] for index in frame_indices if first_frame <= index <= last_frame}
    for track in tracks:
        for index, corners in _interpolate_track(track, notes, frame_indices):
            boxes_by_frame.setdefault(index, []).append(Box(track.attrib["label"], corners))
    size = parse_size(root.findtext("meta/*/original_size/width"), root.findtext("meta/*/original_size/height"))
    for index, boxes in sorted(boxes_by_frame.items()):
        yield ImageLabels(f"{FRAME_PREFIX}{index:06d}", size, tuple(boxes), is_optional=not boxes, subset=subset)


def _interpolate_track(track: Element, notes: Notes, frame_indices: Sequence[int]) -> Iterator[tuple[int, Corners]]:
    """Yield (frame index, box) wherever the track is visible, linearly interpolated between its shapes."""
    shapes = [(int(shape.attrib["frame"]), shape) for shape in track if shape.tag != "attribute"]
    shapes.sort(key=lambda item: item[0])
    keyframes = [(index, _parse_shape(shape, notes), shape.get("outside") != "1") for index, shape in shapes]
    yield from ((index, corners) for index, corners, is_visible in keyframes if corners and is_visible)
    for (start, start_box, is_visible), (stop, stop_box, _) in pairwise(keyframes):
        if is_visible and start_box and stop_box:
            for index in frame_indices[bisect_left(frame_indices, start + 1) : bisect_left(frame_indices, stop)]:
                fraction = (index - start) / (stop - start)
                yield index, tuple(a + fraction * (b - a) for a, b in zip(start_box, stop_box, strict=True))


def _parse_shape(shape: Element, notes: Notes) -> Corners | None:
    def get_numbers(*keys: str) -> Corners:
        return tuple(float(shape.attrib[key]) for key in keys)

    angle = float(shape.get("rotation", 0))
    match shape.tag:
        case "box":
            return enclose_rotated_box(get_numbers("xtl", "ytl", "xbr", "ybr"), angle)
        case "polygon":
            return enclose_points(point.split(",") for point in shape.attrib["points"].split(";"))
        case "ellipse":
            center_x, center_y, radius_x, radius_y = get_numbers("cx", "cy", "rx", "ry")
            return enclose_ellipse(center_x, center_y, radius_x, radius_y, angle)
        case "mask":
            return convert_xywh_box(*get_numbers("left", "top", "width", "height"))
    count_skipped_shape(notes, shape.tag)
    return None
