import csv
import json
import shutil
import signal
import tarfile
import threading
from concurrent.futures import Executor, Future
from dataclasses import replace

import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.logging import MessageHub
from mmengine.registry import init_default_scope

import fsdet_ext
from fsdet_ext.continual.directory import StreamDirectory
from fsdet_ext.continual.live import LiveInput
from fsdet_ext.continual.trainers.two_stage import TwoStageTrainer
from fsdet_ext.datasets.media.video import Video
from fsdet_ext.engine.model_file import read_model_file, write_model_file
from tests.plugins.devices import simulate_cuda

QUICK = (
    *(
        "two_stage.update_after=4",
        "two_stage.train_cfg.max_iters=3",
        "heads.update_after=5",
        "heads.max_example_copies=4",
    ),
    *("heads.train_cfg.max_iters=2", "most_versions=2", "precision=fp32"),
)
LENIENT = "guards.trusted.tolerance=100", "guards.trusted.f1_tolerance=100"


@pytest.fixture
def stream(fsdet, mcnn, portals, tmp_path, monkeypatch):
    monkeypatch.setattr("fsdet_ext.continual.replay._SUPPORT_TRUST_RANGE", (0, 1e-6))  # the tiny models score low

    def run(*flags, model=mcnn, source=portals / "video.mp4", out=tmp_path / "out", options=LENIENT, status=0):
        flags = "-o", out, "--reviewer", "none", *flags, "--cfg-options", *QUICK, *options
        return fsdet("stream", model, source, *flags, status=status)

    return run


@pytest.fixture
def frames(portals, tmp_path):
    """Four unrelated images, the fewest that support a class, which are quicker to stream than the video."""
    directory = tmp_path / "frames"
    directory.mkdir()
    for path in sorted((portals / "frames").glob("*.jpg"))[::9]:
        shutil.copy(path, directory)
    return directory


def read_log(directory):
    with (directory / "updates.csv").open() as file:
        return list(csv.DictReader(file))


def have_equal_weights(first_path, second_path):
    first, second = (read_model_file(path).state for path in (first_path, second_path))
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def test_a_live_stream_writes_as_it_runs_and_resumes(stream, camera, frames, tmp_path, read, monkeypatch):
    out = tmp_path / "out"
    write_record = LiveInput.write_record
    record_counts = []

    def write_and_interrupt(self, record, image):
        write_record(self, record, image)
        record_counts.append(len(read(out / "predictions.json")))
        if record_counts[-1] == 3:
            signal.raise_signal(signal.SIGTERM)
        camera.is_online = record_counts[-1] < 6

    monkeypatch.setattr(LiveInput, "write_record", write_and_interrupt)
    outcomes = [
        stream(source=camera.url),
        stream("--max-frames", 2, source=camera.url),
        stream("--reconnect-timeout", 0, source=camera.url, status=1),
    ]
    assert "frames dropped" in outcomes[0].out
    assert "did not reconnect" in outcomes[2].err
    assert record_counts == list(range(1, len(record_counts) + 1))
    stream("--max-frames", 1, "--no-pictures", source=frames)
    *live_records, file_record = read(out / "predictions.json")
    assert [(record["image"], "time" in record) for record in live_records] == [(camera.name, True)] * record_counts[-1]
    assert "time" not in file_record
    frame_counts = [len(list(Video(out / f"{name}.detections.mp4"))) for name in ("http", "http-2", "http-3")]
    assert frame_counts == [3, 2, len(live_records) - 5]
    camera.assert_no_credentials(f"{outcomes} {[path.read_bytes() for path in out.rglob('*.*') if path.is_file()]}")


def test_a_stream_trains_repeats_and_rolls_back(stream, mcnn, portals, tmp_path, read, fsdet):
    hub_count = len(MessageHub._instance_dict)
    out = tmp_path / "out"
    model = out / "model.safetensors"
    assert "Frame error" in stream("--foreground", "--labels", portals / "frames").out
    assert len(MessageHub._instance_dict) == hub_count
    assert [record["frame"] for record in read(out / "predictions.json")] == list(range(36))
    assert len(list(Video(out / "video.detections.mp4"))) == read(out / "metrics.json")["labelled_frames"] == 36
    update_count = len(read_log(out))
    assert (out / "accuracy.png").is_file() and update_count > 2
    assert {path.stem for path in (out / "versions").iterdir()} == {"0", str(update_count - 1), str(update_count)}
    assert read_model_file(model).examples == read_model_file(mcnn).examples != []
    stream("--foreground", "--no-pictures", out=tmp_path / "again")
    assert have_equal_weights(model, tmp_path / "again/model.safetensors") and not have_equal_weights(model, mcnn)
    fsdet("rollback", out)
    assert have_equal_weights(model, out / f"versions/{update_count - 1}.safetensors")
    assert "Choose from: 0" in fsdet("rollback", out, 1, status=1).err
    fsdet("rollback", out, 0)
    assert "Resuming after 36 frames" in stream().out
    assert have_equal_weights(model, mcnn) and read_log(out)[-1]["outcome"] == "rolled back"


