"""Frame indices that remain correct when a video has corrupt or missing packets."""

import math
from bisect import bisect_left, bisect_right, insort

_MIN_FRAME_SPACING = 0.75  # in frame durations; a closer packet is a second field or an invisible reference frame
_MAX_GAP_FRAMES = 1000  # a longer gap is a timestamp discontinuity


class FrameCounter:
    """Matches decoded frames to the packets that were read. Timestamps and `frame_duration` are in stream ticks.

    A packet that yields no frame is a lost frame. A gap in the timestamps is lost frames only while
    `gaps_are_losses` is set: otherwise it is a variable frame rate.

    Without `has_presentation_timestamps`, as in AVI, timestamps are in decoding order and do not identify a frame.
    """

    def __init__(self, frame_duration: float, has_presentation_timestamps: bool) -> None:
        self.frame_duration = frame_duration
        self.has_presentation_timestamps = has_presentation_timestamps
        self.gaps_are_losses = False
        self.frame_count = 0  # decoded and lost
        self.lost_frame_count = 0
        self._pending: list[float] = []  # sorted timestamps of the packets that have no frame yet
        self._failed: set[float] = set()
        self._lost: set[float] = set()
        self._has_reordered_packets = False
        self._last_packet_timestamp: float | None = None
        self._last_frame_timestamp = -math.inf

    def add_packet(self, timestamp: float | None, failed: bool) -> None:
        previous = self._last_packet_timestamp
        if timestamp is None:
            timestamp = 0 if previous is None else previous + self.frame_duration
        self._has_reordered_packets |= previous is not None and timestamp < previous
        self._last_packet_timestamp = timestamp
        insort(self._pending, timestamp)
        if failed:
            self._failed.add(timestamp)

    def assign_index(self, timestamp: float | None, is_reordered: bool) -> int | None:
        """Return the index of the next decoded frame, or None if it comes so late that it was counted as lost.

        `is_reordered` marks a B-frame, which is decoded after a frame that it precedes.
        """
        if is_reordered and not self._has_reordered_packets:  # a remuxed raw stream has timestamps in decoding order
            self.has_presentation_timestamps = False
        if self.has_presentation_timestamps and timestamp is not None and timestamp in self._pending:
            end = bisect_left(self._pending, timestamp)
            start = min(end, bisect_right(self._pending, self._last_frame_timestamp))
        elif self.has_presentation_timestamps and timestamp in self._lost:
            return None
        else:
            start = 0
            end = next((index for index, value in enumerate(self._pending) if value not in self._failed), 0)
        self._drop_packets(start, end)
        if self._pending:
            self._advance_to(self._pending.pop(start))
        self.frame_count += 1
        return self.frame_count - 1

    def finish(self, truncated_frame_count: int) -> None:
        """Count the packets that are still without a frame, and the frames after the end of the data."""
        self._drop_packets(0, len(self._pending))
        self._add_lost_frames(truncated_frame_count)

    def _add_lost_frames(self, count: int) -> None:
        self.frame_count += count
        self.lost_frame_count += count

    def _drop_packets(self, start: int, end: int) -> None:
        for timestamp in self._pending[start:end]:
            spacing = (timestamp - self._last_frame_timestamp) / self.frame_duration
            if timestamp in self._failed or (self.has_presentation_timestamps and spacing >= _MIN_FRAME_SPACING):
                self._advance_to(timestamp)
                self._add_lost_frames(1)
                self._lost.add(timestamp)
        del self._pending[start:end]

    def _advance_to(self, timestamp: float) -> None:
        if self.gaps_are_losses and math.isfinite(self._last_frame_timestamp):
            elapsed_frames = round((timestamp - self._last_frame_timestamp) / self.frame_duration)
            if 1 < elapsed_frames <= _MAX_GAP_FRAMES:
                self._add_lost_frames(elapsed_frames - 1)
        self._last_frame_timestamp = timestamp
