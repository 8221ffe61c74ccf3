"""The training, validation and test images of a classification experiment, and its test episodes."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import numpy as np

from fsdet_ext.datasets.class_directories import ImagesByClass
from fsdet_ext.datasets.class_layouts import Layout, read_layout
from fsdet_ext.datasets.episodes import Episodes, EpisodeSampler
from fsdet_ext.datasets.path_names import ALL
from fsdet_ext.errors import FsdetError, format_list, validate_choice
from fsdet_ext.protocols import EpisodeExperiment, normalize_class_name

_BASE_TEST_FRACTION = 0.3  # of each base class's images, if the dataset has no test split for them


class ClassSplits:
    """The splits `train`, `val` (which may be empty) and `test`, and the names of the `novel` test classes.

    `source` is the layout of `data_root`, and `target` that of `test_root` if it is set.
    Without `needs_base_classes` every class is novel by default, so that any class directories can be tested on.
    """

    train: ImagesByClass
    test: ImagesByClass
    novel: list[str]

    def __init__(self, experiment: EpisodeExperiment, cache_directory: Path, needs_base_classes: bool) -> None:
        self.experiment = experiment
        self.val: ImagesByClass = {}
        self.has_test_split = False  # whether the base classes' test images are the dataset's test split
        self.source = self.target = read_layout(_resolve_path(experiment.data_root), cache_directory)
        if experiment.test_root:
            self.target = read_layout(_resolve_path(experiment.test_root), cache_directory)
            self._split_by_domain()
        elif _has_disjoint_classes(self.source):
            self._split_by_class()
        else:
            self._split_by_image(needs_base_classes)
        if experiment.test_set == "val":
            if not self.val:
                raise FsdetError("This dataset has no validation classes. To choose settings, use --holdout 0.3.")
            self.test = _drop_classes(self.test, self.novel) | self.val
            self.novel = list(self.val)
        leaked = set(map(normalize_class_name, self.train)) & set(map(normalize_class_name, self.novel))
        if leaked:
            raise FsdetError(
                f"The novel classes {format_list(sorted(leaked))} are training classes too. The two must be disjoint."
            )

    def draw_episodes(self) -> Episodes:
        experiment = self.experiment
        fixed_way = self.target.fixed_way
        if not fixed_way:
            queries = experiment.queries or experiment.shot
            sampler = EpisodeSampler(self.count_images(self.test), experiment.way, experiment.shot, queries, "test")
            return sampler.draw(experiment.episodes, experiment.support_seed)
        if (experiment.way, experiment.shot, experiment.protocol) != (fixed_way, 1, "novel"):
            raise FsdetError(f"{self.target.name}'s runs are fixed. Use --way {fixed_way} --shot 1 --protocol novel.")
        indices = np.arange(2 * len(self.test)).reshape(-1, fixed_way, 2)
        return Episodes(indices[:, :, :1], indices[:, :, 1:])

    @staticmethod
    def count_images(images_by_class: ImagesByClass) -> dict[str, int]:
        return {name: len(paths) for name, paths in images_by_class.items()}

    @property
    def test_name(self) -> str:
        if self.experiment.test_set == "val":
            split = "validation classes"
        else:
            split = "held-out training images" if self.experiment.holdout else "test images"
        return f"{_resolve_path(self.experiment.test_root or self.experiment.data_root).name}, {split}"

    def _split_by_class(self) -> None:
        if self.experiment.holdout is not None or self.experiment.novel_classes:
            raise FsdetError(
                "This dataset is already split by class, so --holdout and few_shot.novel_classes do not apply. "
                "To choose settings, use --test-set val."
            )
        splits = self.source.splits
        self.train = splits["train"]
        self.val = splits.get("val", {}) if "test" in splits else {}
        self.test = splits.get("test") or splits["val"]
        self.novel = list(self.test)
        if self.experiment.protocol == "generalized":
            self.train, held_out = _hold_out_images(self.train, _BASE_TEST_FRACTION)
            self.test = held_out | self.test

    def _split_by_image(self, needs_base_classes: bool) -> None:
        experiment = self.experiment
        splits = self.source.splits
        train = splits.get("train") or splits.get(ALL, {})
        test = splits.get("test") or splits.get("val", {})
        names_by_key = {normalize_class_name(name): name for name in train | test}
        requested = experiment.novel_classes or (self.source.novel if needs_base_classes else list(names_by_key))
        if not requested:
            raise FsdetError(
                f"{experiment.data_root} does not declare its novel classes. Split it into base, val and novel "
                "directories, or use --cfg-options 'few_shot.novel_classes=[A,B]'."
            )
        keys = [validate_choice("novel class", normalize_class_name(name), names_by_key) for name in requested]
        self.novel = [names_by_key[key] for key in keys]
        self.has_test_split = bool(test) and experiment.holdout is None
        if experiment.holdout is not None:
            train, test = _hold_out_images(train, experiment.holdout)
        elif not test:
            test = _select_classes(train, self.novel)
            if experiment.protocol == "generalized":
                train, held_out = _hold_out_images(_drop_classes(train, self.novel), _BASE_TEST_FRACTION)
                test = held_out | test
        self.train = _drop_classes(train, self.novel)
        self.test = test if experiment.protocol == "generalized" else _select_classes(test, self.novel)

    def _split_by_domain(self) -> None:
        """Train on every source class, except its validation classes if the target has none."""
        if self.experiment.protocol != "novel" or self.experiment.holdout is not None or self.experiment.novel_classes:
            raise FsdetError("With --test-root, the protocol is novel, and the test classes are that directory's.")
        source_splits = dict(self.source.splits)
        target_splits = self.target.splits
        self.test = next(target_splits[split] for split in ("test", "val", "train", ALL) if split in target_splits)
        self.novel = list(self.test)
        if _has_disjoint_classes(self.target) and {"test", "val"} <= set(target_splits):
            self.val = target_splits["val"]
        elif _has_disjoint_classes(self.source):
            self.val = source_splits.pop("val", {})
        self.train = {}
        for images_by_class in source_splits.values():
            for name, paths in images_by_class.items():
                self.train.setdefault(name, []).extend(paths)


def _resolve_path(directory: str) -> Path:
    return Path(directory).expanduser().resolve()


def _has_disjoint_classes(layout: Layout) -> bool:
    """Return whether there are training and evaluation splits, and no class is in two splits."""
    names = [name for images_by_class in layout.splits.values() for name in images_by_class]
    return "train" in layout.splits and bool({"val", "test"} & set(layout.splits)) and len(set(names)) == len(names)


def _select_classes(images_by_class: ImagesByClass, names: Collection[str]) -> ImagesByClass:
    return {name: paths for name, paths in images_by_class.items() if name in names}


def _drop_classes(images_by_class: ImagesByClass, names: Collection[str]) -> ImagesByClass:
    return {name: paths for name, paths in images_by_class.items() if name not in names}


def _hold_out_images(images_by_class: ImagesByClass, fraction: float) -> tuple[ImagesByClass, ImagesByClass]:
    """Return the remaining images, and `fraction` of each class. The choice depends only on the file names."""
    remaining: ImagesByClass = {}
    held_out: ImagesByClass = {}
    for name, paths in images_by_class.items():
        shuffled = sorted(paths, key=lambda path: hashlib.sha256(bytes(Path(path.name))).digest())
        count = round(fraction * len(paths))
        held_out[name] = sorted(shuffled[:count])
        remaining[name] = sorted(shuffled[count:])
    return remaining, held_out
