"""Which classes `fit` rotates, and what rotating does to a sample."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmengine.config import Config
from PIL import Image

import fsdet_ext
from fsdet_ext.apis.detection.fit.encoded_samples import rotate_sample
from fsdet_ext.apis.detection.fit.orientation import select_unoriented_classes
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.annotations import Box

QUICK = "views=2", "folds=0", "train_cfg.max_iters=0", "model.backbone.patches=64"


@given(*[st.lists(st.integers(0, 30), min_size=3, max_size=3, unique=True).map(sorted)] * 2, st.integers(0, 4))
def test_a_box_rotates_with_its_pixels(xs, ys, quarters):
    image = Image.new("L", (xs[2], ys[2]))
    box = xs[0], ys[0], xs[1], ys[1]
    image.paste(255, box)
    rotated = rotate_sample(Sample(image, (Box("a", box),), ""), quarters)
    assert np.array_equal(rotated.image, np.rot90(image, quarters)) and rotated.boxes[0].xyxy == rotated.image.getbbox()


def make_directions(*degrees):
    return torch.tensor([[math.cos(math.radians(angle)), math.sin(math.radians(angle))] for angle in degrees])


def test_the_rule_matches_worked_values():
    """Four directions at right angles agree by -1/3, and two at 60 degrees by 1/2, at 90 by 0 and at 100 by -0.17."""
    scattered = make_directions(0, 90, 180, 270)
    assert select_unoriented_classes({"a": scattered, "b": scattered, "up": make_directions(0, 60)}) == [
        "a",
        "b",
    ]  # -0.06 + 0.06 < 0.15
    assert (
        select_unoriented_classes({"a": scattered, "up": make_directions(0, 0), "too": make_directions(0, 60)}) == []
    )  # 0.39 as a whole
    assert select_unoriented_classes({"a": make_directions(0, 90)}) == []  # one pair has a margin of 0.2
    assert select_unoriented_classes({"a": make_directions(0, 100)}) == ["a"] and select_unoriented_classes({}) == []


def write_letters(directory, quarters):
    """Images of an F and of a T."""
    strokes = {"F": [(0, 0, 12, 60), (0, 0, 44, 12), (0, 26, 34, 38)], "T": [(0, 0, 44, 12), (16, 0, 28, 60)]}
    for name, letter in strokes.items():
        for index, turns in enumerate(quarters):
            image = Image.new("RGB", (112, 112), "white")
            x, y = 20 + 9 * index, 40 - 7 * index
            for stroke in letter:
                image.paste("black", tuple(np.add(stroke, (x, y) * 2).tolist()))
            sample = rotate_sample(Sample(image, (Box(name, (x, y, x + 44, y + 60)),), ""), turns)
            sample.image.save(directory / f"{name}{index}.png")
            write_annotation(directory / f"{name}{index}.xml", image.size, sample.boxes)
    return directory


@pytest.mark.pretrained
@pytest.mark.parametrize(("quarters", "expected"), [((0, 0, 0), []), ((0, 1, 2), ["F", "T"])])
def test_only_randomly_oriented_letters_are_rotated(tmp_path, quarters, expected):
    model = fsdet_ext.fit(write_letters(tmp_path, quarters), cfg_options=QUICK)
    assert Config.fromstring(model.config_text, ".py").rotate == expected


@pytest.mark.pretrained
def test_a_named_class_is_learned_rotated(tmp_path):
    data = write_letters(tmp_path, (0,))
    transposed = Image.open(tmp_path / "F0.png").transpose(Image.Transpose.TRANSPOSE)
    models = [fsdet_ext.fit(data, cfg_options=(*QUICK, f"rotate={value}")) for value in (False, "F")]
    best = [max(box["score"] for box in model.predict(transposed, 0) if box["label"] == "F") for model in models]
    assert best[1] > best[0] + 0.05
    with pytest.raises(FsdetError, match="class to rotate"):
        fsdet_ext.fit(data, cfg_options=(*QUICK, "rotate=G"))