def assert_same_detections(actual, expected):
    assert [item["label"] for item in actual] == [item["label"] for item in expected] != []
    assert [item["score"] for item in actual] == pytest.approx([item["score"] for item in expected], abs=2e-4)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_each_frame_is_detected_by_the_version_in_use_at_any_batch_size(stream, portals, tmp_path, batch_size):
    """A change of version falls inside a batch of 8, whose remaining frames must be detected again."""
    source = tmp_path / "inputs"
    source.mkdir()
    for path in sorted((portals / "frames").glob("*.jpg"))[::6]:
        shutil.copy(path, source)
    options = *LENIENT, "spacing=1", "two_stage.update_after=2", "two_stage.optim_wrapper.optimizer.lr=0.01"
    stream(
        "--foreground", "--no-pictures", "--batch-size", batch_size, "--device", "cpu", source=source, options=options
    )
    directory = StreamDirectory(tmp_path / "out")
    records = list(directory.read_records())
    assert [record["version"] for record in records] == [0, 0, 0, 0, 1, 1]
    models = [fsdet_ext.load(directory.get_version_path(version), precision="fp32") for version in (0, 1)]
    for record in records:
        assert_same_detections(record["detections"], models[record["version"]].predict(record["image"]))
    with pytest.raises(AssertionError):
        assert_same_detections(records[-1]["detections"], models[0].predict(records[-1]["image"]))


def test_mmdet_runs_the_published_model_with_its_config(stream, frames, tmp_path):
    stream("--no-pictures", source=frames)
    model_path = tmp_path / "out/model.safetensors"
    image_path = next(frames.iterdir())
    detector = init_detector(tmp_path / "out/model.config.py", str(model_path), device="cpu")
    scores = inference_detector(detector, str(image_path)).pred_instances.scores.tolist()
    expected = [item["score"] for item in fsdet_ext.load(model_path, precision="fp32").predict(image_path, 0)]
    assert scores == pytest.approx(expected, abs=1e-3)


class InlineExecutor(Executor):
    def submit(self, function, *args):
        future = Future()
        future.set_result(function(*args))
        return future


def test_an_update_mixes_no_host_and_device_tensors(stream, frames, tmp_path, monkeypatch):
    monkeypatch.setattr("fsdet_ext.continual.loop.ThreadPoolExecutor", lambda *_, **__: InlineExecutor())
    with simulate_cuda():  # which acts only on the calling thread
        stream("--foreground", "--no-pictures", source=frames)
    assert [row["outcome"] for row in read_log(tmp_path / "out")] == ["taken"]


def test_a_one_stage_detector_is_updated(stream, mcnn, frames, tmp_path):
    stored = read_model_file(mcnn)
    anchors = dict(type="AnchorGenerator", scales=[3], ratios=[1.0], strides=[16])
    settings = dict(
        type="RetinaNet",
        data_preprocessor=stored.info["model"]["data_preprocessor"],
        backbone=stored.info["model"]["backbone"],
        neck=None,
        bbox_head=dict(type="RetinaHead", num_classes=1, in_channels=32, feat_channels=8, anchor_generator=anchors),
        test_cfg=dict(score_thr=0.01, nms=dict(type="nms", iou_threshold=0.5), max_per_img=4, min_bbox_size=0),
    )
    settings["bbox_head"]["loss_cls"] = dict(type="FocalLoss")
    init_default_scope("mmdet")
    state = MODELS.build(ConfigDict(settings)).state_dict()
    model = tmp_path / "retinanet.safetensors"
    write_model_file(model, replace(stored, state=state, info=stored.info | {"model": settings}))
    stream("--no-pictures", model=model, source=frames)
    updated = read_model_file(tmp_path / "out/model.safetensors").state
    assert not torch.equal(updated["bbox_head.retina_cls.weight"], state["bbox_head.retina_cls.weight"])


