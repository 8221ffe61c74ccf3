"""A real Label Studio, driven in Chromium. docs/serve.md says how to run it."""

import os
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager, suppress
from io import BytesIO
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

import fsdet_ext
from fsdet_ext.continual.corrections.records import read_corrections
from fsdet_ext.data.scenes import make_scene
from fsdet_ext.deploy.server.label_studio.client import LabelStudioClient
from fsdet_ext.deploy.server.label_studio.collector import CorrectionCollector
from fsdet_ext.deploy.server.label_studio.store import CorrectionStore
from tests.deploy.server.servers import create_client, run_command, wait_until

pytestmark = pytest.mark.skipif(
    "FSDET_LABEL_STUDIO" not in os.environ, reason="set FSDET_LABEL_STUDIO to the label-studio executable"
)

USER = {"email": "user@example.com", "password": "test-password"}
SERVER_TOKEN = "server-token"
TIMEOUT = 900  # seconds
IMAGE_SIZE = (640, 480)
SCALE = 4  # from the generated scenes
LABEL_CONFIG = """<View><Image name="photo" value="$image" rotateControl="true"/>
<RectangleLabels name="boxes" toName="photo"><Label value="Star" alias="s" background="red"/>
<Label value="disc" background="blue"/></RectangleLabels></View>"""
LABEL_STUDIO_SETTINGS = {
    "COLLECT_ANALYTICS": "false",
    "LATEST_VERSION_CHECK": "false",
    "SENTRY_DSN": "",
    "FRONTEND_SENTRY_DSN": "",
    "ML_BLOCK_LOCAL_IP": "false",  # the backend is on loopback
    "SSRF_PROTECTION_ENABLED": "false",  # and so is its webhook
    "ML_TIMEOUT_HEALTH": "30",  # these are 1 to 3 seconds by default, too little on a loaded test machine
    "ML_TIMEOUT_SETUP": "30",
    "WEBHOOK_TIMEOUT": "30",
}
CHROMIUM_FLAGS = (
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)
UPDATE_OPTIONS = "views=1", "folds=2", "train_cfg.max_iters=4", "pixel_training.train_cfg.max_iters=2"
# One box of the four validation images is worth more than the default tolerances.
UPDATE_OPTIONS += tuple(f"guards.trusted.{key}=25" for key in ("tolerance", "class_tolerance", "f1_tolerance"))


@contextmanager
def run_label_studio(directory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [os.environ["FSDET_LABEL_STUDIO"], "start", "--no-browser", "--data-dir", str(directory)]
    command += ["--internal-host", "127.0.0.1", "--port", str(port)]
    command += ["--username", USER["email"], "--password", USER["password"]]
    directory.mkdir(exist_ok=True)
    environment = os.environ | LABEL_STUDIO_SETTINGS | {"HOME": str(directory), "PYTHONPATH": ""}
    url = f"http://127.0.0.1:{port}"
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, env=environment, cwd=directory, stdout=log, stderr=log) as process,
    ):

        def is_listening():
            assert process.poll() is None, (directory / "log").read_text()
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                return True

        try:
            wait_until(is_listening, TIMEOUT)
            yield url
        finally:
            process.kill()


@contextmanager
def open_browser_page(url):
    """Yield a page that is logged in, and that can reach only loopback."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=CHROMIUM_FLAGS)
        context = browser.new_context(base_url=url, viewport={"width": 1400, "height": 900}, service_workers="block")
        context.set_default_timeout(1000 * TIMEOUT / 5)
        context.route(lambda address: urlsplit(address).hostname != "127.0.0.1", lambda route: route.abort())
        page = context.new_page()
        page.goto("/user/login/")
        for name, value in USER.items():
            page.fill(f"input[name={name}]", value)
        with page.expect_navigation(wait_until="commit"):
            page.click("button[type=submit]")
        yield page


def encode_scene(seed):
    """Return a JPEG that is stored sideways, with the EXIF orientation that makes it upright, and its boxes."""
    image, boxes = make_scene(np.random.default_rng([9, seed]), ["star", "disc"], (160, 120))
    exif = Image.Exif()
    exif[274] = 6
    buffer = BytesIO()
    image.resize(IMAGE_SIZE).transpose(Image.Transpose.ROTATE_90).save(buffer, "JPEG", exif=exif, quality=95)
    return buffer.getvalue(), boxes


def create_project(page, backend_url, contents):
    """Do through the API what a user does in the project's settings. Return the project's id."""

    def call_api(method, path, **options):
        response = page.request.fetch(f"/api/{path}", method=method, **options)
        assert response.ok, response.text()
        return response.json()

    project_id = call_api("POST", "projects/", data={"title": "Shapes", "label_config": LABEL_CONFIG})["id"]
    for index, content in enumerate(contents):
        upload = {"name": f"{index}.jpg", "mimeType": "image/jpeg", "buffer": content}
        call_api("POST", f"projects/{project_id}/import", multipart={"file": upload})
    credentials = {"auth_method": "BASIC_AUTH", "basic_auth_user": "fsdet", "basic_auth_pass": SERVER_TOKEN}
    call_api("POST", "ml/", data={"project": project_id, "title": "fsdet", "url": backend_url} | credentials)
    (webhook,) = call_api("GET", f"webhooks/?project={project_id}")
    call_api("PATCH", f"webhooks/{webhook['id']}/", data={"headers": {"Authorization": f"Bearer {SERVER_TOKEN}"}})
    return project_id


def list_regions(page):
    """Return the editor's regions as (label, box in pixels)."""
    results = page.evaluate("Htx.annotationStore.selected.serializeAnnotation()")
    return [
        (
            value["rectanglelabels"][0],
            np.array([x, y, x + value["width"], y + value["height"]]) * (IMAGE_SIZE * 2) / 100,
        )
        for value in (result["value"] for result in results)
        for x, y in [(value["x"], value["y"])]
    ]


