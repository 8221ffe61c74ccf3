"""The ML backend's protocol, against a mock. test_label_studio_browser.py runs a real Label Studio."""

from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fsdet_ext.continual.corrections.records import read_corrections
from fsdet_ext.deploy.server.app import create_app
from fsdet_ext.deploy.server.inference import InferenceQueue, ServedModel
from fsdet_ext.deploy.server.label_studio.backend import LabelStudioBackend
from fsdet_ext.deploy.server.label_studio.client import LabelStudioClient
from fsdet_ext.deploy.server.label_studio.collector import CorrectionCollector
from fsdet_ext.deploy.server.label_studio.labeling_config import parse_labeling_config
from fsdet_ext.deploy.server.label_studio.messages import Annotation, WebhookEvent
from fsdet_ext.deploy.server.label_studio.store import Correction, CorrectionStore
from fsdet_ext.errors import FsdetError
from tests.deploy.server.servers import (
    BOX_CONFIG,
    LEGACY_TOKEN,
    PERSONAL_TOKEN,
    PROJECT_UID,
    FakeDetector,
    encode_image,
    run_app,
    run_mock,
)

CLASSES = ["star", "disc"]
SPLIT_CONFIG = """<View><Image name="photo" value="$img"/><Rectangle name="shape" toName="photo"/>
<Labels name="other" toName="photo"><Label value="cat"/></Labels>
<Labels name="kind" toName="photo"><Label value="Sun" predicted_values="comet,star"/></Labels></View>"""


@pytest.fixture
def studio():
    with run_mock() as server:
        yield server


@pytest.fixture
def studio_client(studio):
    with closing(LabelStudioClient(studio.url, PERSONAL_TOKEN, 10_000)) as client:
        yield client


@pytest.fixture
def collector(studio_client, tmp_path):
    return CorrectionCollector(CorrectionStore(tmp_path), studio_client, "detection", CLASSES)


def make_result(label, x=10, y=20, width=30, height=40, rotation=0, **fields):
    value = {"x": x, "y": y, "width": width, "height": height, "rotation": rotation, "rectanglelabels": [label]}
    return {"from_name": "boxes", "to_name": "photo", "type": "rectanglelabels", "value": value, **fields}


def read_annotations(directory, content, *annotations, label_config=BOX_CONFIG):
    corrections = [
        Correction(PROJECT_UID, 1, "a", label_config, Annotation(id=index, **fields))
        for index, fields in enumerate(annotations)
    ]
    (directory / corrections[0].image_name).write_bytes(content)
    records, _ = read_corrections(corrections, directory, "detection", CLASSES)
    return [[(box.label, pytest.approx(box.xyxy, abs=1e-3)) for box in record.boxes] for record in records.values()]


def test_setup_and_predict(studio, caplog):
    queue = InferenceQueue(ServedModel(FakeDetector(), "v"), max_request_count=1)
    tasks = [studio.add_task(encode_image()), studio.add_task(b"text"), {"id": 3, "data": {}}]
    with (
        closing(LabelStudioClient(studio.url, None, 10_000)) as studio_client,
        run_app(create_app(queue, 10_000, backend=LabelStudioBackend(queue, studio_client))) as client,
    ):
        request = {"tasks": tasks, "label_config": BOX_CONFIG, "project": PROJECT_UID, "params": {"context": None}}
        assert client.post("/predict", json=request).json() == {"results": [[], [], []]}
        assert "LABEL_STUDIO_API_KEY" in caplog.text
        setup = {"project": PROJECT_UID, "schema": BOX_CONFIG, "hostname": "ignored", "access_token": LEGACY_TOKEN}
        assert client.post("/setup", json=setup).json() == {"model_version": "v"}
        prediction, *failures = client.post("/predict", json=request).json()["results"]
        assert "<RectangleLabels>" in client.post("/setup", json=setup | {"schema": "<View/>"}).json()["detail"]
        invalid = client.post("/setup", json={"access_token": LEGACY_TOKEN})
        assert client.post("/webhook", json={"action": "PROJECT_UPDATED"}).status_code == 200
    size = {"original_width": 40, "original_height": 20, "image_rotation": 0}
    expected = make_result("s", 50, 0, 50, 100, id="fsdet0", score=0.5, **size)
    assert prediction == {"result": [expected], "score": 0.5, "model_version": "v"} and failures == [[], []]
    assert invalid.status_code == 422 and LEGACY_TOKEN not in invalid.text + caplog.text


