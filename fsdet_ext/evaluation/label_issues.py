"""The labels of one image that disagree with a detector, each with a suspicion from 0 to 1.

A label's evidence for a class is the highest confidence of an overlapping detection of that class. A confidence is 0.5
at its class's threshold.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from fsdet_ext.evaluation.boxes import FloatArray, compute_iou
from fsdet_ext.evaluation.matcher import MatchStatus, match_detections
from fsdet_ext.evaluation.thresholds import compute_confidences
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.structures.detections import DetectionArrays

MIN_SUSPICION = 0.1
_SAME_OBJECT_IOU = 0.5  # a detection at a lower IoU is evidence in proportion
_MIN_OVERLAP_IOU = 0.1
_EVIDENCE_PRIOR = 0.2  # weak evidence for another class is less suspicious, even without any for the label's
_MAX_ABSENT_EVIDENCE = 0.05
# A few-shot detector's own errors are mostly misses and loose boxes, and seldom confusions.
_MISSING_WEIGHT = 0.7
_MISLOCALIZED_WEIGHT = 0.4
_NO_OBJECT_WEIGHT = 0.2


class IssueKind(StrEnum):
    WRONG_CLASS = "wrong class"
    MISSING = "missing label"
    MISLOCALIZED = "inaccurate box"
    NO_OBJECT = "no object"


@dataclass(frozen=True)
class LabelIssue:
    """The `predicted_*` fields are the model's opinion. A classifier's issue has no boxes."""

    path: str
    kind: IssueKind
    suspicion: float
    label: str | None = None
    box: tuple[float, ...] | None = None
    predicted_label: str | None = None
    predicted_score: float | None = None
    predicted_box: tuple[float, ...] | None = None


def find_label_issues(
    image: ImageRecord, detections: DetectionArrays, classes: Sequence[str], thresholds: Sequence[float]
) -> list[LabelIssue]:
    """Return at most one issue per object. Crowd regions, difficult boxes and other classes' boxes are not audited."""
    matches = match_detections([image], [detections], classes)
    confidences = compute_confidences(matches.scores.astype(float), np.array(thresholds)[matches.labels])
    gt_bboxes = matches.gt_bboxes
    ious = compute_iou(matches.bboxes, gt_bboxes)  # (detections, labels)
    is_same_class = matches.labels[:, None] == matches.gt_labels
    # A detection that confirms a label says nothing against an overlapping one, such as a vest's against a person's.
    is_explained = np.isin(matches.statuses, (MatchStatus.TRUE_POSITIVE, MatchStatus.IGNORED))
    evidence = confidences[:, None] * (ious / _SAME_OBJECT_IOU).clip(max=1)
    own_evidence = (evidence * is_same_class).max(0, initial=0)
    other_evidence = evidence * (~is_same_class & ~is_explained[:, None])

    def create_issue(kind: IssueKind, suspicion: float, gt_index: int | None, index: int | None) -> LabelIssue:
        issue = LabelIssue(image.path, kind, float(suspicion))
        if gt_index is not None:
            issue = replace(issue, label=classes[matches.gt_labels[gt_index]], box=_round_box(gt_bboxes[gt_index]))
        if index is None:
            return issue
        return replace(
            issue,
            predicted_label=classes[matches.labels[index]],
            predicted_score=float(matches.scores[index]),
            predicted_box=_round_box(matches.bboxes[index]),
        )

    def audit_labels() -> Iterator[LabelIssue]:
        is_missed = matches.select_missed(thresholds)
        overlaps = is_same_class & (ious >= _MIN_OVERLAP_IOU)
        is_alternative = ~is_explained & (overlaps.sum(1) == 1)  # a box around two labels is the model's error
        for gt_index, own in enumerate(own_evidence):
            other = other_evidence[:, gt_index].max(initial=0)
            suspicion = (other - own) / (other + own + _EVIDENCE_PRIOR) * (1 + _EVIDENCE_PRIOR)
            is_near = is_alternative & overlaps[:, gt_index]
            if suspicion >= MIN_SUSPICION:
                yield create_issue(
                    IssueKind.WRONG_CLASS, suspicion, gt_index, int(other_evidence[:, gt_index].argmax())
                )
            elif is_missed[gt_index] and is_near.any() and confidences[is_near].max() > 0.5:
                index = int((confidences * is_near).argmax())
                suspicion = _MISLOCALIZED_WEIGHT * (2 * confidences[index] - 1)
                yield create_issue(IssueKind.MISLOCALIZED, suspicion, gt_index, index)
            elif own + other < _MAX_ABSENT_EVIDENCE:
                suspicion = _NO_OBJECT_WEIGHT * (1 - (own + other) / _MAX_ABSENT_EVIDENCE)
                yield create_issue(IssueKind.NO_OBJECT, suspicion, gt_index, None)

    issues = list(audit_labels())
    # A detection is of an unlabeled object unless it is on a label of any class, is part of or contains a label of its
    # class, or repeats the detection of an earlier issue.
    is_unlabeled = (confidences > 0.5) & ~is_explained
    coverages = np.maximum(compute_iou(matches.bboxes, gt_bboxes, True), compute_iou(gt_bboxes, matches.bboxes, True).T)
    is_unlabeled &= (coverages * is_same_class).max(1, initial=0) < _SAME_OBJECT_IOU
    occupied = [box.xyxy for box in image.boxes] + [issue.predicted_box for issue in issues if issue.predicted_box]
    for index in np.flatnonzero(is_unlabeled).tolist():
        if compute_iou(matches.bboxes[index, None], np.reshape(occupied, (-1, 4))).max(initial=0) < _SAME_OBJECT_IOU:
            issues.append(create_issue(IssueKind.MISSING, _MISSING_WEIGHT * (2 * confidences[index] - 1), None, index))
            occupied.append(_round_box(matches.bboxes[index]))
    return [issue for issue in issues if issue.suspicion >= MIN_SUSPICION]


def _round_box(bbox: FloatArray) -> tuple[float, ...]:
    return tuple(round(coordinate, 2) for coordinate in bbox.tolist())
