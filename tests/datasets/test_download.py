import hashlib
import io
import tarfile
import threading
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from fsdet_ext.datasets import download
from fsdet_ext.datasets.coco import CocoData
from fsdet_ext.datasets.voc import VocData


class FileHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        name = self.path.lstrip("/")
        requested_offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        offset = requested_offset if server.supports_ranges else 0
        server.requests.append((name, offset))
        if name not in server.files:
            return self.send_error(404)
        body = server.files[name][offset:]
        self.send_response(206 if offset else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body[: server.max_response_bytes])

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), FileHandler) as server:
        server.files = {}
        server.requests = []
        server.max_response_bytes = None
        server.supports_ranges = True
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def voc_archive_name(server, scenes, monkeypatch):
    """Serve the scenes as VOC's first archive."""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w") as archive:
        archive.add(scenes, "VOCdevkit")
    file = replace(download.FILES_BY_DATASET["voc"][0], md5=hashlib.md5(content.getvalue()).hexdigest())
    server.files[file.name] = content.getvalue()
    monkeypatch.setitem(download.FILES_BY_DATASET, "voc", (file,))
    return file.name


@pytest.fixture
def run_download(fsdet, server, tmp_path):
    def run(dataset="voc", status=0):
        return fsdet("download", dataset, "--data-root", tmp_path / "data", "--mirror", server.url, status=status)

    return run


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_an_interrupted_download_resumes_and_is_installed_once(
    run_download, server, voc_archive_name, tmp_path, scenes, supports_ranges
):
    server.max_response_bytes = 5000
    server.supports_ranges = supports_ranges
    assert "Run the command again" in run_download(status=1).err
    server.max_response_bytes = None
    run_download()
    assert VocData(tmp_path / "data").read_set("2007/train") == VocData(scenes).read_set("2007/train")
    assert "already installed" in run_download().out
    assert server.requests == [(voc_archive_name, 0), (voc_archive_name, 5000 * supports_ranges)]


def test_an_altered_archive_is_not_extracted(run_download, server, voc_archive_name, tmp_path):
    server.files[voc_archive_name] += b"x"
    assert "checksum" in run_download(status=1).err
    assert not [path for path in (tmp_path / "data").rglob("*") if path.is_file()]


def test_a_local_copy_is_verified_used_and_kept(run_download, server, voc_archive_name, tmp_path):
    content = server.files.pop(voc_archive_name)
    assert "404" in run_download(status=1).err
    (tmp_path / "data" / voc_archive_name).write_bytes(content)
    run_download()
    assert (tmp_path / "data" / voc_archive_name).exists() and (
        tmp_path / "data/VOC2007/Annotations/test0000.xml"
    ).exists()


def test_coco_is_installed_at_the_paths_in_its_config(run_download, server, scenes, tmp_path, write_coco, monkeypatch):
    image = VocData(scenes).read_set("2007/test")[0]
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        archive.write(scenes / image.path, "val2014/COCO_val2014_1.jpg")
    write_coco(tmp_path / "5k.json", [replace(image, path="COCO_val2014_1.jpg", boxes=())], [])
    split, _, images, _ = download.FILES_BY_DATASET["coco"]
    server.files = {split.name: (tmp_path / "5k.json").read_bytes(), images.name: content.getvalue()}
    assert "lists only 1 images" in run_download("coco", status=1).err
    files = replace(split, min_image_count=1), replace(images, md5=hashlib.md5(content.getvalue()).hexdigest())
    monkeypatch.setitem(download.FILES_BY_DATASET, "coco", files)
    run_download("coco")
    assert CocoData(tmp_path / "data").read_set("cocosplit/datasplit/5k.json")[0].path == "val2014/COCO_val2014_1.jpg"
