import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmengine.structures import InstanceData
from PIL import Image

from fsdet_ext.apis.detection.fit.samples import BACKGROUND_LABEL
from fsdet_ext.continual.outputs import is_frame_correct
from fsdet_ext.continual.replay import ReplayBuffer
from fsdet_ext.structures.annotations import Box, ImageRecord

IMAGE = Image.new("RGB", (40, 40))


def fill_buffer(directory, frames, classes=("cat", "dog"), capacity=50):
    """Each frame is a list of (trust, class index)."""
    replay = ReplayBuffer(directory, classes, [], capacity, half_life=100)
    for index, pseudo_labels in enumerate(frames):
        trusts, labels = map(np.array, zip(*pseudo_labels, strict=True))
        bboxes = np.tile([0.0, 0, 20, 20], (len(labels), 1))
        replay.add_frame(index, IMAGE, InstanceData(bboxes=bboxes, scores=trusts, labels=labels))
    return replay


def list_targets(replay):
    return [[(box.label, round(box.weight, 2)) for box in image.boxes] for image in replay.get_records()[0]]


def test_a_class_needs_several_supporting_frames_and_a_rejected_box_is_not_a_target(tmp_path):
    replay = fill_buffer(tmp_path, [[(0.9, 0), (0, 0)]] * 4 + [[(0.9, 1)]] * 3 + [[(-0.5, 1)]])
    assert list_targets(replay) == [[("cat", 0.9)]] * 4 + [[(BACKGROUND_LABEL, 1)]]


def test_a_user_corrects_by_moving_copying_and_deleting_crops(tmp_path):
    replay = fill_buffer(tmp_path, [[(0.9, 0)]] * 8 + [[(0, 0)]])
    review = tmp_path / "review"
    shutil.move(review / "accepted/cat/frame00000000_box0.jpg", review / "accepted/dog")
    shutil.copy(review / "accepted/cat/frame00000001_box0.jpg", review / "background")
    (review / "accepted/cat/frame00000002_box0.jpg").unlink()
    (review / "accepted/fox").mkdir()
    shutil.move(review / "accepted/cat/frame00000003_box0.jpg", review / "accepted/fox")
    shutil.move(review / "rejected/cat/frame00000008_box0.jpg", review / "accepted/cat")
    replay.refresh()
    assert list_targets(replay) == [[("dog", 1)], [(BACKGROUND_LABEL, 1)], *[[("cat", 0.9)]] * 4, [("cat", 1)]]
    replay.capacity = 6
    replay.refresh()
    assert list(replay.frames) == [0, 1, 2, 3, 7, 8]  # corrected frames are evicted last


@given(st.lists(st.tuples(st.sampled_from([-0.5, 0, 0.3, 0.9]), st.integers(0, 1)), min_size=1, max_size=15))
def test_the_buffer_is_bounded_and_keeps_each_class(tmp_path_factory, pseudo_labels):
    directory = tmp_path_factory.mktemp("replay")
    replay = fill_buffer(directory, [[pseudo_label] for pseudo_label in pseudo_labels], capacity=4)
    replay.refresh()
    replay.delete_unused_files(())
    assert len(replay.frames) == min(4, len(pseudo_labels)) == sum(path.is_file() for path in directory.rglob("*")) / 2
    kept = {frame.best_label.label for frame in replay.frames.values() if frame.best_label.trust > 0}
    assert kept == {replay.classes[label] for trust, label in pseudo_labels if trust > 0}


def test_a_class_name_is_escaped_to_one_directory_name(tmp_path):
    replay = fill_buffer(tmp_path / "out", [[(0.9, 0), (0.9, 1), (0.9, 2)]], classes=("../../../a", "..", "裂纹"))
    replay.refresh()
    assert {path.parents[1] for path in tmp_path.rglob("*.jpg")} == {tmp_path / "out/review/accepted"}
    assert not replay.frames[0].is_corrected


@pytest.mark.parametrize(("lefts", "expected"), [([0], True), ([3], True), ([4], False), ([], False), ([0, 1], False)])
def test_a_correct_frame_has_no_false_negative_or_false_positive(lefts, expected):
    record = {"detections": [{"label": "a", "score": 0.9, "box": [x, 0, x + 10, 10]} for x in lefts]}
    assert is_frame_correct(ImageRecord("", 40, 40, (Box("a", (0, 0, 10, 10)),)), record, ["a"]) == expected
