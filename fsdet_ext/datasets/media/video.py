"""Reading and writing video with PyAV, which is imported on first use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from fractions import Fraction
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np
from PIL import Image

from fsdet_ext.datasets.media.decoding import MAX_PIXELS, Samples
from fsdet_ext.datasets.media.frame_counter import FrameCounter
from fsdet_ext.datasets.media.images import convert_samples
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.datasets.media.packets import PacketReader, probe_constant_rate
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import atomic_write

if TYPE_CHECKING:
    from av import VideoFrame, VideoStream
    from av.container import InputContainer, OutputContainer

# FFmpeg's self-contained video formats. Playlists and manifests (hls, dash, concat) would open other files or URLs.
_SUFFIXES_BY_DEMUXER = {
    "mov": (".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mj2"),
    "matroska": (".mkv", ".webm"),
    "avi": (".avi", ".divx"),
    "mpegts": (".ts", ".mts", ".m2ts", ".m2t"),
    "mpeg": (".mpg", ".mpeg", ".vob"),
    "asf": (".asf", ".wmv"),
    "flv": (".flv",),
    "live_flv": (),
    "ogg": (".ogv",),
    "mxf": (".mxf",),
    "nut": (".nut",),
    "rm": (".rm", ".rmvb"),
    "dv": (".dv",),
    "wtv": (".wtv",),
    "ivf": (".ivf",),
    "dhav": (".dav",),
    "cine": (".cine",),
    "ser": (".ser",),
    "yuv4mpegpipe": (".y4m",),
    "h264": (".h264", ".264", ".avc"),
    "hevc": (".h265", ".265", ".hevc"),
    "vvc": (".h266", ".vvc"),
    "obu": (".obu",),
    "m4v": (),
    "mpegvideo": (".m1v", ".m2v"),
    "mjpeg": (".mjpeg", ".mjpg"),
    "mpjpeg": (),
    "jpeg_pipe": (),
    "gif": (),
}
SUFFIXES = tuple(chain.from_iterable(_SUFFIXES_BY_DEMUXER.values()))
DRAWN_SUFFIX = ".detections.mp4"

_DEFAULT_FPS = 25.0
_MAX_FPS = 1000
# The next presets take two to three times as long. CABAC and deblocking are cheap, and reduce the size.
_ENCODER_OPTIONS = {"crf": "22", "preset": "ultrafast", "x264-params": "cabac=1:deblock=0"}
_MAX_SINGLE_THREAD_PIXELS = 1280 * 720  # up to this size, more encoder threads only compete with the model
_VARIABLE_RATE_TIME_BASE = Fraction(1, 1000)


class WriteFrame(Protocol):
    def __call__(self, image: Image.Image, timestamp: float | None = None, /) -> None: ...


class Video:
    """Iterates over the decodable frames as upright 8-bit RGB.

    `rate` is in frames per second. `declared_frame_count` is the header's frame count, which may be wrong or 0.
    `lost_frame_count` is set when an iteration ends.
    """

    def __init__(self, path: Path, intensity: IntensityMapping | None = None) -> None:
        self.path = path
        self.intensity = intensity
        self.lost_frame_count = 0
        with self._open() as (container, stream):
            fps = stream.average_rate or stream.guessed_rate or 0
            self.fps = float(fps) if 0 < fps <= _MAX_FPS else _DEFAULT_FPS
            self.declared_frame_count = stream.frames or max(0, round((container.duration or 0) / 1e6 * self.fps))

    def __iter__(self) -> Iterator[Image.Image]:
        return (image for _, image in self.read_frames())

    def read_frames(self, start: int = 0) -> Iterator[tuple[int, Image.Image]]:
        """Yield (frame index, image) from index `start` on. The indices skip lost frames."""
        from av.video.frame import PictureType

        with self._open() as (container, stream):
            is_constant_rate = probe_constant_rate(container, stream, self.fps)
        with self._open() as (container, stream):
            packets = PacketReader(container, stream, self.fps, is_constant_rate)
            counter = FrameCounter(packets.frame_duration, packets.has_presentation_timestamps)
            converter = FrameConverter(self.intensity)
            for frame in _decode_frames(packets, counter):
                is_reordered = frame.pict_type == PictureType.B and stream.codec_context.has_b_frames
                index = counter.assign_index(frame.pts, is_reordered)
                if index is not None and index >= start:
                    yield index, converter.convert_frame(frame)
            counter.finish(packets.count_truncated_frames())
        self.lost_frame_count = counter.lost_frame_count
        if counter.frame_count == counter.lost_frame_count:
            raise FsdetError(f"{self.path} cannot be read as a video: no frame decodes. Replace or remove it.")

    @contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        import av

        options = {"format_whitelist": ",".join(_SUFFIXES_BY_DEMUXER), "protocol_whitelist": "file"}
        try:
            container = av.open(f"file:{self.path.resolve()}", container_options=options)
        except av.FFmpegError as error:
            raise FsdetError(
                f"{self.path} cannot be read as a video ({error.strerror}). "
                "An MP4 whose recording was interrupted has no index, and playlists are not read."
            ) from error
        with container:
            try:
                stream = select_video_stream(container)
            except FsdetError as error:
                raise FsdetError(f"{self.path} cannot be read as a video: {error}.") from None
            yield container, stream


def select_video_stream(container: InputContainer) -> VideoStream:
    """Return the main video stream, with a limit on its frame size. An FsdetError's message is only the reason."""
    import av

    stream = container.streams.best("video")
    if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
        raise FsdetError("it has no video stream in a known codec")
    if stream.codec_context.width * stream.codec_context.height > MAX_PIXELS:
        raise FsdetError(f"it is over the limit of {MAX_PIXELS // 10**6} megapixels per frame")
    stream.codec_context.options["max_pixels"] = str(MAX_PIXELS)  # the size can change within a stream
    return stream


