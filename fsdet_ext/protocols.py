"""The few-shot protocols: a config's `few_shot` block for each task. Imports no torch.

The class splits are TFA's (Wang et al., ICML 2020), and the fine-tuning schedules DeFRCN's (Qiao et al., ICCV 2021).
"""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from fsdet_ext.errors import FsdetError, format_list, validate_choice


def _split_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(","))


CLASSES = {
    "voc": _split_names(
        """aeroplane, bicycle, bird, boat, bottle, bus, car, cat, chair, cow, diningtable, dog, horse, motorbike,
        person, pottedplant, sheep, sofa, train, tvmonitor"""
    ),
    "coco": _split_names(
        """person, bicycle, car, motorcycle, airplane, bus, train, truck, boat, traffic light, fire hydrant, stop sign,
        parking meter, bench, bird, cat, dog, horse, sheep, cow, elephant, bear, zebra, giraffe, backpack, umbrella,
        handbag, tie, suitcase, frisbee, skis, snowboard, sports ball, kite, baseball bat, baseball glove, skateboard,
        surfboard, tennis racket, bottle, wine glass, cup, fork, knife, spoon, bowl, banana, apple, sandwich, orange,
        broccoli, carrot, hot dog, pizza, donut, cake, chair, couch, potted plant, bed, dining table, toilet, tv,
        laptop, mouse, remote, keyboard, cell phone, microwave, oven, toaster, sink, refrigerator, book, clock, vase,
        scissors, teddy bear, hair drier, toothbrush"""
    ),
}

NOVEL_CLASSES = {
    "voc": {
        1: _split_names("bird, bus, cow, motorbike, sofa"),
        2: _split_names("aeroplane, bottle, cow, horse, sofa"),
        3: _split_names("boat, cat, motorbike, sheep, sofa"),
    },
    "coco": {
        1: _split_names(
            """person, bicycle, car, motorcycle, airplane, bus, train, boat, bird, cat, dog, horse, sheep, cow, bottle,
            chair, couch, potted plant, dining table, tv"""
        )
    },
}

PROTOCOLS = ("novel", "generalized")

# COCO's names for the classes that VOC names differently.
_VOC_SYNONYMS = {
    "airplane": "aeroplane",
    "couch": "sofa",
    "dining table": "diningtable",
    "motorcycle": "motorbike",
    "potted plant": "pottedplant",
    "tv": "tvmonitor",
}

# Weight updates at an effective batch size of 16, by shot count.
FINETUNE_ITERS = {
    ("voc", "novel"): {1: 800, 2: 1200, 3: 1600, 5: 2000, 10: 4000},
    ("voc", "generalized"): {1: 1000, 2: 1500, 3: 2000, 5: 2500, 10: 4000},
    ("coco", "novel"): {1: 1000, 2: 1500, 3: 2000, 5: 2500, 10: 2500, 30: 4000},
    ("coco", "generalized"): {1: 3200, 2: 4000, 3: 4800, 5: 6000, 10: 6000, 30: 12000},
}


@dataclass(frozen=True)
class Experiment:
    """A detection config's `few_shot` block: one entry of a results table. docs/training.md explains each setting.

    Attributes:
        holdout: The fraction of the training images to test on, in place of `test_set`.
        base_classes: By default the data set's other classes. For COCO files with `novel_classes`, `Benchmark` reads
            them from the training annotations.
        novel_classes: By default those of `split`.
        val_set: The validation set of a config with `val_cfg`. By default, `val_holdout` of the training images.
        image_prefixes: The image directory of a COCO annotation file, by the file's name in `train_sets`, `val_set`
            or `test_set`. The images of other files are searched for under `data_root`.
    """

    dataset: str
    data_root: str
    train_sets: Sequence[str]
    test_set: str
    split: int = 1
    shot: int = 1
    protocol: str = "novel"
    support_seed: int = 0
    holdout: float | None = None
    base_classes: Sequence[str] | None = None
    novel_classes: Sequence[str] | None = None
    bank: str | None = None
    val_set: str | None = None
    val_holdout: float = 0.1
    image_prefixes: Mapping[str, str] | None = None

    def __post_init__(self) -> None:
        validate_choice("dataset", self.dataset, CLASSES)
        validate_choice(f"{self.dataset.upper()} split", self.split, NOVEL_CLASSES[self.dataset])
        _validate_common_settings(self)
        _validate_fraction("val_holdout", self.val_holdout)
        _convert_to_tuples(self, "train_sets", "base_classes", "novel_classes")
        if not self.base or not self.novel:
            raise FsdetError("A few-shot run needs at least one class in base_classes and one in novel_classes.")
        name_counts = Counter(map(normalize_class_name, self.base + self.novel))
        duplicates = sorted(name for name, count in name_counts.items() if count > 1)
        if duplicates:
            raise FsdetError(f"Duplicate names in base_classes and novel_classes: {format_list(duplicates)}.")

    @property
    def novel(self) -> tuple[str, ...]:
        return NOVEL_CLASSES[self.dataset][self.split] if self.novel_classes is None else tuple(self.novel_classes)

    @property
    def base(self) -> tuple[str, ...]:
        if self.base_classes is not None:
            return tuple(self.base_classes)
        return exclude_classes(CLASSES[self.dataset], self.novel)

    @property
    def classes(self) -> tuple[str, ...]:
        """The fine-tuned head's classes, in label order."""
        return self.novel if self.protocol == "novel" else self.base + self.novel

    @property
    def name(self) -> str:
        return f"split{self.split}_{self.shot}shot_{self.protocol}_seed{self.support_seed}"

    @property
    def finetune_iters(self) -> int:
        """DeFRCN's schedule. A shot count that it does not list takes the schedule of the next higher one."""
        iterations_by_shot = FINETUNE_ITERS[self.dataset, self.protocol]
        higher_shots = [shot for shot in iterations_by_shot if shot >= self.shot]
        return iterations_by_shot[min(higher_shots, default=max(iterations_by_shot))]


