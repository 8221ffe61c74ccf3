"""Seeded sampling of K boxes or K images per class."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence

from fsdet_ext.structures.annotations import Box, ImageRecord


def shuffle_records(images: Iterable[ImageRecord], salt: str) -> list[ImageRecord]:
    """Return `images` in an order that depends only on `salt` and their file names, in any release of Python."""

    def compute_sort_key(image: ImageRecord) -> tuple[bytes, str]:
        file_name = image.path.rpartition("/")[2]
        return hashlib.sha256(f"{salt}/{file_name}".encode()).digest(), image.path

    return sorted(images, key=compute_sort_key)


def draw_shots(images_by_class: Mapping[str, Sequence[ImageRecord]], shot: int, seed: int) -> list[ImageRecord]:
    """Return the images that hold `shot` boxes of each class, or all of its boxes if it has fewer.

    All boxes of one image are taken before the next image's, which leaves the fewest objects of the class unlabeled.
    Difficult boxes come last. The sample is nested in `shot`, and does not depend on the other classes.
    """
    selected: dict[str, tuple[ImageRecord, list[Box]]] = {}
    for class_name, images in images_by_class.items():
        positives = {image.path: image for image in images if any(box.label == class_name for box in image.boxes)}
        candidates = [
            (image, box)
            for image in shuffle_records(positives.values(), f"{seed}/{class_name}")
            for box in dict.fromkeys(image.boxes)
            if box.label == class_name and not box.crowd
        ]
        candidates.sort(key=lambda candidate: candidate[1].difficult)
        for image, box in candidates[:shot]:
            selected.setdefault(image.path, (image, []))[1].append(box)
    return [image.replace_boxes(boxes) for _, (image, boxes) in sorted(selected.items())]


def draw_image_shots(images_by_class: Mapping[str, Sequence[ImageRecord]], shot: int, seed: int) -> list[ImageRecord]:
    """Return the union of `shot` images per class, sorted by path, with all their boxes.

    A class has more than `shot` images if it also appears in those of other classes. The sample is nested in `shot`.
    """
    selected: dict[str, ImageRecord] = {}
    for class_name, images in images_by_class.items():
        positives = [image for image in images if any(box.label == class_name and not box.crowd for box in image.boxes)]
        selected |= {image.path: image for image in shuffle_records(positives, f"{seed}/{class_name}")[:shot]}
    return [selected[path] for path in sorted(selected)]
