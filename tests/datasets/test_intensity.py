import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fsdet_ext.datasets.media.images import read_image
from fsdet_ext.datasets.media.intensity import IntensityMapping, fit_intensity_mapping
from fsdet_ext.errors import FsdetError

RAMP = np.tile(np.linspace(0, 1, 100), (100, 1))
VALID = {"black": 0, "white": 10, "center": 5, "scale": 10}


def write_images(directory, *arrays):
    paths = [directory / f"{index}.tiff" for index in range(len(arrays))]
    for path, samples in zip(paths, arrays, strict=True):
        Image.fromarray(samples).save(path)
    return paths


@pytest.mark.parametrize(
    ("dtype", "offset", "span"),
    [(np.uint16, 0, 1023), (np.uint16, 30_000, 200), (np.int32, -1000, 400), (np.float32, -0.002, 0.003)],
)
def test_any_range_uses_most_gray_levels(tmp_path, dtype, offset, span):
    (path,) = write_images(tmp_path, (offset + span * RAMP).astype(dtype))
    row = np.asarray(read_image(path, intensity=fit_intensity_mapping([path])))[0, :, 0].astype(int)
    assert row[-1] - row[0] > 200 and row[-1] < 255
    np.testing.assert_allclose(row, np.linspace(row[0], row[-1], 100), atol=4)


def test_isolated_and_missing_pixels_do_not_change_the_mapping(tmp_path):
    clean = (30_000 + 200 * RAMP).astype(np.float32)
    noisy = clean.copy()
    noisy[5, 10:70:10] = 65535, 0, np.nan, np.inf, -np.inf, 1e9
    noisy[:2, :2] = np.finfo(np.float32).min
    clean_mapping, noisy_mapping = (fit_intensity_mapping([path]) for path in write_images(tmp_path, clean, noisy))
    assert noisy_mapping.to_json() == pytest.approx(clean_mapping.to_json(), abs=1)
    assert noisy_mapping.apply(noisy)[5, 10:60:10].tolist() == [255, 0, 0, 255, 0]


def test_small_defects_and_the_background_keep_their_contrast(tmp_path):
    samples = (30_000 + 200 * RAMP).astype(np.uint16)
    samples[10:12, 10:12] = 50_000
    samples[20:22, 10:12] = 31_000
    samples[30, 10:20] = 29_000
    levels = fit_intensity_mapping(write_images(tmp_path, samples)).apply(samples).astype(int)
    ascending = [0, levels[30, 10], levels[0, 0], levels[0, -1], levels[20, 10], levels[10, 10], 255]
    assert np.diff(ascending).min() >= 20


def test_eight_bit_images_are_neither_measured_nor_mapped(tmp_path):
    eight_bit, sixteen_bit = write_images(tmp_path, (255 * RAMP).astype(np.uint8), (9000 + 99 * RAMP).astype(np.uint16))
    assert fit_intensity_mapping([eight_bit]) is None
    mapping = fit_intensity_mapping([eight_bit, sixteen_bit])
    assert mapping == fit_intensity_mapping([sixteen_bit])
    assert read_image(eight_bit, intensity=mapping) == read_image(eight_bit)


def test_mixed_units_are_rejected(tmp_path):
    paths = write_images(tmp_path, RAMP.astype(np.float32), (4095 * RAMP).astype(np.uint16))
    with pytest.raises(FsdetError, match=r"0\.tiff.*1\.tiff.*same units"):
        fit_intensity_mapping(paths)


@given(values=st.lists(st.floats(-(2.0**40), 2.0**40, width=32), min_size=1, max_size=12))
def test_a_fitted_mapping_is_valid_and_monotonic(tmp_path_factory, values):
    samples = np.sort(np.array([values] * 2, np.float32))
    mapping = fit_intensity_mapping(write_images(tmp_path_factory.mktemp("image"), samples))
    assert IntensityMapping.from_json(json.loads(json.dumps(mapping.to_json(), allow_nan=False))) == mapping
    row = mapping.apply(samples)[0].astype(int)
    assert (np.diff(row) >= 0).all() and row[-1] < 255
    assert row[-1] - row[0] > 200 or min(values) == max(values)


def test_invert_round_trips():
    mapping = IntensityMapping(black=29_000, white=40_000, center=30_000, scale=200)
    levels = np.arange(256, dtype=np.uint8)
    np.testing.assert_array_equal(mapping.apply(mapping.invert(levels)), levels)


@pytest.mark.parametrize(
    "value", [[], {}, VALID | {"white": 0}, VALID | {"scale": 0}, VALID | {"black": "0"}, VALID | {"center": np.nan}]
)
def test_an_invalid_stored_mapping_is_rejected(value):
    with pytest.raises(ValueError, match="intensity must"):
        IntensityMapping.from_json(value)
