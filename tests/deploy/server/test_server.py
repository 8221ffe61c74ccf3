import base64
import re
import socket
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from fsdet_ext.deploy.server import inference
from fsdet_ext.deploy.server.app import create_app
from fsdet_ext.deploy.server.inference import InferenceQueue, ServedModel
from tests.deploy.server.servers import (
    BOX_CONFIG,
    LEGACY_TOKEN,
    FakeDetector,
    create_client,
    encode_image,
    run_app,
    run_command,
    run_mock,
    wait_until,
)

MAX_BODY_BYTES = 10_000
TOKEN = "s3cret"


@pytest.fixture(scope="module")
def server():
    queue = InferenceQueue(ServedModel(FakeDetector(), "v"), max_request_count=6)
    with run_app(create_app(queue, MAX_BODY_BYTES)) as client:
        yield client, queue


@pytest.fixture
def client(server):
    return server[0]


@pytest.fixture
def queue(server):
    """Its model blocks until `may_run` is set."""
    queue = server[1]
    queue.model = ServedModel(FakeDetector(), "v")
    queue.model.predictor.may_run.clear()
    yield queue
    queue.model.predictor.may_run.set()


def enqueue_requests(executor, client, queue, contents):
    """The first request occupies the model, and the others are queued in order."""
    responses = []
    for index, content in enumerate(contents):
        responses.append(executor.submit(client.post, "/v1/predict", content=content))
        wait_until(lambda count=index: queue.model.predictor.batch_sizes and len(queue._jobs) == count)
    return responses


def resize_png_header(content, width, height):
    chunk = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    return content[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + content[33:]


def test_predict_returns_the_record_of_the_upright_image(client):
    exif = Image.Exif()
    exif[274] = 6
    response = client.post("/v1/predict?name=/a/b.png", content=encode_image(exif=exif))
    detection = {"label": "star", "score": 0.5, "box": [10, 0, 20, 40]}
    assert response.json() == {"image": "/a/b.png", "detections": [detection]}
    assert response.headers["X-Model-Version"] == "v"
    assert client.post("/v1/predict?score_threshold=0.6", content=encode_image()).json()["detections"] == []
    assert client.post("/v1/predict?score_threshold=nan", content=encode_image()).status_code == 422


def test_health_and_documentation(client):
    assert client.get("/health").json()["classes"] == ["star", "disc"]
    assert set(client.get("/openapi.json").json()["paths"]) == {"/health", "/v1/predict"}
    page = client.get("/", follow_redirects=True).text
    assert "swagger-ui-bundle.js" in page and "://" not in page


def test_a_path_in_the_body_is_not_opened(client, tmp_path):
    (tmp_path / "a.png").write_bytes(encode_image())
    assert client.post("/v1/predict", content=str(tmp_path / "a.png")).status_code == 400


def test_bad_bodies_are_rejected_while_the_model_is_busy(client, queue):
    second_page = {"save_all": True, "append_images": [Image.new("RGB", (4, 4))]}
    cases = [
        (b"", 400, "it is empty"),
        (b"text", 400, "not in a supported format"),
        (encode_image(size=(200, 200))[:-40], 400, "truncated"),
        (resize_png_header(encode_image(), 9_440, 9_440), 400, "megapixels"),
        (encode_image(image_format="TIFF", **second_page), 400, "2 pages"),
        (bytes(MAX_BODY_BYTES + 1), 413, ""),
        (iter([bytes(MAX_BODY_BYTES), b"chunked"]), 413, ""),
    ]
    with ThreadPoolExecutor() as executor:
        enqueue_requests(executor, client, queue, [encode_image()])
        responses = [client.post("/v1/predict", content=content) for content, _, _ in cases]
        form_response = client.post("/v1/predict", files={"file": encode_image()})
        queue.model.predictor.may_run.set()
    for response, (_, status, message) in zip(responses, cases, strict=True):
        assert response.status_code == status and message in response.text
    assert form_response.status_code == 415
    assert queue.model.predictor.batch_sizes == [1] and queue.request_count == 0


def test_queued_requests_are_batched_and_the_excess_gets_503(client, queue):
    levels = [0, 25, 50, 75, 100, 125]
    with ThreadPoolExecutor(len(levels)) as executor:
        responses = enqueue_requests(executor, client, queue, map(encode_image, levels))
        overload = client.post("/v1/predict", content=encode_image())
        health = client.get("/health").json()
        queue.model.predictor.may_run.set()
    assert (overload.status_code, overload.headers["Retry-After"], health["request_count"]) == (503, "1", 6)
    assert [response.result().json()["detections"][0]["score"] for response in responses] == [
        0,
        0.1,
        0.2,
        0.3,
        0.4,
        0.5,
    ]
    assert queue.model.predictor.batch_sizes == [1, 4, 1]


def test_a_model_error_fails_only_its_request(client, queue):
    with ThreadPoolExecutor(4) as executor:
        contents = [encode_image(size=(width, 8)) for width in (8, 8, 13, 8)]
        responses = enqueue_requests(executor, client, queue, contents)
        queue.model.predictor.may_run.set()
    assert [response.result().status_code for response in responses] == [200, 200, 500, 200]


def test_a_disconnected_request_leaves_the_queue(client, queue):
    content = encode_image()
    head = f"POST /v1/predict HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(content)}\r\n\r\n"
    with ThreadPoolExecutor() as executor:
        enqueue_requests(executor, client, queue, [content])
        with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
            connection.sendall(head.encode() + content)
            wait_until(lambda: queue._jobs)
        wait_until(lambda: queue.request_count == 1 and not queue._jobs)
        queue.model.predictor.may_run.set()
    assert queue.model.predictor.batch_sizes == [1]


def test_images_wait_undecoded_beyond_the_pixel_limit(client, queue, monkeypatch):
    monkeypatch.setattr(inference, "MAX_BUFFERED_PIXELS", 2 * 40 * 20)
    with ThreadPoolExecutor(3) as executor:
        responses = enqueue_requests(executor, client, queue, [encode_image()] * 2)
        responses.append(executor.submit(client.post, "/v1/predict", content=encode_image()))
        wait_until(queue._pixel_lock.locked)
        queued_count = len(queue._jobs)
        queue.model.predictor.may_run.set()
    assert queued_count == 1 and [response.result().status_code for response in responses] == [200] * 3


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1", "Origin": "http://[::1]:1"}, 200),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "127.0.0.1.example"}, 403),
        ({"Host": "["}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_another_site_cannot_use_the_server(client, headers, status):
    assert client.post("/v1/predict", content=encode_image(), headers=headers).status_code == status


def test_a_token_is_required_except_for_the_status_and_the_documentation():
    def post_image(authorization, **headers):
        headers |= {"Authorization": authorization, "Host": "camera.example"}
        return client.post("/v1/predict", content=encode_image(), headers=headers).status_code

    queue = InferenceQueue(ServedModel(FakeDetector(), "v"), max_request_count=1)
    with run_app(create_app(queue, MAX_BODY_BYTES, TOKEN)) as client:
        assert post_image(f"Bearer {TOKEN}") == post_image(b"Basic " + base64.b64encode(b"any:s3cret")) == 200
        for authorization in ("", "Bearer", TOKEN, f"Bearer {TOKEN}x", "Basic ?", b"Bearer \xff", b"Basic \xff"):
            assert post_image(authorization) == 401
        assert post_image(f"Bearer {TOKEN}", Origin="http://other.example") == 403
        assert client.get("/health").json() == {"status": "UP"}
        assert client.get("/health", auth=("any", "wrong")).status_code == 401
        assert "classes" in client.get("/health", auth=("any", TOKEN)).json()
        assert TOKEN not in client.get("/openapi.json").raise_for_status().text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--host", "0.0.0.0"], "needs a token"),
        (["--host", ""], "needs a token"),
        (["--port", "70000"], "--port must be"),
        (["--max-queue", "0"], "--max-queue must be"),
        (["--max-body-mb", "nan"], "--max-body-mb must be"),
        (["--token", "a secret"], "printable ASCII"),
        (["--trusted", "data"], "need --label-studio"),
        (["--label-studio", "localhost:8080"], "must be an address"),
        (["--label-studio", "http://user:secret@localhost"], "without credentials"),
    ],
)
def test_bad_arguments_are_rejected_before_the_model_is_read(fsdet, monkeypatch, arguments, message):
    monkeypatch.setenv("FSDET_TOKEN", " ")
    error = fsdet("serve", "missing.safetensors", *arguments, status=1).err
    assert message in error and "secret@" not in error and "a secret " not in error


