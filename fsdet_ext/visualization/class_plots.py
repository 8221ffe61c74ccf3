"""The confusion matrix, and a classifier's plots. Class names are drawn as plain text."""

import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from numpy.typing import NDArray
from PIL import Image

from fsdet_ext.visualization.plots import escape_plot_text, save_figure

_MAX_NAMED_CLASSES = 60
_MAX_ANNOTATED_CLASSES = 25


class HeatmapPanel(NamedTuple):
    image: Image.Image
    heatmap: NDArray[np.float32]  # from 0 to 1, at any resolution
    gt_class: str
    predicted_class: str


def create_confusion_figure(
    counts: Sequence[Sequence[int]],
    classes: Sequence[str],
    extra_columns: Sequence[str] = (),
    show_counts: bool = False,
) -> Figure:
    """counts: (true class, predicted class). `extra_columns` names the columns that follow those of `classes`.

    A cell's color is its percentage of its row, and so is its text unless `show_counts` is set.
    """
    percentages = 100 * np.array(counts) / np.sum(counts, 1, keepdims=True).clip(1)
    size = min(12, 4.5 + 0.2 * len(classes))
    figure = Figure((size + 1, size), dpi=110, layout="constrained")
    axes = figure.subplots()
    # A fixed aspect ratio would push the axis label out of the figure.
    cells = axes.imshow(percentages, cmap="Blues", vmin=0, vmax=100, aspect="auto")
    figure.colorbar(cells, label="% of the true class", shrink=0.8)
    axes.set(xlabel="Predicted class", ylabel="True class")
    if len(classes) <= _MAX_NAMED_CLASSES:
        column_names = map(escape_plot_text, [*classes, *extra_columns])
        axes.set_xticks(range(percentages.shape[1]), column_names, rotation=60, ha="right")
        axes.set_yticks(range(len(classes)), map(escape_plot_text, classes))
    if len(classes) <= _MAX_ANNOTATED_CLASSES:
        for (row, column), percentage in np.ndenumerate(percentages):
            color = "white" if percentage > 50 else "black"
            text = str(counts[row][column] or "") if show_counts else f"{percentage:.0f}"
            axes.text(column, row, text, ha="center", va="center", color=color)
    return figure


def plot_confusion(path: Path, counts: Sequence[Sequence[int]], classes: Sequence[str]) -> None:
    save_figure(create_confusion_figure(counts, classes), path)


def plot_tsne(
    path: Path, features: NDArray[np.float32], class_names: Sequence[str], novel_classes: Collection[str]
) -> None:
    """`class_names` has one entry per row of `features`."""
    from sklearn.manifold import TSNE

    points = TSNE(perplexity=min(30, (len(features) - 1) / 3), random_state=0).fit_transform(features)
    figure = Figure((9, 6), dpi=110, layout="constrained")
    axes = figure.subplots()
    classes = list(dict.fromkeys(class_names))
    colormap = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    handles = []
    for index, name in enumerate(classes):
        x, y = points[np.array(class_names) == name].T
        handles.append(axes.scatter(x, y, s=14, color=colormap(index), marker="o" if name in novel_classes else "x"))
    figure.legend(handles, map(escape_plot_text, classes), loc="outside right upper", frameon=False)
    axes.set(xticks=[], yticks=[], title="t-SNE of the test images (dots: novel; crosses: base)")
    save_figure(figure, path)


def plot_weights(path: Path, weights: Mapping[str, float]) -> None:
    figure = Figure((6, 1 + 0.26 * len(weights)), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(weights), list(weights.values())), fmt="%.2f", padding=2)
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.01)
    axes.set_title("Learned weights")
    save_figure(figure, path)


def plot_heatmaps(path: Path, panels: Sequence[HeatmapPanel], column_count: int) -> None:
    """Plot each image beside a copy with its heatmap overlaid."""
    row_count = math.ceil(len(panels) / column_count)
    figure = Figure((3 * column_count, 1.9 * row_count), dpi=100, layout="constrained")
    for axes, panel in zip(figure.subplots(row_count, column_count).flat, panels, strict=False):
        axes.imshow(panel.image, extent=(0, 1, 0, 1))
        axes.imshow(panel.image, extent=(1, 2, 0, 1))
        axes.imshow(
            panel.heatmap, extent=(1, 2, 0, 1), cmap="jet", alpha=0.45, vmin=0, vmax=1, interpolation="bilinear"
        )
        is_correct = panel.gt_class == panel.predicted_class
        title = panel.gt_class if is_correct else f"{panel.gt_class}, predicted as {panel.predicted_class}"
        axes.set_title(escape_plot_text(title), fontsize=9, color="black" if is_correct else "firebrick")
        axes.set(xlim=(0, 2), xticks=[], yticks=[])
    save_figure(figure, path)
