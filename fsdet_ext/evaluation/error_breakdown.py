"""The AP50 that each type of error costs, by Bolya et al., "TIDE: A General Toolbox for Identifying Object Detection
Errors" (2020), as hotcoco computes it.

Each value is the gain in AP50 from correcting that type alone, so the values need not sum to 100 - AP50.
"""

from collections.abc import Sequence

import numpy as np
from hotcoco import COCOeval

from fsdet_ext.evaluation.boxes import copy_to_host
from fsdet_ext.evaluation.coco import build_ground_truth, compute_difficult_ious
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.structures.detections import Instances

_FOREGROUND_IOU = 0.5
_BACKGROUND_IOU = 0.1
ERROR_TYPES = {  # with the abbreviations of TIDE
    "localization": "Loc",  # the right class, at an IoU between the two thresholds
    "confusion": "Cls",  # the wrong class, at the foreground IoU or more
    "both": "Both",  # the wrong class, at an IoU between the two thresholds
    "duplicate": "Dupe",  # on an object that a detection of higher score has matched
    "background": "Bkg",  # below the background IoU with every object
    "missed": "Miss",  # an unmatched object that no localization or confusion error accounts for
}


def compute_error_breakdown(
    images: Sequence[ImageRecord],
    detections: Sequence[Instances],
    classes: Sequence[str],
    max_detections: int | None = 100,
) -> dict[str, float]:
    """Return the AP50 in percent that is lost to each of ERROR_TYPES. The arguments are `compute_coco_scores`'."""
    label_by_name = {name: label for label, name in enumerate(classes)}
    rows = []  # image id, x, y, width, height, score, label
    for index, (image, instances) in enumerate(zip(images, copy_to_host(detections), strict=True)):
        origins = instances.bboxes[:, :2]
        sizes = instances.bboxes[:, 2:] - origins
        image_rows = np.column_stack([np.full(len(sizes), index), origins, sizes, instances.scores, instances.labels])
        rows.append(image_rows[compute_difficult_ious(image, instances, label_by_name) < _FOREGROUND_IOU])
    ground_truth = build_ground_truth(images, label_by_name)
    evaluation = COCOeval(ground_truth, ground_truth.load_res(np.concatenate(rows, dtype=float)), "bbox")
    evaluation.params.iouThrs = [_FOREGROUND_IOU]
    evaluation.params.maxDets = [max_detections or max(1, *map(len, rows))]
    evaluation.evaluate()
    gains = evaluation.tide_errors(_FOREGROUND_IOU, _BACKGROUND_IOU)["delta_ap"]
    return {name: 100 * gains[tide_name] for name, tide_name in ERROR_TYPES.items()}
