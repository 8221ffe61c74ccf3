"""What a label file says about one image, before that image is located, and the helpers that all readers use."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from fsdet_ext.errors import FsdetError
from fsdet_ext.files import check_size
from fsdet_ext.structures.annotations import Box

Notes = Counter[str]

MAX_NORMALIZED_COORDINATE = 2.0  # as a fraction of the image's size; a larger coordinate is in pixels
_XML_DECLARATION = re.compile(rb"""<\?xml[^>]*encoding\s*=\s*["']([\w.-]+)""")


@dataclass(frozen=True)
class ImageLabels:
    name: str  # the image's name or path as the file gives it; may be empty
    size: tuple[int, int] = (0, 0)  # (width, height); 0 if the file does not state it
    boxes: tuple[Box, ...] = ()
    is_sidecar: bool = False  # the file describes only this image, and is named after it
    is_normalized: bool = False  # the coordinates are fractions of the image's size
    is_annotated: bool = True  # False if the file lists the image without saying what it shows
    is_optional: bool = False  # a missing image is no error
    subset: str = ""  # the name of the split that the file declares for the image
    class_name: str = ""  # the label of the whole image, for classification
    embedded_image: str = ""  # the image file in base64


@contextmanager
def translate_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert the exceptions that a malformed file causes to an FsdetError that names the file."""
    try:
        yield
    except (ElementTree.ParseError, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise FsdetError(f"{path} is not a valid {format_name}: {cause}. Correct or export it again.") from error


def read_xml(path: Path, max_bytes: int, format_name: str) -> ElementTree.Element:
    check_size(path, max_bytes)
    content = path.read_bytes().lstrip()
    declaration = _XML_DECLARATION.match(content)
    with translate_errors(path, format_name):
        # expat rejects a declared multi-byte encoding such as GB2312 unless it is given text.
        return ElementTree.fromstring(content.decode(declaration[1].decode()) if declaration else content)


def parse_size(width: object, height: object) -> tuple[int, int]:
    """Return (width, height), with 0 for a missing value."""
    return int(float(str(width or "").strip() or 0)), int(float(str(height or "").strip() or 0))


def parse_class_name(value: object) -> str:
    return "" if value is None else str(value)


def count_skipped_shape(notes: Notes, shape_type: str) -> None:
    notes[f"shapes left out: the type {shape_type!r} gives no box"] += 1
