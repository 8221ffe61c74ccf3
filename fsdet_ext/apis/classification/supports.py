"""A fitted classifier's support set, in which each image occurs once."""

import hashlib
import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.apis.classification.predictor import Classifier
from fsdet_ext.batching import map_ahead
from fsdet_ext.datasets.class_directories import ImagesByClass, list_paths
from fsdet_ext.datasets.media.images import read_image
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import hash_file

log = logging.getLogger(__name__)


SAME_IMAGE_SIMILARITY = 0.99  # cosine; allows for another device or precision


@dataclass(frozen=True)
class Support:
    class_name: str
    feature: Tensor
    pixel_hash: str | None  # None if the model did not record it


def hash_pixels(paths: Sequence[Path], intensity: IntensityMapping | None) -> dict[Path, str]:
    """Return a key per image that is independent of its name, its metadata and its lossless encoding."""

    def hash_image(path: Path) -> str:
        image = read_image(path, intensity=intensity)
        return hashlib.sha256(str(image.size).encode() + image.tobytes()).hexdigest()[:16]

    return dict(zip(paths, map_ahead(hash_image, paths, max_pending=len(paths)), strict=True))


def remove_duplicates(images_by_class: ImagesByClass, pixel_hashes: dict[Path, str]) -> ImagesByClass:
    """Keep one copy of each image. An image that occurs in several classes is left out, with a warning."""
    copies: dict[str, dict[str, Path]] = defaultdict(dict)  # by pixel hash: the first copy in each class
    for class_name, paths in images_by_class.items():
        for path in paths:
            copies[pixel_hashes[path]].setdefault(class_name, path)
    duplicate_count = len(list_paths(images_by_class)) - sum(map(len, copies.values()))
    if duplicate_count:
        log.info("%d images left out: duplicates of another image of their class", duplicate_count)
    unique: ImagesByClass = {class_name: [] for class_name in images_by_class}
    conflicts = []
    for paths_by_class in copies.values():
        if len(paths_by_class) > 1:
            conflicts.append(" = ".join(map(str, paths_by_class.values())))
        else:
            [(class_name, path)] = paths_by_class.items()
            unique[class_name].append(path)
    if conflicts:
        advice = f"{format_list(conflicts)}. Keep each image in one class only."
        empty_classes = [class_name for class_name, paths in unique.items() if not paths]
        if empty_classes:
            raise FsdetError(f"Every image of {format_list(empty_classes)} is also in another class: {advice}")
        log.warning("%d images left out, because each is in several classes: %s", len(conflicts), advice)
    return unique


def read_supports(model: Classifier) -> list[Support]:
    stored = model.model.supports
    pixel_hashes = model.stored.info["run"].get("support_pixel_hashes") or [None] * len(stored.labels)
    if len(pixel_hashes) != len(stored.labels):
        raise FsdetError("The model is corrupt: support_pixel_hashes does not match its features. Fit it again.")
    return [
        Support(model.classes[label], feature, pixel_hash)
        for label, feature, pixel_hash in zip(stored.labels.tolist(), stored.features, pixel_hashes, strict=True)
    ]


def find_known_supports(model: Classifier, supports: Sequence[Support], pixel_hashes: dict[Path, str]) -> set[int]:
    """Return the indices of the `supports` that come from the images in `pixel_hashes`.

    A version 1 model has no pixel hashes, and its file hashes (`sources`) are not in the order of its features.
    A file that it lists n times is matched to the n most similar features.
    """
    new_hashes = set(pixel_hashes.values())
    known = {index for index, support in enumerate(supports) if support.pixel_hash in new_hashes}
    unhashed = [index for index, support in enumerate(supports) if support.pixel_hash is None]
    if not unhashed:
        return known
    matched_hashes = {supports[index].pixel_hash for index in known}
    features = torch.stack([supports[index].feature.flatten() for index in unhashed]).cpu()
    source_counts = Counter(model.stored.info["run"].get("sources", ()))
    occurrence_counts = {
        path: min(source_counts[hash_file(path)], len(unhashed))
        for path, pixel_hash in pixel_hashes.items()
        if pixel_hash not in matched_hashes
    }
    paths = [path for path, count in occurrence_counts.items() if count]
    if not paths:
        return known
    similarities = F.normalize(model.embed_files(paths).flatten(1).cpu()) @ F.normalize(features).T
    for path, row in zip(paths, similarities, strict=True):
        nearest = row.topk(occurrence_counts[path])
        known.update(unhashed[index] for index in nearest.indices[nearest.values > SAME_IMAGE_SIMILARITY].tolist())
    return known
