"""An audit as JSON, as a table and as a page of crops."""

from __future__ import annotations

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image, ImageOps

from fsdet_ext.visualization.draw import draw_close_up
from fsdet_ext.visualization.html import THUMBNAIL_SIZE, Report
from fsdet_ext.visualization.tables import Table

if TYPE_CHECKING:
    from fsdet_ext.apis.labeling.audit import Audit
    from fsdet_ext.apis.predictor import Predictor
    from fsdet_ext.datasets.user_data import UserData
    from fsdet_ext.evaluation.label_issues import LabelIssue

FORMAT = "fsdet_ext.label_issues"
VERSION = 1
JSON_NAME = "label_issues.json"
PAGE_NAME = "label_issues.html"
_MAX_TABLE_ROWS = 20
_MAX_DRAWINGS = 200


def build_json(audit: Audit, data: UserData) -> dict[str, Any]:
    issues = []
    for issue in audit.issues:
        fields = {key: round(value, 4) if isinstance(value, float) else value for key, value in asdict(issue).items()}
        del fields["path"]
        path = Path(issue.path)
        issues.append({"image": data.format_path(path), **fields, "trained_on": path in audit.training_paths})
    header = {"format": FORMAT, "format_version": VERSION}
    return {**header, "labels": audit.label_count, "warnings": audit.warnings, "label_issues": issues}


def format_headline(audit: Audit) -> str:
    counts = Counter(issue.kind for issue in audit.issues)
    kinds = f": {', '.join(f'{count} {kind}' for kind, count in counts.most_common())}" if counts else ""
    return f"{len(audit.issues)} possible issues among {audit.label_count} labels{kinds}."


def build_table(audit: Audit, data: UserData) -> Table:
    rows = [
        [f"{issue.suspicion:.2f}", data.format_path(Path(issue.path)), _describe_issue(issue)]
        for issue in audit.issues[:_MAX_TABLE_ROWS]
    ]
    return Table(f"The {len(rows)} most suspicious labels", ["Suspicion", "Image", "Issue"], rows)


def build_page(audit: Audit, data: UserData, model: Predictor[Any]) -> Report:
    records = {record.path: record for records in data.boxes.values() for record in records}

    def draw_issue(rank: int, issue: LabelIssue) -> tuple[Image.Image, str]:
        path = Path(issue.path)
        if focus := issue.box or issue.predicted_box:
            record = records[issue.path]
            image = model.read_image(path, (record.width, record.height))
            gt_boxes = [tuple(round(value, 2) for value in box.xyxy) for box in record.boxes]
            predicted_boxes = [issue.predicted_box] if issue.predicted_box else []
            drawing = draw_close_up(image, focus, gt_boxes, predicted_boxes, THUMBNAIL_SIZE)
        else:
            drawing = ImageOps.contain(model.read_image(path), (THUMBNAIL_SIZE, THUMBNAIL_SIZE))
        return drawing, f"{rank}. {data.format_path(path)}: {_describe_issue(issue)}. Suspicion {issue.suspicion:.2f}"

    drawings = [draw_issue(rank, issue) for rank, issue in enumerate(audit.issues[:_MAX_DRAWINGS], 1)]
    legend = " (green: labels; red: the model's box; thick: the issue)" if records else ""
    heading = f"The {len(drawings)} most suspicious{legend}"
    return Report([format_headline(audit)], audit.warnings, galleries={heading: drawings})


def _describe_issue(issue: LabelIssue) -> str:
    parts = [f"labeled {issue.label}"] if issue.label else []
    if issue.predicted_label:
        parts.append(f"predicted {issue.predicted_label} at {issue.predicted_score:.2f}")
    return f"{issue.kind}: {', '.join(parts)}"
