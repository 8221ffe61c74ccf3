"""`fsdet serve`'s updates, with real models and a mock of Label Studio."""

import csv
import os
import random
import shutil
import tarfile
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import fsdet_ext
from fsdet_ext import files
from fsdet_ext.cli import build_parser, main, serve
from fsdet_ext.continual.corrections import learner, update
from fsdet_ext.continual.corrections.records import hold_out_records
from fsdet_ext.continual.corrections.versions import VersionDirectory, get_version
from fsdet_ext.datasets.user_data import read_data
from fsdet_ext.deploy.server.app import create_app
from fsdet_ext.deploy.server.inference import InferenceQueue, ServedModel
from fsdet_ext.deploy.server.label_studio.backend import LabelStudioBackend
from fsdet_ext.deploy.server.label_studio.client import LabelStudioClient
from fsdet_ext.deploy.server.label_studio.labeling_config import parse_labeling_config
from fsdet_ext.deploy.server.label_studio.store import CorrectionStore
from fsdet_ext.engine.model_file import read_model_file
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.annotations import Box, ImageRecord
from tests.deploy.server.servers import (
    BOX_CONFIG,
    LEGACY_TOKEN,
    PROJECT_UID,
    create_client,
    run_app,
    run_command,
    run_mock,
    wait_until,
)

CHOICE_CONFIG = """<View><Image name="photo" value="$img"/><Choices name="kind" toName="photo">
<Choice value="red"/><Choice value="green"/><Choice value="blue" alias="b"/></Choices></View>"""
COLORS = {"red": 2, "green": 6, "blue": 18}


class UpdateThread(threading.Thread):
    """Stands in for the update's process, whose imports take several seconds."""

    def __init__(self, *arguments):
        super().__init__(target=update.run_update, args=arguments)
        self.start()

    @property
    def exitcode(self):
        return None if self.is_alive() else 0

    def kill(self):
        pass


@pytest.fixture(scope="module")
def colors(tmp_path_factory, write_class_images):
    """A classifier of red and green, and further images of all three colors."""
    root = tmp_path_factory.mktemp("colors")
    for name, class_index in COLORS.items():
        write_class_images(root / "new" / name, class_index, 6, start=10)
        if name != "blue":
            write_class_images(root / "train" / name, class_index, 2)
            write_class_images(root / "trusted" / name, class_index, 2, start=20)
    options = "model.backbone.name=test_vit", "model.backbone.weights=None", "model.size=32", "precision=fp32"
    assert main(["fit", str(root / "train"), "-o", str(root / "m.safetensors"), "--cfg-options", *options]) == 0
    return root


@pytest.fixture
def studio():
    with run_mock() as server:
        server.project["label_config"] = CHOICE_CONFIG
        yield server


@pytest.fixture
def start_server(studio, tmp_path, monkeypatch):
    """Assembles the server as the command does, in this process."""
    monkeypatch.setattr(learner, "start_update", UpdateThread)
    monkeypatch.setattr(learner, "_POLL_INTERVAL", 0.02)

    @contextmanager
    def start(model_path, *arguments):
        args = build_parser().parse_args(map(str, ["serve", model_path, "-o", tmp_path / "serve", *arguments]))
        queue = InferenceQueue(ServedModel(fsdet_ext.load(model_path), "unused"), 4)
        studio_client = LabelStudioClient(studio.url, LEGACY_TOKEN, 1 << 20)
        with ExitStack() as stack:
            stack.callback(studio_client.close)
            backend = LabelStudioBackend(queue, studio_client, serve._start_learner(args, queue, studio_client, stack))
            yield stack.enter_context(run_app(create_app(queue, 1 << 20, backend=backend)))

    return start


def label_images(studio, colors, color, indices, choice=None):
    """Return the bodies of the webhooks."""
    result = [{"from_name": "kind", "to_name": "photo", "type": "choices", "value": {"choices": [choice or color]}}]
    paths = [colors / "new" / color / f"{10 + index}.png" for index in indices]
    return [studio.annotate(studio.add_task(path.read_bytes()), result) for path in paths]


def wait_for_version(client, event=None):
    """Send `event`, and return the number of the version in use after the updates."""
    if event:
        client.post("/webhook", json=event).raise_for_status()
    wait_until(lambda: not client.get("/health").json()["is_updating"], 600)
    return read_version(client)


def read_version(client):
    return int(client.get("/health").json()["model_version"].partition("-")[0])


def read_outcomes(directory):
    with (directory / "updates.csv").open(encoding="utf-8") as file:
        return [row["outcome"] for row in csv.DictReader(file)]


