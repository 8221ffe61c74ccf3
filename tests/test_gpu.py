"""Every subcommand on a GPU, with generated data, random weights and no network: `pytest -m gpu`."""

import csv
import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from PIL import Image

import fsdet_ext
from fsdet_ext.data.portals import write_portals

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device and -m gpu"),
]
RANDOM_BACKBONE = "--cfg-options", "model.backbone.weights=None"
STREAM_OPTIONS = (
    *("--cfg-options", "reviewers.general.weights=None", "two_stage.update_after=3", "heads.update_after=3"),
    *(f"guards.trusted.{key}=100" for key in ("tolerance", "class_tolerance", "f1_tolerance")),
    "heads.train_cfg.max_iters=4",
)
DETECTOR_CONFIGS = ["tiny_config", "frozen_config"]


@pytest.fixture(scope="module")
def portals(tmp_path_factory):
    root = tmp_path_factory.mktemp("portals")
    write_portals(root, 0, train=12, val=12, length=60)
    return root


@pytest.fixture(scope="module")
def colors(tmp_path_factory):
    root = tmp_path_factory.mktemp("colors")
    rng = np.random.default_rng(0)
    for label, split in enumerate(["base"] * 20 + ["val"] * 5 + ["novel"] * 5):
        directory = root / split / f"c{label}"
        directory.mkdir(parents=True)
        for index, pixels in enumerate(rng.integers(20, 235, 3) + rng.integers(-20, 20, (40, 24, 24, 3))):
            Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    return root


@pytest.fixture(scope="module")
def fitted_detector(tmp_path_factory, portals):
    path = tmp_path_factory.mktemp("fitted") / "m.safetensors"
    options = "model.backbone.weights=None", "train_cfg.max_iters=100"
    fsdet_ext.fit(portals / "pictures", cfg_options=options).save(path, config=True)
    return path


@pytest.fixture(scope="module")
def image_paths(portals):
    return sorted((portals / "pictures/val").glob("*.jpg"))


@contextmanager
def record_cuda_syncs():
    """Yield a list that is filled, on exit, with the call site of each synchronizing CUDA operation."""
    sites = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield sites
        finally:
            torch.cuda.set_sync_debug_mode("default")
    sites += [f"{item.filename}:{item.lineno}" for item in caught if "synchronizing CUDA" in str(item.message)]


def assert_mixed_precision(metrics):
    assert metrics["environment"]["precision"] != "fp32"
    assert metrics["environment"]["device"] == torch.cuda.get_device_name()


def assert_same_top_scores(actual, expected, tolerance):
    """Compare only each image's top score: detections with nearly equal scores can swap."""
    top_scores = ([detections[0]["score"] for detections in results] for results in (actual, expected))
    np.testing.assert_allclose(*top_scores, atol=tolerance)


def read_update_outcomes(directory):
    with (directory / "updates.csv").open() as file:
        return [row["outcome"] for row in csv.DictReader(file)]


@pytest.mark.parametrize("precision", ["auto", "fp16"])
@pytest.mark.parametrize("config", DETECTOR_CONFIGS)
def test_a_few_shot_detector_trains_resumes_and_streams(request, fsdet, scenes, tmp_path, read, config, precision):
    train = "train", request.getfixturevalue(config), "--work-dir", tmp_path, "--cfg-options", f"precision={precision}"
    fsdet(*train)
    assert_mixed_precision(read(tmp_path / "metrics.json"))
    assert "Resumed from" in fsdet(*train, "--resume", "--no-test").out
    flags = "-o", tmp_path / "stream", "--trusted", scenes, "--batch-size", 4
    fsdet("stream", tmp_path / "model.safetensors", scenes, *flags, *STREAM_OPTIONS)
    assert len(read(tmp_path / "stream/predictions.json")) == 17


@pytest.mark.parametrize("config", DETECTOR_CONFIGS)
def test_batched_training_validates_and_synchronizes_once_per_update(request, fsdet, tmp_path, config):
    options = "precision=auto", "train_cfg.max_iters=4", "train_cfg.effective_batch=4", f"cache_dir={tmp_path}/cache"
    validation = "val_cfg.type=ValLoop", "train_cfg.val_interval=2", "default_hooks.checkpoint.rule=greater"
    validation += ("default_hooks.checkpoint.save_best=fsdet/novel_AP50", "base_stage.train_cfg.max_iters=2")
    flags = "--work-dir", tmp_path / "run", "--batch-size", 2, "--no-test"
    with record_cuda_syncs() as sites:
        fsdet("train", request.getfixturevalue(config), *flags, "--cfg-options", *options, *validation)
    assert (tmp_path / "run/best_checkpoint.pth").is_file()
    update_sites = [site for site in sites if "engine/optimizers" in site or "engine/loop" in site]
    assert len(update_sites) == 2 + 4, update_sites


def test_device_cpu_allocates_no_model_on_the_gpu(fsdet, tiny_config, scenes, tmp_path, read):
    torch.cuda.reset_peak_memory_stats()
    allocated = torch.cuda.memory_allocated()
    fsdet("train", tiny_config, "--work-dir", tmp_path, "--device", "cpu")
    assert "CPU" in read(tmp_path / "metrics.json")["environment"]["device"]
    fsdet("predict", tmp_path / "model.safetensors", scenes, "-o", tmp_path / "predictions", "--device", "cpu")
    assert torch.cuda.max_memory_allocated() - allocated < 2**16  # mmengine's memory logging allocates one scalar


