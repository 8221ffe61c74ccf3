"""Seeded fuzzing of each input format: a reader returns or raises FsdetError, within a time and a memory limit.

FSDET_FUZZ sets the number of trials per format.
"""

import copy
import json
import os
import random
import re
import resource
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fsdet_ext.apis.detection.fit.samples import decode_examples
from fsdet_ext.apis.loading import build_predictor
from fsdet_ext.cli import main
from fsdet_ext.continual.directory import roll_back
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.user_data import read_data
from fsdet_ext.engine.model_file import StoredExample, StoredModel, read_model_file, write_model_file
from fsdet_ext.errors import FsdetError
from tests.datasets.label_writers import write_files

TRIAL_COUNT = int(os.environ.get("FSDET_FUZZ", "60"))
TIMEOUT_SECONDS = 10
MAX_ALLOCATED_BYTES = 2 << 30
EDGE_NUMBERS = (-1, 0, 1, 0.5, 99_999, 10**30, 1e308, float("nan"))
EDGE_VALUES = (None, True, *EDGE_NUMBERS, "", "x", "../x", "\0", [], [[]], [0], {}, {"a": 1})
COCO_ANNOTATION = '"bbox": [4, 6, 20, 20], "image_id": 1, "category_id": 1, "iscrowd": 0, "area": 400, "id": 1'
LABEL_FILES = {
    "voc": {
        "a.xml": "<annotation><size><width>40</width><height>30</height></size><object><name>cat</name><difficult>0"
        "</difficult><bndbox><xmin>4</xmin><ymin>6</ymin><xmax>24</xmax><ymax>26</ymax></bndbox></object></annotation>"
    },
    "cvat": {
        "all.xml": '<annotations><image name="a.png" width="40" height="30"><polygon label="cat" points="1,2;9,2;9,9"/>'
        '<box label="cat" xtl="4" ytl="6" xbr="24" ybr="26" rotation="10"/></image></annotations>'
    },
    "coco": {
        "all.json": '{"images": [{"id": 1, "file_name": "a.png", "width": 40, "height": 30}], '
        f'"categories": [{{"id": 1, "name": "cat"}}], "annotations": [{{{COCO_ANNOTATION}}}]}}'
    },
    "labelme": {
        "a.json": '{"imagePath": "a.png", "imageWidth": 40, "imageHeight": 30, '
        '"shapes": [{"label": "cat", "shape_type": "circle", "points": [[14, 16], [20, 20]]}]}'
    },
    "yolo": {"a.txt": "0 0.5 0.5 0.4 0.4\n1 0.1 0.1 0.9 0.1 0.5 0.9\n", "data.yaml": "names:\n  0: cat\n  1: dog\n"},
}


@contextmanager
def expect_result_or_user_error(mutation):
    """Fail if the block raises anything but an FsdetError, or exceeds its time or memory limit."""

    def handle_timeout(*_):
        pytest.fail(f"Timeout after {TIMEOUT_SECONDS} s: {mutation}")

    previous_limits = resource.getrlimit(resource.RLIMIT_AS)
    previous_handler = signal.signal(signal.SIGALRM, handle_timeout)
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MAX_ALLOCATED_BYTES, previous_limits[1]))
    signal.alarm(TIMEOUT_SECONDS)
    try:
        with suppress(FsdetError):
            yield
    except Exception as error:  # including a failed assertion, which then names the mutation
        pytest.fail(f"{error!r} from {mutation}")
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, previous_handler)
        resource.setrlimit(resource.RLIMIT_AS, previous_limits)


def list_entries(container):
    """Yield (container, key) for every nested value. Only the first three items of a list count."""
    for key, value in container.items() if isinstance(container, dict) else enumerate(container[:3]):
        yield container, key
        if isinstance(value, dict | list):
            yield from list_entries(value)


def mutate_data(data, rng):
    """Return a copy with one value replaced or removed, and a description of the change."""
    mutated = copy.deepcopy(data)
    container, key = rng.choice(list(list_entries(mutated)))
    container[key] = rng.choice(EDGE_VALUES)
    if rng.random() < 0.15:
        del container[key]
        return mutated, f"{key} removed"
    return mutated, f"{key}: {container[key]!r}"


def mutate_text(file_name, text, rng):
    """Return `text` as bytes, with a byte range, a JSON value or a token replaced."""
    strategy = rng.random()
    if strategy < 0.25:
        offset = rng.randrange(len(text))
        return text[:offset].encode() + rng.randbytes(rng.randrange(3)) + text[offset + rng.randrange(30) :].encode()
    if file_name.endswith(".json") and strategy < 0.9:
        return json.dumps(mutate_data(json.loads(text), rng)[0]).encode()
    token = rng.choice(list(re.finditer(r"[\w.]+", text)))
    return f"{text[: token.start()]}{rng.choice([*EDGE_VALUES, 'inf', '1e999', '²'])}{text[token.end() :]}".encode()


