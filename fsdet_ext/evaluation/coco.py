"""COCO's scores per class, computed by hotcoco, a faster implementation of pycocotools' evaluation."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from hotcoco import COCO, COCOeval

from fsdet_ext.evaluation.boxes import FloatArray, compute_iou, copy_to_host
from fsdet_ext.structures.annotations import Box, ImageRecord
from fsdet_ext.structures.detections import Instances

_IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)


def compute_coco_scores(
    images: Sequence[ImageRecord],
    detections: Sequence[Instances],
    classes: Sequence[str],
    max_detections: int | None = 100,
) -> dict[str, dict[str, float | None]]:
    """Return each class's scores, from 0 to 1, or None where it has no ground truth of that size.

    The best `max_detections` per class and image are evaluated, or all of them for None.

    COCO has no rule for VOC's `difficult` boxes, so they follow VOC's: a detection is ignored if its best match by IoU
    is a difficult box.
    """
    label_by_name = {name: label for label, name in enumerate(classes)}
    ground_truth = build_ground_truth(images, label_by_name)
    detections = copy_to_host(detections)
    counts = [len(item.scores) for item in detections]
    results = np.empty((sum(counts), 7))  # image id, x, y, width, height, score, label
    results[:, 0] = np.repeat(np.arange(len(counts)), counts)
    np.concatenate([item.bboxes for item in detections], out=results[:, 1:5])
    np.concatenate([item.scores for item in detections], out=results[:, 5])
    np.concatenate([item.labels for item in detections], out=results[:, 6])
    results[:, 3] -= results[:, 1]
    results[:, 4] -= results[:, 2]
    limit = max_detections or max(1, *counts)
    difficult_ious = np.concatenate(
        [compute_difficult_ious(image, item, label_by_name) for image, item in zip(images, detections, strict=True)]
    )
    # Thresholds that ignore the same detections are evaluated together. Without difficult boxes, that is all of them.
    groups = groupby(_IOU_THRESHOLDS.tolist(), lambda threshold: (difficult_ious < threshold).sum())
    evaluations = []
    for kept_count, group in groups:
        thresholds = list(group)
        kept = results if kept_count == len(results) else results[difficult_ious < thresholds[0]]
        evaluations.append(_evaluate_results(ground_truth, kept, thresholds, limit))
    precision, recall = map(np.concatenate, zip(*evaluations, strict=True))
    return {
        name: {
            "AP": _compute_mean(precision[:, :, label, 0]),
            "AP50": _compute_mean(precision[0, :, label, 0]),
            "AP75": _compute_mean(precision[5, :, label, 0]),
            **{f"AP{size}": _compute_mean(precision[:, :, label, index]) for index, size in enumerate("sml", 1)},
            f"AR{max_detections or ''}": _compute_mean(recall[:, label, 0]),
        }
        for name, label in label_by_name.items()
    }


def build_ground_truth(images: Sequence[ImageRecord], label_by_name: Mapping[str, int]) -> COCO:
    boxes = [(index, box) for index, image in enumerate(images) for box in image.boxes if not _is_difficult(box)]
    xywh = np.array([box.xyxy for _, box in boxes], float).reshape(-1, 4)
    xywh[:, 2:] -= xywh[:, :2]
    return COCO.from_arrays(
        [{"id": index, "width": 0, "height": 0} for index in range(len(images))],
        [{"id": label, "name": str(label)} for label in label_by_name.values()],
        np.array([index for index, _ in boxes], int),
        np.array([label_by_name[box.label] for _, box in boxes], int),
        xywh,
        area=[box.area or area for (_, box), area in zip(boxes, xywh[:, 2:].prod(1).tolist(), strict=True)],
        iscrowd=np.array([box.crowd for _, box in boxes], bool),
    )


def _is_difficult(box: Box) -> bool:
    return box.difficult and not box.crowd


def compute_difficult_ious(image: ImageRecord, detections: Instances, label_by_name: Mapping[str, int]) -> FloatArray:
    """Return each detection's IoU with its best match of its class if that is a difficult box, else 0."""
    if not any(map(_is_difficult, image.boxes)):
        return np.zeros(len(detections.scores))
    boxes = [box for box in image.boxes if not box.crowd]
    is_same_class = detections.labels[:, None] == np.array([label_by_name[box.label] for box in boxes])
    ious = compute_iou(detections.bboxes, np.array([box.xyxy for box in boxes], float)) * is_same_class
    return ious.max(1) * np.array([box.difficult for box in boxes])[ious.argmax(1)]


def _evaluate_results(
    ground_truth: COCO, results: FloatArray, thresholds: list[float], limit: int
) -> tuple[FloatArray, FloatArray]:
    """Return precision (IoU, recall, class, size) and recall (IoU, class, size)."""
    evaluation = COCOeval(ground_truth, ground_truth.load_res(results), "bbox")
    evaluation.params.iouThrs = thresholds
    evaluation.params.maxDets = [limit]
    evaluation.evaluate()
    evaluation.accumulate()
    curves: Any = evaluation.eval
    return curves["precision"][..., -1], curves["recall"][..., -1]


def _compute_mean(values: FloatArray) -> float | None:
    """hotcoco reports -1 where there is no ground truth."""
    return float(np.mean(values)) if (values >= 0).all() else None