def test_a_classifier_gives_a_choice_or_none():
    text = """<View><Image name="i" value="$image"/><Choices name="per_region" toName="i" perRegion="true">
    <Choice value="star"/></Choices><Choices name="c" toName="i"><Choice value="Star"/></Choices></View>"""
    config = parse_labeling_config(text, "classification", CLASSES)
    (result,), score = config.format_prediction({"label": "star", "score": 0.75}, (4, 4))
    assert (result["from_name"], result["type"], result["value"], score) == (
        "c",
        "choices",
        {"choices": ["Star"]},
        0.75,
    )
    for label in (None, "disc"):
        assert config.format_prediction({"label": label, "score": 0.1}, (4, 4)) == ([], 0)


@pytest.mark.parametrize("label_config", [BOX_CONFIG, SPLIT_CONFIG])
@settings(max_examples=10)
@given(corner=st.tuples(st.floats(0, 30), st.floats(0, 10)), size=st.tuples(st.floats(1, 10), st.floats(1, 10)))
def test_an_accepted_prediction_is_read_as_the_predicted_box(tmp_path_factory, label_config, corner, size):
    box = (*corner, corner[0] + size[0], corner[1] + size[1])
    config = parse_labeling_config(label_config, "detection", CLASSES)
    results, _ = config.format_prediction([{"label": "star", "score": 1, "box": box}], (40, 20))
    directory = tmp_path_factory.getbasetemp()
    assert read_annotations(directory, encode_image(), {"result": results}, label_config=label_config) == [
        [("star", box)]
    ]


def test_rotation_and_exif_orientation(tmp_path):
    exif = b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"
    content = encode_image(size=(100, 200), image_format="JPEG", exif=exif)
    size = {"original_width": 200, "original_height": 100}
    # 40x10 px at (100, 20), turned clockwise about that corner. The second box extends beyond the image.
    results = [make_result("disc", 50, 20, 20, 10, 90, **size), make_result("Moon", 90, 0, 20, 50, **size)]
    assert read_annotations(tmp_path, content, {"result": results}) == [
        [("disc", (90, 20, 100, 60)), ("Moon", (180, 0, 200, 50))]
    ]
    assert read_annotations(tmp_path, content, {"result": [make_result("s", original_width=100)]}) == []


def test_the_ground_truth_or_the_newest_annotation_is_used(tmp_path):
    old = {"result": [make_result("s")], "updated_at": "2026-01-01T00:00:00Z"}
    new = {"result": [{"from_name": "comment", "value": {"text": ["ok"]}}], "updated_at": "2026-01-02T00:00:00Z"}
    assert read_annotations(tmp_path, encode_image(), new, old) == [[]]
    assert read_annotations(tmp_path, encode_image(), new, old | {"ground_truth": True}) == [[("star", (4, 4, 16, 12))]]


def test_an_empty_annotation_is_no_negative_if_a_class_has_no_label(tmp_path):
    assert read_annotations(tmp_path, encode_image(), {"result": []}, label_config=SPLIT_CONFIG) == []


@pytest.mark.parametrize("result", [make_result(""), make_result("s", x="left"), {"from_name": "boxes", "value": 1}])
def test_an_invalid_annotation_is_left_out(tmp_path, caplog, result):
    assert read_annotations(tmp_path, encode_image(), {"result": [make_result("disc"), result]}) == []
    assert "Task 1 is left out" in caplog.text


def test_a_personal_token_is_refreshed_only_when_it_expires(studio, studio_client):
    location = studio.add_task(b"content")["data"]["img"]
    for access_token in ("access0", "access0", "access1"):
        studio.access_token = access_token
        assert studio_client.fetch_image(location, 1) == b"content"
    assert studio.requests.count("/api/token/refresh/") == 2


def test_locations_inside_label_studio(studio, studio_client):
    studio.files = {"/data/upload/a%20b.png": b"upload", "/tasks/7/resolve/?fileuri=czM6Ly9iL2s%3D": b"storage"}
    studio.files["/large"] = bytes(10_001)
    studio.redirects = {"/moved": "/data/upload/a%20b.png", "/loop": "/loop"}
    for location in ("/data/upload/a b.png", "upload/a%20b.png", f"{studio.url}/moved"):
        assert studio_client.fetch_image(location, 7) == b"upload"
    assert studio_client.fetch_image("s3://b/k", 7) == b"storage"
    for location, message in {"/loop": "more than 5", "/large": "over the limit", "/missing": "404"}.items():
        with pytest.raises(FsdetError, match=message):
            studio_client.fetch_image(location, 7)


