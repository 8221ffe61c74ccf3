"""What `fit`, `add` and `train` print about the model that they trained."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fsdet_ext.visualization.scores import format_percent
from fsdet_ext.visualization.tables import Table, print_table


def print_fit_summary(metadata: Mapping[str, Any]) -> None:
    is_detector = metadata["task"] == "detection"
    estimate = metadata["run"]["estimate"]
    metric = "AP50" if is_detector else "accuracy"
    header = ["Class", "Boxes" if is_detector else "Images", f"Estimated {metric}"]
    rows = [
        [name, str(metadata["run"]["counts"][name]), format_percent(estimate["per_class"].get(name))]
        for name in metadata["classes"]
    ]
    if is_detector:
        header.append("Threshold")
        for row, threshold in zip(rows, metadata["class_thresholds"], strict=True):
            row.append(f"{threshold:.2f}")
    caption = f"A {'detector' if is_detector else 'classifier'} for {len(rows)} class{'es' * (len(rows) > 1)}."
    print_table(Table(caption, header, rows))
    teacher_score = metadata["run"]["training"].get("distillation", {}).get("teacher_score")
    if teacher_score is not None:
        low, high = estimate["interval"]
        print(
            f"Validation {metric} on {estimate['pictures']} held-out images: {estimate['value']:.0f} for this detector "
            f"(95% confidence interval {low:.0f} to {high:.0f}), and {teacher_score:.0f} for its teacher."
        )
    elif estimate["value"] is not None:
        low, high = estimate["interval"]
        print(
            f"Estimated {metric} {estimate['value']:.0f} (95% confidence interval {low:.0f} to {high:.0f}), by "
            f"cross-validation on {estimate['pictures']} images. It applies to images from the same distribution."
        )
    elif all(value is None for value in estimate["per_class"].values()):
        print(f"No estimate of its {metric}: cross-validation needs at least two images of a class.")


def describe_model_files(task: str, model_path: Path, examples_path: Path) -> str:
    """Return where a saved model and its examples are, and which of them holds images."""
    if task == "classification":
        return f"The model is {model_path}\nIt holds one feature vector per image, and no pixels."
    if not examples_path.is_file():
        return f"The model is {model_path}\nIt holds no images, and no examples file was written."
    return (
        f"The model is {model_path}\nIt holds no images. Copies of the labeled images are in {examples_path}, "
        "which `fsdet add` and `fsdet stream` read and prediction does not need."
    )
