"""Copy the images most worth labeling, with model-made labels to correct."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from fsdet_ext.cli.loading import add_model_arguments, load_model
from fsdet_ext.errors import FsdetError
from fsdet_ext.visualization.label_export import IMAGE_DIRECTORY, LABEL_FORMATS

if TYPE_CHECKING:
    from fsdet_ext.apis.labeling.selection import Selection

_DEFAULT_LABEL_FORMAT = "yolo"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    parser.add_argument("inputs", type=Path, nargs="+", metavar="input", help="images, videos, and directories of them")
    parser.add_argument(
        "-n", "--count", type=int, default=20, metavar="N", help="the number of images (default: %(default)s)"
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("selection"),
        metavar="DIR",
        help="an earlier selection in it is replaced only if it is unedited (default: %(default)s)",
    )
    parser.add_argument(
        "--labels", choices=LABEL_FORMATS, help=f"a detector's label format (default: {_DEFAULT_LABEL_FORMAT})"
    )
    parser.add_argument(
        "--exclude",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="images that are labeled or held out: skip them, and prefer images that differ from them",
    )


def run(args: argparse.Namespace) -> None:
    from fsdet_ext.apis.labeling.selection import select_images
    from fsdet_ext.apis.labeling.selection_files import check_selection_output, write_selection
    from fsdet_ext.datasets.media.inputs import name_inputs
    from fsdet_ext.outputs import open_output_directory

    if args.count < 1:
        raise FsdetError(f"-n must be a positive integer, not {args.count}.")
    names = name_inputs(args.inputs, args.output)
    excluded_paths = list(name_inputs(args.exclude))
    with open_output_directory(args.output, "select", [args.model, *names, *excluded_paths]) as output:
        check_selection_output(output)
        model = load_model(args)
        if args.labels and model.task != "detection":
            raise FsdetError(f"--labels is for detectors, and {args.model} is a classifier. Its labels are a CSV file.")
        selection = select_images(model, list(names), args.count, excluded_paths)
        if not selection.candidates:
            raise FsdetError(f"No image is left to select. {_describe_counts(selection)} Nothing was written.")
        write_selection(output, model, selection.candidates, names, args.labels or _DEFAULT_LABEL_FORMAT)
    print(_describe_counts(selection))
    shortfall = f", not {args.count}: no others are left" if len(selection.candidates) < args.count else ""
    print(f"Selected {len(selection.candidates)} images{shortfall}. They are in {args.output / IMAGE_DIRECTORY}.")
    print(f"Correct the model-made labels in {args.output}, then pass that directory to `fsdet add`.")
    if selection.unreadable_paths:
        raise FsdetError(f"{len(selection.unreadable_paths)} of {len(names)} files were skipped.")


def _describe_counts(selection: Selection) -> str:
    return (
        f"Of {selection.image_count} images, {selection.known_count} are learned from or excluded, "
        f"and {selection.duplicate_count} are duplicates."
    )
