"""The frames of a camera or a network stream. A thread receives them all, and keeps only the newest."""

from __future__ import annotations

import errno
import logging
import sys
import threading
import time
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from PIL import Image

from fsdet_ext.datasets.media.addresses import CAMERA_SCHEME, DEFAULT_RECONNECT_TIMEOUT, LiveAddress
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.datasets.media.video import FrameConverter, select_video_stream
from fsdet_ext.errors import FsdetError

if TYPE_CHECKING:
    from av import FFmpegError, VideoFrame
    from av.container import InputContainer

log = logging.getLogger(__name__)

# All in seconds.
_OPEN_TIMEOUT = 5.0
_READ_TIMEOUT = 10.0
_FRAME_TIMEOUT = 30.0  # while data arrives; covers the wait for the first keyframe
_RECONNECT_INTERVAL = 0.5
_POLL_INTERVAL = 0.1
_JOIN_TIMEOUT = 1.0  # a blocked read cannot be cancelled, so its thread is left to time out

_NETWORK_OPTIONS = {"probesize": "32", "fpsprobesize": "0"}  # the minimum: probing delays the first frame
_RTSP_OPTIONS = {"protocol_whitelist": "tcp,tls,rtp,udp", "rtsp_flags": "prefer_tcp", "allowed_media_types": "video"}
# A playlist would open other URLs.
_HTTP_OPTIONS = {"protocol_whitelist": "http,https,httpproxy,tcp,tls", "format_whitelist": "mpjpeg,mjpeg"}
_TLS_SCHEMES = "https", "rtsps"
_NOT_MJPEG_REASON = "it is not an MJPEG stream; download an image or a video file first"


@dataclass(frozen=True)
class LiveFrame:
    index: int  # among the received frames, so it skips the dropped ones
    timestamp: float  # of its arrival, in Unix time
    image: Image.Image  # upright 8-bit RGB

    def format_time(self) -> str:
        return datetime.fromtimestamp(self.timestamp, UTC).isoformat(timespec="milliseconds")


class LiveSource:
    """Reads `address` once. No exception or log record that it creates holds the address's credentials.

    `dropped_frame_count` counts the frames before the last yielded one that were replaced by a newer frame.
    `reconnect_count` counts the connections that were restored.

    Args:
        reconnect_timeout: Seconds after the loss of the source until `read_frames` raises FsdetError.
    """

    def __init__(
        self,
        address: LiveAddress,
        intensity: IntensityMapping | None = None,
        reconnect_timeout: float = DEFAULT_RECONNECT_TIMEOUT,
    ) -> None:
        self.address = address
        self.reconnect_timeout = reconnect_timeout
        self.dropped_frame_count = 0
        self.reconnect_count = 0
        self._converter = FrameConverter(intensity)
        self._condition = threading.Condition()
        self._newest: tuple[int, float, VideoFrame] | None = None
        self._received_count = 0
        self._loss_time: float | None = None
        self._error_message: str | None = None
        self._is_stopped = False

    def read_frames(self, max_frames: int | None = None) -> Generator[LiveFrame]:
        """Connect, and yield the newest frame each time that one is requested, until `max_frames` or `stop`.

        Raises FsdetError if the first connection fails. Closing the generator disconnects.
        """
        receiver = threading.Thread(target=self._receive_frames, name="fsdet-live", daemon=True)
        receiver.start()
        yielded_count = 0
        try:
            while yielded_count != max_frames and (newest := self._take_newest_frame()):
                index, timestamp, frame = newest
                self.dropped_frame_count = index - yielded_count
                yielded_count += 1
                yield LiveFrame(index, timestamp, self._converter.convert_frame(frame))
        finally:
            self.stop()
            receiver.join(_JOIN_TIMEOUT)

    def stop(self) -> None:
        """End `read_frames` without an error. It takes no lock, so a signal handler may call it."""
        self._is_stopped = True

    def format_statistics(self) -> str:
        return f"{self.address}: {self.dropped_frame_count} frames dropped, {self.reconnect_count} reconnections"

    def _take_newest_frame(self) -> tuple[int, float, VideoFrame] | None:
        with self._condition:
            while not self._is_stopped:
                if newest := self._newest:
                    self._newest = None
                    return newest
                if self._error_message:
                    raise FsdetError(self._error_message)
                self._condition.wait(_POLL_INTERVAL)
        return None

    def _receive_frames(self) -> None:
        """The thread's loop. Only the text of a failure leaves it, since PyAV's exceptions hold the URL."""
        while True:
            reason = self._read_connection()
            if self._is_stopped:
                return
            if not self._received_count:
                self._error_message = f"{self.address} cannot be opened: {reason}."
                return
            if self._loss_time is None:
                self._loss_time = time.monotonic()
                log.warning("Lost %s: %s. Reconnecting", self.address, reason)
            if time.monotonic() - self._loss_time >= self.reconnect_timeout:
                self._error_message = (
                    f"{self.address} was lost and did not reconnect within {self.reconnect_timeout:g} s: {reason}."
                )
                return
            time.sleep(_RECONNECT_INTERVAL)
            if self._is_stopped:
                return

    def _read_connection(self) -> str:
        """Publish the frames of one connection, and return why it ended."""
        import av.logging

        try:
            # If the caller has enabled FFmpeg's log, it would show the URL and the Authorization header.
            with av.logging.Capture() as log_records, _open_container(self.address) as container:
                stream = select_video_stream(container)
                deadline = time.monotonic() + _FRAME_TIMEOUT
                for packet in container.demux():
                    log_records.clear()
                    if self._is_stopped:
                        break
                    if time.monotonic() > deadline:
                        return f"no frame decoded for {_FRAME_TIMEOUT:g} s"
                    if packet.stream_index == stream.index and not packet.is_corrupt:
                        with suppress(av.FFmpegError):
                            for frame in stream.decode(packet):
                                self._publish_frame(frame)
                                deadline = time.monotonic() + _FRAME_TIMEOUT
            return "the stream ended"
        except av.FFmpegError as error:
            return _describe_error(error)
        except FsdetError as error:
            return str(error)
        except Exception as error:  # an uncaught one would be printed with its arguments, and block the consumer
            return type(error).__name__

    def _publish_frame(self, frame: VideoFrame) -> None:
        if self._loss_time is not None:
            log.warning("Reconnected to %s after %.1f s", self.address, time.monotonic() - self._loss_time)
            self.reconnect_count += 1
            self._loss_time = None
        with self._condition:
            self._newest = self._received_count, time.time(), frame
            self._received_count += 1
            self._condition.notify()


