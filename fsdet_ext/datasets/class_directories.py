"""Images that are labeled by their directory."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

from fsdet_ext.datasets.derived_images import find_derived_images
from fsdet_ext.datasets.media.images import find_images
from fsdet_ext.datasets.path_names import (
    ALL,
    HELD_OUT_SPLITS,
    TRAIN,
    Directories,
    get_directory_key,
    is_image_directory,
    parse_sibling_splits,
    parse_split,
)
from fsdet_ext.datasets.subsampling import subsample_evenly
from fsdet_ext.errors import FsdetError
from fsdet_ext.protocols import find_common_spellings, normalize_class_name

ImagesByClass = dict[str, list[Path]]
Assignment = tuple[str | None, str]  # (split or None, class name)

NO_CLASS = "images left out: in no class directory"
_PLAUSIBLE_CLASS_NAMES = ("train", "base", "novel", "valid", "dev")
_UNLABELED_NAMES = ("unlabeled", "unlabelled", "predict", "pred", "prediction", "inference")


def list_paths(images_by_class: ImagesByClass) -> list[Path]:
    return [path for paths in images_by_class.values() for path in paths]


def subsample_per_class[T](items_by_class: Mapping[str, Sequence[T]], max_count: int) -> dict[str, list[T]]:
    return {name: subsample_evenly(items, max_count) for name, items in items_by_class.items()}


def group_by_split(images: Iterable[tuple[str, str, Path]], notes: Counter[str]) -> dict[str, ImagesByClass]:
    """Group (split, class name, image) triples, with the classes sorted and one spelling for each."""
    images = list(images)
    spellings = find_common_spellings(name for _, name, _ in images)
    images_by_split: dict[str, ImagesByClass] = defaultdict(lambda: defaultdict(list))
    for split, name, path in images:
        spelling = spellings[normalize_class_name(name)]
        images_by_split[split][spelling].append(path)
        if spelling != name:
            notes[f"images of {name!r} read as {spelling!r}"] += 1
    return {split: dict(sorted(images_by_class.items())) for split, images_by_class in images_by_split.items()}


def read_class_directories(root: Path, notes: Counter[str]) -> dict[str, ImagesByClass]:
    """Return each split's images by class, from directory names alone."""
    if not root.is_dir():
        raise FsdetError(f"{root} is not a directory. It should hold one directory of images per class.")
    paths = find_images(root)
    derived = find_derived_images(paths, root, [])
    assignments = assign_classes([path for path in paths if path not in derived], root)
    if not assignments:
        raise FsdetError(f"{root} should hold one directory of images per class; it has none.")
    if len(assignments) < len(paths):
        notes[NO_CLASS] += len(paths) - len(assignments)
    return group_by_split(((split or ALL, name, path) for path, (split, name) in assignments.items()), notes)


def assign_classes(paths: Sequence[Path], root: Path) -> dict[Path, Assignment]:
    """Return the split and the class of each image that lies in a class directory."""
    directories = {parent: parent.relative_to(root).parts for parent in {path.parent for path in paths}}
    assignments = _assign_directories({parts: parts for parts in directories.values() if parts})
    return {path: assignments[directories[path.parent]] for path in paths if directories[path.parent] in assignments}


def _assign_directories(remainders: Mapping[Directories, Directories]) -> dict[Directories, Assignment]:
    """`remainders` maps each directory of images to its components below the level under examination."""
    subdirectories: dict[str, set[str]] = {parts[0]: set() for parts in remainders.values()}
    for outer, *inner in remainders.values():
        subdirectories[outer].update(_strip_wrappers(outer, inner)[:1])
    if len(subdirectories) == 1 and _is_wrapper(*next(iter(subdirectories.items()))):
        return _assign_directories({key: parts[1:] for key, parts in remainders.items() if parts[1:]})
    splits = _find_split_directories(subdirectories)
    split_classes = {normalize_class_name(name) for outer in splits for name in subdirectories[outer]}
    assignments: dict[Directories, Assignment] = {}
    for key, (outer, *inner) in remainders.items():
        inner = _strip_wrappers(outer, inner)
        is_batch = not split_classes.isdisjoint(map(normalize_class_name, subdirectories[outer]))
        if outer in splits or (
            is_batch and normalize_class_name(outer) not in split_classes and TRAIN not in splits.values()
        ):
            if inner:
                assignments[key] = (splits.get(outer), inner[0])
        elif TRAIN not in splits.values() and not is_image_directory(outer):
            # The split may lie inside the class, as in cat/test.
            inner_splits = parse_sibling_splits([name for name in subdirectories[outer] if parse_split(name)])
            has_splits = any(normalize_class_name(name) not in _PLAUSIBLE_CLASS_NAMES for name in inner_splits)
            has_splits |= len(set(inner_splits.values())) > 1
            assignments[key] = (inner_splits.get(inner[0]) if inner and has_splits else None, outer)
    return assignments


def _strip_wrappers(parent: str, parts: Sequence[str]) -> list[str]:
    """Drop the leading components that add nothing, as in `train/images/cat` and `test_set/test_set/cat`."""
    remaining = list(parts)
    while remaining and (is_image_directory(remaining[0]) or (remaining[0] == parent and len(remaining) > 1)):
        del remaining[0]
    return remaining


def _is_wrapper(name: str, subdirectories: Collection[str]) -> bool:
    """Return whether a lone directory holds the data set. Otherwise it is one class, with any subdirectories."""
    holds_splits = len({parse_split(child) for child in subdirectories} - {None}) > 1
    return not get_directory_key(name) or holds_splits


def _find_split_directories(subdirectories: Mapping[str, set[str]]) -> dict[str, str]:
    """Return the top-level directories that are splits. Others with a split's name, such as `train`, are classes."""
    candidates = parse_sibling_splits(subdirectories.keys())
    others = [
        name for name in subdirectories if name not in candidates and normalize_class_name(name) not in _UNLABELED_NAMES
    ]
    nested = {name: split for name, split in candidates.items() if subdirectories[name]}
    exact = {name: split for name, split in candidates.items() if parse_split(name)}
    if nested and (not others or len(set(nested.values())) > 1):
        return candidates
    if len({split for name, split in exact.items() if normalize_class_name(name) not in ("base", "novel")}) > 1:
        return candidates  # `train` beside `valid`, with or without classes inside
    other_names = {normalize_class_name(name) for outer in others for name in (outer, *subdirectories[outer])}
    splits = {}
    for name, split in candidates.items():
        if split not in HELD_OUT_SPLITS:
            continue
        has_common_classes = not other_names.isdisjoint(map(normalize_class_name, subdirectories[name]))
        is_unambiguous = name in exact and normalize_class_name(name) not in _PLAUSIBLE_CLASS_NAMES
        if has_common_classes or (is_unambiguous and (name in nested or len(others) > 1)):
            splits[name] = split
    return splits
