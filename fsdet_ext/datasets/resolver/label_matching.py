"""Pairs the entries of label files with image files."""

import base64
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fsdet_ext.datasets.formats.labels import ImageLabels, translate_errors
from fsdet_ext.datasets.image_index import ImageIndex, parse_image_reference
from fsdet_ext.datasets.path_names import is_image_directory
from fsdet_ext.datasets.resolver.findings import Findings
from fsdet_ext.datasets.resolver.label_files import LabelFile
from fsdet_ext.datasets.resolver.splits import get_declared_split
from fsdet_ext.errors import format_list
from fsdet_ext.files import atomic_write, get_cache_directory
from fsdet_ext.protocols import normalize_class_name


@dataclass(frozen=True, eq=False)
class Match:
    image: Path
    labels: ImageLabels
    file: LabelFile

    @property
    def names_directory(self) -> bool:
        """Whether the label gives the name of the image's directory."""
        written_name = parse_image_reference(self.labels.name).parent.name
        return normalize_class_name(written_name) == normalize_class_name(self.image.parent.name)


def match_images(files: Iterable[LabelFile], index: ImageIndex, findings: Findings) -> list[Match]:
    """A label whose image is missing is an error, also if another directory has an image of the same name."""
    matches_by_source = defaultdict(list)
    unmatched: list[tuple[LabelFile, ImageLabels, Path | None]] = []
    for file in files:
        with findings.collect_errors():
            for labels in file.images:
                image = index.find_image(labels, file.path)
                if image and not index.is_unrelated(image, labels, file.path):
                    source = (file.path.parent if labels.is_sidecar else file.path, file.format)
                    matches_by_source[source].append(Match(image, labels, file))
                else:
                    unmatched.append((file, labels, image))
    matches = []
    for source_matches in matches_by_source.values():
        false_matches = _find_false_matches(source_matches, index)
        matches += [match for match in source_matches if match not in false_matches]
        unmatched += [(match.file, match.labels, match.image) for match in source_matches if match in false_matches]
    missing = defaultdict(list)
    for file, labels, rejected_image in unmatched:
        if labels.embedded_image:
            with findings.collect_errors():
                matches.append(Match(_extract_embedded_image(labels, file.path), labels, file))
        elif not labels.is_optional:
            name = file.path.stem if labels.is_sidecar else labels.name
            if rejected_image:
                name += f" (not {rejected_image}, which is in another directory)"
            missing[file.path].append(name)
    findings.errors += [
        f"{path} describes {format_list(names, 3)}, but no such image exists. "
        "Restore the image, delete its labels, or pass --images DIR."
        for path, names in missing.items()
    ]
    return matches


def _find_false_matches(matches: Sequence[Match], index: ImageIndex) -> set[Match]:
    """Return the matches of one label file or directory that lie apart from the images that it evidently describes.

    Another directory is accepted as a further batch if it has several matches and repeats no expected image's name.
    """
    expected = {match for match in matches if _is_in_expected_directory(match, index)}
    if not expected:
        return set()
    expected_directories = {match.image.parent for match in expected}
    image_directories = {directory for directory in expected_directories if is_image_directory(directory.name)}
    named_images = {match.image for match in expected if match.names_directory and not match.labels.is_sidecar}
    false_matches = set()
    others_by_directory = defaultdict(list)
    for match in matches:
        if match.image in named_images and not match.names_directory and match not in expected:
            false_matches.add(match)
        elif match.image.parent not in expected_directories and image_directories.isdisjoint(match.image.parents):
            others_by_directory[match.image.parent].append(match)
    expected_stems = {match.image.stem for match in expected}
    for directory, others in others_by_directory.items():
        if len(others) == 1 or any(path.stem in expected_stems for path in directory.iterdir()):
            false_matches.update(others)
    return false_matches


def _is_in_expected_directory(match: Match, index: ImageIndex) -> bool:
    signature = index.get_signature(match.image)
    if signature == index.get_signature(match.file.path):
        return True
    if match.labels.is_sidecar:
        return False
    return match.names_directory or get_declared_split(match.labels, match.file.path) in signature


def _extract_embedded_image(labels: ImageLabels, label_file: Path) -> Path:
    """Write a LabelMe file's `imageData` to the cache, and return its path."""
    with translate_errors(label_file, "LabelMe file"):
        content = base64.b64decode(labels.embedded_image)
    key = hashlib.sha256(bytes(label_file) + content).hexdigest()[:16]
    suffix = parse_image_reference(labels.name).suffix
    path = get_cache_directory() / "embedded" / key / f"{label_file.stem}{suffix if suffix[1:].isalnum() else '.png'}"
    if not path.is_file():
        with atomic_write(path) as partial_path:
            partial_path.write_bytes(content)
    return path
