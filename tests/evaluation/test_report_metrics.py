"""The figures of `fsdet eval`, on detections that the tests supply."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from sklearn.metrics import precision_recall_fscore_support

from fsdet_ext.apis.evaluation.classifier import evaluate_classifier
from fsdet_ext.apis.evaluation.detector import evaluate_detector
from fsdet_ext.datasets.user_data import UserData
from fsdet_ext.structures.annotations import Box, ImageRecord
from fsdet_ext.visualization.html import render_report

CLASSES = ["cat", "<dog>"]


def evaluate_rows(tmp_path, boxes_by_image, rows_by_image, score_threshold=None, draw=False):
    """A row holds x1, y1, x2, y2, score and label."""
    arrays = [np.reshape(rows, (-1, 6)).astype(float) for rows in rows_by_image]
    detections = [
        SimpleNamespace(bboxes=rows[:, :4], scores=rows[:, 4], labels=rows[:, 5].astype(int)) for rows in arrays
    ]
    model = SimpleNamespace(
        classes=CLASSES,
        thresholds=[0.5, 0.3],
        detect_arrays=lambda images, exclusive: iter(detections),
        exclude_classes=lambda instances: instances,
        read_image=lambda path, size: Image.new("RGB", size),
        get_warnings=lambda paths: [],
    )
    records = [ImageRecord(f"{index}.jpg", 500, 500, tuple(boxes)) for index, boxes in enumerate(boxes_by_image)]
    return evaluate_detector(model, UserData(tmp_path, boxes={"val": records}), score_threshold, draw)


def create_square(left, size=10):
    return left, 0, left + size, size


WORKED_BOXES = [
    *(Box("cat", create_square(left)) for left in (0, 20, 40)),
    Box("<dog>", create_square(100, 50)),
    Box("<dog>", create_square(200, 100)),
    Box("cat", create_square(400), difficult=True),
]
WORKED_ROWS = [
    [*create_square(0), 0.9, 0],  # true positive
    [*create_square(1), 0.8, 0],  # duplicate
    [*create_square(20), 0.7, 1],  # a cat as a dog
    [*create_square(40), 0.4, 0],  # below its threshold
    [*create_square(100, 50), 0.35, 1],  # true positive
    [*create_square(350), 0.6, 1],  # background
    [*create_square(400), 0.9, 0],  # ignored
]


def test_a_detectors_rates_and_confusion_matrix_equal_a_worked_example(tmp_path):
    metrics, report = evaluate_rows(tmp_path, [WORKED_BOXES], [WORKED_ROWS], draw=True)
    assert metrics["confusion"] == [[1, 1, 1], [0, 1, 1], [1, 1, 0]]
    rows = [*metrics["per_class"].values(), metrics["overall"]]
    rates = [[row[key] for key in ("precision", "recall", "f1")] for row in rows]
    np.testing.assert_allclose(rates, [[50, 100 / 3, 40], [100 / 3, 50, 40], [40, 40, 40]])
    assert metrics["boxes_by_size"] == {"small": 3, "medium": 1, "large": 1}
    assert report.tables[0].rows[-1][-3:] == ["40.0"] * 3
    cat_captions, dog_captions = ([caption for _, caption in items] for items in report.galleries.values())
    assert [caption.removeprefix("0.jpg: ") for caption in cat_captions] == [
        "missed, never matched",
        "missed, scored only 0.40",
        "false positive at 0.80, duplicate",
    ]
    assert len(dog_captions) == 3
    page = render_report("Title", report)
    assert "The worst cases of &lt;dog&gt;" in page and "<dog>" not in page


@pytest.mark.parametrize(
    ("score_threshold", "expected_confusion", "expected_precision"),
    [
        (0.0, [[2, 1, 0], [0, 1, 1], [1, 1, 0]], 50),
        (0.85, [[1, 0, 2], [0, 0, 2], [0, 0, 0]], 100),
        (1.0, [[0, 0, 3], [0, 0, 2], [0, 0, 0]], None),
    ],
)
def test_a_score_threshold_changes_the_counts_and_not_the_ap(
    tmp_path, score_threshold, expected_confusion, expected_precision
):
    default, _ = evaluate_rows(tmp_path, [WORKED_BOXES], [WORKED_ROWS])
    metrics, _ = evaluate_rows(tmp_path, [WORKED_BOXES], [WORKED_ROWS], score_threshold)
    assert (metrics["confusion"], metrics["overall"]["precision"]) == (expected_confusion, expected_precision)
    assert metrics["overall"]["AP"] == default["overall"]["AP"]
    assert metrics["per_class"]["cat"]["threshold"] == metrics["protocol"]["score_threshold"] == score_threshold


@pytest.mark.parametrize("seed", range(3))
def test_rates_and_ap_by_size_equal_those_of_pycocotools(tmp_path, write_coco, seed):
    rng = np.random.default_rng(seed)
    boxes_by_image = []
    rows_by_image = []
    for _ in range(8):
        origins = rng.uniform(0, 150, (8, 2))
        sizes = np.exp(rng.uniform(2.5, 5.3, (8, 1))).repeat(2, 1)
        bboxes = np.hstack([origins, origins + sizes])
        labels = rng.integers(2, size=8)
        boxes_by_image.append([Box(CLASSES[label], tuple(bbox)) for label, bbox in zip(labels, bboxes, strict=True)])
        indices = rng.integers(8, size=12)
        jittered = bboxes[indices] + rng.normal(0, 0.08, (12, 4)) * sizes[indices, :1]
        rows_by_image.append(np.column_stack([jittered, rng.random(12), labels[indices] ^ (rng.random(12) < 0.3)]))
    metrics, _ = evaluate_rows(tmp_path, boxes_by_image, rows_by_image, 0.4)

    write_coco(tmp_path / "gt.json", [ImageRecord("", 500, 500, tuple(boxes)) for boxes in boxes_by_image], CLASSES)
    ground_truth = COCO(str(tmp_path / "gt.json"))
    results = [
        {"image_id": index, "category_id": int(label) + 1, "bbox": [x1, y1, x2 - x1, y2 - y1], "score": score}
        for index, rows in enumerate(rows_by_image)
        for x1, y1, x2, y2, score, label in rows
    ]
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    assert [metrics["overall"][key] for key in ("APs", "APm", "APl")] == pytest.approx(100 * reference.stats[3:6])
    confusion = np.array(metrics["confusion"])
    assert confusion[0, 1] + confusion[1, 0] > 0
    for label, name in enumerate(CLASSES):
        entries = [
            entry
            for entry in reference.evalImgs
            if entry and entry["category_id"] == label + 1 and entry["aRng"] == reference.params.areaRng[0]
        ]
        is_match = np.concatenate([entry["dtMatches"][0][np.array(entry["dtScores"]) >= 0.4] > 0 for entry in entries])
        gt_count = sum(len(entry["gtIds"]) for entry in entries)
        row = metrics["per_class"][name]
        assert (row["precision"], row["recall"]) == pytest.approx(
            (100 * is_match.mean(), 100 * is_match.sum() / gt_count)
        )
        sums = confusion[label, label], confusion[label].sum(), confusion[:, label].sum()
        assert sums == (is_match.sum(), gt_count, len(is_match))


def test_a_classifiers_rates_equal_those_of_scikit_learn(tmp_path):
    rng = np.random.default_rng(0)
    names = [*CLASSES, "other"]
    gt_classes = sorted(rng.choice(names, 40).tolist())
    results = list(zip(rng.choice(CLASSES, 40).tolist(), rng.random(40).tolist(), strict=True))
    model = SimpleNamespace(
        classes=CLASSES,
        score_threshold=0.9,
        classify_files=lambda paths: results,
        get_warnings=lambda paths: [],
    )
    images_by_class = {name: [tmp_path] * gt_classes.count(name) for name in names}
    metrics, _ = evaluate_classifier(model, UserData(tmp_path, images_by_split={"val": images_by_class}), 0.3, False)
    predicted = [name if score >= 0.3 else "unknown" for name, score in results]
    rows = [metrics["overall"], *metrics["per_class"].values()]
    for row, labels in zip(rows, [CLASSES, CLASSES[:1], CLASSES[1:]], strict=True):
        expected = precision_recall_fscore_support(gt_classes, predicted, labels=labels, average="micro")[:3]
        assert [row[key] / 100 for key in ("precision", "recall", "f1")] == pytest.approx(expected)
