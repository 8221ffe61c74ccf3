"""COCO JSON: one file for many images. Categories are matched by name, and annotation ids are ignored."""

from collections import defaultdict
from itertools import batched
from pathlib import Path
from typing import Any

from fsdet_ext.datasets.formats.labels import ImageLabels, parse_class_name, parse_size, translate_errors
from fsdet_ext.datasets.formats.shapes import EMPTY_BOX, Corners, convert_xywh_box, enclose_points, enclose_rotated_box
from fsdet_ext.datasets.path_names import HELD_OUT_SPLITS, search_split
from fsdet_ext.files import read_json
from fsdet_ext.structures.annotations import Box


def read_annotations(path: Path) -> list[ImageLabels]:
    return parse_annotations(read_json(path), path)


def parse_annotations(document: dict[str, Any], path: Path) -> list[ImageLabels]:
    with translate_errors(path, "COCO annotation file"):
        annotations = document.get("annotations")
        # A test file without annotations withholds its labels; it does not say that the images are empty.
        is_annotated = bool(annotations) or (annotations == [] and search_split(path.stem) not in HELD_OUT_SPLITS)
        categories = document["categories"] if annotations else []
        names = {str(category["id"]): parse_class_name(category["name"]) for category in categories}
        # The published shot lists repeat an image's record.
        images = {str(image["id"]): image for image in document["images"]}
        for image in document["images"]:
            if images[str(image["id"])]["file_name"] != image["file_name"]:
                raise ValueError(f"two images have the id {image['id']!r}")
        boxes = defaultdict(list)
        for annotation in annotations or ():
            for key, known_ids in (("image_id", images), ("category_id", names)):
                if str(annotation[key]) not in known_ids:
                    raise ValueError(f"an annotation has the unknown {key} {annotation[key]!r}")
            boxes[str(annotation["image_id"])].append(_parse_box(annotation, names[str(annotation["category_id"])]))
        return [
            ImageLabels(
                str(image["file_name"]),
                parse_size(image.get("width"), image.get("height")),
                tuple(boxes[image_id]),
                is_annotated=is_annotated,
                is_optional=not is_annotated,
            )
            for image_id, image in images.items()
        ]


def _parse_box(annotation: dict[str, Any], label: str) -> Box:
    if annotation.get("bbox"):
        attributes = annotation.get("attributes")  # CVAT stores the unrotated box, and the angle here
        angle = float(attributes.get("rotation") or 0) if isinstance(attributes, dict) else 0
        corners = enclose_rotated_box(convert_xywh_box(*map(float, annotation["bbox"])), angle)
    else:
        corners = _enclose_segmentation(annotation.get("segmentation"))
    area = float(annotation.get("area") or 0)
    is_crowd = bool(int(annotation.get("iscrowd") or 0))
    return Box(label, corners, crowd=is_crowd, area=area if area > 0 else None)


def _enclose_segmentation(segmentation: list[list[float]] | dict[str, Any] | None) -> Corners:
    if isinstance(segmentation, dict):
        from pycocotools import mask

        is_compressed = isinstance(segmentation["counts"], str)
        encoded = segmentation if is_compressed else mask.frPyObjects(segmentation, *segmentation["size"])
        return convert_xywh_box(*mask.toBbox(encoded).tolist())
    points = [point for polygon in segmentation or () for point in batched(polygon, 2)]
    return enclose_points(points) if points else EMPTY_BOX
