"""Synthetic images and videos of tunnel portals: dark arches in a hillside, among dark distractors.

Still images show the source domain. A video starts there and drifts to a target domain, in brightness, scale, texture
and blur. A seed's pixels must not change: docs/stream_results.md depends on the order of the random draws.
"""

from collections.abc import Iterator
from dataclasses import astuple, dataclass
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from fsdet_ext.compat.opencv import cv2
from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.data.scenes import JPEG_QUALITY, Outline
from fsdet_ext.datasets.media.video import write_video
from fsdet_ext.structures.annotations import Box

CLASS_NAME = "portal"
IMAGE_SIZE = (256, 192)  # (width, height)
FPS = 12.0
TEST_SEEDS = (101, 102, 103)  # for reporting only; choose settings on other seeds

_IMAGE_CENTER = complex(*IMAGE_SIZE) / 2
_IMAGE_PORTAL_PROBABILITIES = (0.1, 0.75, 0.15)  # of 0, 1 and 2 portals
_VIDEO_PORTAL_PROBABILITIES = (0.25, 0.65, 0.1)
_VIDEO_RANDOM_STREAM = 100  # differs from every split's index
_DRIFT_FRACTION = 0.6  # of a video; afterward the appearance is constant
_MAX_ZOOM = 1.5
_MAX_PAN = 8  # pixels
_MAX_PLACEMENT_ATTEMPTS = 30
_SUBPIXEL_BITS = 4
_HAZE_LEVEL = 190
_SENSOR_NOISE_STD = 3

Scene = tuple[Image.Image, list[Box]]


@dataclass(frozen=True)
class Appearance:
    """The defaults are the source domain."""

    brightness: float = 1.0
    haze: float = 0.0
    warmth: float = 0.0
    scale: float = 1.0
    grain: float = 0.0  # the weight of an isotropic texture
    strata: float = 0.0  # the weight of horizontal streaks
    blur: float = 0.3  # the Gaussian's standard deviation in pixels

    def interpolate(self, target: "Appearance", fraction: float) -> "Appearance":
        pairs = zip(astuple(self), astuple(target), strict=True)
        return Appearance(*(start + fraction * (end - start) for start, end in pairs))


@dataclass(frozen=True)
class _Shape:
    outline: Outline  # relative to the image's center
    is_portal: bool
    brightness: float


def _sample_target_appearance(rng: np.random.Generator) -> Appearance:
    return Appearance(
        brightness=rng.uniform(0.5, 0.8),
        haze=rng.uniform(0.3, 0.5),
        warmth=rng.choice([-1, 1]) * rng.uniform(0.15, 0.3),
        scale=rng.choice([0.7, 1.35]),
        grain=rng.uniform(0.6, 1.0),
        strata=rng.uniform(0.4, 1.0),
        blur=rng.uniform(1.2, 1.8),
    )


def _sample_arch(rng: np.random.Generator) -> Outline:
    """Return an ellipse with a flat base."""
    angles = np.linspace(0, 2 * np.pi, 48, endpoint=False)
    return rng.uniform(0.8, 1.3) * np.cos(angles) + 1j * np.minimum(np.sin(angles), rng.uniform(0.65, 1.0))


def _sample_distractor(rng: np.random.Generator) -> Outline:
    """Return a rectangle (a door), a triangle (a shadow) or a star (a bush)."""
    kind = rng.integers(3)
    if kind == 0:
        corners = np.array([-1 - 1j, 1 - 1j, 1 + 1j, -1 + 1j])
        return corners.real * rng.uniform(0.45, 1.1) + 1j * corners.imag * rng.uniform(0.45, 1.0)
    if kind == 1:
        return 1.2 * np.exp(2j * np.pi * (np.arange(3) / 3 + rng.random() + rng.uniform(-0.05, 0.05, 3)))
    return np.resize([1.0, 0.55], 14) * rng.uniform(0.8, 1.25, 14) * np.exp(2j * np.pi * np.arange(14) / 14)


def _sample_noise(rng: np.random.Generator, column_count: int, row_count: int) -> NDArray[np.float32]:
    coarse = rng.standard_normal((row_count, column_count), np.float32)
    return np.asarray(cv2.resize(coarse, IMAGE_SIZE, interpolation=cv2.INTER_CUBIC), np.float32)


def _sample_shapes(rng: np.random.Generator, portal_count: int, scale: float) -> list[_Shape]:
    """Return the portals and one to three distractors. A portal stays inside the image at any zoom."""
    shapes = []
    circles: list[tuple[complex, float]] = []  # each shape's center and radius
    for is_portal in [True] * portal_count + [False] * int(rng.integers(1, 4)):
        radius = rng.uniform(14, 24) * scale
        outline = _sample_arch(rng) if is_portal else _sample_distractor(rng)
        max_offset = np.array(IMAGE_SIZE) / 2
        if is_portal:
            max_offset = (max_offset / _MAX_ZOOM - (1.3 * radius + _MAX_PAN)).clip(0)
        for _ in range(_MAX_PLACEMENT_ATTEMPTS):
            center = complex(*(rng.uniform(-1, 1, 2) * max_offset))
            if all(abs(center - other) > 1.45 * (radius + other_radius) for other, other_radius in circles):
                circles.append((center, radius))
                shapes.append(_Shape(center + radius * outline, is_portal, brightness=rng.uniform(0.12, 0.35)))
                break
    return shapes


