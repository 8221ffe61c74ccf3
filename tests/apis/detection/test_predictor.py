import io
import random
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from PIL import Image

import fsdet_ext
from fsdet_ext.apis import torch_predictor
from fsdet_ext.engine.model_file import read_model_file, write_model_file
from fsdet_ext.structures import tiling
from tests.plugins.devices import count_host_syncs, simulate_cuda


@pytest.fixture(scope="module")
def model(trained):
    return fsdet_ext.load(trained / "model.safetensors")


@pytest.fixture
def path(scenes):
    return scenes / "VOC2007/JPEGImages/test0000.jpg"


def test_paths_images_and_arrays_agree(model, path):
    image = Image.open(path)
    expected = model.predict(path)
    assert expected and {detection["label"] for detection in expected} <= set(model.classes)
    assert model.predict([str(path), image, np.asarray(image)]) == [expected] * 3
    scores = [detection["score"] for detection in expected]
    assert scores == sorted(scores, reverse=True)
    assert model.predict(path, score_threshold=1) == []


def test_boxes_are_in_the_upright_images_pixels(model, path, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.open(path).transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.png", exif=exif)
    assert model.predict(tmp_path / "rotated.png") == model.predict(path)
    large = np.array([detection["box"] for detection in model.predict(Image.open(path).resize((1200, 900)))])
    assert large.max() > 600 and (large <= [1200, 900] * 2).all() and (large >= 0).all()


@pytest.mark.parametrize("size", [(1, 1), (3000, 30), (30, 3000)])
def test_boxes_stay_inside_extreme_image_sizes(model, size):
    for detection in model.predict(Image.new("RGB", size)):
        assert detection["box"][2] <= size[0] and detection["box"][3] <= size[1]


def test_encoded_data_and_tensors_give_the_files_result(model, path):
    pixels = np.array(Image.open(path))
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    expected = model.predict(path)
    assert model.predict(path.read_bytes()) == model.predict(io.BytesIO(path.read_bytes())) == expected
    assert model.predict(tensor) == model.predict(pixels / 255) == expected
    assert model.predict(tensor[None] / 255) == [expected]


@pytest.mark.parametrize(
    "images",
    [None, 0.5, {"a": 1}, b"text", io.StringIO("text"), ["a.mp4"], np.zeros((8, 8, 5)), torch.full((3, 8, 8), -2.0)],
)
def test_an_invalid_input_names_the_parameter(model, images):
    with pytest.raises(fsdet_ext.FsdetError, match="`images`"):
        model.predict(images)


@pytest.mark.parametrize("score_threshold", [50, -0.1, float("nan"), "0.5"])
def test_an_invalid_threshold_names_the_parameter(model, path, score_threshold):
    with pytest.raises(fsdet_ext.FsdetError, match="score_threshold must be a number from 0 to 1"):
        model.predict(path, score_threshold)


def test_pages_are_predicted_by_predict_frames(model, path, tmp_path):
    pages = [Image.open(path).convert("RGB"), Image.new("RGB", (40, 30))]
    pages[0].save(tmp_path / "stack.tiff", save_all=True, append_images=pages[1:])
    assert dict(model.predict_frames(tmp_path / "stack.tiff")) == dict(enumerate(model.predict(pages)))
    with pytest.raises(fsdet_ext.FsdetError, match=r"2 pages.*predict_frames"):
        model.predict(tmp_path / "stack.tiff")


@pytest.mark.parametrize("tile", [0, 640, 5000])
@pytest.mark.parametrize("size", [(30_000, 200), (200, 30_000)])
def test_a_strip_is_tiled_at_any_tile_size(size, tile):
    windows = tiling.plan_windows(size, tile)
    assert np.subtract(windows[0].box[2:], windows[0].box[:2]).max() <= 2048
    assert windows[-1].box == (0, 0, *size)
    assert len(tiling.plan_windows((20_000, 200), 0)) == 1


def test_a_strip_is_predicted_along_its_whole_length(model, monkeypatch):
    def detect_white_pixels(batch):
        rows, columns = (batch["inputs"][0][0] > 128).nonzero().T.float()
        (sample,) = batch["data_samples"]
        boxes = torch.zeros(0, 4)
        if len(rows):
            boxes = torch.tensor([[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]])
        count = len(boxes)
        sample.pred_instances = InstanceData(
            bboxes=boxes / torch.tensor(sample.scale_factor * 2),
            scores=torch.ones(count),
            labels=torch.zeros(count, dtype=torch.long),
        )
        return [sample]

    monkeypatch.setattr(model.model, "test_step", detect_white_pixels)
    strip = Image.new("RGB", (30_000, 200))
    strip.paste("white", (29_000, 80, 29_040, 120))
    (detection,) = model.predict(strip)
    np.testing.assert_allclose(detection["box"], (29_000, 80, 29_040, 120), atol=4)


def test_an_extreme_strip_is_predicted(model):
    boxes = np.array([detection["box"] for detection in model.predict(Image.new("RGB", (3000, 2)))])
    assert len(boxes) and (boxes <= [3000, 2] * 2).all()


def test_results_do_not_depend_on_the_batch(model, trained, path, monkeypatch):
    image = Image.open(path).convert("RGB")
    images = [image, image.transpose(Image.Transpose.ROTATE_90), image.rotate(180), image.resize((200, 150))]
    batched = fsdet_ext.load(trained / "model.safetensors", batch_size=4)
    batched.tile = 110  # only the last image is tiled: six square tiles, and the whole image
    monkeypatch.setattr(model, "tile", 110)
    batch_sizes = []
    batched.model.backbone.register_forward_pre_hook(lambda module, inputs: batch_sizes.append(len(inputs[0])))
    for actual, expected in zip(batched.detect_images(images), model.detect_images(images), strict=True):
        torch.testing.assert_close(actual.to_dict(), expected.to_dict(), atol=1e-2, rtol=0)
    assert sorted(batch_sizes) == [1, 2, 3, 4]


def test_a_batch_is_copied_once_in_each_direction(trained, path):
    with simulate_cuda():
        model = fsdet_ext.load(trained / "model.safetensors", precision="fp32", batch_size=3)
        with count_host_syncs() as syncs:
            results = model.predict([path] * 6)
    assert len(results) == 6
    assert syncs.count_in("batched_inference") == 2, syncs


def test_a_generator_may_reuse_its_array(model, path):
    def generate_frames():
        frame = np.array(Image.open(path))
        yield frame
        frame[:] = 0
        yield frame

    assert model.predict(generate_frames()) == model.predict([path, np.zeros((90, 120), np.uint8)])


@pytest.mark.parametrize("batch_size", [0, 1.5, True])
def test_an_invalid_batch_size_names_the_parameter(trained, batch_size):
    with pytest.raises(fsdet_ext.FsdetError, match="batch_size must be a positive integer"):
        fsdet_ext.load(trained / "model.safetensors", batch_size=batch_size)


def test_load_and_predict_keep_the_random_state(trained, path):
    def get_state():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = get_state()
    fsdet_ext.load(trained / "model.safetensors").predict(path)
    assert get_state() == before


def test_export_takes_the_current_tile_size_and_the_options(model, monkeypatch, tmp_path, exporter):
    with pytest.raises(fsdet_ext.FsdetError, match=r"must be an \.onnx file"):
        model.export(tmp_path / "model.pt")
    calls = []
    monkeypatch.setattr(
        "fsdet_ext.deploy.exporting.export_model",
        lambda stored, source, output, **options: calls.append((stored.info["tile"], output, options)),
    )
    monkeypatch.setattr(model, "tile", 110)
    assert model.export("model.onnx", batch=True, check_on="images") == Path("model.onnx")
    ((tile, output, options),) = calls
    assert (tile, output, options["batch"], options["check_on"]) == (110, Path("model.onnx"), True, Path("images"))
    assert not model.stored.info.get("tile")


def test_threads_load_concurrently(trained, model, path, monkeypatch):
    monkeypatch.setattr(torch_predictor, "_DISCARDED_PARAMETER_COUNT", 5_000_000)  # the limit is then below four models
    scope = DefaultScope.get_current_instance()
    with ThreadPoolExecutor(4) as executor:
        models = list(executor.map(fsdet_ext.load, [trained / "model.safetensors"] * 4))
    assert [loaded.predict(path) for loaded in models] == [model.predict(path)] * 4
    assert getattr(DefaultScope.get_current_instance(), "instance_name", None) == getattr(scope, "instance_name", None)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda metadata: metadata["model"]["backbone"].update(type="fractions.Fraction"), "may not build"),
        (lambda metadata: metadata["model"]["test_cfg"]["rcnn"]["nms"].update(type="print(1)"), "may not build"),
        (lambda metadata: metadata["pipeline"].append({"type": ["LoadImage"]}), "may not build"),
        (lambda metadata: metadata["model"]["backbone"].update(pretrained="weights.pth"), "may not use"),
        (lambda metadata: metadata["pipeline"][0].update(file_client_args={"backend": "memcached"}), "may not use"),
        (lambda metadata: metadata["pipeline"][0].update(backend_args={"backend": "http"}), "may not use"),
        (lambda metadata: metadata["model"].update(backbone={"type": "PrototypeReviewer"}), "may not build"),
        (lambda metadata: metadata["model"]["calibration"].update(backbone="local-dir:elsewhere"), "not a timm model"),
        (lambda metadata: metadata["model"]["backbone"].update(depth=34), "do not fit"),
        (lambda metadata: metadata["classes"].pop(), "corrupt"),
        (lambda metadata: metadata.pop("model"), "corrupt"),
    ],
)
def test_a_model_file_builds_only_allow_listed_components(trained, tmp_path, change, message):
    stored = read_model_file(trained / "model.safetensors")
    change(stored.info)
    write_model_file(tmp_path / "changed.safetensors", stored)
    with pytest.raises(fsdet_ext.FsdetError, match=message):
        fsdet_ext.load(tmp_path / "changed.safetensors")


