"""The data of a cross-domain experiment: one data set's support set and test set, with no base classes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from fsdet_ext.datasets.benchmark import exclude_images, hold_out_images
from fsdet_ext.datasets.published_layouts import LabelSource, find_published_layout
from fsdet_ext.datasets.resolver.image_checks import describe_leaked_images
from fsdet_ext.datasets.shots import draw_image_shots, draw_shots
from fsdet_ext.datasets.user_data import UserData, read_data
from fsdet_ext.errors import FsdetError, validate_choice
from fsdet_ext.files import digest_json, hash_file
from fsdet_ext.structures.annotations import ImageRecord

type Shot = int | Literal["all"]  # "all" selects every training image

SHOT_UNITS = ("images", "boxes")
_MAX_NAME_LENGTH = 60
_ROOT_DIGEST_LENGTH = 6


@dataclass(frozen=True)
class DomainExperiment:
    root: str  # the data set's absolute path
    shot: Shot
    support_seed: int = 0
    shot_unit: str = "images"
    holdout: float | None = None  # the fraction of the training images that replaces the test split
    unlabeled_rest: bool = False  # whether the training images outside the support set are unlabeled data

    def __post_init__(self) -> None:
        validate_choice("shot unit", self.shot_unit, SHOT_UNITS)
        if self.shot != "all" and self.shot < 1:
            raise FsdetError(f"shot must be an integer of 1 or more, or `all`, not {self.shot!r}.")
        if self.support_seed < 0:
            raise FsdetError(f"support_seed must be an integer of 0 or more, not {self.support_seed!r}.")
        if self.holdout is not None and not 0 < self.holdout < 1:
            raise FsdetError(f"holdout must lie between 0 and 1, not {self.holdout}.")

    @property
    def name(self) -> str:
        """A portable directory name. The digest distinguishes data sets whose directories have the same name."""
        dataset_name = re.sub(r"[^\w+-]+", "-", Path(self.root).name)[:_MAX_NAME_LENGTH]
        parts = [f"{dataset_name}-{digest_json(self.root)[:_ROOT_DIGEST_LENGTH]}"]
        parts.append("all" if self.shot == "all" else f"{self.shot}{self.shot_unit}_seed{self.support_seed}")
        if self.holdout is not None:
            parts.append(f"holdout{self.holdout}")
        if self.unlabeled_rest:
            parts.append("unlabeled")
        return "_".join(parts)


@dataclass(frozen=True)
class DomainSplit:
    support: list[ImageRecord]
    unlabeled: list[ImageRecord]
    test: list[ImageRecord]
    test_set: str  # the test images' name in a table
    shot_source: str


class Domain:
    """A data set with a training split and a held-out split. Each label file is read once, when it is first needed."""

    def __init__(self, root: Path) -> None:
        if not root.exists():
            raise FsdetError(f"{root} does not exist.")
        self.root = root
        self.layout = find_published_layout(root)
        self.notes: list[str] = []  # the reader's warnings and corrections

    def resolve_experiment(self, experiment: DomainExperiment) -> DomainExperiment:
        """Return `experiment` with the settings that this data set determines. Raise if it has no support file."""
        if self.layout and experiment.holdout is not None and not self.layout.has_full_training_split:
            raise FsdetError(
                f"--holdout needs fully labeled training images, and the training split of {self.root} is "
                f"{self.layout.name}'s support set."
            )
        if experiment.shot == "all":  # nothing is sampled, so all seeds share one experiment
            is_partial = self.layout and not self.layout.has_full_training_split
            return replace(experiment, support_seed=0, shot_unit="boxes" if is_partial else "images")
        if self.layout:
            self.layout.get_support(experiment.shot, experiment.support_seed)
            return replace(experiment, shot_unit=self.layout.shot_unit)
        return experiment

    def split_images(self, experiment: DomainExperiment) -> DomainSplit:
        """Raise if a support or unlabeled image is a test image, or a byte-identical copy of one."""
        published_support = None
        if self.layout and experiment.shot != "all":
            published_support = self._read_records(self.layout.get_support(experiment.shot, experiment.support_seed))
        if experiment.holdout is None:
            test_set, test = self._test_split
        else:
            test_set = f"{100 * experiment.holdout:g}% of train"
            test = hold_out_images(
                _exclude_copies(self._training, published_support or []), experiment.holdout, "holdout"
            )

        candidates = []
        if published_support is None or experiment.unlabeled_rest:
            candidates = self._training if experiment.holdout is None else _exclude_copies(self._training, test)
        if self.layout and published_support is not None:
            support, shot_source = published_support, f"published {self.layout.name} files"
        else:
            support = _draw_support(candidates, experiment)
            shot_source = "training split" if experiment.shot == "all" else "seeded draw"
        unlabeled = exclude_images(candidates, support) if experiment.unlabeled_rest else []

        for role, images in (("support", support), ("test", test)):
            if not _list_classes(images):
                raise FsdetError(f"The {len(images)} {role} images of {self.root} have no box.")
        if overlap := describe_leaked_images(_list_paths([*support, *unlabeled]), _list_paths(test)):
            raise FsdetError(f"The training and test images of {self.root} overlap. {overlap}")
        return DomainSplit(support, unlabeled, test, test_set, shot_source)

    @cached_property
    def _data(self) -> UserData:
        return self._read_data(self.root, None)

    @cached_property
    def _training(self) -> list[ImageRecord]:
        if self.layout:
            return self._read_records(self.layout.training)
        return self._data.list_records(self._data.get_splits(testing=False))

    @cached_property
    def _test_split(self) -> tuple[str, list[ImageRecord]]:
        if self.layout:
            return self.layout.test.label_file.relative_to(self.root).as_posix(), self._read_records(self.layout.test)
        splits = self._data.get_splits(testing=True)
        if set(splits) & set(self._data.training_splits):
            raise FsdetError(
                f"{self.root} has no val or test split beside its training images. Add one, or test on a fraction of "
                "the training images, such as --holdout 0.3."
            )
        return splits[0], self._data.list_records(splits)

    def _read_records(self, source: LabelSource) -> list[ImageRecord]:
        data = self._read_data(*source)
        return data.list_records(data.splits)

    def _read_data(self, path: Path, image_directory: Path | None) -> UserData:
        data = read_data(path, image_directory)
        data.raise_errors()
        if data.task != "detection":
            raise FsdetError(f"{path} is labeled for {data.task}, and --datasets needs boxes.")
        if self.layout:  # a label file names only some of its directory's images
            data.unused.clear()
        self.notes += data.format_notes()
        return data


def _draw_support(images: Sequence[ImageRecord], experiment: DomainExperiment) -> list[ImageRecord]:
    if experiment.shot == "all":
        return sorted(images, key=lambda image: image.path)
    draw = draw_shots if experiment.shot_unit == "boxes" else draw_image_shots
    return draw(dict.fromkeys(_list_classes(images), images), experiment.shot, experiment.support_seed)


def _list_classes(images: Sequence[ImageRecord]) -> list[str]:
    return sorted({box.label for image in images for box in image.boxes if not box.crowd})


def _list_paths(images: Sequence[ImageRecord]) -> list[Path]:
    return [Path(image.path) for image in images]


def _exclude_copies(images: Sequence[ImageRecord], excluded: Sequence[ImageRecord]) -> list[ImageRecord]:
    """Return the `images` whose content differs from that of every image in `excluded`."""
    hashes = set(map(hash_file, _list_paths(excluded)))
    return [image for image in images if not hashes or hash_file(Path(image.path)) not in hashes]