def test_a_diverging_update_does_not_stop_the_stream(stream, mcnn, frames, tmp_path, read):
    stream("--foreground", source=frames, options=["two_stage.optim_wrapper.optimizer.lr=1e30"])
    assert {row["outcome"] for row in read_log(tmp_path / "out")} == {"failed"}
    assert have_equal_weights(tmp_path / "out/model.safetensors", mcnn)
    assert len(read(tmp_path / "out/predictions.json")) == 4


def test_detection_continues_during_an_update(stream, tmp_path, monkeypatch):
    train = TwoStageTrainer.train
    append_record = StreamDirectory.append_record
    last_frame_done = threading.Event()

    def append_and_signal(directory, record):
        append_record(directory, record)
        if record["frame"] == 35:
            last_frame_done.set()

    monkeypatch.setattr(TwoStageTrainer, "train", lambda *args: last_frame_done.wait(60) and train(*args))
    monkeypatch.setattr(StreamDirectory, "append_record", append_and_signal)
    stream()
    first, pending = read_log(tmp_path / "out")
    assert int(first["frame"]) < 30 and pending["frame"] == "36" and pending["outcome"] == "taken"


def test_an_interrupted_stream_resumes_and_applies_corrections(stream, tmp_path, monkeypatch, read):
    append_record = StreamDirectory.append_record
    out = tmp_path / "out"

    def append_and_interrupt(directory, record):
        append_record(directory, record)
        if record["frame"] == 30:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(StreamDirectory, "append_record", append_and_interrupt)
        stream("--foreground", status=130)
    finished = read_log(out)
    assert finished and "Resuming" in stream("--foreground").out and read_log(out)[: len(finished)] == finished
    assert [record["frame"] for record in read(out / "predictions.json")] == list(range(36))
    finished = read_log(out)
    stream(model=out / "model.safetensors")
    assert read_log(out) == finished
    shutil.move(next(out.glob("review/accepted/portal/*.jpg")), out / "review/background")
    stream()
    assert len(read_log(out)) == len(finished) + 1


