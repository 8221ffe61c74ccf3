"""Downloads, verifies and extracts VOC and COCO."""

import hashlib
import logging
import shutil
import tarfile
import urllib.error
import urllib.request
import zipfile
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path

from rich.console import Console
from rich.progress import DownloadColumn, Progress

from fsdet_ext.datasets.formats.coco import read_annotations
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import atomic_write

log = logging.getLogger(__name__)

_CHUNK_BYTES = 1 << 20
_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class RemoteFile:
    """An archive with its published MD5, or an annotation file that has none and is checked by its image count."""

    url: str
    md5: str | None = None
    min_image_count: int | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


_VOC_URL = "https://thor.robots.ox.ac.uk/pascal/VOC"
_COCO_URL = "http://images.cocodataset.org"
_TFA_URL = "http://dl.yf.io/fs-det/datasets/cocosplit/datasplit"
FILES_BY_DATASET = {
    "voc": (
        RemoteFile(f"{_VOC_URL}/voc2007/VOCtrainval_06-Nov-2007.tar", "c52e279531787c972589f7e41ab4ae64"),
        RemoteFile(f"{_VOC_URL}/voc2007/VOCtest_06-Nov-2007.tar", "b6e924de25625d8de591ea690078ad9f"),
        RemoteFile(f"{_VOC_URL}/voc2012/VOCtrainval_11-May-2012.tar", "6cd6e144f989b92b3379bac3b3de84fd"),
    ),
    "coco": (
        RemoteFile(f"{_TFA_URL}/5k.json", min_image_count=5000),
        RemoteFile(f"{_TFA_URL}/trainvalno5k.json", min_image_count=100_000),
        RemoteFile(f"{_COCO_URL}/zips/val2014.zip", "a3d79f5ed8d289b7a7554ce06a5782b3"),
        RemoteFile(f"{_COCO_URL}/zips/train2014.zip", "0da8c0bd3d6becc4dcb32757491aca88"),
    ),
    "coco2017": (
        RemoteFile(f"{_COCO_URL}/annotations/annotations_trainval2017.zip", "f4bbac642086de4f52a3fdda2de5fa2c"),
        RemoteFile(f"{_COCO_URL}/zips/val2017.zip", "442b8da7639aecaf257c1dceb8ba8c80"),
        RemoteFile(f"{_COCO_URL}/zips/train2017.zip", "cced6f7f71b7629ddf16f17bbcfab6b2"),
    ),
}


def download_dataset(dataset: str, root: Path, mirror: str | None = None) -> None:
    """Install `dataset` under `root`. A repeated call skips the installed files and resumes a partial download."""
    staging_directory = root / ".downloads"
    staging_directory.mkdir(parents=True, exist_ok=True)
    for file in FILES_BY_DATASET[dataset]:
        completion_marker = staging_directory / f"{file.name}.done"
        if completion_marker.exists():
            log.info("%s is already installed", file.name)
            continue
        is_user_copy = (root / file.name).is_file()
        path = (root if is_user_copy else staging_directory) / file.name
        if not is_user_copy:
            _download_file(f"{mirror.rstrip('/')}/{file.name}" if mirror else file.url, path, root)
        if problem := _find_integrity_problem(file, path):
            if not is_user_copy:
                path.unlink()
            raise FsdetError(f"{path} {problem}. Download it again, from another host with --mirror if necessary.")
        log.info("Verified %s; extracting it into %s", file.name, root)
        _install_file(path, root)
        completion_marker.touch()
        if not is_user_copy:
            path.unlink()


def _download_file(url: str, path: Path, root: Path) -> None:
    offset = path.stat().st_size if path.exists() else 0
    try:
        request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-"} if offset else {})
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                offset = 0
            content_length = int(response.headers.get("Content-Length", 0))
            expected_size = offset + content_length
            progress = Progress(*Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True))
            with progress, path.open("ab" if offset else "wb") as file:
                task = progress.add_task(path.name, total=expected_size if content_length else None, completed=offset)
                while chunk := response.read(_CHUNK_BYTES):
                    progress.advance(task, file.write(chunk))
        if path.stat().st_size < expected_size:
            raise ConnectionError(f"the connection closed after {path.stat().st_size} of {expected_size} bytes")
    except (OSError, HTTPException, ValueError) as error:
        if isinstance(error, urllib.error.HTTPError) and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # the file is complete
        raise FsdetError(
            f"Could not download {url}: {error}. Run the command again to resume, use --mirror, "
            f"or put a copy of {path.name} in {root}."
        ) from error


def _find_integrity_problem(file: RemoteFile, path: Path) -> str | None:
    if file.min_image_count is not None:
        try:
            image_count = len(read_annotations(path))
        except FsdetError:
            return "is not a COCO annotation file"
        return None if image_count >= file.min_image_count else f"lists only {image_count} images"
    with path.open("rb") as content:
        md5 = hashlib.file_digest(content, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    return None if md5 == file.md5 else "does not match its published checksum"


def _install_file(path: Path, root: Path) -> None:
    if path.suffix == ".zip":
        with zipfile.ZipFile(path) as zip_archive:
            zip_archive.extractall(root)
    elif path.suffix == ".tar":
        with tarfile.open(path) as tar_archive:
            # `root` replaces the archive's top-level directory, VOCdevkit.
            files = (member for member in tar_archive if member.isfile())
            members = (member.replace(name=member.name.partition("/")[2], deep=False) for member in files)
            tar_archive.extractall(root, members, filter="data")
    else:
        with atomic_write(root / "cocosplit" / "datasplit" / path.name) as partial_path:
            shutil.copyfile(path, partial_path)
