"""The submitted annotations, in an SQLite database, and the copies of their images."""

import sqlite3
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from fsdet_ext.deploy.server.label_studio.messages import Annotation
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import check_format, digest_json

FORMAT = "fsdet_ext.corrections"
VERSION = 1
_SCHEMA = """
CREATE TABLE IF NOT EXISTS corrections (
    project TEXT, annotation_id INTEGER, task_id INTEGER, image_location TEXT, label_config TEXT, annotation TEXT,
    PRIMARY KEY (project, annotation_id)
)
"""


@dataclass(frozen=True)
class Correction:
    project: str  # a `Project.uid`
    task_id: int
    image_location: str  # as in the task's data
    label_config: str
    annotation: Annotation

    @property
    def image_name(self) -> str:
        """The name of the image's copy. It is a digest, so no request chooses a path."""
        return digest_json([self.project, self.image_location])


class CorrectionStore:
    """Thread-safe. A change is on disk when its method returns. `revision` counts this object's changes."""

    def __init__(self, directory: Path) -> None:
        self.images_directory = directory / "images"
        self.revision = 0
        self._path = directory / "annotations.sqlite"
        self._lock = threading.RLock()
        self.images_directory.mkdir(parents=True, exist_ok=True)
        try:
            with self._open_transaction() as database:
                (version,) = database.execute("PRAGMA user_version").fetchone()
                check_format(self._path, {"format": FORMAT, "format_version": version or VERSION}, FORMAT, VERSION)
                database.execute(_SCHEMA)
                database.execute(f"PRAGMA user_version = {VERSION}")
            self.list_corrections()
        except (sqlite3.DatabaseError, TypeError, ValueError) as error:
            raise FsdetError(
                f"{self._path} cannot be read ({error}). Move it away: the annotations are fetched again."
            ) from error

    def list_corrections(self) -> list[Correction]:
        """Return the corrections in the order of their first submission."""
        with self._open_transaction() as database:
            rows = database.execute(
                "SELECT project, task_id, image_location, label_config, annotation FROM corrections "
                "ORDER BY annotation_id, project"
            ).fetchall()
        return [
            Correction(project, task_id, location, label_config, Annotation.model_validate_json(annotation))
            for project, task_id, location, label_config, annotation in rows
        ]

    def add_corrections(self, corrections: Sequence[Correction]) -> None:
        """Insert the corrections, or replace those of the same annotations."""
        with self._change() as database:
            _insert_rows(database, corrections)

    def remove_corrections(
        self, project: str, annotation_ids: Iterable[int] = (), task_ids: Iterable[int] = ()
    ) -> None:
        with self._change() as database:
            for column, ids in (("annotation_id", annotation_ids), ("task_id", task_ids)):
                statement = f"DELETE FROM corrections WHERE project = ? AND {column} = ?"
                database.executemany(statement, [(project, value) for value in ids])

    def replace_project(self, project: str, corrections: Sequence[Correction], expected_revision: int) -> bool:
        """Replace a project's corrections, unless there was a change since `expected_revision`. Return success."""
        with self._lock:
            if self.revision != expected_revision:
                return False
            with self._change() as database:
                database.execute("DELETE FROM corrections WHERE project = ?", (project,))
                _insert_rows(database, corrections)
            return True

    @contextmanager
    def _change(self) -> Iterator[sqlite3.Connection]:
        with self._lock:
            with self._open_transaction() as database:
                yield database
            self.revision += 1

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with self._lock, closing(sqlite3.connect(self._path)) as database, database:
            yield database


def _insert_rows(database: sqlite3.Connection, corrections: Sequence[Correction]) -> None:
    database.executemany(
        "INSERT OR REPLACE INTO corrections VALUES (?, ?, ?, ?, ?, ?)",
        [
            (
                *(item.project, item.annotation.id, item.task_id),
                *(item.image_location, item.label_config, item.annotation.model_dump_json()),
            )
            for item in corrections
        ],
    )
