"""Lists of class names, with one name per line, and the check for misspelled names."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import read_text

_LIST_NAMES = ("classes.txt", "_classes.txt", "class_names.txt", "labels.txt", "labelmap.txt", "_darknet.labels")
_SEPARATOR = re.compile(r"[\s_\x00-\x1f]|-(?=\w)|\.$")
_NUMBERED_LINE = re.compile(r"(\d+)(?:\s*[:,]\s*|\s+)(.+)")


def is_name_list(path: Path) -> bool:
    return path.name.casefold() in _LIST_NAMES or path.suffix.casefold() == ".names"


def read_name_list(path: Path) -> dict[int, str]:
    """A class's id is its 0-based line number, blank lines included, unless the lines are numbered from 0."""
    lines = {index: line.strip() for index, line in enumerate(read_text(path).splitlines()) if line.strip()}
    matches = [match for line in lines.values() if (match := _NUMBERED_LINE.fullmatch(line))]
    numbered = {int(match[1]): match[2] for match in matches}
    return numbered if sorted(numbered) == list(range(len(lines))) else lines


def read_name_lists(paths: Sequence[Path]) -> Mapping[int, str]:
    """Read the lists of one directory, which must agree."""
    lists = {path: names for path in paths if (names := read_name_list(path))}
    first = next(iter(lists.values()), {})
    if any(names != first for names in lists.values()):
        raise FsdetError(f"{format_list(lists)} name the classes differently. Keep one.")
    return first


def describe_similar_names(names: Iterable[str]) -> str | None:
    """Return a warning if class names differ only in separators, a final period or character width."""
    groups = defaultdict(list)
    for name in names:
        groups[_SEPARATOR.sub("", unicodedata.normalize("NFKC", name).casefold())].append(name)
    similar = [" and ".join(map(repr, group)) for group in groups.values() if len(group) > 1]
    if not similar:
        return None
    return f"{format_list(similar)} are read as different classes. If they are one class, give them one name."
