"""The data of a detection experiment: the base training set, the K shots, and the validation and test sets."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.coco import CocoData
from fsdet_ext.datasets.media.images import check_images
from fsdet_ext.datasets.shots import draw_shots, shuffle_records
from fsdet_ext.datasets.voc import VocData
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.protocols import Experiment, exclude_classes, normalize_class_name
from fsdet_ext.structures.annotations import BoxSanitizer, ImageRecord, count_boxes, filter_classes

log = logging.getLogger(__name__)


class Benchmark:
    """Reads each set on first use, so that a test needs no training images.

    Args:
        has_validation: Whether the run validates. Its validation images are then excluded from the base training set.
    """

    def __init__(self, experiment: Experiment, has_validation: bool = False) -> None:
        self.experiment = experiment
        self.has_validation = has_validation
        self.root = Path(experiment.data_root).expanduser().resolve()
        self.reader = (
            VocData(self.root) if experiment.dataset == "voc" else CocoData(self.root, experiment.image_prefixes)
        )
        if isinstance(self.reader, CocoData) and experiment.novel_classes and experiment.base_classes is None:
            self.experiment = replace(experiment, base_classes=self._list_other_categories(self.reader))
        self.sanitizer = BoxSanitizer(self.experiment.base + self.experiment.novel)

    def read_base_set(self) -> BoxList:
        """Return the training images that have a box of a base class, without their novel boxes."""
        classes = self.experiment.base
        candidates = filter_classes(exclude_images(self._training_images, self._validation_images), classes)
        images = [image for image in candidates if any(not box.crowd for box in image.boxes)]
        if not images:
            raise FsdetError(f"The training images have no box of a base class ({format_list(classes)}).")
        return BoxList(classes, (), images)

    def read_shots(self) -> BoxList:
        """Return `shot` boxes per class. They are the same with and without validation."""
        experiment = self.experiment
        images_by_class = {
            name: self._read_published_shots(name) if self.has_published_shots else self._training_images
            for name in experiment.classes
        }
        images = draw_shots(images_by_class, experiment.shot, experiment.support_seed)
        if not any(count_boxes(images, experiment.novel).values()):
            raise FsdetError(f"The training images have no box of a novel class ({format_list(experiment.novel)}).")
        self.reject_test_overlap(images, "support")
        return BoxList(experiment.classes, experiment.novel, images)

    def read_validation_set(self, training_set: BoxList) -> BoxList:
        """Return the validation images that are not in `training_set`, with the boxes of its classes."""
        images = exclude_images(self._validation_images, training_set.images)
        validation_set = self._select_classes(images, training_set.classes)
        classes = training_set.novel_classes or training_set.classes
        if not any(count_boxes(images, classes).values()):
            raise FsdetError(
                f"The {len(images)} validation images have no box of {format_list(classes)}. "
                "Raise few_shot.val_holdout, or set few_shot.val_set."
            )
        return validation_set

    def read_test_set(self, classes: Sequence[str]) -> BoxList:
        return self._select_classes(self._test_images, classes)

    @cached_property
    def has_published_shots(self) -> bool:
        return any(self._get_shot_file(name).is_file() for name in self.experiment.classes)

    def reject_test_overlap(self, images: Iterable[ImageRecord], role: str) -> None:
        overlap = self._find_test_overlap(images)
        if overlap:
            raise FsdetError(
                f"{len(overlap)} {role} images are also test images: {format_list(overlap, 3)}. Use disjoint sets, "
                "or test on a fraction of the training images, such as --holdout 0.3."
            )

    def check_images(self, boxes: BoxList) -> None:
        paths = [self.root / image.path for image in boxes.images]
        check_images(paths, [(image.width, image.height) for image in boxes.images])

    @cached_property
    def _train_set_images(self) -> list[ImageRecord]:
        return list(map(self.sanitizer, self._raw_train_set_images))

    @cached_property
    def _raw_train_set_images(self) -> list[ImageRecord]:
        return self._read_sets(self.experiment.train_sets, "--train-sets")

    @cached_property
    def _training_images(self) -> list[ImageRecord]:
        if self.experiment.holdout is None:
            self.reject_test_overlap(self._train_set_images, "training")
        return exclude_images(self._train_set_images, self._test_images)

    @cached_property
    def _validation_images(self) -> list[ImageRecord]:
        if not self.has_validation:
            return []
        if self.experiment.val_set is None:
            return hold_out_images(self._training_images, self.experiment.val_holdout, "validation")
        images = list(map(self.sanitizer, self._read_sets([self.experiment.val_set], "few_shot.val_set")))
        overlap = self._find_test_overlap(images)
        if overlap:
            log.warning("%d validation images are also test images, so save_best biases the test scores", len(overlap))
        return images

    @cached_property
    def _test_images(self) -> list[ImageRecord]:
        if self.experiment.holdout is None:
            return list(map(self.sanitizer, self._read_sets([self.experiment.test_set], "--test-set")))
        return hold_out_images(self._train_set_images, self.experiment.holdout, "holdout")

    def _find_test_overlap(self, images: Iterable[ImageRecord]) -> list[str]:
        return sorted({image.path for image in images} & {image.path for image in self._test_images})

    def _select_classes(self, images: Iterable[ImageRecord], classes: Sequence[str]) -> BoxList:
        novel_classes = [name for name in classes if name in self.experiment.novel]
        return BoxList(classes, novel_classes, filter_classes(images, classes))

    def _list_other_categories(self, reader: CocoData) -> tuple[str, ...]:
        """Return the categories that are not novel and have a training box, in the order of the annotation files."""
        labels = {normalize_class_name(box.label) for image in self._raw_train_set_images for box in image.boxes}
        categories = {normalize_class_name(name): name for name in reader.category_ids}
        return exclude_classes((name for key, name in categories.items() if key in labels), self.experiment.novel)

    def _read_sets(self, names: Sequence[str], setting: str) -> list[ImageRecord]:
        for path in map(self.reader.get_set_file, names):
            if not path.is_file():
                download_name = "coco2017" if "2017" in path.name else self.experiment.dataset
                raise FsdetError(
                    f"{path} is missing. Run `fsdet download {download_name} --data-root {self.experiment.data_root}`, "
                    f"or name your copy with --data-root and {setting}."
                )
        images_by_path: dict[str, ImageRecord] = {}
        for name in names:
            images = self.reader.read_set(name)
            if not images:
                raise FsdetError(f"{self.reader.get_set_file(name)} names no image.")
            images_by_path |= {image.path: image for image in images}
        return list(images_by_path.values())

    def _get_shot_file(self, class_name: str) -> Path:
        return self.reader.get_shot_file(class_name, self.experiment.shot, self.experiment.support_seed)

    def _read_published_shots(self, class_name: str) -> list[ImageRecord]:
        path = self._get_shot_file(class_name)
        if not path.is_file():
            raise FsdetError(f"{path} is missing, though other classes have shot lists. Add it, or remove the others.")
        images = list(map(self.sanitizer, self.reader.read_shots(path)))
        self.reject_test_overlap(images, "support")
        return images


def hold_out_images(images: Sequence[ImageRecord], fraction: float, salt: str) -> list[ImageRecord]:
    return shuffle_records(images, salt)[: max(1, round(fraction * len(images)))]


def exclude_images(images: Iterable[ImageRecord], excluded: Iterable[ImageRecord]) -> list[ImageRecord]:
    excluded_paths = {image.path for image in excluded}
    return [image for image in images if image.path not in excluded_paths]
