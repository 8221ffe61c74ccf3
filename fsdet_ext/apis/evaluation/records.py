"""Runs a model on labeled images, and matches their labels to its classes."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.protocols import normalize_class_name
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.visualization.progress import track_progress

if TYPE_CHECKING:
    from fsdet_ext.apis.detection_predictor import DetectionPredictor
    from fsdet_ext.structures.detections import DetectionArrays


def detect_records(
    model: DetectionPredictor, images: Sequence[ImageRecord], exclusive: bool = True
) -> list[DetectionArrays]:
    """Return each image's detections, without the score thresholds. Shows a progress bar."""
    return list(track_progress(model.detect_arrays(images, exclusive), "Predicting", len(images)))


def match_labels(labels: Collection[str], classes: Sequence[str]) -> dict[str, str]:
    """Map each label that names one of `classes`, in any spelling, to that class. Raise if there are only others."""
    class_by_key = {normalize_class_name(name): name for name in classes}
    class_by_label = {
        label: class_by_key[key] for label in labels if (key := normalize_class_name(label)) in class_by_key
    }
    if labels and not class_by_label:
        raise FsdetError(f"No label ({format_list(labels)}) is one of the model's classes ({format_list(classes)}).")
    return class_by_label


def match_class_names(images: Sequence[ImageRecord], classes: Sequence[str]) -> tuple[list[ImageRecord], list[str]]:
    """Return the images with only the boxes of `classes`, in that spelling, and the labels of the dropped boxes."""
    labels = sorted({box.label for image in images for box in image.boxes})
    class_by_label = match_labels(labels, classes)
    renamed = [
        image.replace_boxes(
            replace(box, label=class_by_label[box.label]) for box in image.boxes if box.label in class_by_label
        )
        for image in images
    ]
    return renamed, [label for label in labels if label not in class_by_label]
