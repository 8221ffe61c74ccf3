"""Generated config files. The first line holds a checksum of the rest, so an edit shows wherever the file is copied."""

import ast
import hashlib
from pathlib import Path

from fsdet_ext.files import write_text
from fsdet_ext.outputs.checks import reject_overwrite
from fsdet_ext.outputs.legacy import back_up_file

_HEADER_PREFIX = "# Written by fsdet, which does not overwrite this file once it is edited. Checksum: "
_CHECKSUM_LENGTH = 16


def check_config_output(path: Path) -> None:
    """Raise if `path` exists and is not an unedited generated config."""
    if not path.exists():
        return
    text = _read_file(path)
    if not text.startswith(_HEADER_PREFIX):
        if not _is_legacy_config(text):
            reject_overwrite(path, "is edited, or was not written by fsdet")
    elif text != _add_header(read_generated_config(path)):
        reject_overwrite(path, "has changed since fsdet wrote it")


def write_generated_config(path: Path, text: str) -> None:
    check_config_output(path)
    # A config of release 0.1.0 has no checksum, so a changed value cannot be ruled out.
    if path.exists():
        old_text = _read_file(path)
        if not old_text.startswith(_HEADER_PREFIX) and old_text != text:
            back_up_file(path)
    write_text(path, _add_header(text))


def read_generated_config(path: Path) -> str:
    """Return the file's text without its checksum line."""
    text = _read_file(path)
    return text.partition("\n")[2] if text.startswith(_HEADER_PREFIX) else text


def _read_file(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace")


def _add_header(text: str) -> str:
    checksum = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:_CHECKSUM_LENGTH]
    return f"{_HEADER_PREFIX}{checksum}\n{text}"


def _is_legacy_config(text: str) -> bool:
    """Release 0.1.0 wrote one assignment per key, in sorted order, with no comment or blank line."""
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError):
        return False
    keys = [ast.unparse(statement.targets[0]) for statement in statements if isinstance(statement, ast.Assign)]
    lines = text.splitlines()
    return (
        len(keys) == len(statements)
        and keys == sorted(set(keys))
        and {"resume = False", "work_dir = None"} <= set(lines)
        and all(line.strip() and not line.lstrip().startswith("#") for line in lines)
    )