def test_an_indexed_device_is_used_and_a_missing_one_is_rejected(fsdet, tiny_config, tmp_path):
    count = torch.cuda.device_count()
    fsdet("train", tiny_config, "--work-dir", tmp_path, "--device", f"cuda:{count - 1}")
    assert "not available" in fsdet("train", tiny_config, "--device", f"cuda:{count}", status=1).err


def test_a_sweep_runs_every_experiment(fsdet, frozen_config, tmp_path):
    fsdet("sweep", frozen_config, "--shots", 1, 2, "-o", tmp_path, "--cfg-options", "precision=auto")
    assert len(list(tmp_path.rglob("metrics.json"))) == 2


def test_mcnn_trains_and_streams(fsdet, portals, tmp_path, read):
    options = "--cfg-options", "model.backbone.init_cfg.weights=None", "train_cfg.max_iters=400"
    fsdet("train", "continual/mcnn_lls.py", "--data-root", portals / "pictures", "--work-dir", tmp_path, *options)
    metrics = read(tmp_path / "metrics.json")
    assert_mixed_precision(metrics)
    assert metrics["overall"]["AP50"] > 30
    fsdet("stream", tmp_path / "model.safetensors", portals / "video.mp4", "-o", tmp_path / "stream", *STREAM_OPTIONS)
    assert "taken" in read_update_outcomes(tmp_path / "stream")


def test_a_fitted_detector_evaluates_adds_tiles_and_streams(fsdet, fitted_detector, portals, scenes, tmp_path, read):
    data = portals / "pictures"
    fsdet("eval", fitted_detector, data, "-o", tmp_path, "--batch-size", 8)
    metrics = read(tmp_path / "metrics.json")
    assert_mixed_precision(metrics)
    assert metrics["overall"]["AP50"] > 30
    extended = tmp_path / "extended.safetensors"
    fsdet("add", fitted_detector, scenes, "-o", extended, "--cfg-options", "train_cfg.max_iters=4")
    fsdet("predict", extended, data / "val", "-o", tmp_path / "predictions", "--tile", 128)
    flags = "-o", tmp_path / "stream", "--reviewer", "ellipse", "--trusted", data
    fsdet("stream", fitted_detector, portals / "video.mp4", *flags, *STREAM_OPTIONS)
    assert "taken" in read_update_outcomes(tmp_path / "stream")


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 0.01), ("auto", 0.1), ("fp16", 0.1)])
def test_batched_gpu_predictions_equal_single_cpu_predictions(fitted_detector, image_paths, precision, tolerance):
    expected = fsdet_ext.load(fitted_detector, "cpu", batch_size=1, precision="fp32").predict(image_paths, 0)
    actual = fsdet_ext.load(fitted_detector, "cuda", batch_size=8, precision=precision).predict(image_paths, 0)
    assert_same_top_scores(actual, expected, tolerance)


def test_a_two_stage_detectors_batched_predictions_equal_the_cpus(trained, scenes):
    paths = sorted(scenes.rglob("test*.jpg"))
    expected = fsdet_ext.load(trained / "model.safetensors", "cpu", batch_size=1, precision="fp32").predict(paths, 0)
    actual = fsdet_ext.load(trained / "model.safetensors", "cuda", batch_size=4, precision="fp32").predict(paths, 0)
    assert_same_top_scores(actual, expected, 0.05)  # convolutions on CUDA use TF32


def test_the_sync_count_of_a_prediction_does_not_grow_with_the_batch(fitted_detector, image_paths):
    model = fsdet_ext.load(fitted_detector, batch_size=12)
    model.predict(image_paths, 0)  # fills the caches
    with record_cuda_syncs() as small_batch_sites:
        model.predict(image_paths[:2], 0)
    with record_cuda_syncs() as large_batch_sites:
        model.predict(image_paths, 0)
    assert len(large_batch_sites) <= len(small_batch_sites), large_batch_sites


def test_mmdets_inference_api_runs_a_fitted_detector(fitted_detector, image_paths):
    detector = init_detector(str(fitted_detector.with_suffix(".config.py")), str(fitted_detector), device="cuda:0")
    scores = inference_detector(detector, str(image_paths[0])).pred_instances.scores
    expected = fsdet_ext.load(fitted_detector, precision="fp32").predict(image_paths[0], 0)[0]["score"]
    assert float(scores.max()) == pytest.approx(expected, abs=0.01)


def test_a_fitted_classifier_adds_and_evaluates(fsdet, colors, tmp_path, read):
    model = tmp_path / "m.safetensors"
    extended = tmp_path / "extended.safetensors"
    fsdet("fit", colors / "novel", "-o", model, "--batch-size", 16, *RANDOM_BACKBONE)
    fsdet("add", model, colors / "val", "-o", extended)
    fsdet("eval", extended, colors / "val", "-o", tmp_path)
    metrics = read(tmp_path / "metrics.json")
    assert_mixed_precision(metrics)
    assert metrics["overall"]["accuracy"] > 90


@pytest.mark.parametrize("name", ["afp_acl2n", "centre_tuning", "clfs", "protonet"])
def test_an_episodic_classifier_trains(fsdet, colors, tmp_path, read, name):
    config = f"fewshot_cls/small/{name}.py"
    options = ["train_cfg.max_iters=4", *(["base_stage.train_cfg.max_iters=4"] if name == "centre_tuning" else [])]
    fsdet("train", config, "--data-root", colors, "--episodes", 20, "--work-dir", tmp_path, "--cfg-options", *options)
    metrics = read(tmp_path / "metrics.json")
    assert_mixed_precision(metrics)
    assert metrics["overall"]["accuracy"] > 20
