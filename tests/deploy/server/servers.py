"""Loopback servers for the tests: the application under uvicorn, the command, and a mock of Label Studio."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from urllib.parse import parse_qs, urlsplit

import httpx2
from PIL import Image

from fsdet_ext.apis.predictor import Predictor
from fsdet_ext.deploy.server.listening import create_server, format_url, open_socket

LEGACY_TOKEN = "0123456789abcdef"
PERSONAL_TOKEN = "header.refresh.signature"
PROJECT_UID = "1.1767225600"
BOX_CONFIG = """<View><Image name="photo" value="$img"/><RectangleLabels name="boxes" toName="photo">
<Label value="Star" alias="s"/><Label value="disc"/><Label value="moon"/></RectangleLabels></View>"""


class FakeDetector(Predictor):
    """Reports one box in the right half of an image, with the red level of its first pixel as the score."""

    task = "detection"
    intensity = None
    batch_size = 4

    def __init__(self):
        self.classes = ["star", "disc"]
        self.batch_sizes = []
        self.may_run = threading.Event()
        self.may_run.set()

    def _predict_batch(self, images, score_threshold):
        self.batch_sizes.append(len(images))
        self.may_run.wait(60)
        if any(image.width == 13 for image in images):
            raise RuntimeError("The model fails on this width.")
        detections = [
            {"label": "star", "score": image.getpixel((0, 0))[0] / 250, "box": [image.width / 2, 0, *image.size]}
            for image in images
        ]
        return [[item] if item["score"] >= (score_threshold or 0) else [] for item in detections]


def encode_image(red=125, size=(40, 20), image_format="PNG", **options):
    buffer = BytesIO()
    Image.new("RGB", size, (red, 0, 0)).save(buffer, image_format, **options)
    return buffer.getvalue()


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    delay = 0.005
    while not (value := condition()):
        assert time.monotonic() < deadline, "timeout"
        time.sleep(delay)
        delay = min(1.5 * delay, 0.25)
    return value


def create_client(url, **options):
    return httpx2.Client(base_url=url, timeout=120, trust_env=False, verify=False, **options)


@contextmanager
def run_app(app):
    """Yield an HTTP client of `app`."""
    server = create_server(app)
    with open_socket("127.0.0.1", 0, has_token=False) as listener, create_client(format_url(listener)) as client:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def run_command(log_path, *arguments, **environment):
    """Yield the process of `fsdet serve` and its URL."""
    command = [sys.executable, "-m", "fsdet_ext", "serve", "--port", "0", *map(str, arguments)]
    with (
        log_path.open("w") as log,
        subprocess.Popen(command, env=os.environ | environment, stdout=log, stderr=log) as process,
    ):

        def find_url():
            assert process.poll() is None, log_path.read_text()
            return re.search(r"Serving .* at (\S+)", log_path.read_text())

        try:
            yield process, wait_until(find_url, 600)[1]
        finally:
            process.kill()


class MockLabelStudio(ThreadingHTTPServer):
    """Serves `files` and one project, to a legacy token or to the newest access token of a personal token."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _MockHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.project = {"id": 1, "created_at": "2026-01-01T00:00:00.5Z", "label_config": BOX_CONFIG}
        self.tasks = {}
        self.files = {}
        self.redirects = {}
        self.requests = []
        self.access_token = "access0"

    def add_task(self, content):
        task_id = max(self.tasks, default=0) + 1
        location = f"/data/upload/1/{task_id}.png"
        self.files[location] = content
        self.tasks[task_id] = {"id": task_id, "data": {"img": location}, "annotations": []}
        return self.tasks[task_id]

    def annotate(self, task, result, action="ANNOTATION_CREATED", **fields):
        """Set the task's annotation, and return the webhook's body."""
        task["annotations"] = [{"id": 100 + task["id"], "task": task["id"], "result": result, **fields}]
        return {"action": action, "project": self.project, "task": task, "annotation": task["annotations"][0]}


class _MockHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(self.path)
        is_valid = (self.path, body) == ("/api/token/refresh/", {"refresh": PERSONAL_TOKEN})
        self.send_body(200 if is_valid else 401, {"access": self.server.access_token} if is_valid else {})

    def do_GET(self):
        server = self.server
        server.requests.append(self.path)
        url = urlsplit(self.path)
        if self.headers["Authorization"] not in (f"Token {LEGACY_TOKEN}", f"Bearer {server.access_token}"):
            self.send_body(401, {})
        elif self.path in server.redirects:
            self.send_body(302, {}, Location=server.redirects[self.path])
        elif url.path == "/api/projects/1/":
            self.send_body(200, server.project)
        elif url.path == "/api/tasks/":
            page, size = (int(parse_qs(url.query)[key][0]) for key in ("page", "page_size"))
            tasks = list(server.tasks.values())
            self.send_body(200, {"tasks": tasks[(page - 1) * size : page * size], "total": len(tasks)})
        else:
            self.send_body(200 if self.path in server.files else 404, server.files.get(self.path, {}))

    def send_body(self, status, body, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": str(len(content)), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def run_mock():
    with MockLabelStudio() as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()
