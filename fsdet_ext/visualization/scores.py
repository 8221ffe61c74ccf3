"""Prints a run's metrics as a table."""

from collections.abc import Mapping
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

_MAX_CLASSIFIER_ROWS = 50  # with more classes, only the means are printed


def format_percent(value: float | None) -> str:
    return "n/a" if value is None else f"{value:.1f}"


def print_scores(metrics: Mapping[str, Any]) -> None:
    """`metrics` is the content of a `metrics.json`."""
    metric_names = list(metrics["overall"])
    table = Table("class", "role", box=box.SIMPLE_HEAD)
    for metric_name in metric_names:
        table.add_column(metric_name, justify="right")
    if "accuracy" not in metric_names or len(metrics["per_class"]) <= _MAX_CLASSIFIER_ROWS:
        for class_name, scores in metrics["per_class"].items():
            role = "novel" if class_name in metrics["protocol"]["novel_classes"] else "base"
            table.add_row(Text(class_name), role, *(format_percent(scores[name]) for name in metric_names))
    table.add_section()
    for group in ("base", "novel", "overall"):
        table.add_row("mean", group, *(format_percent(metrics[group][name]) for name in metric_names), style="bold")
    Console().print(table)
    print(", ".join(f"{group} {_format_primary_metric(metrics[group])}" for group in ("base", "novel")))


def _format_primary_metric(scores: Mapping[str, float | None]) -> str:
    if "AP50" in scores:
        return f"AP50 {format_percent(scores['AP50'])}"
    interval = f" ± {scores['ci95']:.1f}" if scores["ci95"] else ""
    return f"accuracy {format_percent(scores['accuracy'])}{interval}"
