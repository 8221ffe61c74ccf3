"""Label Studio's JSON and JSON-MIN exports: a list of tasks, with regions in percent of the image's size."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from fsdet_ext.datasets.formats.labels import ImageLabels, Notes, count_skipped_shape, translate_errors
from fsdet_ext.datasets.formats.shapes import (
    Corners,
    convert_xywh_box,
    enclose_ellipse,
    enclose_points,
    enclose_rotated_box,
)
from fsdet_ext.datasets.media.images import SUFFIXES
from fsdet_ext.structures.annotations import Box

JsonObject = dict[str, Any]

_PERCENT = 100


def is_label_studio(tasks: list[JsonObject]) -> bool:
    """Return whether the tasks hold regions. An export of whole-image choices does not."""
    try:
        return any(
            _get_label_key(region)
            for task in tasks
            for regions in (*_list_annotations(task), *_list_predictions(task))
            for region in regions
        )
    except (AttributeError, LookupError, TypeError):
        return False


def parse_annotations(tasks: list[JsonObject], path: Path, notes: Notes) -> list[ImageLabels]:
    with translate_errors(path, "Label Studio export"):
        return [_parse_task(task, notes) for task in tasks]


def format_regions(
    detections: Iterable[Mapping[str, Any]], size: tuple[int, int], from_name: str = "label", to_name: str = "image"
) -> list[JsonObject]:
    """Return the `result` of a prediction. `size` is the image's (width, height), and the names are the project's."""
    regions = []
    for index, detection in enumerate(detections):
        x1, y1, x2, y2 = (_PERCENT * value / length for value, length in zip(detection["box"], size * 2, strict=True))
        geometry = {"x": x1, "y": y1, "width": x2 - x1, "height": y2 - y1, "rotation": 0}
        regions.append(
            {
                "id": f"region{index}",
                "type": "rectanglelabels",
                "from_name": from_name,
                "to_name": to_name,
                "original_width": size[0],
                "original_height": size[1],
                "image_rotation": 0,
                "score": detection["score"],
                "value": {**geometry, "rectanglelabels": [detection["label"]]},
            }
        )
    return regions


def _parse_task(task: JsonObject, notes: Notes) -> ImageLabels:
    name = _get_image_name(task.get("data", task))
    annotations = _list_annotations(task)
    if not annotations:
        return ImageLabels(name, is_annotated=False, is_optional=True)
    if len(annotations) > 1:
        notes["Label Studio tasks have several annotations: the ground truth, or else the newest, is used"] += 1
    boxes = []
    for region in annotations[-1]:
        label_key = _get_label_key(region)
        if corners := _parse_region(region):
            boxes += [Box(str(label), corners) for label in region.get(label_key) or [""]]
        else:
            count_skipped_shape(notes, label_key or next(iter(region), "empty"))
    return ImageLabels(name, boxes=tuple(boxes), is_normalized=True)


def _get_image_name(data: JsonObject) -> str:
    if isinstance(data.get("image"), str):
        return data["image"]
    for value in data.values():
        if isinstance(value, str) and any(suffix in value.lower() for suffix in SUFFIXES):
            return value
    raise KeyError("image")


def _list_annotations(task: JsonObject) -> list[list[JsonObject]]:
    """Return the regions of each submitted annotation, the preferred annotation last. Predictions are not labels."""
    if "data" not in task:  # JSON-MIN: one entry per annotation, with a list of regions per labeling control
        lists = [value for value in task.values() if isinstance(value, list)]
        regions = [item for items in lists for item in items if isinstance(item, dict) and "original_width" in item]
        return [regions] if regions or task.get("annotation_id") else []
    annotations = task.get("annotations") or task.get("completions") or []
    submitted = [annotation for annotation in annotations if not annotation.get("was_cancelled")]
    submitted.sort(key=lambda annotation: (bool(annotation.get("ground_truth")), annotation.get("updated_at") or ""))
    return [_merge_results(annotation["result"]) for annotation in submitted]


def _list_predictions(task: JsonObject) -> list[list[JsonObject]]:
    """A file of tasks to import holds its predictions, and an export holds them or only their ids."""
    predictions = task.get("predictions") or []
    return [_merge_results(item["result"]) for item in predictions if isinstance(item, dict) and "result" in item]


def _merge_results(results: list[JsonObject]) -> list[JsonObject]:
    """Merge the results that share an id: a region's shape and its labels may be separate results."""
    regions: dict[object, JsonObject] = defaultdict(dict)
    for index, result in enumerate(results):
        if "value" not in result:  # a relation between regions
            continue
        key = (result.get("id", index), result["value"].get("x"), result["value"].get("y"))
        regions[key] |= result["value"] | {name: result[name] for name in result if name.startswith("original_")}
    return list(regions.values())


def _get_label_key(region: JsonObject) -> str:
    return next((key for key in region if key.endswith("labels")), "")


def _parse_region(region: JsonObject) -> Corners | None:
    """Return the enclosing box in fractions of the image's size. Rotation applies in pixels."""
    angle = float(region.get("rotation") or 0)
    aspect_ratio = float(region["original_width"]) / float(region["original_height"]) if angle else 1

    def get_pair(x_key: str, y_key: str) -> tuple[float, float]:
        return float(region[x_key]) * aspect_ratio, float(region[y_key])

    if "points" in region:
        corners = enclose_points((float(x) * aspect_ratio, y) for x, y in region["points"])
    elif "radiusX" in region:
        corners = enclose_ellipse(*get_pair("x", "y"), *get_pair("radiusX", "radiusY"), angle)
    elif "height" in region:
        top_left = get_pair("x", "y")
        corners = enclose_rotated_box(convert_xywh_box(*top_left, *get_pair("width", "height")), angle, pivot=top_left)
    else:
        return None
    return tuple(value / _PERCENT / scale for value, scale in zip(corners, (aspect_ratio, 1) * 2, strict=True))
