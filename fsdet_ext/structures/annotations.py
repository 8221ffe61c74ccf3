"""Labeled images as every reader returns them.

One convention holds inside the package: a box is `(x1, y1, x2, y2)` in 0-based pixel edges, so its width is x2 - x1.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Self

from fsdet_ext.protocols import normalize_class_name


@dataclass(frozen=True, slots=True)
class Box:
    label: str
    xyxy: tuple[float, ...]
    difficult: bool = False  # VOC: trained on, but ignored in evaluation
    crowd: bool = False  # COCO: a region of many objects, never trained on
    area: float | None = None  # COCO: the mask's area, which decides small, medium and large
    weight: float = 1.0  # the loss weight; below 1 for a pseudo-label


@dataclass(frozen=True, slots=True)
class ImageRecord:
    path: str  # relative to the data root, with forward slashes
    width: int
    height: int
    boxes: tuple[Box, ...] = ()

    def replace_boxes(self, boxes: Iterable[Box]) -> Self:
        return replace(self, boxes=tuple(boxes))


class BoxSanitizer:
    """Reorders, clips or drops boxes, matches their labels to `classes`, and counts each change in `notes`."""

    def __init__(self, classes: Sequence[str]) -> None:
        self._names = {normalize_class_name(name): name for name in classes}
        self.notes: Counter[str] = Counter()

    def __call__(self, image: ImageRecord) -> ImageRecord:
        sanitized = (self._sanitize_box(box, image.width, image.height) for box in image.boxes)
        return image.replace_boxes(box for box in sanitized if box)

    def _sanitize_box(self, box: Box, width: int, height: int) -> Box | None:
        label = self._names.get(normalize_class_name(box.label))
        if label is None:
            self.notes[f"boxes of {box.label.strip()!r} left out: neither a base nor a novel class"] += 1
            return None
        x1, y1, x2, y2 = box.xyxy
        ordered = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
        limits = (width, height) * 2
        clipped = tuple(float(min(max(value, 0), limit)) for value, limit in zip(ordered, limits, strict=True))
        if not all(map(math.isfinite, box.xyxy)) or clipped[0] >= clipped[2] or clipped[1] >= clipped[3]:
            self.notes["boxes dropped: no area inside the image"] += 1
            return None
        for note, applies in (
            (f"boxes of {box.label!r} read as {label!r}", label != box.label),
            ("boxes reordered: swapped corners", ordered != box.xyxy),
            ("boxes clipped to the image", clipped != ordered),
        ):
            if applies:
                self.notes[note] += 1
        return Box(label, clipped, box.difficult, box.crowd, box.area)


def filter_classes(images: Iterable[ImageRecord], classes: Collection[str]) -> list[ImageRecord]:
    """Return all `images`, with only their boxes of `classes`."""
    return [image.replace_boxes(box for box in image.boxes if box.label in classes) for image in images]


def count_boxes(images: Iterable[ImageRecord], classes: Sequence[str]) -> dict[str, int]:
    """Return the number of boxes per class. Crowd regions do not count."""
    counts = Counter(box.label for image in images for box in image.boxes if not box.crowd)
    return {name: counts[name] for name in classes}
