"""Recognizing the outputs of release 0.1.0, which kept no manifest, by their content."""

import itertools
import json
import logging
import shutil
from pathlib import Path
from typing import Any

from fsdet_ext.files import atomic_write

log = logging.getLogger(__name__)

METRICS_NAME = "metrics.json"
METRICS_FORMAT = "fsdet_ext.metrics"
_PREFIX_LENGTH = 4096


def read_prefix(path: Path) -> str:
    """Return the start of a text file with Unix line endings, or "" if there is no such file."""
    if not path.is_file():
        return ""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        return file.read(_PREFIX_LENGTH)


def read_stored_json(path: Path, format_name: str) -> dict[str, Any] | None:
    """Return the content of `path` if it is a JSON file that starts by declaring the format `format_name`."""
    if f'"format": "{format_name}"' not in read_prefix(path):
        return None
    try:
        content = json.loads(path.read_bytes())
    except ValueError:
        return None
    return content if isinstance(content, dict) and content.get("format") == format_name else None


def identify_metrics_owner(path: Path) -> str | None:
    """Return "train" or "eval" for a metrics file of that subcommand. Only `train` and `test` know novel classes."""
    metrics = read_stored_json(path, METRICS_FORMAT)
    if metrics is None:
        return None
    return "train" if "novel_classes" in metrics.get("protocol", ()) else "eval"


def back_up_file(path: Path) -> None:
    """Copy `path` to an unused name, because it is about to be replaced and may have been edited."""
    candidates = (path.with_name(f"{path.name}.bak{index or ''}") for index in itertools.count())
    backup_path = next(candidate for candidate in candidates if not candidate.exists())
    with atomic_write(backup_path) as partial_path:
        shutil.copyfile(path, partial_path)
    log.info("%s has no checksum to show that it is unedited. A copy is kept as %s", path, backup_path.name)