@dataclass(frozen=True)
class EpisodeExperiment:
    """A classification config's `few_shot` block. docs/classification.md explains each setting."""

    data_root: str
    test_root: str | None = None
    test_set: str = "novel"
    way: int = 5
    shot: int = 1
    queries: int | None = 15  # None: equal to `shot`
    episodes: int = 2000
    protocol: str = "novel"
    support_seed: int = 0
    holdout: float | None = None
    novel_classes: Sequence[str] | None = None
    split: ClassVar[int] = 1

    def __post_init__(self) -> None:
        validate_choice("test set", self.test_set, ("novel", "val"))
        _validate_common_settings(self)
        _validate_integer("way", self.way, minimum=2)
        _validate_integer("episodes", self.episodes, minimum=1)
        if self.queries is not None:
            _validate_integer("queries", self.queries, minimum=1)
        _convert_to_tuples(self, "novel_classes")

    @property
    def name(self) -> str:
        return f"{self.way}way_{self.shot}shot_{self.protocol}_seed{self.support_seed}"


@dataclass(frozen=True)
class ContinualExperiment:
    """A continual config's `few_shot` block: `shot` images, of which the fraction `held_back` is for the stream."""

    data_root: str | None = None
    shot: int = 50
    support_seed: int = 0
    held_back: float = 0.0
    split: ClassVar[int] = 1
    protocol: ClassVar[str] = "novel"
    holdout: ClassVar[None] = None

    def __post_init__(self) -> None:
        _validate_common_settings(self)
        if not 0 <= self.held_back < 1:
            raise FsdetError(f"held_back must be 0 or more and less than 1, not {self.held_back}.")

    @property
    def name(self) -> str:
        return f"{self.shot}pictures_seed{self.support_seed}"  # a released directory name


type AnyExperiment = Experiment | EpisodeExperiment | ContinualExperiment


def build_experiment[T: (Experiment, EpisodeExperiment, ContinualExperiment)](
    experiment_class: type[T], few_shot: Mapping[str, Any]
) -> T:
    try:
        return experiment_class(**few_shot)
    except TypeError as error:
        raise FsdetError(f"The config's few_shot block is not valid: {error}.") from error


def _validate_common_settings(experiment: AnyExperiment) -> None:
    validate_choice("protocol", experiment.protocol, PROTOCOLS)
    _validate_integer("shot", experiment.shot, minimum=1)
    _validate_integer("support_seed", experiment.support_seed, minimum=0)
    if experiment.holdout is not None:
        _validate_fraction("holdout", experiment.holdout)


def _validate_integer(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int) or value < minimum:
        raise FsdetError(f"{name} must be an integer of {minimum} or more, not {value!r}.")


def _validate_fraction(name: str, value: float) -> None:
    if not 0 < value < 1:
        raise FsdetError(f"{name} must lie between 0 and 1, not {value}.")


def _convert_to_tuples(experiment: AnyExperiment, *field_names: str) -> None:
    """Accept a single name for a list of names: `("uav")` is a string."""
    for field_name in field_names:
        value = getattr(experiment, field_name)
        if value is not None:
            names = value if isinstance(value, list | tuple) else [value]
            object.__setattr__(experiment, field_name, tuple(map(str, names)))


def normalize_class_name(name: str) -> str:
    """`Cat`, `cat` and ` cat ` are one class, and so are Unicode-equivalent spellings such as full-width letters."""
    return unicodedata.normalize("NFKC", name.strip()).casefold()


def exclude_classes(names: Iterable[str], excluded: Iterable[str]) -> tuple[str, ...]:
    normalized = set(map(normalize_class_name, excluded))
    return tuple(name for name in names if normalize_class_name(name) not in normalized)


def respell_classes(names: Iterable[str], reference: Sequence[str]) -> list[str]:
    """Return `names`, each in the spelling of `reference` if that has the class under VOC's or COCO's name."""
    spellings = {normalize_class_name(name): name for name in reference}
    for coco_name, voc_name in _VOC_SYNONYMS.items():
        synonym = spellings.get(coco_name) or spellings.get(voc_name)
        if synonym:
            spellings = {coco_name: synonym, voc_name: synonym} | spellings
    return [spellings.get(normalize_class_name(name), name) for name in names]


def find_common_spellings(names: Iterable[str]) -> dict[str, str]:
    """Return the most frequent spelling of each normalized name. The first spelling wins a tie."""
    counts = Counter(name.strip() for name in names)
    return {normalize_class_name(name): name for name, _ in reversed(counts.most_common())}
