"""A detector's confusion matrix at its score thresholds."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from fsdet_ext.evaluation.boxes import IntArray, compute_iou
from fsdet_ext.evaluation.matcher import MatchResults

_IOU_THRESHOLD = 0.5


def compute_confusion_matrix(matches: MatchResults, score_thresholds: Sequence[float]) -> IntArray:
    """Return the counts by (true class, predicted class). The last row and column are the background.

    The diagonal holds the true positives of `matches`. Then each false positive, by descending score, takes the missed
    box of highest IoU. So a class's row sums to its boxes, and its column to its detections.
    """
    background = len(score_thresholds)
    counts = np.zeros((background + 1, background + 1), np.int64)
    is_missed = matches.select_missed(score_thresholds)
    detected_labels = matches.gt_labels[~is_missed]
    np.add.at(counts, (detected_labels, detected_labels), 1)
    missed_by_image = defaultdict(list)
    for gt_index in np.flatnonzero(is_missed).tolist():
        missed_by_image[matches.gt_image_indices[gt_index]].append(gt_index)

    for index in np.flatnonzero(matches.select_false_positives(score_thresholds)):
        label = matches.labels[index]
        candidates = missed_by_image[matches.image_indices[index]]
        ious = compute_iou(matches.bboxes[index, None], matches.gt_bboxes[candidates])[0]
        if ious.max(initial=0) >= _IOU_THRESHOLD:
            counts[matches.gt_labels[candidates.pop(ious.argmax())], label] += 1
        else:
            counts[background, label] += 1
    for gt_indices in missed_by_image.values():
        np.add.at(counts[:, background], matches.gt_labels[gt_indices], 1)
    return counts