def _decode_frames(packets: PacketReader, counter: FrameCounter) -> Iterator[VideoFrame]:
    import av

    for packet, timestamp in packets:
        try:
            frames = packets.stream.decode(packet)
        except av.FFmpegError:
            frames = None
        counter.gaps_are_losses = packets.gaps_are_losses
        if not packet.is_discard:  # an edit list hides these
            counter.add_packet(timestamp, failed=frames is None)
        yield from frames or ()
    with suppress(av.FFmpegError):
        yield from packets.stream.decode(None)


class FrameConverter:
    """Converts one stream's frames to upright 8-bit RGB. Reusing the scaler saves more than a conversion costs."""

    def __init__(self, intensity: IntensityMapping | None) -> None:
        from av.video.reformatter import VideoReformatter

        self.intensity = intensity
        self._reformatter = VideoReformatter()

    def convert_frame(self, frame: VideoFrame) -> Image.Image:
        bit_depth = max(component.bits for component in frame.format.components)
        if bit_depth <= 8 or (bit_depth < 16 and self.intensity is None):
            image = Image.fromarray(self._reformatter.reformat(frame, format="rgb24", threads=1).to_ndarray())
        else:
            image = convert_samples(self._read_samples(frame, bit_depth), self.intensity)
        return image.rotate(90 * round(frame.rotation / 90), expand=True) if frame.rotation else image

    def _read_samples(self, frame: VideoFrame, bit_depth: int) -> Samples:
        is_gray = frame.format.name.startswith("gray")
        if bit_depth > 16:
            return frame.to_ndarray(format="grayf32le" if is_gray else "gbrpf32le")
        samples = frame.to_ndarray(format="gray16le" if is_gray else "rgb48le")
        # That scales to 16 bits, as tools that extract frames do. A camera's still images hold unscaled values.
        if self.intensity and self.intensity.center < 2**bit_depth:
            return samples.astype(np.uint16) >> (16 - bit_depth)
        return samples


@contextmanager
def write_video(path: Path, fps: float | None) -> Iterator[WriteFrame]:
    """Yield a function that appends a frame to an H.264 MP4. Every frame is resized to the size of the first.

    Without `fps` the frame rate is variable, and the function also takes a timestamp in seconds.
    No file is written if there is no frame, or if the block raises.
    """
    encoder: _Encoder | None = None
    with ExitStack() as stack:

        def write_frame(image: Image.Image, timestamp: float | None = None) -> None:
            nonlocal encoder
            if encoder is None:
                partial_path = stack.enter_context(atomic_write(path))
                encoder = stack.enter_context(_open_encoder(partial_path, path, fps, image.size))
            encoder.write_frame(image, timestamp)

        yield write_frame


class _Encoder:
    def __init__(self, container: OutputContainer, fps: float | None, size: tuple[int, int]) -> None:
        from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

        self.container = container
        self._reformatter = VideoReformatter()
        self._first_timestamp: float | None = None
        self._last_pts = -1
        rate = Fraction(fps or _DEFAULT_FPS).limit_denominator(1001)
        self.stream = container.add_stream("libx264", rate, _ENCODER_OPTIONS)
        width, height = (max(2, length - length % 2) for length in size)  # 4:2:0 needs even sizes
        self.size = width, height
        context = self.stream.codec_context
        context.width, context.height = self.size
        context.thread_count = 1 if width * height <= _MAX_SINGLE_THREAD_PIXELS else 0
        if fps is None:
            context.time_base = _VARIABLE_RATE_TIME_BASE
        context.pix_fmt = "yuv420p"
        context.colorspace = Colorspace.ITU709
        context.color_range = ColorRange.MPEG
        context.color_primaries = ColorPrimaries.BT709
        context.color_trc = ColorTrc.BT709

    def write_frame(self, image: Image.Image, timestamp: float | None) -> None:
        import av

        if image.mode != "RGB" or image.size != self.size:
            image = image.convert("RGB").resize(self.size)
        frame = av.VideoFrame.from_numpy_buffer(np.asarray(image), format="rgb24")
        frame = self._reformatter.reformat(
            frame, format="yuv420p", dst_colorspace="ITU709", dst_color_range="MPEG", threads=1
        )
        frame.pts = self._last_pts = self._compute_pts(timestamp)
        self.container.mux(self.stream.encode(frame))

    def _compute_pts(self, timestamp: float | None) -> int:
        if timestamp is None:
            return self._last_pts + 1
        if self._first_timestamp is None:
            self._first_timestamp = timestamp
        return max(self._last_pts + 1, round((timestamp - self._first_timestamp) / _VARIABLE_RATE_TIME_BASE))


@contextmanager
def _open_encoder(partial_path: Path, path: Path, fps: float | None, size: tuple[int, int]) -> Iterator[_Encoder]:
    """Write `partial_path`. Errors name the final `path`."""
    import av

    try:
        with av.open(f"file:{partial_path.resolve()}", "w", "mp4", {"movflags": "+faststart"}) as container:
            encoder = _Encoder(container, fps, size)
            yield encoder
            container.mux(encoder.stream.encode(None))
    except av.FFmpegError as error:
        raise FsdetError(f"Could not write the {size[0]}x{size[1]} video {path}: {error.strerror}.") from error
