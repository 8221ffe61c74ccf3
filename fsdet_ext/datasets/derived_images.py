"""Recognizes masks, previews and thumbnails, which are neither classes nor the images that labels refer to."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fsdet_ext.datasets.media.images import read_image
from fsdet_ext.datasets.path_names import is_image_directory, split_words
from fsdet_ext.errors import FsdetError

# Matched against a directory's words, joined without separators.
_DERIVED_NAME = re.compile(
    r"groundtruths?|segmentation(class|object)\w*|\w*visuali[sz]ations?|thumbnails|previews|recyclebin"
)
_POSSIBLE_CLASS_NAME = re.compile(
    r"(\w*masks?|gt|labels?|annotations?|seg|segmentations?|thumbs?|thumbnail|preview|overlays?|vis|viz)(images|png)?"
)
_FACE_MASK_CLASS = re.compile(r"(no|non|un|with|without)mask")
_MASK_STEM_SUFFIX = re.compile(r"[-_. ](mask|gt|label|seg|thumb|preview)$", re.IGNORECASE)
_MAX_MASK_LEVELS = 32
_MIN_BINARY_FRACTION = 0.97  # of the pixels of a JPEG mask that are nearly black or white
_BINARY_TOLERANCE = 16
_SAMPLE_COUNT = 3


def find_derived_images(paths: Sequence[Path], root: Path, label_files: Sequence[Path]) -> set[Path]:
    """Return the derived images among `paths`. An image with a label file of its name beside it is never derived."""
    derived: set[Path] = set()
    ambiguous = defaultdict(list)
    sources = defaultdict(list)
    named_directories = {parent: _find_named_directory(parent, root) for parent in {path.parent for path in paths}}
    for path in paths:
        directory = named_directories[path.parent]
        if directory is None:
            sources[path.stem].append(path)
        elif _DERIVED_NAME.fullmatch(_join_words(directory.name)):
            derived.add(path)
        else:
            ambiguous[directory].append(path)
    if not sources:  # the only images may lie in a directory such as ground_truth
        derived = set(filter(_is_mask, derived))
    for directory, images in ambiguous.items():
        if sources and _is_derived_directory(directory, images, sources):
            derived.update(images)
    locations = {(path.parent, path.stem) for path in paths}
    for path in paths:
        source_stem = _MASK_STEM_SUFFIX.sub("", path.stem)
        if source_stem != path.stem and (path.parent, source_stem) in locations and _is_mask(path):
            derived.add(path)
    labeled = {(path.parent, path.stem) for path in label_files}
    return {path for path in derived if (path.parent, path.stem) not in labeled}


def _join_words(name: str) -> str:
    return "".join(word for word in split_words(name) if not word.isdigit())


def _find_named_directory(directory: Path, root: Path) -> Path | None:
    """Return the innermost directory under `root` whose name suggests derived images."""
    is_inside_images = False
    for candidate in (directory, *directory.parents):
        if candidate == root:
            break
        name = _join_words(candidate.name)
        if _DERIVED_NAME.fullmatch(name) or (_POSSIBLE_CLASS_NAME.fullmatch(name) and not is_inside_images):
            return candidate
        is_inside_images |= is_image_directory(candidate.name)
    return None


def _is_derived_directory(directory: Path, images: Sequence[Path], sources: Mapping[str, Sequence[Path]]) -> bool:
    """Distinguish masks and previews from a class such as `mask`, by their pixels or by their mirrored names."""
    if any(_FACE_MASK_CLASS.match(_join_words(path.name)) for path in directory.parent.iterdir()):
        return False
    counterparts = [sources.get(_MASK_STEM_SUFFIX.sub("", path.stem), ()) for path in images]
    if all(counterparts):
        # Numbered files (1.jpg in every class) mirror each other too, but not one to one across directories.
        parents = {path.parent for paths in counterparts for path in paths[:2]}
        is_one_to_one = all(len(paths) == 1 for paths in counterparts) and len(parents) > 1
        mirrors_directories = {path.parent.name for path in images} <= {parent.name for parent in parents}
        is_beside_source = any(parent == directory.parent or is_image_directory(parent.name) for parent in parents)
        if is_one_to_one or mirrors_directories or is_beside_source:
            return True
    return all(map(_is_mask, images[:_SAMPLE_COUNT]))


def _is_mask(path: Path) -> bool:
    try:
        histogram = np.array(read_image(path).convert("L").histogram())
    except FsdetError:
        return False
    if path.suffix.lower() not in (".jpg", ".jpeg") and np.count_nonzero(histogram) <= _MAX_MASK_LEVELS:
        return True
    binary_count = histogram[:_BINARY_TOLERANCE].sum() + histogram[-_BINARY_TOLERANCE:].sum()
    return bool(binary_count >= _MIN_BINARY_FRACTION * histogram.sum())
