"""An MJPEG camera on loopback."""

import base64
import io
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

PASSWORD = "hunter2secret"
TOKEN = "token9secret"
BASIC_CREDENTIALS = base64.b64encode(f"admin:{PASSWORD}".encode()).decode()
FRAME_SIZE = 64, 48
LEVEL_STEP = 10


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.005)


def encode_frame(index):
    """The gray level identifies the frame."""
    content = io.BytesIO()
    Image.new("RGB", FRAME_SIZE, (index * LEVEL_STEP % 250,) * 3).save(content, "JPEG")
    return content.getvalue()


def read_frame_index(image):
    return round(image.getpixel((0, 0))[0] / LEVEL_STEP)


class MjpegHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        camera = self.server
        camera.requested_paths.append(self.path)
        if self.headers["Authorization"] != f"Basic {BASIC_CREDENTIALS}":
            self.send_content(401, b"", {"WWW-Authenticate": 'Basic realm="camera"'})
        elif self.path in camera.files:
            self.send_content(200, camera.files[self.path], {})
        elif not camera.is_online:
            self.send_content(503, b"", {})
        elif self.path == f"/video?token={TOKEN}":
            with suppress(ConnectionError):
                self.send_frames(camera)
        else:
            self.send_content(404, b"", {})

    def send_content(self, status, content, headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def send_frames(self, camera):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        while True:
            time.sleep(0.01)
            content = encode_frame(camera.sent_count)
            header = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(content)}\r\n\r\n".encode()
            if not camera.is_online:
                self.wfile.write(header + content[:-10])  # a connection is lost within a frame
                return
            if camera.sent_count < camera.frame_limit:
                camera.sent_count += 1
                self.wfile.write(header + content + b"\r\n")

    def log_message(self, *args):
        pass


class MjpegCamera(ThreadingHTTPServer):
    """Sends up to `frame_limit` frames while `is_online`. `files` holds static content by path."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), MjpegHandler)
        self.is_online = True
        self.sent_count = 0
        self.frame_limit = float("inf")
        self.files = {}
        self.requested_paths = []
        self.origin = f"http://admin:{PASSWORD}@127.0.0.1:{self.server_port}"
        self.url = f"{self.origin}/video?token={TOKEN}"
        self.name = f"http://127.0.0.1:{self.server_port}/video"

    @staticmethod
    def assert_no_credentials(text):
        assert not [secret for secret in (PASSWORD, TOKEN, BASIC_CREDENTIALS) if secret in text]


@pytest.fixture
def camera(monkeypatch):
    monkeypatch.delenv("http_proxy", raising=False)
    monkeypatch.setattr("fsdet_ext.datasets.media.live._RECONNECT_INTERVAL", 0.02)
    with MjpegCamera() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.is_online = False
        server.shutdown()