@pytest.mark.parametrize("format_name", LABEL_FILES)
def test_mutated_label_files(format_name, tmp_path):
    files = LABEL_FILES[format_name]
    Image.new("RGB", (40, 30)).save(tmp_path / "a.png")
    write_files(tmp_path, files)
    assert read_data(tmp_path).count_labels(["all"])[1]["cat"]
    for seed in range(5 * TRIAL_COUNT):
        write_files(tmp_path, files)
        rng = random.Random(seed)
        file_name = rng.choice(list(files))
        content = mutate_text(file_name, files[file_name], rng)
        (tmp_path / file_name).write_bytes(content)
        with expect_result_or_user_error(content):
            data = read_data(tmp_path)
            data.raise_errors()
            corners = [box.xyxy for record in data.list_records(list(data.boxes)) for box in record.boxes]
            assert all(0 <= x1 < x2 <= 40 and 0 <= y1 < y2 <= 30 for x1, y1, x2, y2 in corners)


def test_mutated_shot_list(trained, read):
    original = read(trained / "shots.json")
    assert BoxList.from_json(original, Path("shots.json")).to_json() == original
    accepted_count = 0
    for seed in range(TRIAL_COUNT):
        stored, mutation = mutate_data(original, random.Random(seed))
        with expect_result_or_user_error(mutation):
            shots = BoxList.from_json(stored, Path("shots.json"))
            accepted_count += 1
            for record in shots.images:
                assert isinstance(record.path, str) and record.width > 0 and record.height > 0
                assert all(box.label in shots.classes and len(box.xyxy) == 4 for box in record.boxes)
                assert np.isfinite([box.xyxy for box in record.boxes]).all()
    assert accepted_count < TRIAL_COUNT


def test_mutated_stream_state(fsdet, trained, scenes, tmp_path, read):
    source = scenes / "VOC2007/JPEGImages/test0000.jpg"
    fsdet("stream", trained / "model.safetensors", source, "-o", tmp_path, "--reviewer", "none")
    path = tmp_path / "state/state.json"
    original = read(path)
    model_bytes = (tmp_path / "model.safetensors").read_bytes()
    records = (tmp_path / "state/records.jsonl").read_bytes()
    assert roll_back(tmp_path, 0) == 0 and read(path)["lessons"] == []
    accepted_count = 0
    for seed in range(TRIAL_COUNT):
        stored, mutation = mutate_data(original, random.Random(seed))
        path.write_text(json.dumps(stored))
        (tmp_path / "state/records.jsonl").write_bytes(records)
        with expect_result_or_user_error(mutation):
            roll_back(tmp_path, 0)
            accepted_count += 1
            assert read(path)["updates"][-1]["outcome"] == "rolled back"
        assert (tmp_path / "model.safetensors").read_bytes() == model_bytes
    assert accepted_count < TRIAL_COUNT


@pytest.fixture(scope="module")
def frozen_run(frozen_config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("frozen")
    assert main(["train", str(frozen_config), "--work-dir", str(directory), "--no-test"]) == 0
    return directory


@pytest.mark.parametrize("run_fixture", ["trained", "frozen_run"])
def test_mutated_model_metadata(run_fixture, request):
    model = read_model_file(request.getfixturevalue(run_fixture) / "model.safetensors")
    image = Image.new("RGB", (60, 45), "teal")
    assert build_predictor(model, Path("model")).predict(image, 0) and decode_examples(model)
    original = {key: value for key, value in model.info.items() if key != "run"}
    original["examples"] = [model.examples[0].annotation]
    accepted_count = 0
    for seed in range(TRIAL_COUNT):
        info, mutation = mutate_data(original, random.Random(seed))
        annotations = info.pop("examples", None)
        is_annotation = isinstance(annotations, list) and annotations and isinstance(annotations[0], dict)
        examples = [StoredExample(model.examples[0].jpeg, annotations[0])] if is_annotation else []
        with expect_result_or_user_error(mutation):
            mutated_model = StoredModel(model.state, info, examples)
            predictor = build_predictor(mutated_model, Path("model"))
            assert len(predictor.classes) == len(predictor.thresholds) == len(model.info["classes"])
            assert all(len(box.xyxy) == 4 for sample in decode_examples(mutated_model) for box in sample.boxes)
            accepted_count += 1
    assert accepted_count < TRIAL_COUNT


def test_mutated_model_file_header(frozen_run, tmp_path):
    model = read_model_file(frozen_run / "model.safetensors")
    path = tmp_path / "model.safetensors"
    write_model_file(path, StoredModel(dict(list(model.state.items())[:3]), {"a": 1}))
    content = path.read_bytes()
    header_size = 8 + int.from_bytes(content[:8], "little")
    for seed in range(5 * TRIAL_COUNT):
        rng = random.Random(seed)
        offset = rng.randrange(header_size)
        replacement = rng.choice([rng.randbytes(1), b"9"])
        remainder = content[offset + 1 :][: rng.choice([9, None])]  # truncated or complete
        path.write_bytes(content[:offset] + replacement + remainder)
        with expect_result_or_user_error(f"seed {seed}"):
            assert len(read_model_file(path).state) == 3
