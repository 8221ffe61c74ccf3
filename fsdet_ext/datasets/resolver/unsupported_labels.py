"""Recognizes label files in formats that no reader supports, so that they are rejected instead of ignored."""

import re
from dataclasses import dataclass
from pathlib import Path

from fsdet_ext.datasets.image_index import ImageIndex
from fsdet_ext.datasets.media.images import SUFFIXES
from fsdet_ext.datasets.path_names import has_label_word, search_split, split_words

_HEAD_BYTES = 1 << 20
_RECORD_SUFFIXES = (".tfrecord", ".tfrecords", ".record", ".odgt", ".manifest", ".geojson")
_CONTAINER_SUFFIXES = (".xlsx", ".xls", ".ods", ".parquet", ".mat", ".pkl", ".npy", ".npz", ".h5", ".db", ".zip")
_NON_LABEL_SUFFIXES = (".xmp", ".py", ".ipynb", ".html", ".log", ".cache", ".safetensors", ".md5", ".sha256", ".sh")
_IMAGE_NAME = re.compile(rf"(?<![\w.%-])[\w.%-]+(?:{'|'.join(map(re.escape, SUFFIXES))})\b", re.IGNORECASE)
_FSDET_OUTPUT = re.compile(r'"format":\s*"fsdet_ext\.')
_GEOMETRY_WORD = re.compile(
    r"(?<![a-z])(b?box(es|2d)?|bndbox|bounding|x_?min|polygons?|regions?|vertices|exterior|rect(angle)?|segmentation)",
    re.IGNORECASE,
)
_LABEL_WORD = re.compile(r"(?<![a-z])(label|class|categor|annotation|choice|objects|points|coordinates)", re.IGNORECASE)
_COORDINATE_ROW = re.compile(r"(?<![\w.:/-])(-?\d+(\.\d+)?[ ,;\t]+){3}-?\d+(\.\d+)?(?![\w:/-])")


@dataclass(frozen=True)
class UnsupportedLabelFile:
    path: Path
    image_stems: frozenset[str]  # of the images that it is named after or mentions


def read_head(path: Path) -> str:
    """Return the start of any file as text that can be searched for ASCII words."""
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES).replace(b"\0", b"").decode(errors="replace")


def list_image_names(text: str) -> list[str]:
    return _IMAGE_NAME.findall(text)


def detect_label_file(path: Path, index: ImageIndex) -> UnsupportedLabelFile | None:
    """Return None for a file that shows no sign of holding labels, such as camera metadata or a log."""
    suffix = path.suffix.casefold()
    is_sidecar = index.has_name(path.stem)
    has_label_name = any(map(has_label_word, (path.stem, *index.get_directories(path)[-2:])))
    has_label_name |= not {"boxes", "bbox", "bboxes", "classes", "truth"}.isdisjoint(split_words(path.stem))
    stems = {path.stem} if is_sidecar else set()
    if suffix in _RECORD_SUFFIXES or (suffix in _CONTAINER_SUFFIXES and has_label_name):
        return UnsupportedLabelFile(path, frozenset(stems))
    if suffix in (*_CONTAINER_SUFFIXES, *_NON_LABEL_SUFFIXES) or not path.is_file():
        return None
    with path.open("rb") as file:
        if b"\0\0" in file.read(1024):  # binary, such as a video
            return None
    text = read_head(path)
    if _FSDET_OUTPUT.search(text):
        return None
    stems |= {Path(name).stem for name in list_image_names(text)}
    has_coordinates = bool(_GEOMETRY_WORD.search(text) or _COORDINATE_ROW.search(text))
    if stems:
        is_annotation = has_label_name or bool(search_split(path.stem)) or bool(_LABEL_WORD.search(text))
        is_label_file = has_coordinates or is_annotation
    else:
        is_label_file = has_coordinates and (has_label_name or suffix in (".txt", ".json", ".jsonl", ".xml", ".csv"))
    return UnsupportedLabelFile(path, frozenset(stems)) if is_label_file else None