def test_a_version_1_stream_resumes_although_its_tensors_were_renamed(stream, repo, tmp_path, read):
    """The released stream directory, reset to version 0, with the released frozen detector as its first model."""
    with tarfile.open(repo / "tests/fixtures/version_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    model = tmp_path / "frozen/model.safetensors"
    out = tmp_path / "stream"
    for path in (out / "model.safetensors", *out.glob("versions/*")):
        shutil.copy(model, path)
    state = read(out / "state/state.json") | {"version": 0, "versions": [0], "updates": [], "lessons": []}
    (out / "state/state.json").write_text(json.dumps(state))
    for _ in range(2):  # before and after the directory's migration
        output = stream("--no-pictures", model=model, source=tmp_path / "shapes/val/0.jpg", out=out).out
        assert "Resuming after" in output


def test_a_directory_is_read_in_natural_order_and_a_bad_file_is_named(stream, portals, tmp_path, read):
    for number, path in zip((10, 2, 1), (portals / "pictures/val").glob("*.jpg"), strict=False):
        shutil.copy(path, tmp_path / f"{number}.jpg")
    (tmp_path / "3.jpg").write_text("no image")
    for _ in range(2):  # the second run must skip the first run's crops and video inside the input directory
        assert "3.jpg" in stream(source=tmp_path, status=1).out
        names = [record["image"][-6:] for record in read(tmp_path / "out/predictions.json")]
        assert names == ["/1.jpg", "/2.jpg", "10.jpg"]


def test_no_file_of_the_user_is_overwritten(stream, mcnn, trained, frames, tmp_path):
    out = tmp_path / "out"
    shutil.copy(mcnn, tmp_path)
    assert "would overwrite" in stream(out=tmp_path, source=frames, status=1).err
    stream("--no-pictures", source=frames)
    assert "another model" in stream(model=trained / "model.safetensors", source=frames, status=1).err
    with StreamDirectory(out).open():
        assert "Another fsdet command" in stream(source=frames, status=1).err
    shutil.copy(trained / "model.safetensors", out)
    assert "has changed since" in stream(source=frames, status=1).err
    assert (out / "model.safetensors").read_bytes() == (trained / "model.safetensors").read_bytes()


def test_a_model_without_its_examples_file_names_it_and_accepts_trusted_images(stream, mcnn, portals, frames, tmp_path):
    alone = shutil.copy(mcnn, tmp_path / "alone.safetensors")
    message = stream(model=alone, source=frames, status=1).err
    assert "alone.examples.safetensors" in message and "--trusted" in message
    assert not (tmp_path / "out").exists()
    stream("--trusted", portals / "pictures", model=alone, source=frames)
    assert read_log(tmp_path / "out")


def test_updates_never_train_on_the_held_out_images(stream, mcnn, portals, tmp_path, monkeypatch):
    trained_images = set()
    draw_samples = TwoStageTrainer._draw_samples

    def record_samples(trainer, new, old):
        samples = draw_samples(trainer, new, old)
        trained_images.update(sample.source for sample in samples)
        return samples

    monkeypatch.setattr(TwoStageTrainer, "_draw_samples", record_samples)
    monkeypatch.setattr("fsdet_ext.continual.tracking.Tracker.track_detections", lambda *_: None)
    stream("--foreground", source=portals / "pictures/train", options=[*LENIENT, "two_stage.train_cfg.max_iters=12"])
    examples = [example.annotation for example in read_model_file(mcnn).examples]
    held_out = {example["source"] for example in examples if example.get("held_out")}
    assert len(held_out) == 1 and {example["source"] for example in examples} - trained_images == held_out
    assert len(list((tmp_path / "out/state/frames").iterdir())) == 5  # of the 6 inputs, one is the held-out image


def test_without_held_out_images_the_model_does_not_change(stream, trained, scenes, tmp_path):
    """The few-shot detector has trained on every image that it stores. With --trusted, its calibration stays."""
    model = trained / "model.safetensors"
    streamed = tmp_path / "out/model.safetensors"
    source = tmp_path / "inputs"
    source.mkdir()
    for path in sorted(scenes.rglob("train*.jpg"))[:5]:
        shutil.copy(path, source)
    assert "is not updated" in stream(model=model, source=source).out
    assert have_equal_weights(streamed, model) and read_log(tmp_path / "out") == []
    stream("--trusted", scenes, model=model, source=source)
    old, new = (read_model_file(path).state for path in (model, streamed))
    changed = {key.partition(".")[0] for key in old if not torch.equal(old[key], new[key])}
    assert changed == {"backbone", "rpn_head", "roi_head"}


def test_trusted_images_that_the_model_trained_on_are_not_validated_on(stream, mcnn, portals, frames, tmp_path):
    model = tmp_path / "m.safetensors"
    fsdet_ext.load(mcnn).save(model, examples=False)
    trusted = tmp_path / "trusted"
    trusted.mkdir()
    sources = read_model_file(mcnn).info["run"]["sources"]
    for path in (portals / "pictures/train").glob("*.jpg"):
        if fsdet_ext.files.hash_file(path) in sources:
            shutil.copy(path, trusted)
            shutil.copy(path.with_suffix(".xml"), trusted)
    assert "has not trained on" in stream("--trusted", trusted, model=model, source=frames, status=1).err


def test_the_frozen_detector_updates_only_its_semantic_prototypes(stream, fsdet, frozen_config, scenes, tmp_path):
    fsdet("train", frozen_config, "--work-dir", tmp_path / "run", "--no-test")
    model = tmp_path / "run/model.safetensors"
    stream("--foreground", "--trusted", scenes, model=model, source=scenes / "VOC2007/JPEGImages")
    old, new = (read_model_file(path).state for path in (model, tmp_path / "out/model.safetensors"))
    assert [key for key in old if not torch.equal(old[key], new[key])] == ["heads.0.prototypes.means"]
    changed_columns = (old["heads.0.prototypes.means"] != new["heads.0.prototypes.means"]).any(0)
    assert changed_columns.nonzero().max() < old["heads.0.projections.semantic.axes"].shape[1]


def test_a_served_directory_rolls_back_with_its_examples_and_is_not_streamed(stream, mcnn, tmp_path, fsdet):
    first = read_model_file(mcnn)
    directory = StreamDirectory(tmp_path / "out")
    with directory.open() as state:
        directory.initialize(first, state)
        for version in range(3):
            write_model_file(directory.get_version_path(version), replace(first, examples=first.examples[version:]))
        state.version, state.versions, state.updates = 2, [0, 2], [{"frame": 0}, {"frame": 0}]
        directory.save_state(state)
        directory.publish(state)
    assert read_model_file(directory.model_path).examples == first.examples[2:] != []
    assert not list(directory.path.glob("versions/1.*"))
    fsdet("rollback", directory.path)
    assert read_model_file(directory.model_path).examples == first.examples
    (directory.path / "corrections").mkdir()
    assert "the output directory of `fsdet serve`" in stream(status=1).err
