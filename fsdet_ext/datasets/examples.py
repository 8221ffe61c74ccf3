"""Labeled examples from which prototypes are computed: whole images in class directories, or boxes in images."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from PIL import Image

from fsdet_ext.datasets.class_layouts import read_mini_imagenet
from fsdet_ext.datasets.derived_images import find_derived_images
from fsdet_ext.datasets.media.images import find_images, read_image
from fsdet_ext.datasets.path_names import is_structural_directory
from fsdet_ext.datasets.subsampling import subsample_evenly
from fsdet_ext.errors import FsdetError


@dataclass(frozen=True)
class Example:
    path: Path
    label: int
    box: tuple[float, ...] | None = None  # None: the whole image
    label_size: tuple[int, int] | None = None  # the (width, height) that the box refers to


def list_directory_examples(directory: Path) -> list[Example]:
    """Every directory under `directory` that holds images is one class, unless miniImageNet's CSV files label them."""
    if not directory.is_dir():
        raise FsdetError(f"{directory} is not a directory. It should hold one directory of images per class.")
    paths = [path for path in find_images(directory) if path.parent != directory]
    derived = find_derived_images(paths, directory, [])
    class_by_path = {path: str(path.parent) for path in paths if path not in derived}
    is_flat = all(is_structural_directory(Path(name).name) for name in set(class_by_path.values()))
    if is_flat and (layout := read_mini_imagenet(directory)):
        class_by_path = {path: name for split in layout.splits.values() for name in split for path in split[name]}
    labels = {name: label for label, name in enumerate(dict.fromkeys(class_by_path.values()))}
    if len(labels) < 2:
        raise FsdetError(f"{directory} should hold one directory of images per class; it has {len(labels)}.")
    return [Example(path, labels[name]) for path, name in class_by_path.items()]


def limit_per_class(examples: Sequence[Example], max_count: int) -> list[Example]:
    """Return up to `max_count` evenly spaced examples per class, in their original order."""
    indices_by_label = defaultdict(list)
    for index, example in enumerate(examples):
        indices_by_label[example.label].append(index)
    kept_indices = [index for indices in indices_by_label.values() for index in subsample_evenly(indices, max_count)]
    return [examples[index] for index in sorted(kept_indices)]


def group_by_image(examples: Iterable[Example]) -> Iterator[tuple[Image.Image, list[Example]]]:
    """Decode each image once, for all of its examples."""
    for (path, size), group in groupby(examples, key=lambda example: (example.path, example.label_size)):
        yield read_image(path, size), list(group)
