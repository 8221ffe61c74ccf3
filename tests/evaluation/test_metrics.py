from multiprocessing.pool import ThreadPool
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from mmdet.evaluation import eval_map
from mmengine.structures import InstanceData
from torchvision.ops import box_iou

from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.formats.coco import read_annotations
from fsdet_ext.evaluation.boxes import compute_iou, copy_to_host
from fsdet_ext.evaluation.matcher import FALSE_POSITIVE_NAMES, MatchStatus, match_detections
from fsdet_ext.evaluation.scores import score_detections
from fsdet_ext.evaluation.thresholds import choose_thresholds
from fsdet_ext.structures.annotations import Box, ImageRecord
from tools.benchmarks.scoring import convert_to_coco, generate_detections, score_with_pycocotools


def create_image(*boxes):
    return ImageRecord("image.jpg", 500, 500, boxes)


def create_square(left):
    return left, 0, left + 10, 10


def create_detections(rows):
    """`rows` hold x1, y1, x2, y2, score and label."""
    rows = torch.tensor(np.reshape(rows, (-1, 6)), dtype=torch.float64)
    return InstanceData(bboxes=rows[:, :4], scores=rows[:, 4], labels=rows[:, 5].long())


def draw_boxes(rng, count):
    corners = rng.uniform(0, 12, (count, 2))
    return np.hstack([corners, corners + rng.uniform(15, 30, (count, 2))])


def compute_voc_ap(images, detections, iou_threshold=0.5, eleven_point=True):
    return match_detections(images, detections, ["a"], iou_threshold, "voc").compute_ap(0, eleven_point=eleven_point)


def test_voc_ap_equals_a_worked_example():
    image = create_image(*(Box("a", create_square(x)) for x in (0, 20, 40)), Box("a", create_square(60), True))
    # True positive, ignored, duplicate, true positive: precision 1 up to recall 1/3, then 2/3 up to recall 2/3.
    rows = [[*create_square(x), score, 0] for x, score in [(0, 0.9), (60, 0.8), (1, 0.7), (20, 0.6)]]
    detections = [create_detections(rows)]
    assert compute_voc_ap([image], detections) == pytest.approx((4 + 3 * 2 / 3) / 11)
    assert compute_voc_ap([image], detections, eleven_point=False) == pytest.approx(1 / 3 + 2 / 9)
    assert compute_voc_ap([image], [create_detections([])]) == 0


def test_eleven_point_ap_counts_a_recall_of_exactly_three_tenths():
    image = create_image(*(Box("a", create_square(20 * index)) for index in range(10)))
    detections = create_detections([[*box.xyxy, 0.9, 0] for box in image.boxes[:3]])
    assert compute_voc_ap([image], [detections]) == pytest.approx(4 / 11)


@pytest.mark.parametrize(("rule", "expected"), [("coco", MatchStatus.TRUE_POSITIVE), ("voc", MatchStatus.DUPLICATE)])
def test_only_the_coco_rule_falls_back_to_the_second_best_box(rule, expected):
    image = create_image(Box("a", create_square(0)), Box("a", create_square(3)))
    detections = create_detections([[*create_square(1), 0.8, 0], [*create_square(0), 0.9, 0]])
    matches = match_detections([image], [detections], ["a"], rule=rule)
    assert matches.statuses.tolist() == [MatchStatus.TRUE_POSITIVE, expected]


def test_false_positives_are_classified_and_a_crowd_is_ignored():
    image = create_image(Box("a", create_square(0)), Box("b", create_square(20)), Box("a", (50, 0, 99, 99), crowd=True))
    lefts = 0, 1, 20, 6, 35, 60
    detections = create_detections([[*create_square(x), 0.9 - index / 10, 0] for index, x in enumerate(lefts)])
    matches = match_detections([image], [detections], ["a", "b"])
    assert matches.statuses.tolist() == [MatchStatus.TRUE_POSITIVE, *FALSE_POSITIVE_NAMES, MatchStatus.IGNORED]
    assert matches.gt_scores.tolist() == [0.9, 0]
    assert matches.compute_ap(0) == 1
    assert matches.compute_f1([0.65, 0.65]) == pytest.approx(2 / (3 + 2))


