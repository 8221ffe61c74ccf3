"""Track ids and object counts for a sequence of frames, with ByteTrack (Zhang et al., 2022) from `trackers`."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from fsdet_ext.errors import FsdetError
from fsdet_ext.visualization.draw import Detection

_MIN_CONSECUTIVE_FRAMES = 2
_MAX_MISSED_FRAMES = 30  # processed frames, not seconds: a slow model on a live source must not lose every track
_BOX_BUFFER_RATIO = 0.5  # boxes are matched at twice their size, since a new track has no velocity yet


class TrackedDetection(Detection):
    track_id: int | None  # from 1; None until the track is confirmed


class ObjectTracker:
    """Tracks one source. `totals` counts each track once, under the class that it had in most frames.

    The tracker gets no scores, because their scale differs between models and between classes. Every detection that
    passed the model's thresholds can start or continue a track, and ByteTrack's low-score stage is unused.
    """

    def __init__(self) -> None:
        try:
            from trackers import BIoU, ByteTrackTracker
        except ImportError as error:
            raise FsdetError(f"Tracking needs `pip install trackers`, the `track` extra ({error}).") from error
        self.totals: Counter[str] = Counter()
        self._label_counts: dict[int, Counter[str]] = {}  # of the active tracks
        self._tracker = ByteTrackTracker(
            lost_track_buffer=_MAX_MISSED_FRAMES,
            minimum_consecutive_frames=_MIN_CONSECUTIVE_FRAMES,
            iou=BIoU(_BOX_BUFFER_RATIO),
        )

    def track_detections(self, detections: Sequence[Detection]) -> list[TrackedDetection]:
        """Return the next frame's `detections`, in their order, each with its `track_id`."""
        from supervision import Detections

        boxes = np.array([detection["box"] for detection in detections], float).reshape(-1, 4)
        matched = self._tracker.update(Detections(boxes, data={"index": np.arange(len(boxes))}))
        tracked = [TrackedDetection(**detection, track_id=None) for detection in detections]
        for index, tracker_id in zip(matched.data.get("index", ()), np.asarray(matched.tracker_id), strict=True):
            if tracker_id >= 0:
                tracked[index]["track_id"] = int(tracker_id) + 1
                self._count_label(int(tracker_id), detections[index]["label"])
        for tracker_id in self._label_counts.keys() - {track.tracker_id for track in self._tracker.tracks}:
            del self._label_counts[tracker_id]
        return tracked

    def _count_label(self, tracker_id: int, label: str) -> None:
        label_counts = self._label_counts.setdefault(tracker_id, Counter())
        if label_counts:
            self.totals[label_counts.most_common(1)[0][0]] -= 1
        label_counts[label] += 1
        self.totals[label_counts.most_common(1)[0][0]] += 1
