"""Times each subcommand from a cold start, on generated data of one size and of ten times that. See docs/speed.md.

The networks are small, so that the costs that grow with the data dominate.
"""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from fsdet_ext.data import portals
from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.data.scenes import SHAPES, make_scene, write_scenes
from fsdet_ext.datasets.media.video import write_video
from fsdet_ext.structures.annotations import Box

FIT_SETTINGS = ["model.backbone.patches=100", "train_cfg.max_iters=10"]
FIT_OPTIONS = f"--cfg-options {' '.join(FIT_SETTINGS)}"
FROZEN_ARGUMENTS = """fsod/frozen/voc_split1_1shot.py --data-root voc --train-sets 2007/train --cfg-options
    model.backbone.patches=48 base_stage.train_cfg.max_iters=4
    few_shot.base_classes=[disc,square] few_shot.novel_classes=[star,moon]"""
MCNN_ARGUMENTS = """continual/mcnn.py --data-root portals/pictures --work-dir mcnn --no-test --cfg-options
    train_cfg.max_iters=150 model.backbone.base_channels=8 model.backbone.init_cfg.weights=None
    model.rpn_head.in_channels=32 model.roi_head.bbox_head.in_channels=32 score_threshold=0.1"""
STREAM_OPTIONS = "--reviewer ellipse --cfg-options two_stage.train_cfg.max_iters=3"


def write_detection_data(image_count: int, class_count: int = 2, extra_box_count: int = 0, first_class: int = 0) -> str:
    """Return a labeled directory, with `extra_box_count` random boxes per image. Its classes look alike."""
    directory = Path(f"scenes_{image_count}_{class_count}_{extra_box_count}_{first_class}")
    if directory.exists():
        return directory.name
    directory.mkdir()
    for index in range(image_count):
        rng = np.random.default_rng([first_class, index])
        image, boxes = make_scene(rng, list(SHAPES), (256, 192))
        corners = [box.xyxy for box in boxes]
        corners += [(x, y, x + 40, y + 40) for x, y in rng.uniform(0, 150, (extra_box_count, 2))]
        label = f"class{first_class + index % class_count}"
        image.save(directory / f"{index}.jpg")
        write_annotation(directory / f"{index}.xml", image.size, [Box(label, xyxy) for xyxy in corners])
    return directory.name


def write_class_directories(image_count: int, class_count: int = 2) -> str:
    root = Path(f"classes_{image_count}_{class_count}")
    for index in range(image_count):
        directory = root / f"class{index % class_count}"
        directory.mkdir(parents=True, exist_ok=True)
        image, _ = make_scene(np.random.default_rng(index), list(SHAPES), (96, 96))
        image.save(directory / f"{index}.jpg")
    return root.name


def write_portal_video(frame_count: int) -> str:
    path = Path(f"{frame_count}.mp4")
    with write_video(path, portals.FPS) as write_frame:
        for image, _ in portals.generate_frames(0, frame_count):
            write_frame(image)
    return path.name


def format_seeds(seed_count: int) -> str:
    return " ".join(map(str, range(seed_count)))


# The name, the smaller size, and the command for a size: fsdet's arguments, or a call that starts with `fsdet_ext.`.
ROWS: list[tuple[str, int, Callable[[int], str]]] = [
    ("check, images", 100, lambda n: f"check {write_detection_data(n)}"),
    ("check, boxes per image", 30, lambda n: f"check {write_detection_data(20, extra_box_count=n)}"),
    ("fit, classes", 2, lambda n: f"fit {write_detection_data(20, n)} -o other.safetensors {FIT_OPTIONS}"),
    ("fit, images", 8, lambda n: f"fit {write_detection_data(n)} -o model.safetensors {FIT_OPTIONS}"),
    ("predict, images", 20, lambda n: f"predict model.safetensors {write_detection_data(n)} -o out"),
    ("predict, frames", 20, lambda n: f"predict model.safetensors {write_portal_video(n)} -o out"),
    ("eval, boxes per image", 30, lambda n: f"eval model.safetensors {write_detection_data(20, extra_box_count=n)}"),
    ("eval, images", 20, lambda n: f"eval model.safetensors {write_detection_data(n)}"),
    (
        "add, images",
        4,
        lambda n: f"add model.safetensors {write_detection_data(n, first_class=5)} -o other.safetensors {FIT_OPTIONS}",
    ),
    (
        "Python load and predict, images",
        20,
        lambda n: f"fsdet_ext.load('model.safetensors').predict(glob.glob('{write_detection_data(n)}/*.jpg'))",
    ),
    ("Python fit, images", 8, lambda n: f"fsdet_ext.fit('{write_detection_data(n)}', cfg_options={FIT_SETTINGS})"),
    ("train, test images", 20, lambda n: f"train {FROZEN_ARGUMENTS} --test-set 2007/test{n} --work-dir run"),
    ("test, images", 20, lambda n: f"test {FROZEN_ARGUMENTS} --test-set 2007/test{n} run/model.safetensors"),
    (
        "sweep, experiments",
        1,
        lambda n: f"sweep {FROZEN_ARGUMENTS} --test-set 2007/test20 -o {n} --support-seeds {format_seeds(n)}",
    ),
    ("classifier fit, classes", 2, lambda n: f"fit {write_class_directories(5 * n, n)} -o other.safetensors"),
    ("classifier fit, images", 10, lambda n: f"fit {write_class_directories(n)} -o classifier.safetensors"),
    ("classifier predict, images", 20, lambda n: f"predict classifier.safetensors {write_class_directories(n)} -o out"),
    ("classifier eval, images", 20, lambda n: f"eval classifier.safetensors {write_class_directories(n)}"),
    (
        "stream, frames",
        1000,
        lambda n: f"stream mcnn/model.safetensors {write_portal_video(n)} -o stream{n} {STREAM_OPTIONS}",
    ),
]


def measure_command(command: str) -> str:
    """Return the wall time, and the peak memory of the largest process."""
    if command.startswith("fsdet_ext."):
        arguments = ["-c", f"import fsdet_ext, glob; {command}"]
    else:
        arguments = ["-m", "fsdet_ext", *command.split()]
    log_path = Path("log")
    with log_path.open("w") as log_file:
        start_time = time.perf_counter()
        process = subprocess.Popen([sys.executable, *arguments], stdout=log_file, stderr=log_file)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(log_path.read_text())
    return f"{time.perf_counter() - start_time:.1f} s, {usage.ru_maxrss / 1e6:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", default="", metavar="TEXT", help="run the rows whose names contain TEXT; some need an earlier row"
    )
    name_filter = parser.parse_args().only
    rows = [row for row in ROWS if name_filter in row[0]]
    with TemporaryDirectory() as directory, chdir(directory):
        os.environ["FSDET_CACHE"] = directory
        shapes = ["disc", "square", "star", "moon"]
        write_scenes(Path("voc"), {"train": [shapes] * 20, "test20": [shapes] * 20, "test200": [shapes] * 200})
        if any(name.startswith("stream") for name, _, _ in rows):
            portals.write_portals(Path("portals"), train=20, val=1, length=1)
            measure_command(f"train {MCNN_ARGUMENTS}")
        print(f"| --help | | {measure_command('--help')} | |")
        for name, size, build_command in rows:
            measurements = [measure_command(build_command(factor * size)) for factor in (1, 10)]
            print(f"| {name} | {size} | {' | '.join(measurements)} |", flush=True)
        if not name_filter:
            print(f"| export | | {measure_command('export model.safetensors -o model.onnx')} | |")


if __name__ == "__main__":
    main()
