import subprocess
import sys

import cv2
import numpy as np
import pytest
from PIL import Image

from fsdet_ext.datasets.media.inputs import count_frames, name_inputs, read_frames
from fsdet_ext.errors import FsdetError

LEVELS = 0, 100, 200


def write_pages(path, **options):
    pages = [Image.new("RGB", (40, 30), (level,) * 3) for level in LEVELS]
    pages[0].save(path, save_all=True, append_images=pages[1:], **options)
    return path


def read_levels(frames):
    return {index: image.getpixel((0, 0))[0] for index, image in frames}


@pytest.mark.parametrize("suffix", ["tiff", "gif", "png", "webp"])
def test_every_page_is_read(tmp_path, suffix):
    path = write_pages(tmp_path / f"pages.{suffix}", lossless=True)
    assert count_frames(path) == 3
    assert read_levels(read_frames(path)) == dict(enumerate(LEVELS))
    assert read_levels(read_frames(path, start=2)) == {2: 200}


def test_every_page_of_a_16_bit_color_tiff_is_read(tmp_path):
    cv2.imwritemulti(str(tmp_path / "a.tiff"), [np.full((4, 4, 3), level * 257, np.uint16) for level in LEVELS])
    assert read_levels(read_frames(tmp_path / "a.tiff")) == dict(enumerate(LEVELS))


def test_previews_are_not_pages(tmp_path):
    assert read_levels(read_frames(write_pages(tmp_path / "phone.jpg", format="MPO"))) == {None: 0}
    thumbnail = Image.new("RGB", (4, 3))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    Image.new("RGB", (40, 30), "white").save(tmp_path / "scan.tiff", save_all=True, append_images=[thumbnail])
    assert read_levels(read_frames(tmp_path / "scan.tiff")) == {None: 255}


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("kept_fraction", [0.668, 0.9])  # within the last page's header, and within its pixels
def test_a_truncated_page_is_counted(tmp_path, kept_fraction):
    path = write_pages(tmp_path / "pages.tiff")
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    frames = read_frames(path)
    assert read_levels(frames) == {0: 0, 1: 100}
    assert frames.lost_frame_count == 1


def test_an_unreadable_image_raises(tmp_path):
    (tmp_path / "empty.png").touch()
    with pytest.raises(FsdetError, match=r"empty\.png.*it is empty"):
        list(read_frames(tmp_path / "empty.png"))


def test_unsupported_files_are_counted(tmp_path):
    media = ["a.HEIC", "b.jfif", "c.ts", "d.flv"]
    unsupported = ["e.eps", "f.m3u8", "notes"]
    for name in [*media, *unsupported, ".DS_Store", "Thumbs.db", "a.detections.jpg", "predictions.json"]:
        (tmp_path / name).touch()
    skipped = []
    assert [path.name for path in name_inputs([tmp_path, tmp_path], skipped=skipped)] == media
    assert [path.name for path in skipped] == unsupported


def test_reading_a_jpeg_imports_no_optional_decoder(tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "a.jpg")
    program = (
        "import sys, pathlib; from fsdet_ext.datasets.media.inputs import read_frames; "
        "list(read_frames(pathlib.Path(sys.argv[1]))); print({'av', 'cv2', 'pillow_heif'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path / "a.jpg"], text=True) == "set()\n"
