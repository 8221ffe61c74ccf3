from collections import Counter
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps, TiffImagePlugin

from fsdet_ext.datasets.examples import Example, limit_per_class, list_directory_examples
from fsdet_ext.datasets.media.images import check_images, count_pages, find_images, read_image, read_image_size
from fsdet_ext.errors import FsdetError

RAMP = np.tile(np.arange(0, 256, 17, dtype=np.uint8), (4, 1))


@pytest.mark.parametrize(
    ("name", "image"),
    [
        ("gray.bmp", Image.fromarray(RAMP)),
        ("palette.png", Image.fromarray(RAMP).convert("P")),
        ("cmyk.tiff", Image.fromarray(RAMP).convert("CMYK")),
        ("transparent.png", Image.fromarray(np.dstack([0 * RAMP] * 3 + [255 - RAMP]))),
        ("16.png", Image.fromarray(RAMP.astype(np.uint16) * 257)),
        ("12_in_16.tiff", Image.fromarray(RAMP.astype(np.uint16) * 16)),
        ("float.tiff", Image.fromarray(RAMP.astype(np.float32) / 255)),
    ],
)
def test_every_mode_decodes_to_the_same_rgb(tmp_path, name, image):
    image.save(tmp_path / name)
    np.testing.assert_allclose(np.asarray(read_image(tmp_path / name)), np.dstack([RAMP] * 3), atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_label_size_decides_the_rotation(tmp_path, suffix):
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.new("RGB", (60, 40))
    image.paste("white", (0, 0, 20, 20))
    path = tmp_path / f"rotated.{suffix}"
    image.save(path, exif=exif)
    assert read_image(path).size == read_image(path, (40, 60)).size == (40, 60)
    assert min(read_image(path).getpixel((35, 5))) > 200
    stored = read_image(path, (60, 40))
    assert stored.size == (60, 40) and min(stored.getpixel((5, 5))) > 200
    check_images([path, path], [(40, 60), (60, 40)])
    with pytest.raises(FsdetError, match="is 40x60, but its labels say 30x20"):
        check_images([path], [(30, 20)])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_corrupt_and_oversized_images_are_named(tmp_path):
    Image.effect_noise((99, 99), 50).save(tmp_path / "truncated.jpg")
    (tmp_path / "truncated.jpg").write_bytes((tmp_path / "truncated.jpg").read_bytes()[:2000])
    (tmp_path / "empty.png").touch()
    Image.new("1", (10000, 9500)).save(tmp_path / "huge.png")
    with pytest.raises(FsdetError, match=r"(?s)3 of 3.*empty\.png.*huge\.png is over the limit.*truncated\.jpg"):
        check_images(find_images(tmp_path), [(99, 99)] * 3)


def test_find_images_skips_system_files_and_symlink_cycles(tmp_path):
    for name in ("a/1.JPG", "a/._1.jpg", "a/Thumbs.db", "__MACOSX/a/1.jpg", ".git/x.png", "b/2.webp", "stray.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert find_images(tmp_path) == [tmp_path / name for name in ("stray.png", "a/1.JPG", "b/2.webp")]
    assert list_directory_examples(tmp_path) == [Example(tmp_path / "a/1.JPG", 0), Example(tmp_path / "b/2.webp", 1)]
    with pytest.raises(FsdetError, match="one directory of images per class"):
        list_directory_examples(tmp_path / "a")


@given(st.lists(st.integers(0, 3), max_size=60), st.integers(1, 12))
def test_limit_per_class_keeps_exactly_the_limit(labels, limit):
    kept = limit_per_class([Example(Path(), label) for label in labels], limit)
    expected = {label: min(count, limit) for label, count in Counter(labels).items()}
    assert Counter(example.label for example in kept) == expected


@pytest.mark.parametrize("suffix", ["jfif", "avif", "heic", "gif", "jp2", "ppm", "tga", "qoi"])
def test_other_formats_are_listed_and_decoded(tmp_path, suffix):
    image = Image.new("RGB", (64, 32), (200, 40, 90))
    path = tmp_path / f"image.{suffix}"
    (pillow_heif.from_pillow(image) if suffix == "heic" else image).save(path)
    assert find_images(tmp_path) == [path]
    assert (read_image_size(path), count_pages(path)) == ((64, 32), 1)
    np.testing.assert_allclose(np.asarray(read_image(path)), np.asarray(image), atol=4)


def test_postscript_is_not_opened(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "page.jpg", "EPS")
    with pytest.raises(FsdetError, match=r"page\.jpg.*not in a supported format"):
        read_image(tmp_path / "page.jpg")


@pytest.mark.parametrize(
    ("suffix", "dtype", "white"),
    [("png", np.uint16, 4095), ("tiff", np.uint16, 4095), ("ppm", np.uint16, 1023), ("tiff", np.float32, 1)],
)
def test_high_bit_depth_color_is_not_truncated(tmp_path, suffix, dtype, white):
    expected = np.dstack([RAMP, RAMP // 2, 255 - RAMP])
    path = tmp_path / f"color.{suffix}"
    cv2.imwrite(str(path), (expected[..., ::-1] / 255 * white).astype(dtype), [cv2.IMWRITE_TIFF_COMPRESSION, 1])
    check_images([path], [(16, 4)])
    np.testing.assert_allclose(np.asarray(read_image(path)), expected, atol=1)


def test_a_hot_pixel_does_not_change_the_other_pixels(tmp_path):
    samples = RAMP.astype(np.uint16) * 4
    samples[0, 0] = 65535
    Image.fromarray(samples).save(tmp_path / "hot.png")
    levels = np.asarray(read_image(tmp_path / "hot.png"))[..., 0]
    assert levels[0, 0] == 255
    np.testing.assert_allclose(levels[1:], RAMP[1:], atol=1)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tiff", "16.tiff"])
def test_every_exif_orientation_matches_pillow(tmp_path, suffix, orientation):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 10), dtype=np.uint8)
    reference = Image.fromarray(pixels)
    reference.getexif()[0x0112] = orientation
    stored = Image.fromarray(pixels.astype(np.uint16) * 257) if suffix == "16.tiff" else Image.fromarray(pixels)
    path = tmp_path / f"image.{suffix}"
    stored.save(path, exif=reference.getexif())
    expected = ImageOps.exif_transpose(reference).convert("RGB")
    assert read_image_size(path) == expected.size
    np.testing.assert_array_equal(read_image(path), expected)


def test_metadata_does_not_reach_a_saved_copy(tmp_path):
    exif = Image.Exif()
    exif[0x010E] = "secret description"
    Image.new("RGB", (8, 8)).save(
        tmp_path / "a.jpg", comment="secret comment", exif=exif, icc_profile=b"secret profile"
    )
    for name in ("copy.jpg", "copy.png"):
        read_image(tmp_path / "a.jpg").save(tmp_path / name)
        assert b"secret" not in (tmp_path / name).read_bytes()
    assert read_image(tmp_path / "a.jpg").info == {}


def test_a_16_bit_tiff_with_separate_color_planes(tmp_path):
    expected = np.dstack([RAMP, RAMP // 2, 255 - RAMP])
    plane_size = 2 * RAMP.size
    tags = TiffImagePlugin.ImageFileDirectory_v2()
    tags.update({256: 16, 257: 4, 258: (16,) * 3, 259: 1, 262: 2, 277: 3, 278: 4, 279: (plane_size,) * 3, 284: 2})
    tags[273] = 0, plane_size, 2 * plane_size  # strip offsets, which Pillow makes relative to the end of the tags
    with (tmp_path / "planar.tiff").open("wb") as file:
        tags.save(file)
        file.write((expected.astype("<u2") * 16).transpose(2, 0, 1).tobytes())
    np.testing.assert_allclose(np.asarray(read_image(tmp_path / "planar.tiff")), expected, atol=1)