def test_corrections_add_a_class_and_a_rollback_survives_a_restart(colors, studio, start_server, tmp_path, fsdet):
    model_path = colors / "m.safetensors"
    original = model_path.read_bytes()
    blue_image = (colors / "new/blue/15.png").read_bytes()
    with start_server(model_path) as client:
        record = client.post("/v1/predict?name=a", content=blue_image).json()
        assert record == {"image": "a"} | fsdet_ext.load(model_path).predict(blue_image)
        assert wait_for_version(client, *label_images(studio, colors, "red", [0])) == 0  # it is held out
        assert wait_for_version(client, *label_images(studio, colors, "blue", [0], "b")) == 1
        request = {"tasks": [studio.add_task(blue_image)], "label_config": CHOICE_CONFIG}
        (prediction,) = client.post("/predict", json=request).json()["results"]
        assert prediction["result"][0]["value"] == {"choices": ["b"]} and prediction["model_version"].startswith("1-")
        fsdet("rollback", tmp_path / "serve")
        wait_until(lambda: read_version(client) == 0)
        with pytest.raises(FsdetError, match="Another `fsdet serve`"), start_server(model_path):
            pass
    with start_server(tmp_path / "serve/model.safetensors") as client:
        assert wait_for_version(client) == 0
        assert wait_for_version(client, *label_images(studio, colors, "green", [0])) == 3
        assert client.get("/health").json()["classes"] == ["green", "red", "blue"]
        deletion = {"action": "ANNOTATIONS_DELETED", "project": studio.project, "annotations": [{"id": 102}]}
        assert wait_for_version(client, deletion) == 4
        assert client.get("/health").json()["classes"] == ["green", "red"]
    assert read_outcomes(tmp_path / "serve") == ["taken", "rolled back", "taken", "taken"]
    assert model_path.read_bytes() == original
    with (
        pytest.raises(FsdetError, match=r"another model|input"),
        start_server(tmp_path / "serve/versions/3.safetensors"),
    ):
        pass


def test_the_gate_rejects_swapped_labels(colors, studio, start_server, tmp_path):
    label_images(studio, colors, "red", range(6), "green")
    label_images(studio, colors, "green", range(6), "red")
    with start_server(colors / "m.safetensors", "--trusted", colors / "trusted") as client:
        client.post("/setup", json={"project": PROJECT_UID, "schema": CHOICE_CONFIG}).raise_for_status()
        assert wait_for_version(client) == 0
    assert read_outcomes(tmp_path / "serve") == ["refused"]
    with (
        pytest.raises(FsdetError, match="no labeled image that the model has not trained on"),
        start_server(colors / "m.safetensors", "--trusted", colors / "train"),
    ):
        pass


def test_a_rollback_during_an_update_cancels_it(colors, tmp_path, fsdet):
    model = read_model_file(colors / "m.safetensors")
    directory = VersionDirectory(tmp_path)
    with directory.claim(model, colors / "m.safetensors"):
        directory.commit_update({"outcome": "taken"}, model, update_count=0, max_versions=4)
        fsdet("rollback", tmp_path)
        directory.commit_update({"outcome": "taken"}, model, update_count=1, max_versions=4)
    assert read_outcomes(tmp_path) == ["taken", "rolled back", "cancelled"]
    assert get_version(read_model_file(directory.model_path)) == 0


def test_the_users_model_is_never_the_published_one(colors, tmp_path):
    model_path = Path(shutil.copy(colors / "m.safetensors", tmp_path / "model.safetensors"))
    with (
        pytest.raises(FsdetError, match="input"),
        VersionDirectory(tmp_path).claim(read_model_file(model_path), model_path),
    ):
        pass
    assert model_path.read_bytes() == (colors / "m.safetensors").read_bytes()


def test_a_restart_resumes_from_every_write_of_an_update(colors, studio, start_server, tmp_path, monkeypatch):
    """A copy of the directory before a rename is what a kill at that moment leaves."""
    snapshots = []

    class SnapshotObserver:
        def before_replace(self, path, partial_path):
            if path.is_relative_to(tmp_path / "serve") and not path.name.startswith("."):
                snapshots.append(shutil.copytree(tmp_path / "serve", tmp_path / str(len(snapshots))))

    arguments = colors / "m.safetensors", "--trusted", colors / "trusted"
    with start_server(*arguments) as client, monkeypatch.context() as patch:
        assert wait_for_version(client, *label_images(studio, colors, "red", [0])) == 1
        patch.setattr(files, "write_observers", [SnapshotObserver()])
        patch.setattr("fsdet_ext.outputs.directory.write_observers", files.write_observers)
        assert wait_for_version(client, *label_images(studio, colors, "blue", [0], "b")) == 2
    assert len(snapshots) >= 4  # the image, the version, the state and the published model
    first_version = (tmp_path / "serve/versions/1.safetensors").read_bytes()
    studio.project["id"] = "invalid"  # so the corrections cannot be fetched again
    for snapshot in snapshots:
        with start_server(*arguments, "-o", snapshot) as client:
            assert wait_for_version(client) == 2
        assert (snapshot / "versions/1.safetensors").read_bytes() == first_version
        assert read_outcomes(snapshot) == ["taken", "taken"]
        assert "blue" in read_model_file(snapshot / "model.safetensors").info["classes"]


