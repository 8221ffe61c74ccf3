"""Line plots, and the helpers that all plots use."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from numpy.typing import NDArray

from fsdet_ext.files import atomic_write

Curves = Mapping[str, Sequence[tuple[int, float, float]]]  # per label, points as (x, y, error bar half-width)
FloatArray = NDArray[np.floating]

_MARKERS = "osD^v"
_X_OFFSET_RATIO = 1.02  # between neighboring curves, so that their error bars do not overlap
_X_MARGIN_RATIO = 1.25
_CAPTION_CHARACTERS_PER_INCH = 16
_MAX_PANEL_COLUMNS = 6
_MAX_TEXT_LENGTH = 32


def plot_curves(path: Path, panels: Mapping[str, Curves], x_label: str, y_label: str, caption: str) -> None:
    """Write a PNG with one row of panels. The x axis is logarithmic, and a label has one style in all panels."""
    width = 3 + 4 * len(panels)
    figure = Figure((width, 4.6), dpi=130, layout="constrained")
    labels = list(dict.fromkeys(label for curves in panels.values() for label in curves))
    panel_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    handles = {}
    for axes, (title, curves) in zip(panel_axes, panels.items(), strict=True):
        for label, points in curves.items():
            xs, ys, errors = zip(*sorted(points), strict=True)
            index = labels.index(label)
            x_scale = _X_OFFSET_RATIO ** (index - (len(labels) - 1) / 2)
            style = {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)], "capsize": 3}
            handles[label] = axes.errorbar([x * x_scale for x in xs], ys, errors, **style)
        ticks = sorted({x for points in curves.values() for x, _, _ in points}) or [1]
        x_limits = (ticks[0] / _X_MARGIN_RATIO, ticks[-1] * _X_MARGIN_RATIO)
        axes.set(title=title, xlabel=x_label, xscale="log", xlim=x_limits)
        axes.set_xticks(ticks, map(str, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    panel_axes[0].set_ylabel(y_label)
    if handles:
        panel_axes[-1].legend(handles.values(), handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.supxlabel(textwrap.fill(caption, _CAPTION_CHARACTERS_PER_INCH * width), fontsize=8, parse_math=False)
    save_figure(figure, path)


def create_precision_recall_figure(curves: Mapping[str, tuple[FloatArray, FloatArray, FloatArray, float]]) -> Figure:
    """Draw one panel per class. A curve is (descending scores, precision, recall, score threshold)."""
    column_count = min(len(curves), _MAX_PANEL_COLUMNS)
    row_count = math.ceil(len(curves) / column_count)
    figure = Figure((2.1 * column_count + 0.4, 2.1 * row_count + 0.4), dpi=100, layout="constrained")
    for index, (name, (scores, precision, recall, threshold)) in enumerate(curves.items(), 1):
        axes = figure.add_subplot(row_count, column_count, index)
        axes.plot(recall, precision)
        is_kept = scores >= threshold
        axes.plot(recall[is_kept][-1:], precision[is_kept][-1:], "o", color="C3")
        axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), xticks=(0, 0.5, 1), yticks=(0, 0.5, 1))
        axes.set_title(escape_plot_text(name), fontsize=10)
        axes.grid(alpha=0.3)
    figure.supxlabel("Recall", fontsize=10)
    figure.supylabel("Precision", fontsize=10)
    return figure


def create_accuracy_figure(is_correct: Mapping[int, bool], update_frames: Mapping[str, Sequence[int]]) -> Figure:
    """Draw a stream's moving average of `is_correct`, by frame index, and the frames at which updates began.

    `update_frames` has two entries: the accepted updates, then the rejected ones.
    """
    figure = Figure((8, 3.8), dpi=120, layout="constrained")
    axes = figure.subplots()
    window_size = max(1, len(is_correct) // 10)
    accuracy = np.convolve(list(is_correct.values()), np.ones(window_size) / window_size, "valid")
    axes.plot(list(is_correct)[window_size - 1 :], accuracy)
    for (outcome, frames), style in zip(update_frames.items(), ("|g", "xr"), strict=True):
        axes.plot(frames, [0.03] * len(frames), style, label=f"update {outcome}")
    axes.set(xlabel="Frame", ylabel=f"Accuracy over the last {window_size} frames")
    axes.set(xlim=(0, max(is_correct) + 1), ylim=(0, 1.03))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper right", ncols=2, frameon=False)
    return figure


def save_figure(figure: Figure, path: Path) -> None:
    with atomic_write(path) as partial_path:
        figure.savefig(partial_path, format="png")


def escape_plot_text(text: str) -> str:
    """Truncate `text`, disable mathtext, and replace each character that the font lacks by its escape sequence."""
    font = get_font(findfont(FontProperties()))
    characters = " ".join(text.split())
    text = "".join(char if font.get_char_index(ord(char)) else ascii(char)[1:-1] for char in characters)
    if len(text) > _MAX_TEXT_LENGTH:
        text = text[: _MAX_TEXT_LENGTH - 1] + "…"
    return text.replace("$", r"\$")
