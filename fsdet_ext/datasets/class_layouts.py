"""The classification benchmarks as they are distributed. Each is recognized by its files."""

import re
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fsdet_ext.datasets.archives import extract_zip
from fsdet_ext.datasets.class_directories import ImagesByClass, group_by_split, read_class_directories
from fsdet_ext.datasets.formats.tables import parse_table, read_table
from fsdet_ext.datasets.image_index import ImageIndex
from fsdet_ext.datasets.media.images import find_images
from fsdet_ext.datasets.path_names import ALL, parse_split
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import read_lines

# NEU-CLS shortens the names that NEU-DET spells out.
_NEU_CLASSES = {
    "cr": "crazing",
    "in": "inclusion",
    "pa": "patches",
    "ps": "pitted_surface",
    "rs": "rolled-in_scale",
    "sc": "scratches",
}
_NEU_NOVEL_CLASSES = "rolled-in_scale", "scratches"
_GC10_CLASSES = (
    *("punching_hole", "welding_line", "crescent_gap", "water_spot", "oil_spot"),
    *("silk_spot", "inclusion", "rolled_pit", "crease", "waist_folding"),
)
_GC10_NOVEL_CLASSES = _GC10_CLASSES[7:]  # the three rarest


@dataclass
class Layout:
    name: str
    splits: dict[str, ImagesByClass]
    novel: tuple[str, ...] = ()  # the default, if the splits have the same classes
    fixed_way: int | None = None  # of fixed test episodes, in which each class lists a support, then a query
    notes: Counter[str] = field(default_factory=Counter)


def read_layout(root: Path, cache_directory: Path) -> Layout:
    if not root.is_dir():
        raise FsdetError(f"{root} is not a directory. Name the dataset's directory with --data-root.")
    for reader in (read_mini_imagenet, _read_cub, _read_gc10, _read_neu):
        if layout := reader(root):
            return layout
    notes: Counter[str] = Counter()
    return _read_omniglot(root, cache_directory) or Layout(
        "class directories", read_class_directories(root, notes), notes=notes
    )


def read_mini_imagenet(root: Path) -> Layout | None:
    """Images in any directory, labeled by train.csv, val.csv and test.csv."""
    csv_files = [
        path for path in sorted([*root.glob("[!.]*.[ct]sv"), *root.glob("*/[!.]*.[ct]sv")]) if parse_split(path.stem)
    ]
    if not csv_files:
        return None
    index = ImageIndex(find_images(root), [root])
    entries = []
    for csv_file in csv_files:
        table = read_table(csv_file)
        if table is None or "class" not in table.columns or table.box_columns:
            raise FsdetError(f"{csv_file} should have a header with the columns filename and label.")
        for labels in parse_table(table):
            path = index.find_image(labels, csv_file)
            if path is None:
                raise FsdetError(f"{csv_file} names the image {labels.name!r}, which is not in {root}.")
            if not labels.class_name:
                raise FsdetError(f"{csv_file} gives no label for {path.name}.")
            entries.append((parse_split(csv_file.stem) or ALL, labels.class_name, path))
    notes: Counter[str] = Counter()
    return Layout("miniImageNet", group_by_split(dict.fromkeys(entries), notes), notes=notes)


def _read_cub(root: Path) -> Layout | None:
    """Split as by Chen et al. (2019): every other class is base, and the rest alternate."""
    directory = next(
        (path for path in (root, root / "CUB_200_2011") if (path / "image_class_labels.txt").is_file()), None
    )
    if not directory:
        return None
    classes = list(read_class_directories(directory / "images", Counter()).get(ALL, {}).items())
    return Layout("CUB", {"train": dict(classes[::2]), "val": dict(classes[1::4]), "test": dict(classes[3::4])})


def _read_gc10(root: Path) -> Layout | None:
    """Directories 1 to 10, of images named img_..."""
    images_by_class = {name: find_images(root / str(index)) for index, name in enumerate(_GC10_CLASSES, 1)}
    has_gc10_names = all(paths and paths[0].name.startswith("img_") for paths in images_by_class.values())
    if (root / "0").exists() or not has_gc10_names:
        return None
    return Layout("GC10", {ALL: dict(sorted(images_by_class.items()))}, _GC10_NOVEL_CLASSES)


def _read_neu(root: Path) -> Layout | None:
    """Every image is named <class>_<number>."""
    entries = []
    for path in find_images(root):
        prefix = re.sub(r"_\d+$", "", path.stem).casefold()
        name = _NEU_CLASSES.get(prefix, prefix)
        if name not in _NEU_CLASSES.values():
            return None
        splits = filter(None, map(parse_split, path.relative_to(root).parts[:-1]))
        entries.append((next(splits, ALL), name, path))
    return Layout("NEU", group_by_split(entries, Counter()), _NEU_NOVEL_CLASSES) if entries else None


def _read_omniglot(root: Path, cache_directory: Path) -> Layout | None:
    """A background set and the one-shot runs, zipped or not. A character is a class."""
    backgrounds = sorted(root.glob("images_background*"))
    if not backgrounds:
        return None
    base: ImagesByClass = {}
    for path in find_images(_extract_if_archive(backgrounds[0], cache_directory)):
        base.setdefault("/".join(path.parts[-3:-1]), []).append(path)
    runs: ImagesByClass = {}
    directory = _extract_if_archive(next(iter(sorted(root.glob("all_runs*"))), root), cache_directory)
    listings = sorted(directory.glob("run*/class_labels.txt"))
    for listing in listings:
        for line in read_lines(listing):
            paths = [directory / name for name in line.split()]
            if len(paths) != 2:
                raise FsdetError(f"{listing} should name a test and a training image on each line, not {line!r}.")
            query, support = paths
            runs[f"{listing.parent.name}/{support.stem}"] = [support, query]
    ways = set(Counter(name.partition("/")[0] for name in runs).values())
    if len(ways) != 1:
        raise FsdetError(
            f"{root} should hold Omniglot's all_runs.zip, whose runs have equal class counts: {format_list(listings)}"
        )
    return Layout("Omniglot", {"train": base, "test": dict(sorted(runs.items()))}, fixed_way=ways.pop())


def _extract_if_archive(path: Path, cache_directory: Path) -> Path:
    return path if path.is_dir() else extract_zip(path, cache_directory)