def test_no_other_address_is_contacted(studio, studio_client, tmp_path):
    (tmp_path / "a.png").write_bytes(encode_image())
    with run_mock() as other:
        other_address = other.url.removeprefix("http://")
        studio.redirects = {"/moved": f"{other.url}/a?signature=secret", "/relative": f"//{other_address}/a"}
        locations = other.url, f"//{other_address}", f"/data///{other_address}/..", f"{studio.url}@{other_address}"
        for location in (*locations, *studio.redirects, str(tmp_path / "a.png"), (tmp_path / "a.png").as_uri()):
            with pytest.raises(FsdetError, match=r"not under --label-studio|404") as error:
                studio_client.fetch_image(location, 1)
            assert "secret" not in str(error.value)
        assert other.requests == []
    with closing(LabelStudioClient(f"{studio.url}/prefix", LEGACY_TOKEN, 100)) as client:
        studio.files["/prefix/data/a"] = b"content"
        assert client.fetch_image("/data/a", 1) == client.fetch_image("/prefix/data/a", 1) == b"content"
        for location in ("/other/a", "/prefix/../other", "/prefix/%2e%2e/other"):
            with pytest.raises(FsdetError, match="not under"):
                client.fetch_image(location, 1)


def test_webhooks_create_update_cancel_and_delete(studio, collector, tmp_path):
    def send_event(body):
        collector.record_event(WebhookEvent.model_validate({"project": studio.project} | body))
        return {item.task_id: item.annotation.result for item in collector.fetch_images()[0]}

    tasks = [studio.add_task(encode_image(level)) for level in range(4)]
    events = [studio.annotate(task, []) for task in tasks]
    batch = {"action": "ANNOTATIONS_CREATED", "task": tasks, "annotation": [event["annotation"] for event in events]}
    assert send_event(batch) == {1: [], 2: [], 3: [], 4: []}
    result = [make_result("s")]
    assert send_event(studio.annotate(tasks[0], result, "ANNOTATION_UPDATED"))[1] == result
    assert len(send_event({"action": "TASKS_CREATED", "tasks": tasks})) == 4
    assert list(send_event(studio.annotate(tasks[1], result, "ANNOTATION_UPDATED", was_cancelled=True))) == [1, 3, 4]
    assert list(send_event({"action": "ANNOTATIONS_DELETED", "annotations": [{"id": 103}]})) == [1, 4]
    recreated_project = studio.project | {"created_at": "2026-02-01T00:00:00Z"}
    assert list(send_event({"action": "TASKS_DELETED", "tasks": [{"id": 1}], "project": recreated_project})) == [1, 4]
    assert list(send_event({"action": "TASKS_DELETED", "tasks": [{"id": 4}]})) == [1]
    assert [path.read_bytes() for path in (tmp_path / "images").iterdir()] == [encode_image(0)]
    with pytest.raises(FsdetError, match="needs `annotation`"):
        send_event({"action": "ANNOTATION_CREATED"})


def test_an_annotation_is_kept_until_its_image_can_be_fetched(studio, collector):
    event = studio.annotate(studio.add_task(b"not yet an image"), [])
    collector.record_event(WebhookEvent.model_validate(event))
    assert collector.fetch_images() == ([], 1)
    studio.files[event["task"]["data"]["img"]] = encode_image()
    assert len(collector.fetch_images()[0]) == 1


def test_a_restart_fetches_what_the_webhooks_missed(studio, collector, tmp_path):
    tasks = [studio.add_task(b"") for _ in range(101)]
    collector.record_event(WebhookEvent.model_validate(studio.annotate(tasks[0], [])))
    tasks[0]["annotations"] = []
    studio.annotate(tasks[100], [])
    store = CorrectionStore(tmp_path)
    assert [(item.project, item.task_id) for item in store.list_corrections()] == [(PROJECT_UID, 1)]
    with closing(LabelStudioClient(studio.url, LEGACY_TOKEN, 100_000)) as client:
        CorrectionCollector(store, client, "detection", CLASSES).sync_projects()
    assert [item.task_id for item in store.list_corrections()] == [101]
    assert not store.replace_project(PROJECT_UID, [], store.revision - 1) and store.list_corrections()