def test_corrected_boxes_update_a_detector(repo, studio, start_server, tmp_path, write_shapes):
    with tarfile.open(repo / "tests/fixtures/version_1.tar.xz") as archive:  # for its tiny detector of stars
        archive.extractall(tmp_path, (item for item in archive if "fitted/" in item.name), filter="data")
    model_path = tmp_path / "fitted/model.safetensors"
    studio.project["label_config"] = BOX_CONFIG
    config = parse_labeling_config(BOX_CONFIG, "detection", ["star", "disc", "moon"])
    data = read_data(write_shapes(tmp_path / "data", ["star", "moon"], 2, 5))
    records = data.list_records(data.splits)
    for record in records:
        detections = [{"label": box.label, "score": 1, "box": box.xyxy} for box in record.boxes]
        results, _ = config.format_prediction(detections, (record.width, record.height))
        studio.annotate(studio.add_task(Path(record.path).read_bytes()), results)
    options = "views=1", "folds=0", "train_cfg.max_iters=1", "precision=fp32", f"load_from={model_path}"
    options += tuple(f"guards.trusted.{key}=100" for key in ("tolerance", "class_tolerance", "f1_tolerance"))
    with start_server(model_path, "--cfg-options", *options) as client:
        assert wait_for_version(client, {"action": "START_TRAINING", "project": studio.project}) == 1
        served = client.post("/v1/predict?score_threshold=0", content=Path(records[0].path).read_bytes()).json()
    model = fsdet_ext.load(tmp_path / "serve/model.safetensors")
    assert model.classes == ["star", "moon"] and served["detections"] == model.predict(records[0].path, 0) != []
    trained_sources = {example.annotation["source"] for example in model.stored.examples}
    assert [files.hash_file(Path(record.path)) in trained_sources for record in records] == [False, True]


def test_the_held_out_images_are_new_and_cover_the_classes():
    labels = ["", "new", "a", "a", "a", "b", "a", "a", "a", "a"]
    records = {
        str(index): ImageRecord("", 1, 1, (Box(label, (0, 0, 1, 1)),) if label else ())
        for index, label in enumerate(labels)
    }
    assert list(hold_out_records(records, {"2"}, ["a", "b"], max_count=100)) == ["3", "5"]
    assert list(hold_out_records(records, (), ["a", "b"], max_count=1)) == ["2"]


@pytest.mark.skipif("FSDET_KILLS" not in os.environ, reason="set FSDET_KILLS: each kill takes two start-ups")
def test_sigkill_during_an_update_loses_nothing(colors, studio, tmp_path):
    output = tmp_path / "serve"
    log_path = tmp_path / "log"
    arguments = colors / "m.safetensors", "--label-studio", studio.url, "-o", output, "--trusted", colors / "trusted"
    studio.project["id"] = 2  # which the mock's API lacks, so only the stored corrections can be used
    kill_count = min(6, int(os.environ["FSDET_KILLS"]))
    finished_versions = {}
    for index in range(kill_count + 1):
        with (
            run_command(log_path, *arguments, LABEL_STUDIO_API_KEY=LEGACY_TOKEN) as (process, url),
            create_client(url) as client,
        ):
            events = [] if index else label_images(studio, colors, "red", [0])
            assert wait_for_version(client, *events) == index + 1
            assert all(path.read_bytes() == content for path, content in finished_versions.items())
            finished_versions = {path: path.read_bytes() for path in output.glob(f"versions/{index + 1}.*")}
            if index == kill_count:
                break
            update_count = log_path.read_text().count("Training on")
            client.post("/webhook", json=label_images(studio, colors, "green", [index])[0]).raise_for_status()
            wait_until(lambda count=update_count: log_path.read_text().count("Training on") > count, 600)
            time.sleep(random.Random(index).uniform(0, 0.2))
            process.kill()
    assert read_outcomes(output) == ["taken"] * (kill_count + 1)
    assert len(CorrectionStore(output / "corrections").list_corrections()) == kill_count + 1
    assert LEGACY_TOKEN not in log_path.read_text()
