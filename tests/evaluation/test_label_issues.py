import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fsdet_ext.evaluation.label_issues import MIN_SUSPICION, IssueKind, find_label_issues
from fsdet_ext.evaluation.thresholds import compute_confidences
from fsdet_ext.structures.annotations import Box, ImageRecord
from fsdet_ext.structures.detections import DetectionArrays
from tools.labeling_experiments import measure_swap_recall

CLASSES = ["cat", "dog"]
SQUARE = (0, 0, 10, 10)


def create_detections(rows):
    """`rows` hold a box, a score and a class name."""
    return DetectionArrays(
        np.reshape([row[0] for row in rows], (-1, 4)).astype(np.float32),
        np.array([row[1] for row in rows], np.float32),
        np.array([CLASSES.index(row[2]) for row in rows], int),
    )


def find_issues(boxes, rows):
    return find_label_issues(ImageRecord("a.jpg", 99, 99, tuple(boxes)), create_detections(rows), CLASSES, [0.5, 0.5])


def test_a_confidence_is_one_half_at_the_threshold():
    confidences = compute_confidences(np.array([0, 0.2, 0.5, 1, 0, 1]), np.array([0.2, 0.2, 0.2, 0.2, 0, 1]))
    assert confidences == pytest.approx([0, 0.5, 0.8, 1, 0, 1])


@pytest.mark.parametrize(
    ("boxes", "rows", "expected_kind", "expected_suspicion"),
    [
        ([Box("cat", SQUARE)], [(SQUARE, 0.8, "dog")], IssueKind.WRONG_CLASS, 0.96),
        ([Box("cat", SQUARE)], [(SQUARE, 0.8, "dog"), (SQUARE, 0.2, "cat")], IssueKind.WRONG_CLASS, 0.6),
        ([Box("cat", SQUARE)], [((0, 0, 10, 40), 0.8, "dog")], IssueKind.WRONG_CLASS, 0.8),
        ([], [(SQUARE, 0.9, "dog"), (SQUARE, 0.7, "cat")], IssueKind.MISSING, 0.56),
        ([Box("cat", SQUARE)], [((0, 0, 10, 40), 0.9, "cat")], IssueKind.MISLOCALIZED, 0.32),
        ([Box("cat", SQUARE)], [], IssueKind.NO_OBJECT, 0.2),
    ],
)
def test_an_object_has_one_issue_with_a_worked_suspicion(boxes, rows, expected_kind, expected_suspicion):
    (issue,) = find_issues(boxes, rows)
    assert (issue.kind, issue.suspicion) == (expected_kind, pytest.approx(expected_suspicion))


@pytest.mark.parametrize(
    ("boxes", "rows"),
    [
        ([Box("cat", SQUARE)], [(SQUARE, 0.9, "cat"), (SQUARE, 0.4, "dog"), ((0, 0, 5, 5), 0.9, "cat")]),
        ([Box("cat", SQUARE), Box("dog", SQUARE)], [(SQUARE, 0.9, "dog"), (SQUARE, 0.3, "cat")]),
        ([Box("cat", (0, 0, 90, 90), crowd=True)], [(SQUARE, 0.9, "cat")]),
        ([Box("cat", SQUARE, difficult=True)], []),
        ([Box("fox", SQUARE)], [(SQUARE, 0.9, "dog")]),
        ([], [(SQUARE, 0.4, "dog")]),
        ([Box("cat", SQUARE), Box("cat", (0, 20, 10, 30))], [((0, 0, 10, 30), 0.9, "cat")]),
    ],
)
def test_consistent_labels_have_no_issue(boxes, rows):
    assert find_issues(boxes, rows) == []


_BBOXES = st.builds(lambda x, y, size: (x, y, x + size, y + size), *[st.integers(1, 20)] * 3)
_NAMES = st.sampled_from(CLASSES)


@given(st.lists(st.builds(Box, _NAMES, _BBOXES)), st.lists(st.tuples(_BBOXES, st.floats(0, 1), _NAMES)))
def test_suspicions_are_bounded_and_labels_are_listed_once(boxes, rows):
    issues = find_issues(boxes, rows)
    assert all(MIN_SUSPICION <= issue.suspicion <= 1 + 1e-9 for issue in issues)
    assert sum(issue.box is not None for issue in issues) <= len(boxes)


def test_the_swap_experiment_separates_a_correct_model_from_one_without_detections():
    boxes = [Box(CLASSES[index % 2], (20 * index, 0, 20 * index + 10, 10)) for index in range(40)]
    images = [ImageRecord("a.jpg", 999, 99, tuple(boxes))]
    correct = create_detections([(box.xyxy, 0.9, box.label) for box in boxes])
    assert measure_swap_recall(images, [correct], CLASSES, [0.5, 0.5], seed=0) == 1
    assert measure_swap_recall(images, [create_detections([])], CLASSES, [0.5, 0.5], seed=0) < 0.5
