"""A user's labeled data. Every subcommand reads it with `read_data`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fsdet_ext.datasets.class_directories import ImagesByClass, list_paths
from fsdet_ext.datasets.class_names import describe_similar_names
from fsdet_ext.datasets.media.images import find_image_problems
from fsdet_ext.datasets.path_names import (
    ALL,
    HELD_OUT_SPLITS,
    TEST,
    TRAIN,
    VAL,
)
from fsdet_ext.datasets.resolution import describe_outlier_boxes
from fsdet_ext.datasets.resolver.data_resolver import DataResolver
from fsdet_ext.datasets.resolver.findings import DOCUMENTATION, Findings
from fsdet_ext.datasets.resolver.image_checks import count_extra_pages, describe_leaked_images
from fsdet_ext.datasets.resolver.inventory import build_inventory
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.structures.annotations import ImageRecord, count_boxes

_SPLIT_ORDER = (TRAIN, ALL, VAL, TEST)
_MAX_LISTED_ERRORS = 10


@dataclass
class UserData(Findings):
    """`boxes` or `images_by_split` holds each split's images: "train", "val", "test", or ALL for those in none."""

    root: Path
    formats: list[str] = field(default_factory=list)
    boxes: dict[str, list[ImageRecord]] = field(default_factory=dict)  # with absolute paths
    images_by_split: dict[str, ImagesByClass] = field(default_factory=dict)
    is_single_split: bool = False  # the user named one split's directory or label file, which may then be trained on

    @property
    def task(self) -> str:
        return "classification" if self.images_by_split else "detection"

    @property
    def splits(self) -> list[str]:
        return [split for split in _SPLIT_ORDER if split in (self.images_by_split or self.boxes)]

    @property
    def training_splits(self) -> list[str]:
        return [split for split in self.splits if split not in HELD_OUT_SPLITS or self.is_single_split]

    def get_splits(self, testing: bool) -> list[str]:
        """Return the splits to test on, or those to train on."""
        if testing:
            return next(([split] for split in HELD_OUT_SPLITS if split in self.splits), self.splits)
        if self.splits and not self.training_splits:
            raise FsdetError(
                f"{self.root} has only {' and '.join(self.splits)} images, which are never trained on. Add a train "
                "split or, to train on one of these, pass its directory or label file as the data."
            )
        return self.training_splits

    def list_records(self, splits: Sequence[str]) -> list[ImageRecord]:
        return [image for split in splits for image in self.boxes[split]]

    def group_by_class(self, splits: Sequence[str]) -> ImagesByClass:
        names = sorted({name for split in splits for name in self.images_by_split[split]})
        return {
            name: [path for split in splits for path in self.images_by_split[split].get(name, ())] for name in names
        }

    def list_paths(self, splits: Sequence[str]) -> list[Path]:
        if self.images_by_split:
            return list_paths(self.group_by_class(splits))
        return [Path(record.path) for record in self.list_records(splits)]

    def count_labels(self, splits: Sequence[str]) -> tuple[int, dict[str, int]]:
        """Return the number of images, and each class's number of boxes or images."""
        if self.images_by_split:
            counts = {name: len(paths) for name, paths in self.group_by_class(splits).items()}
            return sum(counts.values()), counts
        images = self.list_records(splits)
        names = sorted({box.label for image in images for box in image.boxes if not box.crowd})
        return len(images), count_boxes(images, names)

    def format_path(self, path: Path) -> str:
        """Return `path` relative to the root, if it is under it."""
        return (path.relative_to(self.root) if path.is_relative_to(self.root) else path).as_posix()

    def format_notes(self) -> list[str]:
        """Return the warnings, and a count of everything that was corrected or not used."""
        unused = {reason: len(paths) for reason, paths in self.group_unused().items() if reason != DOCUMENTATION}
        return self.warnings + [f"{count} {note}" for note, count in (dict(self.notes) | unused).items()]

    def validate_for_training(self) -> None:
        """Add an error unless a new model can be trained on this data alone."""
        if self.errors:
            return
        with self.collect_errors():
            _, counts = self.count_labels(self.get_splits(testing=False))
            if self.images_by_split and len(counts) < 2:
                raise FsdetError(
                    f"{self.root} has 1 class to train on ({format_list(counts)}); a classifier needs two."
                )
            if not counts:
                raise FsdetError(f"{self.root} has no box to train on.")

    def raise_errors(self) -> None:
        if len(self.errors) == 1:
            raise FsdetError(self.errors[0])
        if self.errors:
            lines = self.errors[:_MAX_LISTED_ERRORS]
            if len(self.errors) > len(lines):
                lines.append(f"and {len(self.errors) - len(lines)} more; `fsdet check` lists all.")
            raise FsdetError("\n  ".join([f"{self.root} cannot be used:", *lines]))


def read_data(path: Path, images: Path | None = None, negatives: Path | None = None) -> UserData:
    """Read a directory, a zip archive, a `data.yaml` or one label file.

    `images` is the directory of the images if they are not with the labels, and `negatives` one of further images
    without objects. Every image is decoded once, so that a corrupt one is named before training.
    """
    for argument in (path, images, negatives):
        if argument and not argument.exists():
            raise FsdetError(f"{argument} does not exist.")
    data = UserData(path.resolve())
    inventory = build_inventory(data.root, images and images.resolve(), data)
    data.root = inventory.root
    resolver = DataResolver(inventory, data, negatives and negatives.resolve(), bool(images or negatives))
    resolver.resolve()
    data.formats = resolver.formats
    data.boxes = resolver.boxes
    data.images_by_split = resolver.images_by_split
    data.is_single_split = resolver.is_single_split()
    _check_images(data)
    data.errors = list(dict.fromkeys(data.errors))
    return data


def _check_images(data: UserData) -> None:
    paths = data.list_paths(data.splits)
    sizes = [(record.width, record.height) for record in data.list_records(data.splits)] if data.boxes else None
    data.errors += find_image_problems(paths, sizes)
    if data.errors:
        return
    if page_count := count_extra_pages(paths):
        data.notes["further pages or frames left out: a labeled image file is read as its first page"] += page_count
    held_out_splits = [split for split in data.splits if split not in data.training_splits]
    warnings = [describe_leaked_images(data.list_paths(data.training_splits), data.list_paths(held_out_splits))]
    warnings.append(describe_similar_names(data.count_labels(data.splits)[1]))
    if data.boxes:
        warnings.append(describe_outlier_boxes(data.list_records(data.training_splits)))
    data.warnings += [warning for warning in warnings if warning]
