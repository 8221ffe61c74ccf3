"""Builds one sanitized ImageRecord per image from the label files that describe it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from fsdet_ext.datasets.media.images import read_image_size
from fsdet_ext.datasets.resolver.findings import Findings
from fsdet_ext.datasets.resolver.label_files import BOX_FORMATS
from fsdet_ext.datasets.resolver.label_matching import Match
from fsdet_ext.errors import FsdetError
from fsdet_ext.protocols import find_common_spellings, normalize_class_name
from fsdet_ext.structures.annotations import Box, BoxSanitizer, ImageRecord

_COORDINATE_TOLERANCE = 1.5  # pixels by which the conventions of two formats may differ


def build_records(matches_by_image: Mapping[Path, Sequence[Match]], findings: Findings) -> dict[Path, ImageRecord]:
    records = {}
    for image, matches in sorted(matches_by_image.items()):
        with findings.collect_errors():
            records[image] = _merge_matches(matches, findings)
    spellings = find_common_spellings(box.label for record in records.values() for box in record.boxes)
    sanitize = BoxSanitizer(list(spellings.values()))
    records = {image: sanitize(record) for image, record in records.items()}
    findings.notes += sanitize.notes
    return records


def choose_match(matches: Sequence[Match]) -> Match:
    """Return the match whose labels are used, of several that agree."""
    return min(matches, key=lambda match: BOX_FORMATS.index(match.file.format))


def _merge_matches(matches: Sequence[Match], findings: Findings) -> ImageRecord:
    chosen = choose_match(matches)
    record = _build_record(chosen)
    if any(not box.label.strip() for box in record.boxes):
        raise FsdetError(
            f"{chosen.file.path} has a box without a class name for {chosen.image.name}. Name it or delete it."
        )
    for other in matches:
        if other is not chosen and not _are_same_boxes(record.boxes, _build_record(other).boxes):
            raise FsdetError(
                f"{chosen.file.path} and {other.file.path} give different boxes for {chosen.image}. "
                "Keep one, or name the file or directory to use."
            )
    if len(matches) > 1:
        findings.notes["images have the same labels in several files: read once"] += 1
    return record


def _build_record(match: Match) -> ImageRecord:
    labels = match.labels
    width, height = labels.size if min(labels.size) > 0 else read_image_size(match.image)
    boxes = labels.boxes
    if labels.is_normalized:
        boxes = tuple(_scale_box(box, width, height) for box in boxes)
    return ImageRecord(str(match.image), width, height, boxes)


def _scale_box(box: Box, width: int, height: int) -> Box:
    """Round to 0.01 px, or a file's six decimals would put an edge just outside the image."""
    scaled = (round(value * size, 2) for value, size in zip(box.xyxy, (width, height) * 2, strict=True))
    return replace(box, xyxy=tuple(scaled))


def _are_same_boxes(first: Sequence[Box], second: Sequence[Box]) -> bool:
    def is_in(box: Box, others: Sequence[Box]) -> bool:
        return any(
            normalize_class_name(box.label) == normalize_class_name(other.label)
            and all(abs(a - b) <= _COORDINATE_TOLERANCE for a, b in zip(box.xyxy, other.xyxy, strict=True))
            for other in others
        )

    if len(first) != len(second):
        return False
    return all(is_in(box, second) for box in first) and all(is_in(box, first) for box in second)