def assert_regions_match(page, detections):
    page.wait_for_function("window.Htx?.annotationStore?.selected?.regions.length")
    page.wait_for_function("Htx.annotationStore.selected.names.get('photo').naturalWidth > 1")
    expected = [({"star": "s"}.get(item["label"], item["label"]), item["box"]) for item in detections]
    assert [(label, pytest.approx(box.tolist(), abs=0.01)) for label, box in list_regions(page)] == expected


def drag_bottom_edge(page, box, bottom):
    """Select the region `box` with the mouse, and move its bottom edge to `bottom`, in the image's pixels."""
    canvas = page.locator(".konvajs-content").first.bounding_box()
    scale = canvas["width"] / IMAGE_SIZE[0]
    x = canvas["x"] + scale * (box[0] + box[2]) / 2
    page.mouse.click(x, canvas["y"] + scale * (box[1] + box[3]) / 2)
    stage = "Htx.annotationStore.selected.names.get('photo').stageRef"
    handle = page.wait_for_function(f"{stage}.findOne('.bottom-center')?.getAbsolutePosition()").json_value()
    x = canvas["x"] + handle["x"]
    y = canvas["y"] + handle["y"]
    page.wait_for_timeout(2000)  # until the canvas has drawn the handle
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x, y + scale * (bottom - box[3]), steps=3)
    page.mouse.up()


def test_a_correction_in_the_browser_gives_a_new_version(small_fit, tmp_path):
    model_path = small_fit / "m.safetensors"
    output = tmp_path / "serve"
    contents, true_boxes = zip(*map(encode_scene, range(3)), strict=True)
    predicted = fsdet_ext.load(model_path).predict(contents[0])
    star_box = next(item["box"] for item in predicted if item["label"] == "star")
    true_bottom = next(SCALE * box.xyxy[3] for box in true_boxes[0] if box.label == "star")
    assert abs(star_box[3] - true_bottom) > 10  # so there is something to correct
    with run_label_studio(tmp_path / "studio") as studio_url, open_browser_page(studio_url) as page:
        personal_token = page.request.post("/api/token/").json()["token"]
        arguments = model_path, "--label-studio", studio_url, "-o", output, "--trusted", small_fit / "data"
        secrets = {"FSDET_TOKEN": SERVER_TOKEN, "LABEL_STUDIO_API_KEY": personal_token}
        with (
            run_command(tmp_path / "log", *arguments, "--cfg-options", *UPDATE_OPTIONS, **secrets) as (_, url),
            create_client(url, headers={"Authorization": f"Bearer {SERVER_TOKEN}"}) as client,
        ):
            project_id = create_project(page, url, contents)
            page.goto(f"/projects/{project_id}/data?labeling=1")
            assert_regions_match(page, predicted)
            page.screenshot(path=tmp_path / "predicted.png")
            drag_bottom_edge(page, star_box, true_bottom)
            page.screenshot(path=tmp_path / "corrected.png")
            with page.expect_response(lambda response: "/annotations" in response.url and response.status == 201):
                page.get_by_role("button", name="submit", exact=False).first.click()
            wait_until(lambda: not client.get("/health").json()["is_updating"], TIMEOUT)
            version = client.get("/health").json()["model_version"]
            assert version.startswith("1-"), (tmp_path / "log").read_text()

            updated = fsdet_ext.load(output / "model.safetensors")
            page.goto(f"/projects/{project_id}/data?task=3")
            page.wait_for_function("window.Htx?.task?.id == 3")
            assert_regions_match(page, updated.predict(contents[2]))
            page.screenshot(path=tmp_path / "updated.png")
            predictions = page.request.get("/api/predictions/?task=3").json()
            assert [prediction["model_version"] for prediction in predictions] == [version]

            page.goto(f"{url}/docs")
            page.get_by_text("Predict on one image").click()
            page.screenshot(path=tmp_path / "openapi.png")

        store = CorrectionStore(output / "corrections")
        fetched_store = CorrectionStore(tmp_path / "fetched")
        page.request.post("/api/jwt/settings", data={"api_tokens_enabled": True, "legacy_api_tokens_enabled": True})
        legacy_token = page.request.get("/api/current-user/token").json()["token"]
        with closing(LabelStudioClient(studio_url, legacy_token, 1 << 20)) as studio_client:
            collector = CorrectionCollector(fetched_store, studio_client, "detection", updated.classes)
            collector.request_sync(project_id)
            collector.sync_projects()
        assert fetched_store.list_corrections() == store.list_corrections()  # the API agrees with the webhooks

    records, _ = read_corrections(store.list_corrections(), store.images_directory, "detection", updated.classes)
    ((source, record),) = records.items()
    assert source in updated.stored.info["run"]["sources"]
    assert pytest.approx((*star_box[:3], true_bottom), abs=4) in [box.xyxy for box in record.boxes]
    assert not any(secret in (tmp_path / "log").read_text() for secret in secrets.values())
