import cv2
import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from torch.nn import functional as F

from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.deploy.onnx_export import trace_function
from fsdet_ext.deploy.preprocessing import (
    PortableAntialiasing,
    map_intensity,
    resize_as_opencv,
    resize_image,
    to_grayscale,
)

SIZES = st.tuples(st.integers(2, 70), st.integers(2, 70))
FILTERS = {True: Image.Resampling.BICUBIC, False: Image.Resampling.BILINEAR}


def create_noise(size):
    """Mid-gray levels: Pillow may resize the axes in either order, which matters only where the first pass clips."""
    pixels = np.random.default_rng(size).integers(50, 206, (*size[::-1], 3), dtype=np.uint8)
    return Image.fromarray(pixels), torch.from_numpy(pixels).float()


@given(SIZES, SIZES, st.booleans())
def test_resize_matches_pillow(input_size, output_size, cubic):
    image, tensor = create_noise(input_size)
    resized = resize_image(tensor, *output_size[::-1], cubic)
    np.testing.assert_allclose(resized, image.resize(output_size, FILTERS[cubic]), atol=2)


@given(SIZES, st.integers(2, 70))
def test_center_crop_matches_pillow(input_size, output_size):
    image, tensor = create_noise(input_size)
    cropped = resize_image(tensor, output_size, output_size, crop=True)
    np.testing.assert_allclose(cropped, ImageOps.fit(image, (output_size, output_size)), atol=2)


def test_exported_resize_matches_pillow(exporter):
    onnx_model = trace_function(
        lambda image: (resize_image(image, 30, 40),), {"image": torch.zeros(50, 60, 3)}, ["resized"]
    )
    session = exporter.InferenceSession(onnx_model.SerializeToString())
    for size in ((17, 11), (40, 30), (40, 200), (333, 100)):
        image, tensor = create_noise(size)
        (resized,) = session.run(None, {"image": tensor.numpy()})
        np.testing.assert_allclose(resized, image.resize((40, 30)), atol=2)


def test_grayscale_matches_pillow():
    image, tensor = create_noise((40, 30))
    np.testing.assert_allclose(to_grayscale(tensor)[..., 0], image.convert("L"), atol=1)


@given(SIZES, SIZES)
def test_two_stage_resize_matches_opencv(input_size, output_size):
    pixels = np.random.default_rng(input_size).integers(0, 256, (*input_size, 3), dtype=np.uint8)
    resized = resize_as_opencv(torch.from_numpy(pixels).float(), *output_size[::-1])
    difference = np.abs(resized.numpy() - cv2.resize(pixels, output_size))
    assert difference.max() <= 1
    assert difference.mean() < 0.02


def test_intensity_mapping_matches_numpy():
    mapping = IntensityMapping(black=29_000, white=40_000, center=30_000, scale=200)
    samples = np.array([*range(28_000, 41_000), np.nan, np.inf, -np.inf], np.float32)
    difference = np.abs(map_intensity(torch.from_numpy(samples), mapping).numpy() - mapping.apply(samples))
    assert difference.max() <= 1
    assert difference.mean() < 0.001


@given(SIZES, SIZES, st.sampled_from(["bilinear", "bicubic"]))
def test_portable_antialiasing_matches_pytorch(input_size, output_size, mode):
    batch = create_noise(input_size)[1].permute(2, 0, 1)[None]
    expected = F.interpolate(batch, output_size, mode=mode, antialias=True)
    with PortableAntialiasing():
        resized = F.interpolate(batch, output_size, mode=mode, antialias=True)
    torch.testing.assert_close(resized, expected, atol=0.01, rtol=0)
