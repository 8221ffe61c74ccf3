"""Determines a data set's task, and the labels and the split of each image."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fsdet_ext.datasets.class_directories import NO_CLASS, ImagesByClass, assign_classes, group_by_split, list_paths
from fsdet_ext.datasets.image_index import ImageIndex
from fsdet_ext.datasets.media.images import find_images, read_image_size
from fsdet_ext.datasets.path_names import (
    ALL,
    HELD_OUT_SPLITS,
    TRAIN,
    find_directory_splits,
    parse_split,
    parse_trailing_split,
)
from fsdet_ext.datasets.resolver.box_records import build_records, choose_match
from fsdet_ext.datasets.resolver.findings import UNLABELED, Findings
from fsdet_ext.datasets.resolver.inventory import MODEL_LABELED, Inventory
from fsdet_ext.datasets.resolver.label_files import BOX_FORMATS, CLASS_TABLE, LabelFile, LabelReader
from fsdet_ext.datasets.resolver.label_matching import Match, match_images
from fsdet_ext.datasets.resolver.splits import SplitResolver, get_declared_split
from fsdet_ext.datasets.resolver.unsupported_labels import detect_label_file
from fsdet_ext.errors import format_list
from fsdet_ext.protocols import normalize_class_name
from fsdet_ext.structures.annotations import ImageRecord

_UNSUPPORTED_LABELS = "files not used: labels in an unsupported format, or without an image"
_SUPPORTED_FORMATS = ", ".join((*BOX_FORMATS, CLASS_TABLE))


class DataResolver:
    """The task follows from box labels, else from class tables, else from class directories.

    `resolve` fills in `formats` and either `boxes` or `images_by_split`, and reports all problems to `findings`.
    """

    def __init__(self, inventory: Inventory, findings: Findings, negatives: Path | None, requires_labels: bool) -> None:
        self.formats: list[str] = []
        self.boxes: dict[str, list[ImageRecord]] = {}
        self.images_by_split: dict[str, ImagesByClass] = {}
        self.findings = findings
        self.inventory = inventory
        self.negatives = negatives
        self.requires_labels = requires_labels or inventory.label_file is not None
        self.index = ImageIndex(inventory.images, [root for root in (inventory.image_root, inventory.root) if root])
        self.reader = LabelReader(inventory, self.index, findings)
        self.split_resolver = SplitResolver(inventory, self.index, findings)
        directories = map(self.index.get_directories, (*inventory.images, *inventory.files))
        self.directory_splits = find_directory_splits(directories)

    @property
    def splits(self) -> list[str]:
        return list(self.images_by_split or self.boxes)

    def resolve(self) -> None:
        label_files, other_files = self._read_files()
        formats = {file.format for file in label_files if any(labels.is_annotated for labels in file.images)}
        if not formats and (task_files := [file.path for file in label_files if file.format == "Label Studio"]):
            self.findings.errors.append(
                f"{format_list(task_files)} holds predictions and no submitted annotation. Submit the tasks in "
                "Label Studio, and export them as JSON into that directory."
            )
            return
        has_boxes = not formats.isdisjoint(BOX_FORMATS)
        used_formats = BOX_FORMATS if has_boxes else formats
        used_files = [file for file in label_files if file.format in used_formats]
        used_paths = {file.path for file in used_files}
        for file in label_files:
            if file.path not in used_paths:
                with self.findings.collect_errors():
                    self.split_resolver.add_table(file)
                other_files.append(file.path)
        matches = match_images(used_files, self.index, self.findings)
        labeled_images = {match.image for match in matches if match.labels.is_annotated}
        self._report_other_files(other_files, labeled_images)
        if has_boxes:
            self._add_boxes(matches)
        elif used_files:
            self._add_class_labels(matches)
        elif not self.findings.errors:
            self._add_class_directories()
        if self.splits:
            self._report_unlabeled_images(labeled_images)

    def _read_files(self) -> tuple[list[LabelFile], list[Path]]:
        """Return the label files, and the files that no reader recognizes."""
        label_files = []
        other_files = []
        for path in self.inventory.files:
            with self.findings.collect_errors():
                if file := self.reader.read_file(path):
                    label_files.append(file)
                else:
                    other_files.append(path)
        return label_files, other_files

    def _report_other_files(self, paths: Sequence[Path], labeled_images: set[Path]) -> None:
        """An unsupported label file is an error, unless supported files label every image that it mentions."""
        used = self.reader.name_lists | self.split_resolver.list_files
        used |= {dataset_yaml.path for dataset_yaml in self.inventory.yaml_files}
        unlabeled_stems = {image.stem for image in self.inventory.images if image not in labeled_images}
        rejected = []
        for path in paths:
            if path in used or path in self.findings.unused:
                continue
            label_file = detect_label_file(path, self.index)
            if label_file is None and path != self.inventory.label_file:
                self.findings.mark_unused([path], "files not used: neither a supported image nor a label file")
            elif label_file and labeled_images and unlabeled_stems.isdisjoint(label_file.image_stems):
                self.findings.mark_unused([path], _UNSUPPORTED_LABELS)
            else:
                rejected.append(path)
        if rejected:
            self.findings.mark_unused(rejected, _UNSUPPORTED_LABELS)
            self.findings.errors.append(
                f"Cannot read the labels in {format_list(rejected)}: the format is not supported, or the images are "
                f"missing. Export them as one of {_SUPPORTED_FORMATS}, or move them out of the data directory."
            )

    def _resolve_split(self, image: Path, matches: Sequence[Match] = ()) -> str | None:
        label_splits = set()
        directory_split = self._get_directory_split(image)
        for match in matches:
            label_directory_split = self._get_directory_split(match.file.path)
            directory_split = directory_split or label_directory_split
            split = get_declared_split(match.labels, match.file.path)
            if split == TRAIN and label_directory_split in HELD_OUT_SPLITS:
                split = label_directory_split  # a separate export, which calls its only split "train"
            if split:
                label_splits.add(split)
        return self.split_resolver.resolve_split(image, label_splits, directory_split)

    def _get_directory_split(self, path: Path) -> str | None:
        return self.directory_splits.get(self.index.get_directories(path))

    def _group_matches(self, matches: Sequence[Match]) -> tuple[dict[Path, list[Match]], dict[Path, str]]:
        """Return the matches that label each used image, and each image's split."""
        matches_by_image = defaultdict(list)
        for match in matches:
            matches_by_image[match.image].append(match)
        labeled = {}
        splits = {}
        for image, image_matches in matches_by_image.items():
            annotated = [match for match in image_matches if match.labels.is_annotated]
            if annotated and (split := self._resolve_split(image, image_matches)):
                labeled[image] = annotated
                splits[image] = split
        return labeled, splits

    def _add_boxes(self, matches: Sequence[Match]) -> None:
        matches_by_image, splits = self._group_matches(matches)
        for image, record in build_records(matches_by_image, self.findings).items():
            self.boxes.setdefault(splits[image], []).append(record)
        formats = {choose_match(image_matches).file.format for image_matches in matches_by_image.values()}
        self.formats = [name for name in BOX_FORMATS if name in formats]
        contributing = {match.file.path for image_matches in matches_by_image.values() for match in image_matches}
        unused_files = {match.file.path for match in matches} - contributing
        self.findings.mark_unused(unused_files, "label files not used: they label no image of any split")
        if self.negatives:
            self._add_negatives(self.negatives, {match.image for match in matches})

    def _add_negatives(self, directory: Path, listed_images: set[Path]) -> None:
        paths = find_images(directory)
        if not paths:
            self.findings.errors.append(f"--negatives {directory} holds no images.")
        split = TRAIN if TRAIN in self.boxes else ALL
        if self.is_single_split():
            split = self.splits[0]
        inventory_images = set(self.inventory.images)
        for path in paths:
            if path in listed_images or path in self.findings.unused:
                continue
            if path in inventory_images and self._resolve_split(path) in set(HELD_OUT_SPLITS) - {split}:
                self.findings.mark_unused([path], "images left out: --negatives in a val or test split")
                continue
            self.findings.unused.pop(path, None)
            with self.findings.collect_errors():
                self.boxes.setdefault(split, []).append(ImageRecord(str(path), *read_image_size(path)))

    def _add_class_labels(self, matches: Sequence[Match]) -> None:
        matches_by_image, splits = self._group_matches(matches)
        triples = []
        for image, image_matches in sorted(matches_by_image.items()):
            names = {normalize_class_name(match.labels.class_name): match.labels.class_name for match in image_matches}
            if len(names) > 1:
                files = format_list(sorted({match.file.path for match in image_matches}))
                self.findings.errors.append(
                    f"{image} has the classes {format_list(names.values())} in {files}. Keep one."
                )
            triples.append((splits[image], image_matches[0].labels.class_name, image))
        self.formats = [CLASS_TABLE]
        self.images_by_split = group_by_split(triples, self.findings.notes)

    def _add_class_directories(self) -> None:
        is_allowed = not self.requires_labels and self.inventory.image_root is None
        assignments = assign_classes(self.inventory.images, self.inventory.root) if is_allowed else {}
        if not assignments:
            hint = f" It holds {MODEL_LABELED}." if MODEL_LABELED in self.findings.unused.values() else ""
            self.findings.errors.append(
                f"{self.inventory.label_file or self.inventory.root} holds neither labels ({_SUPPORTED_FORMATS}) nor "
                f"one directory of images per class.{hint}"
            )
            return
        triples = []
        for image, (directory_split, name) in assignments.items():
            if split := self.split_resolver.resolve_split(image, (), directory_split):
                triples.append((split, name, image))
        self.findings.mark_unused((image for image in self.inventory.images if image not in assignments), NO_CLASS)
        self.formats = ["class directories"]
        self.images_by_split = group_by_split(triples, self.findings.notes)

    def _report_unlabeled_images(self, labeled_images: set[Path]) -> None:
        used = labeled_images.union(*map(list_paths, self.images_by_split.values()))
        used.update(Path(record.path) for records in self.boxes.values() for record in records)
        reason = "images left out: no labels" if self.images_by_split else UNLABELED
        self.findings.mark_unused((image for image in self.inventory.images if image not in used), reason)

    def is_single_split(self) -> bool:
        """Return whether the data argument is the directory or the label file of the only split."""
        if len(self.splits) != 1:
            return False
        root = self.inventory.root
        is_named = self.splits[0] in (parse_trailing_split(root.name), parse_split(root.parent.name))
        is_declared_outside = any(not item.path.is_relative_to(root) for item in self.inventory.yaml_files)
        return is_named or is_declared_outside or self.inventory.label_file is not None
