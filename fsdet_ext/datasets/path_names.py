"""What the name of a directory or a file says about its split and its content."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache

from fsdet_ext.protocols import normalize_class_name

TRAIN = "train"
VAL = "val"
TEST = "test"
ALL = "all"  # the images that belong to no named split
HELD_OUT_SPLITS = (TEST, VAL)  # in order of precedence

Directories = tuple[str, ...]  # the components of a directory's path below the data directory

_SPLIT_BY_WORD = {
    **dict.fromkeys(("train", "training", "trainval", "base"), TRAIN),
    **dict.fromkeys(("val", "valid", "validation", "validate", "minival", "dev", "eval", "evaluation"), VAL),
    **dict.fromkeys(("test", "testing", "holdout", "heldout", "novel"), TEST),
}
_WHOLE_NAME_WORDS = ("base", "novel", "dev", "eval", "evaluation", "validate")  # too common inside longer names
_IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpegimages", "pictures", "photos", "frames"})
_LABEL_WORDS = frozenset({"label", "labels", "annotation", "annotations", "ann", "anns", "anno", "annos", "gt"})
_GENERIC_WORDS = (
    _IMAGE_WORDS | _LABEL_WORDS | {"set", "data", "dataset", "split", "obj", "jpeg", "xml", "xmls", "json", "txt"}
)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_JOINED_WORDS = re.compile(rf"\b(voc)?({'|'.join(_SPLIT_BY_WORD)})({'|'.join(sorted(_GENERIC_WORDS))})?\b")


@lru_cache(maxsize=4096)
def split_words(name: str) -> tuple[str, ...]:
    """Return the lowercase words and numbers of `name`: `TrainSet2` and `trainset_2` give train, set, 2."""
    name = unicodedata.normalize("NFKC", name)
    words = " ".join(re.findall(r"[^\W\d_]+|\d+", normalize_class_name(_WORD_BOUNDARY.sub(" ", name))))
    return tuple(_JOINED_WORDS.sub(r"\1 \2 \3", words).replace("train val ", "trainval ").split())


def _get_specific_words(name: str) -> list[str]:
    return [word for word in split_words(name) if word not in _GENERIC_WORDS and not word.isdigit()]


def parse_split(name: str) -> str | None:
    """Return the split that the whole of `name` denotes, as in `valid`, `train2017` or `obj_test_data`."""
    return _SPLIT_BY_WORD.get("".join(_get_specific_words(name)))


def search_split(name: str) -> str | None:
    """Return the split that any word of `name` denotes, as in `instances_val2017`; None if there are several."""
    words = [word for word in split_words(name) if word in _SPLIT_BY_WORD and word not in _WHOLE_NAME_WORDS]
    splits = {_SPLIT_BY_WORD[word] for word in words}
    return parse_split(name) or (splits.pop() if len(splits) == 1 else None)


def parse_trailing_split(name: str) -> str | None:
    """Return the split that `name` denotes or ends in, as in `final_test`."""
    split = search_split(name)
    return split if split and (parse_split(name) or _SPLIT_BY_WORD.get(_get_specific_words(name)[-1])) else None


def parse_sibling_splits(names: Collection[str]) -> dict[str, str]:
    """Return the split of each of these sibling directories that denotes one.

    A longer name counts if a sibling denotes another split (`test_public` beside `train`), or if it has siblings and
    ends in the split's name (`final_test`). `valid` beside `invalid` is no split.
    """
    candidates = {name: split for name in names if (split := search_split(name))}
    has_several_splits = len(set(candidates.values())) > 1
    splits = {}
    for name, split in candidates.items():
        if parse_split(name) or has_several_splits or (parse_trailing_split(name) and len(names) > 1):
            splits[name] = split
    if "invalid" in map(normalize_class_name, names):
        return {name: split for name, split in splits.items() if normalize_class_name(name) != "valid"}
    return splits


def find_directory_splits(directories: Iterable[Directories]) -> dict[Directories, str | None]:
    """Return each directory's split: that of its outermost component that denotes one.

    A directory that holds several splits, such as `test/` around `train/` and `valid/`, is not itself a split.
    """
    directories = set(directories)
    children = defaultdict(set)
    for directory in directories:
        for depth, name in enumerate(directory):
            children[directory[:depth]].add(name)
    child_splits = {parent: parse_sibling_splits(names) for parent, names in children.items()}

    def get_split(directory: Directories) -> str | None:
        for depth, name in enumerate(directory):
            split = child_splits[directory[:depth]].get(name)
            holds_splits = len(set(child_splits.get(directory[: depth + 1], {}).values())) > 1
            if split and not (holds_splits and len(children[directory[:depth]]) == 1):
                return split
        return None

    return {directory: get_split(directory) for directory in directories}


@lru_cache(maxsize=4096)
def get_directory_key(name: str) -> str:
    """Return what distinguishes a directory, whether it holds images or labels: empty for `images` and `labels`."""
    return parse_split(name) or "_".join(word for word in split_words(name) if word not in _GENERIC_WORDS)


def is_image_directory(name: str) -> bool:
    return not get_directory_key(name) and not _IMAGE_WORDS.isdisjoint(split_words(name))


def has_label_word(name: str) -> bool:
    return not _LABEL_WORDS.isdisjoint(split_words(name))


def is_structural_directory(name: str) -> bool:
    """Return whether `name` denotes a component of a data set, such as `train` or `labels`, rather than a data set."""
    return bool(parse_split(name)) or is_image_directory(name) or (has_label_word(name) and not get_directory_key(name))
