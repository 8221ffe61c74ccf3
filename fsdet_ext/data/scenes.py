"""Generated scenes of shapes, in VOC's layout. Color, size and rotation are random, so only shape gives the class.

A seed's pixels must not change: test fixtures and measured figures depend on the order of the random draws.
"""

import colorsys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFilter

from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.structures.annotations import Box

Outline = NDArray[np.complex128]  # vertices as x + iy

JPEG_QUALITY = 92
_ANGLES = np.linspace(0, 2 * np.pi, 120, endpoint=False)
_SUPERSAMPLING = 3  # a scene is drawn this much larger and then reduced, for antialiasing
_CLUTTER_LINE_COUNT = 8
_MAX_PLACEMENT_ATTEMPTS = 40
_MAX_ROTATION = 0.35  # radians


def _create_polygon(vertex_count: int, radii: Sequence[float] = (1.0,)) -> Outline:
    return np.resize(radii, vertex_count) * np.exp(2j * np.pi * (np.arange(vertex_count) / vertex_count - 0.25))


def _create_heart() -> Outline:
    y = 13 * np.cos(_ANGLES) - 5 * np.cos(2 * _ANGLES) - 2 * np.cos(3 * _ANGLES) - np.cos(4 * _ANGLES)
    return (16 * np.sin(_ANGLES) ** 3 - 1j * (y + 2)) / 17


def _create_moon() -> Outline:
    arc = np.exp(1j * np.linspace(0.5 * np.pi, 1.5 * np.pi, 40))
    return np.concatenate([arc, (0.35 * arc.real + 1j * arc.imag)[::-1]]) + 0.4


# Each class's outline, within the unit circle.
SHAPES: dict[str, Callable[[], Outline]] = {
    "disc": lambda: _create_polygon(60),
    "square": lambda: _create_polygon(4) * np.exp(0.25j * np.pi),
    "triangle": lambda: _create_polygon(3),
    "cross": lambda: np.outer(1j ** np.arange(4), [0.95 - 0.3j, 0.95 + 0.3j, 0.3 + 0.3j]).ravel(),
    "flower": lambda: (0.55 + 0.45 * np.abs(np.cos(3 * _ANGLES))) * np.exp(1j * _ANGLES),
    "arrow": lambda: np.array([1, 0.2 + 0.7j, 0.2 + 0.28j, -0.95 + 0.28j, -0.95 - 0.28j, 0.2 - 0.28j, 0.2 - 0.7j]),
    "star": lambda: _create_polygon(10, (1.0, 0.42)),
    "heart": _create_heart,
    "moon": _create_moon,
}


def make_scene(
    rng: np.random.Generator, classes: Sequence[str], size: tuple[int, int]
) -> tuple[Image.Image, list[Box]]:
    """Return an image of `size` (width, height) with two to four non-overlapping objects, and their boxes."""
    width, height = size
    image = _create_background(rng, (width * _SUPERSAMPLING, height * _SUPERSAMPLING))
    canvas = ImageDraw.Draw(image)
    object_count = rng.integers(2, 5)
    circles: list[tuple[complex, float]] = []  # each object's center and radius
    boxes = []
    for _ in range(_MAX_PLACEMENT_ATTEMPTS):
        radius = rng.uniform(0.13, 0.22) * min(size)
        center = complex(rng.uniform(radius, width - radius), rng.uniform(radius, height - radius))
        overlaps = any(abs(center - other_center) < radius + other_radius for other_center, other_radius in circles)
        if len(circles) == object_count or overlaps:
            continue
        circles.append((center, radius))
        name = classes[int(rng.integers(len(classes)))]
        outline = center + radius * SHAPES[name]() * np.exp(1j * rng.uniform(-_MAX_ROTATION, _MAX_ROTATION))
        color = colorsys.hsv_to_rgb(rng.random(), rng.uniform(0.3, 0.8), 255)
        canvas.polygon([(point.real, point.imag) for point in outline * _SUPERSAMPLING], tuple(map(round, color)))
        corners = outline.real.min(), outline.imag.min(), outline.real.max(), outline.imag.max()
        boxes.append(Box(name, tuple(float(round(value)) for value in corners)))
    return image.filter(ImageFilter.GaussianBlur(1)).reduce(_SUPERSAMPLING), boxes


def _create_background(rng: np.random.Generator, size: tuple[int, int]) -> Image.Image:
    """Return low-frequency color noise with random lines."""
    noise = Image.fromarray(rng.integers(30, 120, (4, 5, 3), dtype=np.uint8))
    image = noise.resize(size, Image.Resampling.BICUBIC)
    canvas = ImageDraw.Draw(image)
    for _ in range(_CLUTTER_LINE_COUNT):
        endpoints = (rng.random(4) * image.width).tolist()
        canvas.line(endpoints, fill=tuple(rng.integers(40, 170, 3).tolist()), width=int(rng.integers(2, 7)))
    return image


def write_scenes(
    root: Path, image_sets: Mapping[str, Sequence[Sequence[str]]], size: tuple[int, int] = (256, 192), seed: int = 0
) -> None:
    """Write `root/VOC2007`. `image_sets` gives, per image set, the classes that each of its scenes may show."""
    directory = root / "VOC2007"
    rng = np.random.default_rng(seed)
    for subdirectory in ("JPEGImages", "Annotations", "ImageSets/Main"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    for set_name, classes_by_scene in image_sets.items():
        stems = [f"{set_name}{index:04}" for index in range(len(classes_by_scene))]
        for stem, classes in zip(stems, classes_by_scene, strict=True):
            image, boxes = make_scene(rng, classes, size)
            image.save(directory / "JPEGImages" / f"{stem}.jpg", quality=JPEG_QUALITY)
            write_annotation(directory / "Annotations" / f"{stem}.xml", size, boxes)
        (directory / "ImageSets" / "Main" / f"{set_name}.txt").write_text("\n".join(stems) + "\n", encoding="utf-8")
