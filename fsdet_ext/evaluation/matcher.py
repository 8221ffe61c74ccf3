"""Greedy IoU matching of detections to ground truth, and the precision-recall curve and AP that follow from it.

The "voc" rule and both forms of AP are those of the PASCAL VOC devkit (Everingham et al., 2010). The "coco" rule is
that of pycocotools. The kinds of false positive follow Hoiem et al., "Diagnosing Error in Object Detectors" (2012).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np

from fsdet_ext.evaluation.boxes import BoolArray, FloatArray, IntArray, compute_iou, copy_to_host
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.structures.detections import Instances

MatchRule = Literal["coco", "voc"]

_MIN_LOCALIZATION_IOU = 0.1  # below this, a false positive is on the background (Hoiem et al.)
_EPSILON = 1e-9


class MatchStatus(IntEnum):
    TRUE_POSITIVE = 0
    IGNORED = 1  # on a difficult box or inside a crowd region
    DUPLICATE = 2
    WRONG_CLASS = 3
    MISLOCALIZED = 4
    BACKGROUND = 5


FALSE_POSITIVE_NAMES = {  # as keys in `metrics.json`
    MatchStatus.DUPLICATE: "duplicate",
    MatchStatus.WRONG_CLASS: "wrong class",
    MatchStatus.MISLOCALIZED: "badly placed",
    MatchStatus.BACKGROUND: "background",
}


class PrecisionRecallCurve(NamedTuple):
    """`precision` and `recall` are those of the detections down to each of the descending `scores`."""

    scores: FloatArray
    precision: FloatArray
    recall: FloatArray


@dataclass(frozen=True)
class MatchResults:
    """The detections of all images by descending score, and the ground truth without its ignored boxes.

    In the methods, a `label` of None selects all classes, and `image_weights` says how often each image counts.
    """

    bboxes: FloatArray
    scores: FloatArray
    labels: IntArray
    statuses: IntArray  # values of MatchStatus
    image_indices: IntArray
    gt_bboxes: FloatArray
    gt_scores: FloatArray  # the score of the matched detection, or 0
    gt_labels: IntArray
    gt_image_indices: IntArray

    def count_gt(self, label: int | None = None) -> int:
        return int(_select_class(self.gt_labels, label).sum())

    def count_statuses(self, score_thresholds: Sequence[float], label: int | None = None) -> IntArray:
        """Return the number of detections per MatchStatus, among those that reach their class's score threshold."""
        is_counted = self.select_reported(score_thresholds) & _select_class(self.labels, label)
        return np.bincount(self.statuses[is_counted], minlength=len(MatchStatus))

    def select_reported(self, score_thresholds: Sequence[float]) -> BoolArray:
        return self.scores >= np.asarray(score_thresholds)[self.labels]

    def select_missed(self, score_thresholds: Sequence[float]) -> BoolArray:
        """Return which ground-truth boxes no detection matches at their class's score threshold."""
        return (self.gt_scores == 0) | (self.gt_scores < np.asarray(score_thresholds)[self.gt_labels])

    def select_false_positives(self, score_thresholds: Sequence[float]) -> BoolArray:
        return self.select_reported(score_thresholds) & np.isin(self.statuses, list(FALSE_POSITIVE_NAMES))

    def compute_f1(self, score_thresholds: Sequence[float]) -> float:
        """Return the F1 score, from 0 to 1, over all classes at their score thresholds."""
        counts = self.count_statuses(score_thresholds)
        detection_count = counts.sum() - counts[MatchStatus.IGNORED]
        return float(2 * counts[MatchStatus.TRUE_POSITIVE] / max(1, detection_count + self.count_gt()))

    def compute_curve(self, label: int | None, image_weights: FloatArray | None = None) -> PrecisionRecallCurve:
        is_counted = (self.statuses != MatchStatus.IGNORED) & _select_class(self.labels, label)
        weights = np.ones(is_counted.sum()) if image_weights is None else image_weights[self.image_indices[is_counted]]
        true_positives = np.cumsum(weights * (self.statuses[is_counted] == MatchStatus.TRUE_POSITIVE))
        precision = true_positives / np.cumsum(weights).clip(_EPSILON)
        recall = true_positives / max(self._sum_gt_weights(label, image_weights), _EPSILON)
        return PrecisionRecallCurve(self.scores[is_counted], precision, recall)

    def compute_ap(
        self, label: int | None, image_weights: FloatArray | None = None, eleven_point: bool = False
    ) -> float | None:
        """Return the all-point or 11-point AP, from 0 to 1, or None if the class has no ground truth."""
        if not self._sum_gt_weights(label, image_weights):
            return None
        _, precision, recall = self.compute_curve(label, image_weights)
        envelope = np.maximum.accumulate(precision[::-1])[::-1]
        if eleven_point:
            return float(np.append(envelope, 0)[np.searchsorted(recall, np.linspace(0, 1, 11) - _EPSILON)].mean())
        return float(np.diff(recall, prepend=0) @ envelope)

    def _sum_gt_weights(self, label: int | None, image_weights: FloatArray | None) -> float:
        if image_weights is None:
            return self.count_gt(label)
        return float(image_weights[self.gt_image_indices[_select_class(self.gt_labels, label)]].sum())


