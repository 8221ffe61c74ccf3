"""Extracts zip archives into the cache."""

import hashlib
import shutil
import zipfile
import zlib
from pathlib import Path

from filelock import FileLock

from fsdet_ext.errors import FsdetError

MAX_EXTRACTED_BYTES = 32 << 30


def extract_zip(path: Path, cache_directory: Path) -> Path:
    """Return a directory with the archive's content. An archive is extracted once."""
    with path.open("rb") as file:
        key = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    directory = cache_directory / "unzipped" / key
    directory.mkdir(parents=True, exist_ok=True)
    completion_marker = directory / ".done"
    with FileLock(directory / ".lock"):
        if not completion_marker.exists():
            _extract_entries(path, directory)
            completion_marker.touch()
    return directory


def _extract_entries(path: Path, directory: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(entry.file_size for entry in archive.infolist())
            if byte_count > min(MAX_EXTRACTED_BYTES, shutil.disk_usage(directory).free):
                raise FsdetError(
                    f"{path} extracts to {byte_count >> 20} MiB, over the limit of {MAX_EXTRACTED_BYTES >> 30} GiB or "
                    f"the free space in {directory}. Extract it yourself, and pass the directory."
                )
            for entry in archive.infolist():
                entry.filename = entry.filename.replace("\\", "/")  # as Windows PowerShell writes them
                archive.extract(entry, directory)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise FsdetError(f"{path} is a corrupt zip archive ({error}). Download or create it again.") from error
    except RuntimeError as error:  # a password, or an unsupported compression method
        raise FsdetError(
            f"{path} cannot be extracted ({error}). Extract it yourself, and pass the directory."
        ) from error
