"""Reading a video's packets, with the evidence that each container format gives of missing ones."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from av import Packet, VideoStream
    from av.container import InputContainer

_INDEXED_FORMATS = "mov", "avi"  # an index lists every packet
_CONTIGUOUS_FORMATS = "matroska", "flv"  # packets follow each other with only a short header between them
_FRAGMENTING_FORMATS = "mpegts", "mpeg", "asf"  # packets are split and padded, so only timestamps show a loss

_MAX_PACKET_HEADER_BYTES = 64
_MIN_TRUNCATION_SECONDS = 0.2  # a stated duration is not exact
_PROBED_PACKET_COUNT = 500
_MIN_REGULAR_INTERVAL_FRACTION = 0.9
_INTERVAL_TOLERANCE = 0.1  # in frame durations


class PacketReader:
    """Iterates over (packet, timestamp in stream ticks) for `stream`, up to the end of the readable data.

    `gaps_are_losses` says whether a gap in the timestamps so far means missing packets rather than a variable
    frame rate. Without `has_presentation_timestamps`, the timestamps are in decoding order.
    """

    def __init__(self, container: InputContainer, stream: VideoStream, fps: float, is_constant_rate: bool) -> None:
        from av.format import Flags

        assert stream.time_base
        self.container = container
        self.stream = stream
        self.fps = fps
        self.frame_duration = 1 / fps / stream.time_base
        self.format_name = _get_format_name(container)
        is_raw_stream = container.format.flags & Flags.no_timestamps.value
        is_reordered_asf = self.format_name == "asf" and stream.codec_context.has_b_frames
        self.has_presentation_timestamps = not (is_raw_stream or is_reordered_asf or self.format_name == "avi")
        # Probing adds entries to the index of a truncated AVI, so its last entry says whether it is complete.
        entries = stream.index_entries if self.format_name in _INDEXED_FORMATS else ()
        self._positions = np.array([entry.pos for entry in entries], np.int64)
        self._uses_avi_index = self.format_name == "avi" and len(entries) > 0 and _reaches_end(stream)
        self.gaps_are_losses = is_constant_rate or self._uses_avi_index
        self._packet_count = 0  # of `stream`, up to the last one read
        self._end_position: int | None = None
        self._end_seconds = 0.0  # of any stream

    def __iter__(self) -> Iterator[tuple[Packet, float | None]]:
        for packet in _demux(self.container):
            self._track_position(packet)
            if packet.stream_index == self.stream.index:
                yield packet, self._count_packet(packet)

    def count_truncated_frames(self) -> int:
        """Return the number of frames that the header states after the last packet read."""
        if self.format_name == "mov" or self._uses_avi_index:
            return max(0, len(self._positions) - self._packet_count)
        if self.format_name == "avi":
            stated_seconds = float(self.stream.frames * (self.stream.time_base or 0))
        elif self.format_name in _CONTIGUOUS_FORMATS:
            stated_seconds = (self.container.duration or 0) / 1e6
        else:
            return 0
        missing_seconds = stated_seconds - self._end_seconds
        return round(missing_seconds * self.fps) if missing_seconds > _MIN_TRUNCATION_SECONDS else 0

    def _count_packet(self, packet: Packet) -> float | None:
        """Return the packet's timestamp. The AVI demuxer's timestamp only counts the packets that it has read."""
        if self._uses_avi_index and packet.pos is not None:
            self._packet_count = int(np.searchsorted(self._positions, packet.pos, "right"))
            return self._packet_count * self.frame_duration
        self._packet_count += 1
        return packet.pts if self.has_presentation_timestamps else packet.dts

    def _track_position(self, packet: Packet) -> None:
        timestamp = packet.dts if packet.pts is None or self.format_name == "avi" else packet.pts
        if timestamp is not None and packet.time_base:
            duration_seconds = float((packet.duration or 0) * packet.time_base) or 1 / self.fps
            self._end_seconds = max(self._end_seconds, float(timestamp * packet.time_base) + duration_seconds)
        if self.format_name in _CONTIGUOUS_FORMATS and packet.pos is not None:
            previous_end = self._end_position or packet.pos
            self.gaps_are_losses |= packet.pos - previous_end > _MAX_PACKET_HEADER_BYTES
            self._end_position = max(previous_end, packet.pos) + packet.size  # laced packets share a position
        self.gaps_are_losses |= self.format_name in _FRAGMENTING_FORMATS and packet.is_corrupt


def probe_constant_rate(container: InputContainer, stream: VideoStream, fps: float) -> bool:
    """Return whether a format that shows a loss only in its timestamps has regular ones. Consumes packets."""
    if _get_format_name(container) not in _FRAGMENTING_FORMATS:
        return False
    packets = (packet for packet in _demux(container) if packet.stream_index == stream.index)
    timestamps = [packet.dts for packet in islice(packets, _PROBED_PACKET_COUNT) if packet.dts is not None]
    intervals = np.diff(timestamps) * float(stream.time_base or 0) * fps
    is_regular = np.abs(intervals - 1) < _INTERVAL_TOLERANCE
    return bool(is_regular.size and is_regular.mean() >= _MIN_REGULAR_INTERVAL_FRACTION)


def _demux(container: InputContainer) -> Iterator[Packet]:
    import av

    # PyAV raises IndexError for a stream that corrupt data adds after the header.
    with suppress(av.FFmpegError, IndexError):
        yield from (packet for packet in container.demux() if packet.size)


def _get_format_name(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def _reaches_end(stream: VideoStream) -> bool:
    return stream.index_entries[-1].timestamp >= stream.frames - 2  # the last frame may be followed by an empty one
