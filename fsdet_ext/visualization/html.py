"""The evaluation report: one HTML file with inline images, and no script."""

from __future__ import annotations

import base64
import io
import re
from dataclasses import dataclass, field
from importlib.resources import files
from pathlib import Path
from typing import TYPE_CHECKING

from PIL import Image

from fsdet_ext.outputs.legacy import read_prefix

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fsdet_ext.visualization.tables import Table

THUMBNAIL_SIZE = 360  # the longer edge of a gallery image, in pixels

_JPEG_QUALITY = 85
_GALLERY_IMAGE_BUDGET = 48  # per kind of error, over all classes
_MIN_GALLERY_SIZE = 2
_MAX_GALLERY_SIZE = 12
_SECURITY_POLICY = """content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""


@dataclass
class Report:
    headlines: list[str]
    warnings: list[str] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    figures: dict[str, Figure] = field(default_factory=dict)
    galleries: dict[str, list[tuple[Image.Image, str]]] = field(default_factory=dict)  # images, with their captions


def compute_gallery_size(class_count: int) -> int:
    """Return the number of images per class and kind of error, which keeps a page of many classes small."""
    return min(max(_GALLERY_IMAGE_BUDGET // class_count, _MIN_GALLERY_SIZE), _MAX_GALLERY_SIZE)


def render_report(title: str, report: Report, metrics_checksum: str = "") -> str:
    """Return the page. `metrics_checksum` is the SHA-256 of the metrics file that is written with it."""
    from jinja2 import Environment, StrictUndefined

    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters["inline"] = _encode_data_url
    template = environment.from_string((files(__package__) / "report.html").read_text(encoding="utf-8"))
    return template.render(title=title, report=report, metrics_checksum=metrics_checksum)


def is_report(path: Path) -> bool:
    return _SECURITY_POLICY in read_prefix(path)


def read_metrics_checksum(report_path: Path) -> str | None:
    match = re.search(r'<meta name="metrics-sha256" content="(\w+)">', read_prefix(report_path))
    return match[1] if match else None


def _encode_data_url(image: Figure | Image.Image) -> str:
    content = io.BytesIO()
    if isinstance(image, Image.Image):
        image_format = "jpeg"
        image.save(content, image_format, quality=_JPEG_QUALITY)
    else:
        image_format = "png"
        image.savefig(content, format=image_format)
    return f"data:image/{image_format};base64,{base64.b64encode(content.getvalue()).decode()}"
