"""COCO evaluation of generated detections: 5,000 images, 80 classes, and 100 detections per image."""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from mmengine.structures import InstanceData
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.evaluation.scores import score_detections
from fsdet_ext.structures.annotations import Box, ImageRecord

from .common import Row, Setup, check_difference, time_alternately

_SUMMARY_INDICES = {"AP": 0, "AP50": 1, "AP75": 2, "APs": 3, "APm": 4, "APl": 5, "AR100": 8}  # in `COCOeval.stats`
_IMAGE_COUNT = 5000
_CLASS_COUNT = 80
_DETECTIONS_PER_IMAGE = 100
_CROWD_PROBABILITY = 0.03
_CORRECT_LABEL_PROBABILITY = 0.7
_MAX_JITTER = 0.4  # as a fraction of the box's size

CocoRecord = dict[str, Any]


def generate_detections(image_count: int, class_count: int, seed: int = 0) -> tuple[BoxList, list[InstanceData]]:
    """Return ground truth with crowd regions, and detections: jittered copies with label noise and tied scores."""
    rng = np.random.default_rng(seed)
    classes = list(map(str, range(class_count)))
    records = []
    detections = []
    for _ in range(image_count):
        box_count = rng.integers(1, 14)
        corners = rng.uniform(0, 300, (box_count, 2))
        sizes = np.exp(rng.uniform(2, 5.7, (box_count, 2)))
        gt_bboxes = np.c_[corners, corners + sizes]
        gt_labels = rng.integers(0, class_count, box_count)
        is_crowd = rng.random(box_count) < _CROWD_PROBABILITY
        fields = zip(gt_labels, gt_bboxes.tolist(), is_crowd.tolist(), strict=True)
        boxes = tuple(Box(classes[label], tuple(xyxy), crowd=crowd) for label, xyxy, crowd in fields)
        records.append(ImageRecord("", 640, 640, boxes))

        gt_indices = rng.integers(0, box_count, _DETECTIONS_PER_IMAGE)
        noise_levels = rng.random(_DETECTIONS_PER_IMAGE)
        jitter = noise_levels[:, None] * rng.uniform(-_MAX_JITTER, _MAX_JITTER, (_DETECTIONS_PER_IMAGE, 4))
        is_correct = rng.random(_DETECTIONS_PER_IMAGE) < _CORRECT_LABEL_PROBABILITY
        labels = np.where(is_correct, gt_labels[gt_indices], rng.integers(0, class_count, _DETECTIONS_PER_IMAGE))
        scores = ((1 - noise_levels) * rng.random(_DETECTIONS_PER_IMAGE)).round(3)
        bboxes = gt_bboxes[gt_indices] + jitter * np.tile(sizes, 2)[gt_indices]
        detections.append(InstanceData(bboxes=bboxes, scores=scores, labels=labels))
    return BoxList(classes, (), records), detections


def convert_to_coco(ground_truth: BoxList, detections: Sequence[InstanceData]) -> tuple[CocoRecord, list[CocoRecord]]:
    """Return the content of a COCO annotation file and of a results file."""
    annotations: list[CocoRecord] = []
    results = []
    for image_id, (record, instances) in enumerate(zip(ground_truth.images, detections, strict=True)):
        for box in record.boxes:
            annotation = _build_coco_record(image_id, int(box.label), box.xyxy)
            annotations.append(annotation | {"id": len(annotations) + 1, "iscrowd": int(box.crowd)})
        fields = zip(instances.bboxes.tolist(), instances.scores.tolist(), instances.labels.tolist(), strict=True)
        results += [_build_coco_record(image_id, label, xyxy) | {"score": score} for xyxy, score, label in fields]
    dataset = {
        "info": {},
        "images": [{"id": image_id} for image_id in range(len(detections))],
        "categories": [{"id": int(name)} for name in ground_truth.classes],
        "annotations": annotations,
    }
    return dataset, results


def _build_coco_record(image_id: int, category_id: int, xyxy: Sequence[float]) -> CocoRecord:
    x1, y1, x2, y2 = xyxy
    width = x2 - x1
    height = y2 - y1
    return {"image_id": image_id, "category_id": category_id, "bbox": [x1, y1, width, height], "area": width * height}


def score_with_pycocotools(dataset: CocoRecord, results: list[CocoRecord]) -> dict[str, float]:
    with contextlib.redirect_stdout(io.StringIO()):
        coco = COCO()
        coco.dataset = dataset
        coco.createIndex()
        evaluation = COCOeval(coco, coco.loadRes(results), "bbox")
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    return {metric: 100 * float(evaluation.stats[index]) for metric, index in _SUMMARY_INDICES.items()}


def measure_coco_evaluation(setup: Setup) -> Row:
    image_count = setup.choose_count(cpu=_IMAGE_COUNT, cuda=_IMAGE_COUNT, smoke=20)
    ground_truth, detections = generate_detections(image_count, _CLASS_COUNT)
    dataset, results = convert_to_coco(ground_truth, detections)
    functions = {
        "ours": lambda: score_detections(ground_truth, detections, "coco")["overall"],
        "baseline": lambda: score_with_pycocotools(dataset, results),
    }
    ours, baseline = time_alternately(functions, round_count=1).values()
    difference = max(abs(ours.result[metric] - baseline.result[metric]) for metric in _SUMMARY_INDICES) / 100
    return Row(
        ours_s=ours.seconds,
        baseline_s=baseline.seconds,
        baseline="pycocotools, from records in memory",
        details={"score_difference": check_difference("a score", difference, 1e-6)},
    )
