"""What reading a data set reports besides its images."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from fsdet_ext.errors import FsdetError

DOCUMENTATION = "files not used: documentation"
UNLABELED = "images left out: no labels. If they show no object, pass their directory as --negatives"


@dataclass(kw_only=True)
class Findings:
    """Each key of `notes` and each value of `unused` is a phrase that follows a count."""

    errors: list[str] = field(default_factory=list)  # any of them makes the data unusable
    warnings: list[str] = field(default_factory=list)
    notes: Counter[str] = field(default_factory=Counter)  # what was corrected or dropped within the files
    unused: dict[Path, str] = field(default_factory=dict)  # the reason for each file that was not used

    def mark_unused(self, paths: Iterable[Path], reason: str) -> None:
        """Record `reason` for each of `paths` that has none yet."""
        for path in paths:
            self.unused.setdefault(path, reason)

    def group_unused(self) -> dict[str, list[Path]]:
        paths_by_reason: dict[str, list[Path]] = {}
        for path, reason in sorted(self.unused.items()):
            paths_by_reason.setdefault(reason, []).append(path)
        return paths_by_reason

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record an FsdetError instead of raising it, so that one run names every bad file."""
        try:
            yield
        except FsdetError as error:
            if str(error) not in self.errors[-1:]:
                self.errors.append(str(error))
