"""A file that is valid after every append, so that a kill loses no finished record."""

import hashlib
import os
from pathlib import Path

from fsdet_ext.outputs.directory import OutputDirectory

_CHUNK_BYTES = 1 << 20


class GrowingFile:
    """Appends to the existing file `path`, before the `trailer` that it ends in. `path` must be claimed in `output`."""

    def __init__(self, output: OutputDirectory, path: Path, trailer: bytes = b"") -> None:
        self.path = path
        self._output = output
        self._trailer = trailer
        self._trailer_offset = path.stat().st_size - len(trailer)
        self._hash = hashlib.sha256()  # of everything before the trailer
        self._file = path.open("rb+", buffering=0)
        while chunk := self._file.read(min(_CHUNK_BYTES, self._trailer_offset - self._file.tell())):
            self._hash.update(chunk)

    def append(self, data: bytes) -> None:
        """Write `data` and the trailer with one system call. After an error the file has its previous content."""
        new_hash = self._hash.copy()
        new_hash.update(data)
        file_hash = new_hash.copy()
        file_hash.update(self._trailer)
        try:
            self._output.record(self.path, file_hash.hexdigest())
            self._write_at_trailer(data + self._trailer)
        except OSError as error:
            self._write_at_trailer(self._trailer)
            self._file.truncate()
            error.filename = error.filename or str(self.path)
            raise
        self._hash = new_hash
        self._trailer_offset += len(data)

    def close(self) -> None:
        with self._file:
            os.fsync(self._file.fileno())

    def _write_at_trailer(self, data: bytes) -> None:
        self._file.seek(self._trailer_offset)
        while data:  # a write is short when the disk fills up
            data = data[self._file.write(data) :]
