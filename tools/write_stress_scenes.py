"""Writes three generated data sets that test `fit`'s limits: many classes, many objects, and mirror-image classes.

Run `fsdet sweep fit/detector.py --datasets DIR/* --shots all` on them.
"""

import argparse
import math
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.data.scenes import SHAPES, Outline
from fsdet_ext.structures.annotations import Box

_SUPERSAMPLING = 3
_COLORS = {"red": (230, 70, 60), "green": (80, 210, 90), "blue": (90, 130, 250), "yellow": (240, 220, 70)}


class SceneSet(NamedTuple):
    classes: Mapping[str, tuple[Outline, tuple[int, ...] | None]]  # a color of None is random
    object_count: int
    size: tuple[int, int]


SCENE_SETS = {
    "many_classes": SceneSet(
        {
            f"{color} {shape}": (SHAPES[shape](), _COLORS[color])
            for color, shape in product(_COLORS, ("disc", "triangle", "cross", "star", "heart"))
        },
        20,
        (640, 480),
    ),
    "many_objects": SceneSet({"disc": (SHAPES["disc"](), None)}, 200, (640, 480)),
    "mirror_images": SceneSet(
        {"right": (SHAPES["arrow"](), None), "left": (-SHAPES["arrow"]().conj(), None)}, 4, (320, 240)
    ),
}


def draw_scene(scenes: SceneSet, rng: np.random.Generator) -> tuple[Image.Image, list[Box]]:
    """Place every class equally often, each object at a random position in its own cell of a grid."""
    width, height = scenes.size
    columns = math.ceil(math.sqrt(scenes.object_count * width / height))
    rows = math.ceil(scenes.object_count / columns)
    cell_size = np.array([width / columns, height / rows])
    noise = Image.fromarray(rng.integers(30, 110, (4, 5, 3), dtype=np.uint8))
    image = noise.resize((width * _SUPERSAMPLING, height * _SUPERSAMPLING), Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    names = list(scenes.classes)
    boxes = []
    for index, cell in enumerate(rng.permutation(columns * rows)[: scenes.object_count]):
        name = names[index % len(names)]
        outline, color = scenes.classes[name]
        radius = rng.uniform(0.27, 0.42) * cell_size.min()
        center = cell_size * divmod(cell, rows) + rng.uniform(radius, cell_size - radius)
        points = complex(*center) + radius * outline * np.exp(1j * rng.uniform(-0.2, 0.2))
        fill = color or tuple(rng.integers(130, 256, 3).tolist())
        canvas.polygon([(point.real, point.imag) for point in points * _SUPERSAMPLING], fill)
        boxes.append(Box(name, (points.real.min(), points.imag.min(), points.real.max(), points.imag.max())))
    return image.reduce(_SUPERSAMPLING), boxes


def write_scene_set(directory: Path, scenes: SceneSet, image_counts: Mapping[str, int], seed: int = 0) -> None:
    rng = np.random.default_rng(seed)
    for split, count in image_counts.items():
        (directory / split).mkdir(parents=True)
        for index in range(count):
            image, boxes = draw_scene(scenes, rng)
            image.save(directory / split / f"{split}{index}.png")
            write_annotation(directory / split / f"{split}{index}.xml", image.size, boxes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a new directory")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    for name, scenes in SCENE_SETS.items():
        write_scene_set(args.directory / name, scenes, {"train": 3, "val": 8}, args.seed)


if __name__ == "__main__":
    main()
