import numpy as np
import pytest
from mmengine.structures import InstanceData

from fsdet_ext.evaluation.error_breakdown import ERROR_TYPES, compute_error_breakdown
from fsdet_ext.structures.annotations import Box, ImageRecord

# Each object is a square of 10 px, identified by its x coordinate. A shift of 5 px gives an IoU of 1/3.
OBJECTS = [("a", 0), ("a", 100), ("b", 200)]
# COCO's AP samples 101 recall levels, of which 51 are at most 1/2. Class "a" is half of the mean.
HALF_RECALL_LOSS = 100 * (50 / 101) / 2
FALSE_POSITIVE_LOSS = 100 * (50 / 101) * (1 - 2 / 3) / 2  # the second half of the recall has a precision of 2/3


def compute_losses(detections, extra_boxes=(), max_detections=100):
    """`detections` holds (class name, x) by descending score."""
    boxes = (*(Box(name, (x, 0, x + 10, 10)) for name, x in OBJECTS), *extra_boxes)
    instances = InstanceData(
        bboxes=np.array([(x, 0, x + 10, 10) for _, x in detections], float).reshape(-1, 4),
        scores=np.linspace(0.9, 0.1, len(detections)),
        labels=np.array(["ab".index(name) for name, _ in detections], int),
    )
    return compute_error_breakdown([ImageRecord("a.png", 999, 99, boxes)], [instances], ["a", "b"], max_detections)


@pytest.mark.parametrize(
    ("detections", "expected"),
    [
        (OBJECTS, {}),
        ([("a", 0), ("a", 105), ("b", 200)], {"localization": HALF_RECALL_LOSS}),
        ([("a", 0), ("b", 200), ("b", 100)], {"confusion": HALF_RECALL_LOSS}),
        ([("a", 0), ("a", 205), ("a", 100), ("b", 200)], {"both": FALSE_POSITIVE_LOSS}),
        ([("a", 0), ("a", 1), ("a", 100), ("b", 200)], {"duplicate": FALSE_POSITIVE_LOSS}),
        ([("a", 0), ("a", 500), ("a", 100), ("b", 200)], {"background": FALSE_POSITIVE_LOSS}),
        ([("a", 0), ("b", 200)], {"missed": HALF_RECALL_LOSS}),
    ],
)
def test_each_error_type_matches_a_worked_value(detections, expected):
    assert compute_losses(detections) == pytest.approx(dict.fromkeys(ERROR_TYPES, 0) | expected)


@pytest.mark.parametrize("flag", ["difficult", "crowd"])
def test_a_detection_on_an_ignored_box_is_no_error(flag):
    losses = compute_losses([("a", 500), *OBJECTS], [Box("a", (500, 0, 510, 10), **{flag: True})])
    assert losses == pytest.approx(dict.fromkeys(ERROR_TYPES, 0))


def test_max_detections_limits_the_evaluated_detections():
    detections = [*[("a", 500)] * 100, *OBJECTS]
    assert compute_losses(detections, max_detections=100)["background"] == 0
    assert compute_losses(detections, max_detections=None)["background"] == pytest.approx(100 * (1 - 2 / 102) / 2)


def test_no_detections_give_finite_values():
    assert np.isfinite(list(compute_losses([]).values())).all()
