"""`fsdet eval` for a detector."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from fsdet_ext.apis.evaluation.records import detect_records, match_class_names
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.errors import format_list
from fsdet_ext.evaluation.boxes import FloatArray, compute_areas
from fsdet_ext.evaluation.confusion import compute_confusion_matrix
from fsdet_ext.evaluation.matcher import FALSE_POSITIVE_NAMES, MatchResults, MatchStatus, match_detections
from fsdet_ext.evaluation.rates import RATE_NAMES, compute_rates
from fsdet_ext.evaluation.scores import score_detections
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.visualization.draw import draw_close_up
from fsdet_ext.visualization.html import THUMBNAIL_SIZE, Report, compute_gallery_size
from fsdet_ext.visualization.scores import format_percent
from fsdet_ext.visualization.tables import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fsdet_ext.apis.detection_predictor import DetectionPredictor
    from fsdet_ext.datasets.user_data import UserData

_AP_KEYS = ("AP", "AP50", "AP75")
_SIZE_KEYS = {"small": "APs", "medium": "APm", "large": "APl"}
_SIZE_LIMITS = (32**2, 96**2)  # COCO's, in square pixels
_TOTAL_ROW_NAME = "(all)"


def evaluate_detector(
    model: DetectionPredictor, data: UserData, score_threshold: float | None, draw: bool
) -> tuple[dict[str, Any], Report]:
    """Return the content of `metrics.json`, and the report, which has figures and galleries only with `draw`."""
    images, unknown_classes = match_class_names(data.list_records(data.get_splits(testing=True)), model.classes)
    thresholds = model.thresholds if score_threshold is None else [score_threshold] * len(model.classes)
    unexcluded = detect_records(model, images, exclusive=False)
    detections = list(map(model.exclude_classes, unexcluded))
    scores = score_detections(BoxList(model.classes, (), images), detections, "coco", max_detections=None)
    # As in `predict`, an explicit threshold reports every class that reaches it on an object.
    matches = match_detections(images, detections if score_threshold is None else unexcluded, model.classes)
    per_class = {
        name: scores["per_class"][name] | {"threshold": thresholds[label]} | _count_matches(matches, label, thresholds)
        for label, name in enumerate(model.classes)
    }
    metrics = {
        "overall": scores["overall"] | _count_matches(matches, None, thresholds),
        "per_class": per_class,
        "confusion": compute_confusion_matrix(matches, thresholds).tolist(),
        "boxes_by_size": _count_sizes(images),
        "protocol": {
            "test_set": data.root.name,
            "test_pictures": len(images),
            "metric": "coco",
            "score_threshold": score_threshold,
        },
    }
    report = Report(_format_headlines(metrics), tables=_build_tables(metrics))
    if draw:
        report.figures = _draw_figures(matches, metrics["confusion"], model.classes, thresholds)
        report.galleries = _draw_galleries(images, matches, model, thresholds)
    report.warnings += model.get_warnings(Path(image.path) for image in images)
    if unknown_classes:
        report.warnings.append(f"The model has no class {format_list(unknown_classes)}. Their boxes are not scored.")
    return metrics, report


def _count_matches(matches: MatchResults, label: int | None, thresholds: Sequence[float]) -> dict[str, Any]:
    counts = matches.count_statuses(thresholds, label).tolist()
    gt_count = matches.count_gt(label)
    true_positive_count = counts[MatchStatus.TRUE_POSITIVE]
    return {
        "boxes": gt_count,
        "found": true_positive_count,
        "missed": gt_count - true_positive_count,
        "false": {name: counts[status] for status, name in FALSE_POSITIVE_NAMES.items()},
        **compute_rates(true_positive_count, sum(counts) - counts[MatchStatus.IGNORED], gt_count),
    }


def _count_sizes(images: Sequence[ImageRecord]) -> dict[str, int]:
    boxes = [box for image in images for box in image.boxes if not (box.crowd or box.difficult)]
    box_areas = compute_areas(np.reshape([box.xyxy for box in boxes], (-1, 4)))
    areas = [box.area or box_area for box, box_area in zip(boxes, box_areas, strict=True)]
    counts = Counter(np.digitize(areas, _SIZE_LIMITS).tolist())
    return {size: counts[index] for index, size in enumerate(_SIZE_KEYS)}


def _format_headlines(metrics: Mapping[str, Any]) -> list[str]:
    overall = metrics["overall"]
    protocol = metrics["protocol"]
    percent = {key: format_percent(overall[key]) for key in (*_AP_KEYS, *RATE_NAMES, *_SIZE_KEYS.values())}
    threshold = protocol["score_threshold"]
    condition = "its score thresholds" if threshold is None else f"a score threshold of {threshold:g}"
    sizes = (f"{size} {percent[key]} ({metrics['boxes_by_size'][size]} boxes)" for size, key in _SIZE_KEYS.items())
    return [
        f"AP {percent['AP']}, AP50 {percent['AP50']} on {protocol['test_pictures']} images.",
        f"AP by object size: {', '.join(sizes)}.",
        f"At {condition} the model detects {overall['found']} of {overall['boxes']} objects, "
        f"with {sum(overall['false'].values())} false positives.",
        f"Precision {percent['precision']}, recall {percent['recall']}, F1 {percent['f1']}.",
    ]


def _build_tables(metrics: Mapping[str, Any]) -> list[Table]:
    rows = [*metrics["per_class"].items(), (_TOTAL_ROW_NAME, metrics["overall"])]
    main_keys = (*_AP_KEYS, *RATE_NAMES)
    main_rows = [[name, str(row["boxes"]), *(format_percent(row[key]) for key in main_keys)] for name, row in rows]
    count_rows = [
        [
            name,
            f"{row['threshold']:.2f}" if "threshold" in row else "",
            *map(str, (row["found"], row["missed"], *row["false"].values())),
        ]
        for name, row in rows
    ]
    size_rows = [[name, *(format_percent(row[key]) for key in _SIZE_KEYS.values())] for name, row in rows]
    return [
        Table(
            "AP by COCO's rules; precision, recall and F1 at the score threshold and an IoU of 0.5",
            ["Class", "Boxes", *_AP_KEYS, *RATE_NAMES.values()],
            main_rows,
        ),
        Table(
            "True positives, false negatives and the kinds of false positive, at an IoU of 0.5",
            ["Class", "Threshold", "Detected", "Missed", *map(str.capitalize, FALSE_POSITIVE_NAMES.values())],
            count_rows,
        ),
        Table("AP by object size", ["Class", "Small (under 32² px)", "Medium", "Large (over 96² px)"], size_rows),
    ]


def _draw_figures(
    matches: MatchResults, confusion: Sequence[Sequence[int]], classes: Sequence[str], thresholds: Sequence[float]
) -> dict[str, Figure]:
    from fsdet_ext.visualization.class_plots import create_confusion_figure
    from fsdet_ext.visualization.plots import create_precision_recall_figure

    confusion_figure = create_confusion_figure(confusion, [*classes, "(background)"], show_counts=True)
    figures = {"Confusion matrix, at the score threshold and an IoU of 0.5": confusion_figure}
    curves = {
        name: (*matches.compute_curve(label), thresholds[label])
        for label, name in enumerate(classes)
        if matches.count_gt(label)
    }
    if curves:
        figures["Precision and recall; a dot marks the threshold"] = create_precision_recall_figure(curves)
    return figures


def _draw_galleries(
    images: Sequence[ImageRecord], matches: MatchResults, model: DetectionPredictor, thresholds: Sequence[float]
) -> dict[str, list[tuple[Image.Image, str]]]:
    """Return each class's worst false negatives and most confident false positives."""
    is_reported = matches.select_reported(thresholds)

    def draw_error(image_index: int, bbox: FloatArray, caption: str) -> tuple[Image.Image, str]:
        record = images[image_index]
        path = Path(record.path)
        image = model.read_image(path, (record.width, record.height))
        gt_bboxes = [box.xyxy for box in record.boxes]
        reported_bboxes = matches.bboxes[is_reported & (matches.image_indices == image_index)].tolist()
        drawing = draw_close_up(image, bbox.tolist(), gt_bboxes, reported_bboxes, THUMBNAIL_SIZE)
        return drawing, f"{path.name}: {caption}"

    def draw_false_negative(index: int) -> tuple[Image.Image, str]:
        score = matches.gt_scores[index]
        caption = f"missed, scored only {score:.2f}" if score else "missed, never matched"
        return draw_error(matches.gt_image_indices[index], matches.gt_bboxes[index], caption)

    def draw_false_positive(index: int) -> tuple[Image.Image, str]:
        caption = f"false positive at {matches.scores[index]:.2f}, {FALSE_POSITIVE_NAMES[matches.statuses[index]]}"
        return draw_error(matches.image_indices[index], matches.bboxes[index], caption)

    gt_order = np.lexsort((-compute_areas(matches.gt_bboxes), matches.gt_scores))  # lowest score, then largest area
    false_negatives = gt_order[matches.select_missed(thresholds)[gt_order]]
    false_positives = np.flatnonzero(matches.select_false_positives(thresholds))
    limit = compute_gallery_size(len(model.classes))
    return {
        f"The worst cases of {name} (green: ground truth; red: detections; thick: the error)": [
            *map(draw_false_negative, false_negatives[matches.gt_labels[false_negatives] == label][:limit].tolist()),
            *map(draw_false_positive, false_positives[matches.labels[false_positives] == label][:limit].tolist()),
        ]
        for label, name in enumerate(model.classes)
    }