def test_a_port_in_use_is_reported(fsdet, client):
    assert "Cannot listen" in fsdet("serve", "missing.safetensors", "--port", client.base_url.port, status=1).err


def test_the_command_serves_an_onnx_model_as_predict_does_without_pytorch(exporter, tmp_path, fsdet, read):
    from tests.deploy.onnx_graphs import draw_object, write_graph

    def request_record(path):
        return client.post("/v1/predict", params={"name": str(path)}, content=path.read_bytes()).json()

    model_path = write_graph(tmp_path / "model.onnx", batch="batch")
    paths = [tmp_path / f"{index}.png" for index in range(16)]
    for index, path in enumerate(paths):
        draw_object((index, 20, 40, 30)).save(path)
    fsdet("predict", model_path, *paths, "-o", tmp_path / "out", "--no-pictures")
    environment = {"FSDET_TOKEN": TOKEN, "LABEL_STUDIO_API_KEY": LEGACY_TOKEN, "PYTHONPROFILEIMPORTTIME": "1"}
    with (
        run_mock() as studio,
        run_command(
            tmp_path / "log", model_path, "--batch-size", 4, "--label-studio", studio.url, **environment
        ) as run,
        create_client(run[1], auth=("any", TOKEN)) as client,
        ThreadPoolExecutor(len(paths)) as executor,
    ):
        assert list(executor.map(request_record, paths)) == read(tmp_path / "out/predictions.json")
        request = {
            "tasks": [studio.add_task(paths[0].read_bytes())],
            "label_config": BOX_CONFIG.replace("disc", "dent"),
        }
        (prediction,) = client.post("/predict", json=request).json()["results"]
    assert [result["value"]["rectanglelabels"] for result in prediction["result"]] == [["dent"]]
    log = (tmp_path / "log").read_text()
    assert re.search(r"\| +onnxruntime$", log, re.MULTILINE) and not re.search(r"\| +torch$", log, re.MULTILINE)
    assert "only predicts" in log and TOKEN not in log and LEGACY_TOKEN not in log
