"""Finds the image file that a label refers to."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from fsdet_ext.datasets.formats.labels import ImageLabels
from fsdet_ext.datasets.media.images import SUFFIXES
from fsdet_ext.datasets.path_names import (
    HELD_OUT_SPLITS,
    TRAIN,
    Directories,
    get_directory_key,
    is_image_directory,
    search_split,
)
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.protocols import normalize_class_name as fold_case

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio adds it to the name of an uploaded file
_NAMED_SPLITS = frozenset({TRAIN, *HELD_OUT_SPLITS})

KeyFunction = Callable[[Path], Iterable[Hashable]]


class _Candidates:
    """Images with one stem. Groupings are cached, so that a lookup's time does not grow with their number."""

    def __init__(self) -> None:
        self.paths: list[Path] = []
        self._groups: dict[KeyFunction, dict[Hashable, _Candidates]] = {}

    def narrow(self, list_keys: KeyFunction, keys: Iterable[Hashable]) -> "_Candidates":
        """Return the candidates that have the first of `keys` that any has, or all of them."""
        if len(self.paths) == 1:
            return self
        if list_keys not in self._groups:
            self._groups[list_keys] = defaultdict(_Candidates)
            for path in self.paths:
                for key in set(list_keys(path)):
                    self._groups[list_keys][key].paths.append(path)
        groups = self._groups[list_keys]
        return next((groups[key] for key in keys if key in groups), self)


def parse_image_reference(name: str) -> PureWindowsPath:
    """Return the path in a label's image name, which may be a URL or use either kind of slash."""
    if "?d=" in name:  # Label Studio's local storage
        name = unquote(name.partition("?d=")[2])
    elif "://" in name:
        name = name.partition("://")[2].partition("?")[0]
    return PureWindowsPath(name.strip())