class _Site:
    """A hillside that the camera approaches."""

    def __init__(self, rng: np.random.Generator, portal_probabilities: tuple[float, ...], scale: float) -> None:
        portal_count = int(rng.choice(len(portal_probabilities), p=portal_probabilities))
        self.color = np.array([135, 140, 105], np.float32) + rng.uniform(-22, 22, 3).astype(np.float32)
        terrain = 0.1 * _sample_noise(rng, 6, 5) + 0.04 * _sample_noise(rng, 40, 30)
        grain = 0.2 * _sample_noise(rng, 36, 27)
        strata = 0.16 * _sample_noise(rng, 3, 30)
        self.textures = np.stack([terrain, grain, strata], axis=2)
        self.pan = complex(*rng.uniform(-_MAX_PAN, _MAX_PAN, 2))
        self.shapes = _sample_shapes(rng, portal_count, scale)

    def render(self, progress: float, appearance: Appearance, rng: np.random.Generator) -> Scene:
        """`progress` runs from 0 to 1 over the approach."""
        zoom = 1 + (_MAX_ZOOM - 1) * progress
        center = _IMAGE_CENTER + self.pan * progress
        origin = center - zoom * _IMAGE_CENTER
        texture = 1 + self.textures @ np.array([1, appearance.grain, appearance.strata], np.float32)
        transform = np.array([[zoom, 0, origin.real], [0, zoom, origin.imag]])
        shading = np.asarray(cv2.warpAffine(texture, transform, IMAGE_SIZE, borderMode=cv2.BORDER_REFLECT), np.float32)
        boxes = []
        for shape in self.shapes:
            outline = center + zoom * shape.outline
            vertices = np.stack([outline.real, outline.imag], axis=1)
            fixed_point_vertices = ((vertices - 0.5) * 2**_SUBPIXEL_BITS).round().astype(np.int32)
            mask = np.zeros(shading.shape, np.uint8)
            cv2.fillPoly(mask, [fixed_point_vertices], (255,), cv2.LINE_AA, shift=_SUBPIXEL_BITS)
            shading += mask / np.float32(255) * (shape.brightness * (0.7 + 0.3 * shading) - shading)
            if shape.is_portal:
                boxes.append(Box(CLASS_NAME, tuple(np.r_[vertices.min(0), vertices.max(0)].round().tolist())))
        tint = np.array([1 + appearance.warmth, 1, 1 - appearance.warmth], np.float32) * appearance.brightness
        rgb = (shading[..., None] * self.color * (1 - appearance.haze) + _HAZE_LEVEL * appearance.haze) * tint
        sensor_noise = _SENSOR_NOISE_STD * rng.standard_normal((*shading.shape, 1), np.float32)
        rgb = cv2.GaussianBlur(rgb, (0, 0), appearance.blur) + sensor_noise
        return Image.fromarray(rgb.clip(0, 255).astype(np.uint8)), boxes


def generate_images(seed: int, split_index: int) -> Iterator[Scene]:
    """Yield source-domain images without end, each of a new site. Splits are independent."""
    rng = np.random.default_rng([seed, split_index])
    while True:
        site = _Site(rng, _IMAGE_PORTAL_PROBABILITIES, scale=1.0)
        yield site.render(rng.random(), Appearance(), rng)


def generate_frames(seed: int, frame_count: int) -> Iterator[Scene]:
    """Yield the frames of a video that shows each site for 10 to 24 frames."""
    rng = np.random.default_rng([seed, _VIDEO_RANDOM_STREAM])
    target = _sample_target_appearance(rng)

    def get_appearance(index: int) -> Appearance:
        return Appearance().interpolate(target, min(1.0, index / (_DRIFT_FRACTION * frame_count)))

    frame_index = 0
    while frame_index < frame_count:
        site = _Site(rng, _VIDEO_PORTAL_PROBABILITIES, get_appearance(frame_index).scale)
        for progress in np.linspace(0, 1, rng.integers(10, 25))[: frame_count - frame_index].tolist():
            yield site.render(progress, get_appearance(frame_index), rng)
            frame_index += 1


def write_portals(root: Path, seed: int = 0, train: int = 150, val: int = 200, length: int = 1500) -> None:
    """Write `video.mp4`, and images with VOC labels in `pictures/train`, `pictures/val` and `frames`."""
    for split_index, (split, image_count) in enumerate({"train": train, "val": val}.items()):
        for index, (image, boxes) in enumerate(islice(generate_images(seed, split_index), image_count)):
            _write_scene(root / "pictures" / split, index, image, boxes)
    with write_video(root / "video.mp4", FPS) as write_frame:
        for index, (image, boxes) in enumerate(generate_frames(seed, length)):
            _write_scene(root / "frames", index, image, boxes)
            write_frame(image)


def _write_scene(directory: Path, index: int, image: Image.Image, boxes: list[Box]) -> None:
    path = directory / f"{directory.name}_{index:06}.jpg"
    directory.mkdir(parents=True, exist_ok=True)
    image.save(path, quality=JPEG_QUALITY)
    write_annotation(path.with_suffix(".xml"), IMAGE_SIZE, boxes)
