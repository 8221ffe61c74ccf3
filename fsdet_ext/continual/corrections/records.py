"""Corrections as labeled images, and their split into a training and a validation set.

A classifier's label is one box, `WHOLE_IMAGE_BOX`, so that both tasks share the split and the validation gate.
"""

import logging
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from fsdet_ext.datasets.formats.label_studio import parse_annotations
from fsdet_ext.datasets.formats.labels import translate_errors
from fsdet_ext.datasets.media.images import read_image_size
from fsdet_ext.datasets.path_names import TRAIN
from fsdet_ext.datasets.user_data import UserData
from fsdet_ext.deploy.server.label_studio.labeling_config import LabelingConfig, Result, parse_labeling_config
from fsdet_ext.deploy.server.label_studio.store import Correction
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import hash_file
from fsdet_ext.protocols import normalize_class_name
from fsdet_ext.structures.annotations import Box, BoxSanitizer, ImageRecord

log = logging.getLogger(__name__)

WHOLE_IMAGE_BOX = (0.0, 0.0, 1.0, 1.0)
_VALIDATION_RATIO = 0.2
_MAX_ASPECT_RATIO_ERROR = 0.05

type Records = dict[str, ImageRecord]  # by the hash of the image file


def read_corrections(
    corrections: Sequence[Correction], images_directory: Path, task: str, classes: Sequence[str]
) -> tuple[Records, bool]:
    """Return the labeled images, and whether a labeling config lacks one of `classes`, which is then unlabeled.

    Of an image's annotations, the ground truth, or else the newest, is used. An invalid one is logged and left out.
    """
    configs = {text: parse_labeling_config(text, task, classes) for text in {item.label_config for item in corrections}}
    corrections_by_source: dict[str, list[Correction]] = {}
    for correction in corrections:
        corrections_by_source.setdefault(hash_file(images_directory / correction.image_name), []).append(correction)
    records = {}
    for source, candidates in corrections_by_source.items():
        correction = max(reversed(candidates), key=_rank_correction)
        try:
            records[source] = _read_correction(correction, images_directory, configs[correction.label_config])
        except FsdetError as error:
            log.warning("Task %d is left out. %s", correction.task_id, error)
    is_partial = any(config.list_missing_classes(classes) for config in configs.values())
    if is_partial:  # an image without boxes would be a negative of the unlabeled class too
        records = {source: record for source, record in records.items() if record.boxes}
    return _unify_class_names(records, classes), is_partial


def list_trusted_records(data: UserData, classes: Sequence[str]) -> Records:
    splits = data.get_splits(testing=True)
    if data.task == "detection":
        records = data.list_records(splits)
    else:
        records = [_label_image(path, name) for name, paths in data.group_by_class(splits).items() for path in paths]
    return _unify_class_names({hash_file(Path(record.path)): record for record in records}, classes)


def hold_out_records(
    records: Records, trained_sources: Collection[str], classes: Collection[str], max_count: int
) -> Records:
    """Return a fifth of `records`, rounded up, to validate on: the oldest that are not among `trained_sources`.

    An image without boxes is not held out, nor the only image of a class that is not among the model's `classes`.
    """
    image_counts = Counter(name for record in records.values() for name in _list_classes(record))
    count = min(max_count, math.ceil(_VALIDATION_RATIO * len(records)))
    held_out: Records = {}
    covered_classes: set[str] = set()
    candidates = {source: record for source, record in records.items() if source not in trained_sources}
    for needs_new_class in (True, False):  # first cover as many classes as possible
        for source, record in candidates.items():
            names = _list_classes(record)
            if len(held_out) == count or source in held_out or not names:
                continue
            if needs_new_class and names <= covered_classes:
                continue
            if all(name in classes or image_counts[name] > 1 for name in names):
                held_out[source] = record
                covered_classes |= names
                image_counts.subtract(names)
    return held_out


def build_training_data(records: Collection[ImageRecord], task: str, root: Path) -> UserData:
    if task == "detection":
        return UserData(root, boxes={TRAIN: list(records)})
    images_by_class: dict[str, list[Path]] = {}
    for record in records:
        images_by_class.setdefault(record.boxes[0].label, []).append(Path(record.path))
    return UserData(root, images_by_split={TRAIN: images_by_class})


def _list_classes(record: ImageRecord) -> set[str]:
    return {box.label for box in record.boxes}


def _rank_correction(correction: Correction) -> tuple[bool, float]:
    annotation = correction.annotation
    return annotation.ground_truth, annotation.updated_at.timestamp() if annotation.updated_at else 0


def _read_correction(correction: Correction, images_directory: Path, config: LabelingConfig) -> ImageRecord:
    path = images_directory / correction.image_name
    results = config.select_results(correction.annotation.result)
    with translate_errors(Path("Its result"), "Label Studio annotation"):
        record = _read_choice(results, path) if config.control_type == "choices" else _read_boxes(results, path)
    if not all(box.label.strip() for box in record.boxes):
        raise FsdetError("It has a box without a label.")
    return record.replace_boxes(
        replace(box, label=config.class_by_label.get(box.label, box.label)) for box in record.boxes
    )


def _read_choice(results: Sequence[Result], path: Path) -> ImageRecord:
    choices = [choice for result in results for choice in result["value"]["choices"]]
    if len(choices) != 1 or not isinstance(choices[0], str):
        raise FsdetError(f"It has {len(choices)} choices, and a classifier needs exactly one.")
    return _label_image(path, choices[0])


def _read_boxes(results: Sequence[Result], path: Path) -> ImageRecord:
    """A browser shows an image upright, so the percentages refer to the upright image."""
    width, height = read_image_size(path)
    for result in results:
        shown_width = result.get("original_width") or width
        shown_height = result.get("original_height") or height
        if not math.isclose(shown_width * height, shown_height * width, rel_tol=_MAX_ASPECT_RATIO_ERROR):
            raise FsdetError(f"Its image is {width}x{height}, and was labeled as {shown_width}x{shown_height}.")
    sized_results = [result | {"original_width": width, "original_height": height} for result in results]
    task = {"data": {"image": path.name}, "annotations": [{"result": sized_results}]}
    (labels,) = parse_annotations([task], Path("Its result"), Counter())
    scales = (width, height) * 2
    boxes = tuple(
        replace(box, xyxy=tuple(value * scale for value, scale in zip(box.xyxy, scales, strict=True)))
        for box in labels.boxes
    )
    return ImageRecord(str(path), width, height, boxes)


def _label_image(path: Path, class_name: str) -> ImageRecord:
    return ImageRecord(str(path), 1, 1, (Box(class_name, WHOLE_IMAGE_BOX),))


def _unify_class_names(records: Records, classes: Sequence[str]) -> Records:
    """Spell each class as the model does, or else in one way, and clip the boxes to their images."""
    labels = [box.label for record in records.values() for box in record.boxes]
    names = {normalize_class_name(name): name for name in (*labels, *classes)}
    sanitize = BoxSanitizer(list(names.values()))
    return {source: sanitize(record) for source, record in records.items()}
