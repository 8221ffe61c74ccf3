"""What `fsdet predict` writes, keeps and replaces. The model is a stub."""

import csv
import errno
import json
import os
import re
import signal
import threading
from datetime import UTC, datetime

import av
import pytest
import yaml
from PIL import Image

from fsdet_ext.apis.predictor import Predictor
from fsdet_ext.cli import main
from fsdet_ext.datasets.media.video import Video, write_video
from fsdet_ext.outputs import open_output_directory
from fsdet_ext.outputs.manifest import FILE_NAME as MANIFEST_NAME
from fsdet_ext.visualization import drawing_writer
from tests.plugins.live import PASSWORD, read_frame_index, wait_until

JPEG_COMMENT = b"Patient: Jane Doe"


@pytest.fixture(autouse=True)
def handle_sigint():
    """A shell starts a background job, and so possibly pytest, with SIGINT ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


class StubDetector(Predictor):
    """`on_image` is called with the 1-based count of images before each prediction."""

    task = "detection"

    def __init__(self):
        self.classes = ["dent"]
        self.intensity = None
        self.batch_size = 1
        self.score = 0.5
        self.image_count = 0
        self.on_image = lambda image_count: None
        self.detect = lambda image: [{"label": "dent", "score": self.score, "box": [2, 4, 20, 16]}]

    def _predict_batch(self, images, score_threshold):
        for _ in images:
            self.image_count += 1
            self.on_image(self.image_count)
        return list(map(self.detect, images))


@pytest.fixture
def model(monkeypatch, tmp_path):
    stub = StubDetector()
    monkeypatch.setattr("fsdet_ext.cli.predict.load_model", lambda args: stub)
    monkeypatch.chdir(tmp_path)
    for name in ("monday/a", "monday/b", "monday/c", "tuesday/a", "tuesday/line/d"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (96, 24), "gray").save(f"{name}.jpg", comment=JPEG_COMMENT)
    return stub


@pytest.fixture
def predict(fsdet, model):
    def run(*args, status=0):
        model.image_count = 0
        return fsdet("predict", "model.safetensors", *args, "-o", "out", status=status)

    return run


def read_files(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != MANIFEST_NAME]
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def read_image_names(directory):
    names = [record["image"] for record in json.loads((directory / "predictions.json").read_text())]
    with (directory / "predictions.csv").open(encoding="utf-8-sig") as file:
        assert [row["image"] for row in csv.DictReader(file)] == names
    return names


def read_rows(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def signal_at(image_count, signal_number):
    return lambda count: count == image_count and os.kill(os.getpid(), signal_number)


@pytest.mark.parametrize("label_format", ["coco", "yolo"])
def test_ctrl_c_keeps_finished_records_and_labels(predict, model, tmp_path, label_format):
    model.on_image = signal_at(3, signal.SIGINT)
    assert "2 objects in 2 images" in predict("monday", "--labels", label_format, status=130).out
    assert read_image_names(tmp_path / "out") == ["monday/a.jpg", "monday/b.jpg"]
    labels = read_files(tmp_path / "out/labels")
    assert [name for name in sorted(labels) if name.endswith(".jpg")] == ["images/a.jpg", "images/b.jpg"]
    if label_format == "coco":
        annotations = json.loads(labels["annotations.json"])
        assert [annotation["image_id"] for annotation in annotations["annotations"]] == [1, 2]
        assert annotations["info"]["description"] == "Model-labelled by fsdet predict"
    else:
        assert labels["data.yaml"].startswith(b"# Model-labelled by fsdet predict")
        assert yaml.safe_load(labels["data.yaml"]) == {"train": "images", "val": "images", "names": {0: "dent"}}
    assert not any(JPEG_COMMENT in content for content in read_files(tmp_path / "out").values())


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_a_playable_video(predict, model, tmp_path, signal_number):
    with write_video(tmp_path / "clip.mp4", 5) as write_frame:
        for _ in range(6):
            write_frame(Image.new("RGB", (32, 24)))
    model.on_image = signal_at(4, signal_number)
    predict("clip.mp4", status=130)
    assert read_image_names(tmp_path / "out") == ["clip.mp4"] * 3
    assert len(list(Video(tmp_path / "out/clip.detections.mp4"))) == 3


def test_a_kill_keeps_finished_records_and_the_next_run_cleans_up(predict, model, tmp_path):
    process_id = os.fork()
    if not process_id:
        try:
            model.on_image = signal_at(3, signal.SIGKILL)
            main(["predict", "model.safetensors", "monday", "-o", "out", "--labels", "yolo"])
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]) == -signal.SIGKILL
    assert read_image_names(tmp_path / "out") == ["monday/a.jpg", "monday/b.jpg"]
    predict("monday", "--no-pictures")
    assert len(read_image_names(tmp_path / "out")) == 3
    assert sorted(os.listdir("out")) == [MANIFEST_NAME, "counts.csv", "predictions.csv", "predictions.json"]  # noqa: PTH208


@pytest.mark.parametrize("fault", ["directory", "long name"])
def test_a_drawing_that_cannot_be_saved_costs_no_record(predict, tmp_path, fault):
    if fault == "directory":
        (tmp_path / "out/b.detections.jpg").mkdir(parents=True)
    else:
        (tmp_path / "monday/b.jpg").rename(tmp_path / "monday" / f"{'b' * 250}.jpg")
    assert "1 drawings or label images could not be saved" in predict("monday", status=1).err
    assert len(read_image_names(tmp_path / "out")) == 3
    assert (tmp_path / "out/c.detections.jpg").is_file()


def test_a_video_that_cannot_be_saved_costs_no_record(predict, tmp_path, monkeypatch):
    def draw_record(image, record, classes):
        if record.get("frame") == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return image

    with write_video(tmp_path / "clip.mp4", 5) as write_frame:
        for _ in range(6):
            write_frame(Image.new("RGB", (32, 24)))
    monkeypatch.setattr(drawing_writer, "draw_record", draw_record)
    assert "1 drawings or label images could not be saved" in predict("clip.mp4", "monday", status=1).err
    assert len(read_image_names(tmp_path / "out")) == 9
    assert sorted(name for name in read_files(tmp_path / "out") if not name.endswith((".csv", ".json"))) == [
        f"{name}.detections.jpg" for name in "abc"
    ]


def test_a_failed_run_replaces_nothing_and_a_successful_one_everything(predict, model, tmp_path):
    predict("monday")
    monday_files = read_files(tmp_path / "out")
    (tmp_path / "broken.jpg").write_text("not an image")
    model.score = 0.9
    assert "Nothing was written" in predict("broken.jpg", status=1).err
    assert read_files(tmp_path / "out") == monday_files

    assert "earlier results in out are unchanged" in predict("tuesday", "broken.jpg", status=1).out
    assert read_image_names(tmp_path / "out/incomplete_run") == ["tuesday/a.jpg", "tuesday/line/d.jpg"]
    model.on_image = signal_at(2, signal.SIGINT)
    predict("tuesday", status=130)
    assert read_image_names(tmp_path / "out/incomplete_run") == ["tuesday/a.jpg"]
    assert monday_files.items() <= read_files(tmp_path / "out").items()

    model.on_image = lambda image_count: None
    (tmp_path / "out/c.detections.jpg").write_text("annotated by the user")
    predict("tuesday", "--labels", "coco")
    assert read_image_names(tmp_path / "out") == ["tuesday/a.jpg", "tuesday/line/d.jpg"]
    files = read_files(tmp_path / "out")
    assert {name for name in files if "detections" in name} == {f"{n}.detections.jpg" for n in ("a", "c", "line/d")}
    assert files["a.detections.jpg"] != monday_files["a.detections.jpg"]
    assert "labels/annotations.json" in files
    assert not (tmp_path / "out/incomplete_run").exists()


@pytest.mark.parametrize("name", ["predictions.json", "predictions.csv", "counts.csv", "b.detections.jpg"])
@pytest.mark.parametrize("has_earlier_run", [False, True])
def test_a_foreign_or_edited_file_is_rejected_before_any_image(predict, model, tmp_path, name, has_earlier_run):
    if has_earlier_run:
        predict("monday")
    (tmp_path / "out").mkdir(exist_ok=True)
    with (tmp_path / "out" / name).open("a") as file:
        file.write("[1]")
    expected = read_files(tmp_path / "out")
    assert f"{name} would be overwritten" in predict("monday", status=1).err
    assert model.image_count == 0
    assert read_files(tmp_path / "out") == expected


def test_a_directory_without_a_manifest_is_recognized(predict, model, tmp_path, read):
    predict("monday")
    (tmp_path / "out" / MANIFEST_NAME).unlink()
    model.score = 0.9
    predict("monday")
    assert read(tmp_path / "out/predictions.json")[0]["detections"][0]["score"] == 0.9


def test_a_second_run_into_a_locked_directory_is_rejected(predict, tmp_path):
    with open_output_directory(tmp_path / "out", "predict"):
        assert "Another fsdet command is running in out" in predict("monday", status=1).err


def test_pages_are_frames_and_other_files_are_counted(predict, tmp_path, read):
    page = Image.new("RGB", (32, 24))
    page.save("tuesday/scan.tif", save_all=True, append_images=[page])
    (tmp_path / "tuesday/notes.docx").touch()
    for _ in range(2):
        assert "1 files are neither images nor videos, and were skipped: notes.docx" in predict("tuesday").out
    assert [record.get("frame") for record in read(tmp_path / "out/predictions.json")] == [None, 0, 1, None]
    assert set(read_files(tmp_path / "out/scan")) == {"scan_000000.detections.jpg", "scan_000001.detections.jpg"}


def test_detector_flags_are_rejected_for_a_classifier(predict, model):
    assert "--tile must be" in predict("monday", "--tile", -5, status=1).err
    model.task = "classification"
    assert "is a classifier" in predict("monday", "--tile", 0, status=1).err
    assert "is a classifier" in predict("monday", "--track", status=1).err


def test_counts_list_every_class_of_every_image_as_text(predict, model, tmp_path):
    model.classes = ["=1+1", 'a, "b"', "frame"]
    labels = [["=1+1", "frame", "=1+1"], []]
    model.detect = lambda image: [{"label": name, "score": 0.5, "box": [0, 0, 9, 9]} for name in labels.pop(0)]
    assert "Detections by class (=1+1: 2, frame: 1)" in predict("tuesday").out
    assert read_rows(tmp_path / "out/counts.csv") == [
        ["image", "frame", "label", "count"],
        ["tuesday/a.jpg", "", "'=1+1", "2"],
        ["tuesday/a.jpg", "", 'a, "b"', "0"],
        ["tuesday/a.jpg", "", "frame", "1"],
        *(["tuesday/line/d.jpg", "", name, "0"] for name in ("'=1+1", 'a, "b"', "frame")),
    ]


def test_track_counts_each_source_separately(predict, model, tmp_path, read):
    """Frames 8 to 11 are one moving object only in their natural order."""
    (tmp_path / "frames").mkdir()
    with write_video(tmp_path / "clip.mp4", 5) as write_frame:
        for index in range(8, 12):
            image = Image.new("RGB", (200, 24), (10 * index,) * 3)
            image.save(f"frames/{index}.png")
            write_frame(image)

    def detect(image):
        left = 15 * read_frame_index(image)
        return [{"label": "dent", "score": 0.01, "box": [left, 0, left + 20, 20]}]

    model.detect = detect
    assert "2 tracked objects (dent: 2)" in predict("clip.mp4", "frames", "--track").out
    assert read_rows(tmp_path / "out/totals.csv")[1:] == [["clip.mp4", "dent", "1"], ["frames", "dent", "1"]]
    records = read(tmp_path / "out/predictions.json")
    assert [record["detections"][0]["track_id"] for record in records] == [None, 1, 1, 1] * 2
    assert [row[-1] for row in read_rows(tmp_path / "out/predictions.csv")] == ["track_id", *["", "1", "1", "1"] * 2]

    predict("clip.mp4", "frames", "--max-frames", 5)
    assert read_image_names(tmp_path / "out") == [*["clip.mp4"] * 4, "frames/10.png"]
    assert not (tmp_path / "out/totals.csv").exists()


def test_the_model_does_not_wait_for_a_drawing(predict, model, monkeypatch):
    is_second_image_predicted = threading.Event()
    model.on_image = lambda image_count: image_count == 2 and is_second_image_predicted.set()

    def draw_record(image, record, classes):
        assert is_second_image_predicted.wait(30)
        return image

    monkeypatch.setattr(drawing_writer, "draw_record", draw_record)
    predict("monday")


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_live_run_survives_a_loss_and_ends_with_valid_files(
    predict, model, camera, caplog, tmp_path, read, signal_number
):
    def on_image(image_count):
        if image_count == 2:  # slower than the source
            sent_count = camera.sent_count
            wait_until(lambda: camera.sent_count > sent_count + 3)
            camera.is_online = False
            wait_until(lambda: "Lost" in caplog.text)
            camera.is_online = True
        if image_count == 6:
            assert len(read_image_names(tmp_path / "out")) == 5
            os.kill(os.getpid(), signal_number)

    model.on_image = on_image
    start_time = datetime.now(UTC)
    outcome = predict(camera.url, "--labels", "coco")
    records = read(tmp_path / "out/predictions.json")
    assert read_image_names(tmp_path / "out") == [camera.name] * 5
    dropped_count = int(re.search(r"(\d+) frames dropped, 1 reconnections", outcome.out)[1])
    assert dropped_count >= records[-1]["frame"] - 4 >= 3
    times = [(datetime.fromisoformat(record["time"]) - start_time).total_seconds() for record in records]
    with av.open(tmp_path / "out/http.detections.mp4") as container:
        frame_times = [frame.time for frame in container.decode(video=0)]
    assert times[0] > 0
    assert frame_times == pytest.approx([time - times[0] for time in times], abs=0.005)
    assert len(read(tmp_path / "out/labels/annotations.json")["images"]) == 5
    paths = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    camera.assert_no_credentials(f"{outcome} {caplog.text} {[(path, path.read_bytes()) for path in paths]}")


def test_a_live_run_is_never_replaced(predict, camera, tmp_path, monkeypatch):
    monkeypatch.setattr(drawing_writer, "_SEGMENT_SECONDS", 0)
    runs = []
    for inputs in (["monday"], [camera.url, "--max-frames", 3], [camera.url, "--max-frames", 2], ["tuesday"]):
        predict(*inputs)
        runs.append({name: data for name, data in read_files(tmp_path / "out").items() if "earlier_runs" not in name})
    assert [read_files(path) for path in sorted((tmp_path / "out/earlier_runs").iterdir())] == runs[:-1]
    assert {name for name in runs[2] if name.endswith(".mp4")} == {"http.detections.mp4", "http-2.detections.mp4"}


def test_a_live_source_that_fails_changes_nothing_or_keeps_its_frames(fsdet, predict, model, camera, tmp_path):
    predict("monday")
    expected_files = read_files(tmp_path / "out")
    outcomes = [
        predict(camera.url.replace(PASSWORD, f"{PASSWORD}x"), status=1),
        predict(camera.url, "monday", status=1),
        fsdet("predict", camera.url, "model.safetensors", status=1),
    ]
    assert read_files(tmp_path / "out") == expected_files
    model.on_image = lambda image_count: setattr(camera, "is_online", False)
    outcomes.append(predict(camera.url, "--reconnect-timeout", 0, status=1))
    assert len(list(Video(tmp_path / "out/http.detections.mp4"))) == len(read_image_names(tmp_path / "out")) > 0
    for outcome, expected in zip(outcomes, ["401", "only input", "model file", "did not reconnect"], strict=True):
        assert expected in outcome.err
        camera.assert_no_credentials(str(outcome))