def test_predict_command(fsdet, trained, path, tmp_path, read, model):
    directory = tmp_path / "line 3"
    (directory / "划痕").mkdir(parents=True)
    for name in ("a.JPG", "划痕/a.jpg", "._a.jpg"):
        shutil.copy(path, directory / name)
    Image.open(path).save(directory / "a.png")
    (directory / "truncated.jpg").write_bytes(path.read_bytes()[:1500])
    for _ in range(2):  # into the input directory: the second run must not take the drawings for input
        outcome = fsdet("predict", trained / "model.safetensors", directory, "-o", directory, status=1)
        assert "truncated.jpg" in outcome.err and "1 of 4" in outcome.err
    expected = [
        {"image": str(directory / name), "detections": model.predict(path)} for name in ("a.JPG", "a.png", "划痕/a.jpg")
    ]
    assert read(directory / "predictions.json") == expected
    drawings = {drawing.relative_to(directory).as_posix() for drawing in directory.rglob("*.detections.jpg")}
    assert drawings == {"a.detections.jpg", "a-2.detections.jpg", "划痕/a.detections.jpg"}
    assert (directory / "a.JPG").read_bytes() == path.read_bytes()


def test_predict_options(fsdet, trained, path, tmp_path, read):
    fsdet("predict", trained / "model.safetensors", path, "-o", tmp_path, "--no-pictures", "--score-threshold", 1)
    assert sorted(file.name for file in tmp_path.glob("[!.]*")) == ["counts.csv", "predictions.csv", "predictions.json"]
    assert read(tmp_path / "predictions.json") == [{"image": str(path), "detections": []}]
    assert "does not exist" in fsdet("predict", trained / "model.safetensors", "nowhere", status=1).err
    assert "holds no images" in fsdet("predict", trained / "model.safetensors", tmp_path, status=1).err
    assert "is not a model file" in fsdet("predict", trained / "iter_4.pth", path, status=1).err


@pytest.mark.slow
def test_threads_load_in_a_new_process(repo, tmp_path):
    """The first loads also import mmdet and mmpretrain, whose circular imports deadlock between threads."""
    with tarfile.open(repo / "tests/fixtures/version_1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    paths = [tmp_path / name / "model.safetensors" for name in ("classifier", "fitted", "two_stage", "mcnn")]
    program = (
        "import concurrent.futures, random, sys, fsdet_ext; state = random.getstate(); "
        "models = list(concurrent.futures.ThreadPoolExecutor(4).map(fsdet_ext.load, sys.argv[1:])); "
        "print(len(models), random.getstate() == state)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, *paths], text=True) == "4 True\n"