def test_an_image_weight_equals_repeating_the_image():
    rng = np.random.default_rng(0)
    images = [create_image(*(Box("a", tuple(box)) for box in draw_boxes(rng, 3))) for _ in range(2)]
    detections = [create_detections(np.c_[draw_boxes(rng, 5), rng.random(5), np.zeros(5)]) for _ in range(2)]
    weighted = match_detections(images, detections, ["a"]).compute_ap(0, np.array([2.0, 1.0]))
    repeated = match_detections([images[0], *images], [detections[0], *detections], ["a"]).compute_ap(0)
    assert 0 < weighted < 1
    assert weighted == pytest.approx(repeated)


def test_thresholds_are_shrunk_from_the_center_of_the_best_range():
    """Every threshold from 0.21 to 0.60 gives an F1 of 1, so the optimum is 0.405."""
    image = create_image(*(Box("a", create_square(20 * index)) for index in range(3)))
    rows = [[*box.xyxy, 0.605, 0] for box in image.boxes] + [[*create_square(200), 0.205, 0]] * 9
    matches = match_detections([image], [create_detections(rows)], ["a", "b"])
    common = (3 * 0.405 + 3 * 0.8) / 6
    assert choose_thresholds(matches, 2, 0.8) == pytest.approx([(3 * 0.405 + 15 * common) / 18, common], abs=1e-3)


def test_a_half_precision_batch_keeps_its_labels_on_the_host():
    first = InstanceData(
        bboxes=torch.ones(1, 4).bfloat16(), scores=torch.ones(1).bfloat16(), labels=torch.tensor([301])
    )
    assert [item.labels.tolist() for item in copy_to_host([first, first[:0], first])] == [[301], [], [301]]


@given(st.integers(0, 10**6))
def test_iou_and_all_point_ap_agree_with_torchvision_and_mmdet(seed):
    rng = np.random.default_rng(seed)
    gt_bboxes = [draw_boxes(rng, rng.integers(1, 4)) for _ in range(4)]
    rows = [np.c_[draw_boxes(rng, count), rng.random(count), np.zeros(count)] for count in rng.integers(0, 6, 4)]
    np.testing.assert_allclose(compute_iou(*gt_bboxes[:2]), box_iou(*map(torch.tensor, gt_bboxes[:2])), 1e-6)
    annotations = [{"bboxes": boxes, "labels": np.zeros(len(boxes), int)} for boxes in gt_bboxes]
    # A spawned worker process cannot import mmdet without fsdet_ext.det, and the pool would wait forever.
    with patch("mmdet.evaluation.functional.mean_ap.Pool", ThreadPool):
        expected, _ = eval_map([[image_rows[:, :5]] for image_rows in rows], annotations, nproc=1, logger="silent")
    images = [create_image(*(Box("a", tuple(box)) for box in boxes)) for boxes in gt_bboxes]
    detections = list(map(create_detections, rows))
    assert compute_voc_ap(images, detections, eleven_point=False) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("style", ["voc07", "voc12", "coco"])
def test_group_means_leave_out_a_class_without_ground_truth(style):
    classes = ["base", "detected", "missed", "absent"]
    image = create_image(*(Box(name, create_square(20 * label)) for label, name in enumerate(classes[:3])))
    ground_truth = BoxList(classes, classes[1:], [image])
    detections = create_detections([[*create_square(20 * label), 0.9, label] for label in (0, 1, 3)])
    scores = score_detections(ground_truth, [detections], style)
    assert [scores[group]["AP50"] for group in ("base", "novel", "overall")] == pytest.approx([100, 50, 200 / 3])
    assert scores["per_class"]["absent"]["AP50"] is None
    assert score_detections(ground_truth, [create_detections([])], style)["overall"]["AP50"] == 0


@pytest.mark.parametrize(
    ("iou_threshold", "eleven_point", "expected"),
    [(0.3, True, 0.268398), (0.5, True, 0.030303), (0.3, False, 0.245687), (0.5, False, 0.022222)],
)
def test_known_voc_scores(real_data, iou_threshold, eleven_point, expected):
    def read_rows(directory):
        files = sorted((real_data / "metric-cases/voc" / directory).iterdir())
        return [
            [list(map(float, line.split()[1:])) for line in file.read_text().strip().splitlines()] for file in files
        ]

    def to_edges(x, y, width, height):
        return x - 1, y - 1, x + width, y + height

    images = [create_image(*(Box("a", to_edges(*row)) for row in rows)) for rows in read_rows("gts")]
    detections = [create_detections([[*to_edges(*row[1:]), row[0], 0] for row in rows]) for rows in read_rows("dets")]
    assert compute_voc_ap(images, detections, iou_threshold, eleven_point) == pytest.approx(expected, abs=1e-6)


