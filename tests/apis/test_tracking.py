"""Each object is counted once."""

import sys

import numpy as np
import pytest

from fsdet_ext.apis.tracking import ObjectTracker
from fsdet_ext.errors import FsdetError


def create_detection(left, top, label="bolt", score=0.5):
    return {"label": label, "score": score, "box": [left, top, left + 40, top + 40]}


@pytest.mark.parametrize(("speed", "score"), [(5, 0.02), (30, 0.9)])
def test_a_conveyor_with_noisy_detections(speed, score):
    """Twelve objects cross the image on two lanes. Some detections are missing, and some have the wrong class."""
    rng = np.random.default_rng(0)
    labels = ["bolt", "bolt", "nut"] * 4
    tracker = ObjectTracker()
    ids_by_object = {index: set() for index in range(len(labels))}
    for offset in range(0, 2000, speed):
        lefts = {index: offset - 100 * index for index in rng.permutation(len(labels))}
        visible = [index for index, left in lefts.items() if 0 <= left < 600 and rng.random() > 0.1]
        detections = [
            create_detection(
                lefts[index] + rng.normal(), 100 * (index % 2), labels[index] if rng.random() > 0.1 else "washer", score
            )
            for index in visible
        ]
        for index, tracked, detection in zip(visible, tracker.track_detections(detections), detections, strict=True):
            assert detection.items() < tracked.items()
            ids_by_object[index] |= {tracked["track_id"]} - {None}
    assert sorted(map(sorted, ids_by_object.values())) == [[track_id] for track_id in range(1, 13)]
    assert +tracker.totals == {"bolt": 8, "nut": 4}


@pytest.mark.parametrize(("missed_frame_count", "expected_total"), [(29, 1), (40, 2)])
def test_a_track_outlasts_a_short_occlusion(missed_frame_count, expected_total):
    tracker = ObjectTracker()
    for is_visible in [True] * 3 + [False] * missed_frame_count + [True] * 3:
        tracker.track_detections([create_detection(0, 0)] * is_visible)
    assert tracker.totals == {"bolt": expected_total}
    assert len(tracker._label_counts) == 1  # an ended track takes no memory


def test_a_detection_in_one_frame_is_not_counted():
    tracker = ObjectTracker()
    assert tracker.track_detections([create_detection(0, 0)])[0]["track_id"] is None
    assert tracker.track_detections([]) == []
    assert not tracker.totals


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "trackers", None)
    with pytest.raises(FsdetError, match="pip install trackers"):
        ObjectTracker()