class ImageIndex:
    """Images by name, regardless of letter case, suffix and the directories of the machine that wrote the label."""

    def __init__(self, paths: Iterable[Path], roots: Sequence[Path]) -> None:
        """Directory names count below the first of `roots` that contains them."""
        self._roots = roots
        self._directories: dict[Path, Directories] = {}
        self._by_stem: dict[str, _Candidates] = defaultdict(_Candidates)
        self._by_alias: dict[str, _Candidates] = defaultdict(_Candidates)
        self._signatures = set()
        for path in paths:
            stem = fold_case(path.stem)
            self._by_stem[stem].paths.append(path)
            for alias in {_UPLOAD_PREFIX.sub("", stem), stem.replace(" ", "_")} - {stem}:
                self._by_alias[alias].paths.append(path)
            self._signatures.add(self.get_signature(path))
        self._directory_keys = frozenset().union(*self._signatures)

    def get_directories(self, path: Path) -> Directories:
        parent = path.parent
        if parent not in self._directories:
            root = next((root for root in self._roots if parent.is_relative_to(root)), parent)
            self._directories[parent] = parent.relative_to(root).parts
        return self._directories[parent]

    def get_signature(self, path: Path) -> frozenset[str]:
        """Return what distinguishes a file's directory: the same for `images/day1` and `day1/labels`."""
        return frozenset(map(get_directory_key, self.get_directories(path))) - {""}

    def has_name(self, name: str) -> bool:
        """Return whether an image has this name, with or without its suffix."""
        return self._get_candidates(name) is not None

    def find_image(self, labels: ImageLabels, label_file: Path) -> Path | None:
        """A sidecar file is matched by its file name first, because the image name inside it is often stale."""
        reference = parse_image_reference(labels.name)
        candidates = self._get_candidates(label_file.stem) if labels.is_sidecar else None
        candidates = candidates or self._get_candidates(reference.name)
        if candidates is None:
            return None
        if len(candidates.paths) > 1:
            for list_keys, keys in self._list_criteria(labels, reference, label_file):
                candidates = candidates.narrow(list_keys, keys)
        if len(candidates.paths) > 1:
            raise FsdetError(
                f"{label_file} names {labels.name or label_file.stem!r}, which could be any of "
                f"{format_list(candidates.paths)}. Name its directory, or keep one."
            )
        return candidates.paths[0]

    def is_unrelated(self, image: Path, labels: ImageLabels, label_file: Path) -> bool:
        """Return whether the directories show that `image` only has the same name as the label's image."""
        directory_name = parse_image_reference(labels.name).parent.name
        image_signature = self.get_signature(image)
        label_signature = self.get_signature(label_file)
        if image.parent == label_file.parent:
            return False
        if not labels.is_sidecar:
            directory_key = get_directory_key(directory_name)
            if directory_key in self._directory_keys:
                return directory_key not in image_signature
        if label_signature <= image_signature or image_signature <= label_signature:
            return False
        label_splits = label_signature & _NAMED_SPLITS
        image_splits = image_signature & _NAMED_SPLITS
        is_other_split = bool(label_splits and image_splits and label_splits.isdisjoint(image_splits))
        return is_other_split or label_signature in self._signatures

    def _get_candidates(self, name: str) -> _Candidates | None:
        for spelling in (name, unquote(name)):
            folded = fold_case(spelling)
            has_image_suffix = folded.endswith(SUFFIXES)
            stems = (folded.rpartition(".")[0], folded) if has_image_suffix else (folded,)
            for stem in (*stems, *(_UPLOAD_PREFIX.sub("", stem) for stem in stems)):
                if candidates := self._by_stem.get(stem) or self._by_alias.get(stem):
                    return candidates
        return None

    def _list_criteria(
        self, labels: ImageLabels, reference: PureWindowsPath, label_file: Path
    ) -> list[tuple[KeyFunction, Iterable[Hashable]]]:
        """Return the criteria that choose among images of one name, strongest first."""
        by_written_path = (_list_directory_suffixes, _list_directory_suffixes(reference))
        by_subset = (self._list_directory_names, [fold_case(labels.subset), search_split(labels.subset)])
        by_proximity = (_list_ancestors, label_file.parents)
        by_signature = (self._list_signatures, [self.get_signature(label_file)])
        words = [label_file.stem, *re.split(r"[_.\-]", f"{label_file.stem}_{reference.stem}")]
        hints = [*self.get_directories(label_file), *words, search_split(label_file.stem) or ""]
        by_hints = [(self._list_directory_names, [fold_case(hint)]) for hint in hints if get_directory_key(hint)]
        by_file_name = (_list_file_names, [label_file.stem, reference.name, fold_case(reference.name)])
        by_directory = (_list_directory_roles, [label_file.parent, True])
        by_stem = (_list_stems, [label_file.stem])
        if labels.is_sidecar:
            return [by_signature, by_proximity, *by_hints, by_directory, by_written_path, by_file_name, by_stem]
        return [by_written_path, by_subset, by_proximity, *by_hints, by_signature, by_file_name, by_directory]

    def _list_signatures(self, path: Path) -> list[frozenset[str]]:
        return [self.get_signature(path)]

    def _list_directory_names(self, path: Path) -> list[str]:
        return [*map(fold_case, self.get_directories(path)), *self.get_signature(path)]


def _list_directory_suffixes(path: Path | PureWindowsPath) -> list[Directories]:
    """Return the trailing components of the path's directory, longest first."""
    parts = tuple(map(fold_case, path.parent.parts))
    return [parts[start:] for start in range(len(parts))]


def _list_ancestors(path: Path) -> Sequence[Path]:
    return path.parents


def _list_file_names(path: Path) -> list[str]:
    return [path.name, fold_case(path.name)]


def _list_stems(path: Path) -> list[str]:
    return [path.stem]


def _list_directory_roles(path: Path) -> list[Hashable]:
    return [path.parent, is_image_directory(path.parent.name)]