@given(st.integers(0, 10**6))
def test_coco_scores_equal_those_of_pycocotools(seed):
    ground_truth, detections = generate_detections(6, 3, seed)
    scores = score_detections(ground_truth, detections, "coco")["overall"]
    expected = score_with_pycocotools(*convert_to_coco(ground_truth, detections))
    assert {key: -100 if ap is None else ap for key, ap in scores.items()} == pytest.approx(expected, abs=1e-6)


def test_known_coco_scores(real_data, read):
    directory = real_data / "metric-cases/coco"
    stored = read(directory / "ground_truth.json")
    labels = {category["id"]: label for label, category in enumerate(stored["categories"])}
    rows = {image["id"]: [] for image in stored["images"]}
    for result in read(directory / "detections.json")["annotations"]:
        x, y, width, height = result["bbox"]
        rows[result["image_id"]].append([x, y, x + width, y + height, result["score"], labels[result["category_id"]]])
    images = dict(zip(rows, read_annotations(directory / "ground_truth.json"), strict=True))
    classes = [category["name"] for category in stored["categories"]]
    ground_truth = BoxList(classes, [], [images[image_id] for image_id in sorted(rows)])
    detections = [create_detections(rows[image_id]) for image_id in sorted(rows)]
    overall = score_detections(ground_truth, detections, "coco")["overall"]
    assert [overall[key] for key in ("AP", "AP50", "AP75", "AR100")] == pytest.approx(
        [50.3647, 69.6973, 57.1667, 59.5353], abs=1e-4
    )


def test_the_coco_detection_limit_can_be_lifted():
    image = create_image(*(Box("a", create_square(20 * index)) for index in range(250)))
    inputs = BoxList(["a"], [], [image]), [create_detections([[*box.xyxy, 0.9, 0] for box in image.boxes])], "coco"
    assert score_detections(*inputs, max_detections=None)["overall"]["AP"] == pytest.approx(100)
    assert score_detections(*inputs)["overall"]["AR100"] == pytest.approx(40)


def test_coco_style_treats_a_difficult_box_by_the_voc_rule():
    image = create_image(Box("a", create_square(0)), Box("a", (100, 0, 400, 300), difficult=True))
    ground_truth = BoxList(["a"], [], [image])
    inside = [[*create_square(x), 0.9, 0] for x in (110, 130, 150)]  # a crowd region would absorb these false positives
    on_difficult = [[100, 0, 400, 300, 0.95, 0]] * 2  # ignored, however many there are
    detections = create_detections([*inside, *on_difficult, [*create_square(0), 0.5, 0]])
    scores = score_detections(ground_truth, [detections], "coco")["overall"]
    assert (scores["AP50"], scores["AP"]) == pytest.approx((25, 25))
    assert score_detections(ground_truth, [create_detections(on_difficult)], "coco")["overall"]["AP"] == 0


@given(st.integers(0, 10**6))
def test_coco_style_ignores_the_same_detections_as_voc_at_every_threshold(seed):
    """With one box that counts, AP is the precision at its detection, under either interpolation."""
    rng = np.random.default_rng(seed)
    boxes = [Box("a", tuple(box), difficult=index > 0) for index, box in enumerate(draw_boxes(rng, 3))]
    jittered = np.array([box.xyxy for box in boxes] * 4) + rng.uniform(-3, 3, (12, 4))
    detections = [create_detections(np.c_[jittered, rng.random(12), np.zeros(12)])]
    images = [create_image(*boxes)]
    expected = [compute_voc_ap(images, detections, threshold) for threshold in np.linspace(0.5, 0.95, 10)]
    scores = score_detections(BoxList(["a"], [], images), detections, "coco")["overall"]
    assert [scores[key] / 100 for key in ("AP50", "AP75", "AP")] == pytest.approx(
        [expected[0], expected[5], np.mean(expected)]
    )
