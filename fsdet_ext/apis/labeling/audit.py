"""`fsdet check --model`: the labels that a model disagrees with, the most suspicious first."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from fsdet_ext.apis.detection_predictor import DetectionPredictor
from fsdet_ext.apis.evaluation.records import match_labels
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.evaluation.label_issues import MIN_SUSPICION, IssueKind, LabelIssue, find_label_issues
from fsdet_ext.files import hash_file
from fsdet_ext.visualization.progress import track_progress

if TYPE_CHECKING:
    from fsdet_ext.apis.classification.predictor import Classifier
    from fsdet_ext.apis.predictor import Predictor
    from fsdet_ext.datasets.user_data import UserData


@dataclass
class Audit:
    label_count: int
    training_paths: set[Path]  # the audited images that the model learned from
    issues: list[LabelIssue] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def audit_labels(model: Predictor[Any], data: UserData) -> Audit:
    """Audit every split of `data`."""
    if model.task != data.task:
        raise FsdetError(f"The model is for {model.task}, and {data.root} is labeled for {data.task}.")
    _, label_counts = data.count_labels(data.splits)
    class_by_label = match_labels(label_counts, model.classes)
    training_hashes = set(model.training_hashes)
    training_paths = {path for path in data.list_paths(data.splits) if hash_file(path) in training_hashes}
    audit = Audit(sum(label_counts[label] for label in class_by_label), training_paths)
    is_cross_validated = model.task == "classification" and hasattr(model, "embed_files")
    if isinstance(model, DetectionPredictor):
        audit.issues = _audit_boxes(model, data, class_by_label)
    else:
        audit.issues = _audit_classes(cast("Classifier", model), data, class_by_label, training_paths)
    audit.issues.sort(key=lambda issue: -issue.suspicion)
    if training_paths and not is_cross_validated:
        audit.warnings.append(
            f"The model learned from {len(training_paths)} of these images, and may repeat their errors. "
            "To audit those, use a model that is fitted on other images."
        )
    if other_labels := [label for label in label_counts if label not in class_by_label]:
        audit.warnings.append(f"The model has no class {format_list(other_labels)}. Those labels are not audited.")
    return audit


def _audit_boxes(model: DetectionPredictor, data: UserData, class_by_label: Mapping[str, str]) -> list[LabelIssue]:
    images = data.list_records(data.splits)
    all_detections = track_progress(model.detect_arrays(images), "Predicting", len(images))
    issues = []
    for image, detections in zip(images, all_detections, strict=True):
        renamed = image.replace_boxes(
            replace(box, label=class_by_label.get(box.label, box.label)) for box in image.boxes
        )
        issues += find_label_issues(renamed, detections, model.classes, model.thresholds)
    return issues


def _audit_classes(
    model: Classifier, data: UserData, class_by_label: Mapping[str, str], training_paths: Collection[Path]
) -> list[LabelIssue]:
    """The suspicion is the top class's score less the label's. An ONNX file gives only the former."""
    images_by_class = data.group_by_class(data.splits)
    paths = [path for label in class_by_label for path in images_by_class[label]]
    gt_classes = [name for label, name in class_by_label.items() for _ in images_by_class[label]]
    if hasattr(model, "embed_files"):
        from fsdet_ext.apis.classification.cross_validation import score_held_out

        scores = score_held_out(model, paths, [path in training_paths for path in paths]).numpy()
        results = [(model.classes[row.argmax()], float(row.max())) for row in scores]
        gt_scores = scores[range(len(paths)), list(map(model.classes.index, gt_classes))].tolist()
    else:
        results = model.classify_files(paths)
        gt_scores = [0.0] * len(paths)
    return [
        LabelIssue(str(path), IssueKind.WRONG_CLASS, score - gt_score, gt_class, None, top_class, score)
        for path, gt_class, gt_score, (top_class, score) in zip(paths, gt_classes, gt_scores, results, strict=True)
        if top_class != gt_class and score - gt_score >= MIN_SUSPICION
    ]