def match_detections(
    images: Sequence[ImageRecord],
    detections: Sequence[Instances],
    classes: Sequence[str],
    iou_threshold: float = 0.5,
    rule: MatchRule = "coco",
) -> MatchResults:
    """Match each image's detections, by descending score, to its boxes of the same class. Ties keep their order.

    Under the "coco" rule, a detection takes the unmatched box of highest IoU, and any detection that lies mostly
    inside a crowd region is ignored. Under the "voc" rule, it competes only for the box of highest IoU, matched or not,
    and a crowd region is an ordinary box. A difficult box counts neither as a positive nor as a negative.
    """
    label_by_name = {name: label for label, name in enumerate(classes)}
    image_results = [
        _match_image(image_index, image, instances, label_by_name, iou_threshold, rule)
        for image_index, (image, instances) in enumerate(zip(images, copy_to_host(detections), strict=True))
    ]
    fields = {name: np.concatenate([vars(result)[name] for result in image_results]) for name in vars(image_results[0])}
    order = np.argsort(-fields["scores"], kind="stable")
    return MatchResults(**{name: array if name.startswith("gt_") else array[order] for name, array in fields.items()})


def _match_image(
    image_index: int,
    image: ImageRecord,
    instances: Instances,
    label_by_name: Mapping[str, int],
    iou_threshold: float,
    rule: MatchRule,
) -> MatchResults:
    gt_bboxes = np.array([box.xyxy for box in image.boxes], float).reshape(-1, 4)
    gt_labels = np.array([label_by_name.get(box.label, -1) for box in image.boxes], int)
    is_crowd = np.array([box.crowd and rule == "coco" for box in image.boxes], bool)
    is_gt_ignored = is_crowd | np.array([box.difficult for box in image.boxes], bool)

    ious = compute_iou(instances.bboxes, gt_bboxes, is_crowd)  # (detections, boxes)
    class_ious = ious * (instances.labels[:, None] == gt_labels)
    if rule == "voc" and class_ious.size:
        class_ious *= np.arange(len(gt_bboxes)) == class_ious.argmax(1)[:, None]
    best_ious = class_ious.max(1, initial=0)

    # The status of each detection if it takes no box. A later assignment overrides an earlier one.
    statuses = np.full(len(best_ious), MatchStatus.BACKGROUND.value)
    statuses[best_ious >= _MIN_LOCALIZATION_IOU] = MatchStatus.MISLOCALIZED
    statuses[(ious[:, ~is_crowd] >= iou_threshold).any(1)] = MatchStatus.WRONG_CLASS
    statuses[best_ious >= iou_threshold] = MatchStatus.DUPLICATE
    statuses[(class_ious[:, is_gt_ignored] >= iou_threshold).any(1)] = MatchStatus.IGNORED

    gt_scores = np.zeros(len(gt_bboxes))
    is_unmatched = ~is_gt_ignored
    order = np.argsort(-instances.scores, kind="stable")
    for index in order[best_ious[order] >= iou_threshold]:
        unmatched_ious = class_ious[index] * is_unmatched
        gt_index = unmatched_ious.argmax()
        if unmatched_ious[gt_index] >= iou_threshold:
            statuses[index] = MatchStatus.TRUE_POSITIVE
            is_unmatched[gt_index] = False
            gt_scores[gt_index] = instances.scores[index]

    is_positive = ~is_gt_ignored & (gt_labels >= 0)
    return MatchResults(
        bboxes=instances.bboxes,
        scores=instances.scores,
        labels=instances.labels,
        statuses=statuses,
        image_indices=np.full(len(statuses), image_index),
        gt_bboxes=gt_bboxes[is_positive],
        gt_scores=gt_scores[is_positive],
        gt_labels=gt_labels[is_positive],
        gt_image_indices=np.full(is_positive.sum(), image_index),
    )


def _select_class(labels: IntArray, label: int | None) -> BoolArray:
    return np.ones(len(labels), bool) if label is None else labels == label
