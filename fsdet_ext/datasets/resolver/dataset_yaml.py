"""Ultralytics' `data.yaml`: a data set's class names and the paths of its splits."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import yaml

from fsdet_ext.datasets.formats.labels import translate_errors
from fsdet_ext.datasets.path_names import TEST, TRAIN, VAL, is_image_directory, is_structural_directory, parse_split
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import read_lines, read_text

YAML_SUFFIXES = (".yaml", ".yml")
_STANDARD_STEMS = ("data", "dataset")
_SPLIT_KEYS = {"train": TRAIN, "val": VAL, "valid": VAL, "validation": VAL, "test": TEST}
_TOP_LEVEL_KEY = re.compile(rf"""^[\s{{]*["']?(names|{"|".join(_SPLIT_KEYS)})["']?\s*:""", re.MULTILINE | re.IGNORECASE)
_ID_WITHOUT_SPACE = re.compile(r"((?:^|[{,])[ \t]*\d+):(?=[^\s\d])", re.MULTILINE)  # `0:dent` is a string in YAML


@dataclass(frozen=True)
class DatasetYaml:
    path: Path
    names: dict[int, str]
    has_keypoints: bool
    split_paths: dict[str, list[Path]]  # the image directories and list files that exist
    missing_paths: list[str]

    def list_directories(self) -> list[Path]:
        """Return the outermost directories that hold the splits' images and labels."""
        directories = set()
        for path in (path for paths in self.split_paths.values() for path in paths):
            directories.add(_get_dataset_directory(path))
            if path.is_file():
                parents = {(path.parent / line).parent for line in read_lines(path)}
                directories |= {_get_dataset_directory(parent.resolve()) for parent in parents if parent.is_dir()}
        outermost = sorted(path for path in directories if directories.isdisjoint(path.parents))
        return outermost or [self.path.parent]


def _get_dataset_directory(path: Path) -> Path:
    """Return `set` for `set/images/train`, `set/train/images`, `set/train` and `set/train.txt`."""
    directory = path if path.is_dir() else path.parent
    if is_image_directory(directory.parent.name):
        directory = directory.parent
    for _ in range(2):
        if is_structural_directory(directory.name):
            directory = directory.parent
    return directory


def read_dataset_yaml(path: Path, is_argument: bool = False) -> DatasetYaml | None:
    """Return None for a YAML file of another kind.

    If the user named the file (`is_argument`), its paths count as written. Otherwise a match beside the file comes
    first, because the absolute paths in a copied data set still lead to the original.
    """
    if not is_argument and path.stem.casefold() not in _STANDARD_STEMS and b"names" not in path.read_bytes():
        return None
    text = read_text(path).replace("\N{NO-BREAK SPACE}", " ")  # as in text copied from a web page
    if not _TOP_LEVEL_KEY.search(text):
        return None
    try:
        # BaseLoader reads every scalar as text, so that `no` and `007` stay names.
        document = yaml.load(_ID_WITHOUT_SPACE.sub(r"\1: ", text).expandtabs(2), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise FsdetError(f"{path} is not valid YAML: {error}") from error
    if not isinstance(document, dict):
        return None
    with translate_errors(path, "data set description"):
        document = {key.casefold(): value for key, value in document.items()}
        names = _parse_names(document.get("names") or [])
        class_count = document.get("nc", "")
        if names and class_count.isdigit() and int(class_count) != len(names):
            raise ValueError(f"nc is {class_count}, but names has {len(names)} entries")
        split_paths: dict[str, list[Path]] = {}
        missing_paths = []
        for key, split in _SPLIT_KEYS.items():
            for entry in _list_entries(document.get(key)):
                if located := _locate_entry(path.parent, document.get("path") or "", entry, is_argument):
                    split_paths.setdefault(split, []).append(located)
                else:
                    missing_paths.append(f"{key}: {entry}")
    if not (names or split_paths or missing_paths):
        return None
    return DatasetYaml(path, names, bool(document.get("kpt_shape")), split_paths, missing_paths)


def _parse_names(names: dict[str, str] | list[str] | str) -> dict[int, str]:
    if isinstance(names, str):
        if re.search(r"[,;]|\d:", names):
            raise ValueError(f"names should be a list such as [cat, dog], not the text {names!r}")
        names = [names]
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    return {int(class_id): name.strip() for class_id, name in pairs}


def _list_entries(value: object) -> list[str]:
    entries = value if isinstance(value, list) else [value]
    return [entry.strip() for entry in entries if isinstance(entry, str) and entry.strip() not in ("", "null", "~")]


def _locate_entry(directory: Path, base: str, entry: str, prefer_literal: bool) -> Path | None:
    """Find a split's path. One from another machine is matched by its trailing components under `directory`."""
    literal = directory / Path(base.replace("\\", "/")).expanduser() / entry.replace("\\", "/")
    written = PureWindowsPath(base, entry)
    parts = [part for part in written.parts if part not in ("..", written.anchor)]
    # `valid/images` must not be shortened to `images`.
    last_start = max((index for index, part in enumerate(parts) if parse_split(part)), default=len(parts) - 1)
    nearby = [directory.joinpath(*parts[start:]) for start in range(last_start + 1)]
    candidates = [literal, *nearby] if prefer_literal else [*nearby, literal]
    return next((path for path in map(_normalize_path, candidates) if path.exists()), None)


def _normalize_path(path: Path) -> Path:
    """Remove `..` without following symbolic links, so that the result matches the paths of a directory listing."""
    return Path(os.path.normpath(path))


def choose_dataset_yaml(candidates: Sequence[DatasetYaml]) -> DatasetYaml:
    """Choose among the YAML files of one directory: by whether their paths exist, then by the name `data.yaml`."""

    def get_rank(candidate: DatasetYaml) -> tuple[bool, bool, bool]:
        is_foreign = bool(candidate.missing_paths) and not candidate.split_paths
        return not is_foreign, candidate.path.stem.casefold() == "data", bool(candidate.split_paths)

    best_rank = max(map(get_rank, candidates))
    first, *others = [candidate for candidate in candidates if get_rank(candidate) == best_rank]
    if any((other.names, other.split_paths) != (first.names, first.split_paths) for other in others):
        paths = format_list([candidate.path for candidate in (first, *others)])
        raise FsdetError(f"{paths} give different class names or splits. Keep one, or pass it as the data argument.")
    return first


def find_enclosing_yaml(root: Path, directories: Iterable[Path]) -> DatasetYaml | None:
    """Return the YAML file in the nearest of `directories` that describes the data in `root`."""
    for directory in directories:
        candidates = []
        for path in sorted(directory.glob("[!.]*.y*ml")):
            try:
                candidate = read_dataset_yaml(path) if path.is_file() else None
            except FsdetError:
                if is_structural_directory(root.name) and path.stem.casefold() in _STANDARD_STEMS:
                    raise
                continue
            if candidate and _describes_directory(candidate, root):
                candidates.append(candidate)
        if candidates:
            return choose_dataset_yaml(candidates)
    return None


def _describes_directory(candidate: DatasetYaml, root: Path) -> bool:
    paths = [path for paths in candidate.split_paths.values() for path in paths]
    if any(path.is_relative_to(root) or root.is_relative_to(path) for path in paths):
        return True
    for directory in candidate.list_directories():
        if root.is_relative_to(directory) and any(map(is_structural_directory, root.relative_to(directory).parts[:1])):
            return True
    return False