def _open_container(address: LiveAddress) -> InputContainer:
    """An FsdetError's message is only the reason."""
    import av

    try:
        container = _connect(address)
    except av.FFmpegError as error:
        raise FsdetError(_describe_open_error(error, address)) from None
    if address.scheme.startswith("http") and container.format.name == "mjpeg" and container.size:
        container.close()
        raise FsdetError(_NOT_MJPEG_REASON)  # a file would repeat on each reconnection
    return container


def _connect(address: LiveAddress) -> InputContainer:
    import av

    timeouts = _OPEN_TIMEOUT, _READ_TIMEOUT
    if address.scheme == CAMERA_SCHEME:
        device, format_name, options = _get_camera_device(int(address.location))
        return av.open(device, "r", format_name, container_options=options, timeout=timeouts)
    options = _NETWORK_OPTIONS | (_HTTP_OPTIONS if address.scheme.startswith("http") else _RTSP_OPTIONS)
    if address.scheme in _TLS_SCHEMES:
        import ssl

        ca_file = ssl.get_default_verify_paths().cafile  # $SSL_CERT_FILE, or the system's
        options |= {"tls_verify": "1"} | ({"ca_file": ca_file} if ca_file else {})
    return av.open(address.location, "r", container_options=options, timeout=timeouts)


def _get_camera_device(index: int) -> tuple[str, str, dict[str, str]]:
    """Return FFmpeg's device name, input format and options for this platform."""
    import av

    if sys.platform == "darwin":
        return f"{index}:none", "avfoundation", {"framerate": "30"}  # few cameras have its default, 29.97
    if sys.platform == "win32":
        devices = [device for device in av.enumerate_input_devices("dshow") if "video" in device.media_types]
        if index >= len(devices):
            raise FsdetError(f"there are {len(devices)} cameras")
        return f"video={devices[index].name}", "dshow", {}
    return f"/dev/video{index}", "v4l2", {}


def _describe_error(error: FFmpegError) -> str:
    import av

    return "timed out" if isinstance(error, av.ExitError) else str(error.strerror)  # PyAV's timeout interrupts FFmpeg


def _describe_open_error(error: FFmpegError, address: LiveAddress) -> str:
    import av

    if address.scheme == CAMERA_SCHEME and isinstance(error, FileNotFoundError):
        return f"there is no such camera, and no file or directory named {address.location}"
    if address.scheme.startswith("http") and (isinstance(error, av.InvalidDataError) or error.errno == errno.EINVAL):
        return _NOT_MJPEG_REASON
    if address.scheme.startswith("rtsp") and isinstance(error, av.InvalidDataError):  # the demuxer masks a timeout
        return "timed out, or the reply is not RTSP"
    if address.scheme != CAMERA_SCHEME and error.errno == errno.EIO:  # FFmpeg's code for both causes
        tls_cause = ", or the certificate is not trusted (set SSL_CERT_FILE)" if address.scheme in _TLS_SCHEMES else ""
        return f"I/O error; the host name may be unknown{tls_cause}"
    return _describe_error(error)
