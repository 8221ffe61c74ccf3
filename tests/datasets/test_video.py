import av
import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fsdet_ext.datasets.media.frame_counter import FrameCounter
from fsdet_ext.datasets.media.inputs import read_frames
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.datasets.media.video import Video, write_video
from fsdet_ext.errors import FsdetError

FRAME_COUNT = 40
INDEX_BITS = 6
CODEC_BY_SUFFIX = {"mp4": "libx264", "mkv": "libx264", "ts": "libx264", "avi": "mpeg4", "flv": "flv", "asf": "wmv2"}


def make_frame(index):
    """Noise, with `index` in binary as black and white squares in the top row."""
    pixels = np.random.default_rng(index).integers(0, 256, (48, 16 * INDEX_BITS, 3), dtype=np.uint8)
    pixels[:16] = np.repeat(255 * (index >> np.arange(INDEX_BITS) & 1), 16)[:, None]
    return av.VideoFrame.from_ndarray(pixels, format="rgb24")


def decode_index(image):
    return sum((image.getpixel((16 * bit + 8, 8))[1] > 128) << bit for bit in range(INDEX_BITS))


def encode_video(path, timestamps=range(FRAME_COUNT), rotation=0):
    options = {"movflags": "faststart"} if path.suffix == ".mp4" else {}
    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(CODEC_BY_SUFFIX[path.suffix[1:]], 25, {"g": "10"})
        stream.codec_context.width = 16 * INDEX_BITS
        stream.codec_context.height = 48
        if rotation:
            stream.set_display_rotation(rotation)
        for index, timestamp in enumerate(timestamps):
            frame = make_frame(index)
            frame.pts = timestamp
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def overwrite_bytes(path, position, replacement):
    with path.open("r+b") as file:
        file.seek(position)
        file.write(replacement)


def check_recovery(path):
    """The last group of pictures decodes cleanly under its original indices, and every other frame is accounted for."""
    reader = read_frames(path)
    frames = dict(reader)
    assert [decode_index(frames[index]) for index in range(30, FRAME_COUNT)] == list(range(30, FRAME_COUNT))
    assert len(frames) + reader.lost_frame_count == FRAME_COUNT
    return reader.lost_frame_count


@pytest.mark.parametrize("suffix", CODEC_BY_SUFFIX)
@pytest.mark.parametrize("is_variable_rate", [False, True])
def test_an_intact_video_has_consecutive_indices(tmp_path, suffix, is_variable_rate):
    timestamps = [index + is_variable_rate * 4 * (index // 5) for index in range(FRAME_COUNT)]
    reader = read_frames(encode_video(tmp_path / f"a.{suffix}", timestamps), start=3)
    assert [(index, decode_index(image)) for index, image in reader] == [(n, n) for n in range(3, FRAME_COUNT)]
    assert reader.lost_frame_count == 0


def test_decoding_continues_after_a_corrupt_packet(tmp_path):
    path = encode_video(tmp_path / "a.mp4")
    with av.open(path) as container:
        packet = list(container.demux())[13]
    overwrite_bytes(path, packet.pos, b"\xff" * packet.size)
    assert check_recovery(path) == 1


@pytest.mark.parametrize("suffix", CODEC_BY_SUFFIX)
def test_indices_are_correct_after_a_zeroed_region(tmp_path, suffix):
    path = encode_video(tmp_path / f"a.{suffix}")
    overwrite_bytes(path, path.stat().st_size // 3, bytes(path.stat().st_size // 10))
    assert check_recovery(path) > 0


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "flv"])
def test_truncated_frames_are_counted(tmp_path, suffix):
    path = encode_video(tmp_path / f"a.{suffix}")
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    reader = read_frames(path)
    assert 10 < len(list(reader)) == FRAME_COUNT - reader.lost_frame_count < 30


@given(st.sets(st.integers(0, 29)))
def test_the_counter_skips_exactly_the_failed_packets(failed):
    counter = FrameCounter(frame_duration=1, has_presentation_timestamps=True)
    indices = []
    for start in range(0, 30, 3):
        for timestamp in (start + 2, start, start + 1):  # a reference frame, then two B-frames
            counter.add_packet(timestamp, timestamp in failed)
        indices += [counter.assign_index(n, n < start + 2) for n in range(start, start + 3) if n not in failed]
    counter.finish(0)
    assert indices == sorted(set(range(30)) - failed)
    assert counter.lost_frame_count == len(failed)


def test_timestamps_in_decoding_order_lose_no_frame():
    counter = FrameCounter(frame_duration=1, has_presentation_timestamps=True)
    for timestamp in range(4):
        counter.add_packet(timestamp, failed=False)
    indices = [counter.assign_index(*frame) for frame in ((0, False), (2, True), (3, True), (1, False))]
    assert (indices, counter.lost_frame_count) == ([0, 1, 2, 3], 0)


@pytest.mark.parametrize("rotation", [90, -90, 180])
def test_a_rotated_video_is_upright_as_in_opencv(tmp_path, rotation):
    path = encode_video(tmp_path / "a.mp4", range(2), rotation)
    expected = cv2.VideoCapture(str(path)).read()[1][..., ::-1]
    assert np.abs(np.asarray(next(iter(Video(path))), int) - expected).mean() < 10


@pytest.mark.parametrize(("pixel_format", "offset"), [("gray16le", 30_000), ("gray12le", 3000), ("gbrp10le", 500)])
def test_high_bit_depth_video_uses_the_mapping(tmp_path, pixel_format, offset):
    samples = np.tile(np.arange(offset, offset + 64, dtype=np.uint16), (16, 1))
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 25)
        stream.codec_context.width = 64
        stream.codec_context.height = 16
        stream.codec_context.pix_fmt = pixel_format
        frame = av.VideoFrame(64, 16, pixel_format)
        for plane in frame.planes:
            plane.update(samples.tobytes())
        container.mux([*stream.encode(frame), *stream.encode()])
    mapping = IntensityMapping(black=offset, white=offset + 64, center=offset + 32, scale=64)
    ((_, image),) = read_frames(tmp_path / "a.mkv", mapping)
    np.testing.assert_array_equal(np.asarray(image)[..., 1], mapping.apply(samples))


def test_a_playlist_is_not_followed(tmp_path):
    encode_video(tmp_path / "other.ts", range(3))
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.ts\n")
    with pytest.raises(FsdetError, match=r"list\.mp4 cannot be read as a video"):
        Video(tmp_path / "list.mp4")


def test_a_written_video_is_h264_with_its_index_first(tmp_path):
    with write_video(tmp_path / "a.mp4", 29.97) as write_frame:
        write_frame(Image.new("RGB", (65, 49), (200, 40, 90)))
        write_frame(Image.new("RGB", (20, 10), (200, 40, 90)))
    with av.open(tmp_path / "a.mp4") as container:
        context = container.streams.video[0].codec_context
        assert (context.name, context.pix_fmt) == ("h264", "yuv420p")
    content = (tmp_path / "a.mp4").read_bytes()
    assert content.index(b"moov") < content.index(b"mdat")
    video = Video(tmp_path / "a.mp4")
    assert video.fps == pytest.approx(29.97)
    np.testing.assert_allclose(np.stack(list(video)), np.full((2, 48, 64, 3), (200, 40, 90)), atol=3)


def test_an_interrupted_write_leaves_no_file(tmp_path):
    with pytest.raises(KeyboardInterrupt), write_video(tmp_path / "a.mp4", 25) as write_frame:
        write_frame(make_frame(0).to_image())
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
