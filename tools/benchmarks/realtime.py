"""Exported detectors against YOLO26n in onnxruntime, and on a video through `fsdet predict`."""

import os
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
from PIL import Image, ImageOps

from fsdet_ext.compat.onnx_runtime import onnxruntime
from fsdet_ext.datasets.media.images import find_images, read_image
from fsdet_ext.datasets.media.video import write_video
from fsdet_ext.datasets.subsampling import subsample_evenly
from fsdet_ext.deploy.runtime.loading import load_onnx
from fsdet_ext.deploy.runtime.predictors import OnnxDetector
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.tiling import plan_windows

from . import yolo
from .common import Row, Setup, time_alternately

_IMAGE_COUNT = 20
_ROUND_COUNT = 3
_VIDEO_SIZE = 640, 480
_VIDEO_FPS = 30
_FRAMES_PER_IMAGE = 30
_PAN_PIXELS_PER_FRAME = 2


def compare_with_yolo(setup: Setup) -> Row:
    """The row's times are geometric means over the fp32 models. `details` has every model."""
    results = {str(path): _time_model(setup, path, directory) for path, directory in setup.exported_models}
    lines = [
        f"{path} ({result['precision']}, input {result['input_size']}): {1000 * result['ours_s']:.1f} ms, "
        f"{_format_ratios([result])}"
        for path, result in results.items()
    ]
    groups = {
        precision: [result for result in results.values() if result["precision"] == precision]
        for precision in sorted({result["precision"] for result in results.values()})
    }
    lines += [f"Geometric mean of {len(group)} in {name}: {_format_ratios(group)}" for name, group in groups.items()]
    if "fp32" not in groups:
        raise FsdetError("--exported must name at least one fp32 model, since the baseline runs in fp32.")
    return Row(
        ours_s=geometric_mean(result["ours_s"] for result in groups["fp32"]),
        baseline_s=geometric_mean(result["yolo_640_s"] for result in groups["fp32"]),
        baseline="YOLO26n's network at 640x640, with random weights",
        details={"threads": setup.thread_count, "models": results},
        notes=lines,
    )


def _format_ratios(results: Sequence[dict[str, Any]]) -> str:
    default, equal = (
        geometric_mean(result[key] / result["ours_s"] for result in results) for key in ("yolo_640_s", "yolo_equal_s")
    )
    return f"{default:.2f}x YOLO26n at 640, {equal:.2f}x at equal input size"


def _time_model(setup: Setup, path: Path, image_directory: Path) -> dict[str, Any]:
    """Time `predict` on decoded images. At equal size, the peer runs on every input that our network gets."""
    with patch.dict(os.environ, OMP_NUM_THREADS=str(setup.thread_count)):
        model = load_onnx(path, "cpu", batch_size=1)
    if not isinstance(model, OnnxDetector):
        raise FsdetError(f"--exported takes detectors, and {path} is a classifier.")
    images = list(map(model.read_image, _select_images(setup, image_directory)))
    shape_counts = _count_input_shapes(model, images)
    load_peer = partial(yolo.load_peer, setup.peer_directory or setup.temporary_directory, len(model.classes))
    peers = {shape: load_peer(shape, setup.thread_count) for shape in {yolo.DEFAULT_SHAPE, *shape_counts}}
    timings = time_alternately(
        {
            "ours_s": lambda: [model.predict(image) for image in images],
            "yolo_640_s": lambda: [peers[yolo.DEFAULT_SHAPE]() for _ in images],
            "yolo_equal_s": lambda: [peers[shape]() for shape in shape_counts.elements()],
        },
        setup.choose_count(cpu=_ROUND_COUNT, cuda=_ROUND_COUNT),
    )
    ((height, width), _), *_ = shape_counts.most_common()
    return {name: timing.seconds / len(images) for name, timing in timings.items()} | {
        "precision": model.precision,
        "input_size": f"{width}x{height}",
        "windows_per_image": shape_counts.total() / len(images),
    }


def _select_images(setup: Setup, directory: Path) -> list[Path]:
    paths = subsample_evenly(find_images(directory), setup.choose_count(cpu=_IMAGE_COUNT, cuda=_IMAGE_COUNT))
    if not paths:
        raise FsdetError(f"--exported: {directory} is not a directory with images.")
    return paths


def _count_input_shapes(model: OnnxDetector, images: Sequence[Image.Image]) -> Counter[tuple[int, int]]:
    """Return how often the graph's network gets each (height, width), over all windows of `images`."""
    graph = onnx.load(model.source)
    graph.graph.output.add(name="network_input")
    session = onnxruntime.InferenceSession(graph.SerializeToString(), providers=["CPUExecutionProvider"])
    size_counts = Counter(window.crop_size for image in images for window in plan_windows(image.size, model.tile))
    shape_counts: Counter[tuple[int, int]] = Counter()
    for (width, height), count in size_counts.items():
        pixels = np.zeros((height, width, 3), np.float32 if model.intensity else np.uint8)
        (inputs,) = session.run(["network_input"], {"image": pixels[None] if model.session.is_batched else pixels})
        shape_counts[inputs.shape[2:]] += count
    return shape_counts


def measure_video(setup: Setup) -> Row:
    """Time the whole command with the first model, on every core, including its start-up and the drawn video."""
    model_path, image_directory = setup.exported_models[0]
    video_path = setup.temporary_directory / "video.mp4"
    frame_count = _write_panning_video(video_path, _select_images(setup, image_directory))

    def run_predict(name: str, *options: str) -> None:
        command = [sys.executable, "-m", "fsdet_ext", "predict", str(model_path), str(video_path), *options]
        outcome = subprocess.run(
            [*command, "-o", str(setup.temporary_directory / name)], capture_output=True, text=True
        )
        if outcome.returncode:
            raise FsdetError(f"`fsdet predict` failed: {outcome.stderr}")

    timings = time_alternately(
        {"first": partial(run_predict, "first", "--max-frames", "1"), "all": partial(run_predict, "all")},
        setup.choose_count(cpu=_ROUND_COUNT, cuda=_ROUND_COUNT),
    )
    fps = frame_count / timings["all"].seconds
    first_result_seconds = timings["first"].seconds
    return Row(
        ours_s=1 / fps,
        details={"model": str(model_path), "frames": frame_count, "fps": fps, "first_result_s": first_result_seconds},
        notes=[
            f"{fps:.1f} frames per second over {frame_count} frames; first result within {first_result_seconds:.2f} s"
        ],
    )


def _write_panning_video(path: Path, image_paths: Sequence[Path]) -> int:
    """Write a video that pans across each image, and return its frame count."""
    width, height = _VIDEO_SIZE
    margin = _FRAMES_PER_IMAGE * _PAN_PIXELS_PER_FRAME
    with write_video(path, _VIDEO_FPS) as write_frame:
        for image_path in image_paths:
            image = ImageOps.fit(read_image(image_path), (width + margin, height))
            for left in range(0, margin, _PAN_PIXELS_PER_FRAME):
                write_frame(image.crop((left, 0, left + width, height)))
    return len(image_paths) * _FRAMES_PER_IMAGE
