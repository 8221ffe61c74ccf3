"""Run a model on images, directories, videos, cameras and network streams."""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from fsdet_ext.cli.loading import add_model_arguments, load_model
from fsdet_ext.cli.source_options import add_source_arguments, parse_inputs
from fsdet_ext.datasets.media.addresses import LiveAddress
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.outputs.interrupts import interrupt_on_sigterm
from fsdet_ext.visualization.label_export import LABEL_FORMATS

if TYPE_CHECKING:
    from fsdet_ext.apis.detection.predictor import Detector
    from fsdet_ext.apis.prediction_writer import PredictionWriter
    from fsdet_ext.apis.predictor import Predictor

_DEFAULT_TILE_SIZE = 640


def add_threshold_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--score-threshold", type=float, metavar="S", help="from 0 to 1 (default: the model's)")


def check_threshold_argument(args: argparse.Namespace) -> None:
    if args.score_threshold is not None and not 0 <= args.score_threshold <= 1:
        raise FsdetError(f"--score-threshold must be between 0 and 1, not {args.score_threshold}.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_source_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("predictions"),
        metavar="DIR",
        help="a successful run replaces the earlier run in it (default: %(default)s)",
    )
    add_threshold_argument(parser)
    parser.add_argument("--no-pictures", action="store_true", help="draw no images or videos")
    parser.add_argument("--labels", choices=LABEL_FORMATS, help="also write DIR/labels, to correct and train on")
    parser.add_argument("--track", action="store_true", help="add track ids, and count each object once")
    parser.add_argument(
        "--tile",
        type=int,
        nargs="?",
        const=_DEFAULT_TILE_SIZE,
        metavar="PIXELS",
        help="also predict on overlapping tiles of this size (%(const)s if omitted; 0 for none; default: as fitted)",
    )


def run(args: argparse.Namespace) -> None:
    from fsdet_ext.apis.prediction_writer import PredictionWriter
    from fsdet_ext.visualization.prediction_run import RunSettings, Source, open_prediction_run

    check_threshold_argument(args)
    inputs = parse_inputs(args)
    names, unsupported_paths = ({}, []) if isinstance(inputs, LiveAddress) else _list_inputs(inputs, args)
    sources: dict[Source, str] = {inputs: inputs.file_stem} if isinstance(inputs, LiveAddress) else dict(names.items())
    model = _configure_model(args)
    settings = RunSettings(model.classes, model.task == "detection", args.track, not args.no_pictures, args.labels)
    with interrupt_on_sigterm(), open_prediction_run(args.output, args.model, sources, settings) as prediction_run:
        writer = PredictionWriter(model, prediction_run, args.score_threshold, args.max_frames)
        try:
            if isinstance(inputs, LiveAddress):
                writer.write_live_source(inputs, args.reconnect_timeout)
            else:
                writer.write_files(list(names))
            prediction_run.commit(has_read_errors=writer.unreadable_file_count > 0)
        finally:
            _print_summary(writer, args.output, unsupported_paths)
    if not prediction_run.record_counts:
        raise FsdetError(f"No input could be processed ({len(names)} of {len(names)} skipped). Nothing was written.")
    failures = []
    if writer.unreadable_file_count:
        failures.append(f"{writer.unreadable_file_count} of {len(names)} files were skipped.")
    if prediction_run.failed_paths:
        failures.append(f"{len(prediction_run.failed_paths)} drawings or label images could not be saved.")
    if failures:
        raise FsdetError(f"{' '.join(failures)} Everything else is in {prediction_run.directory}.")


def _list_inputs(inputs: list[Path], args: argparse.Namespace) -> tuple[dict[Path, str], list[Path]]:
    """Return each input file with the name of its outputs, and the files that are neither images nor videos."""
    from fsdet_ext.datasets.media.inputs import name_inputs
    from fsdet_ext.visualization.prediction_run import LABELS_DIRECTORY, STAGING_DIRECTORY

    unsupported_paths: list[Path] = []
    names = name_inputs(inputs, args.output / LABELS_DIRECTORY, skipped=unsupported_paths)
    staging_directory = (args.output / STAGING_DIRECTORY).resolve()
    is_staging_input = any(path.resolve().is_relative_to(staging_directory) for path in inputs)
    if staging_directory.is_dir() and not is_staging_input:
        names = {path: name for path, name in names.items() if staging_directory not in path.resolve().parents}
        unsupported_paths = [path for path in unsupported_paths if staging_directory not in path.resolve().parents]
    # An input subdirectory of either name would put drawings into the exported labels or into a staged run.
    reserved_prefixes = (f"{STAGING_DIRECTORY}/", *([f"{LABELS_DIRECTORY}/"] if args.labels else []))
    names = {path: f"_{name}" if name.startswith(reserved_prefixes) else name for path, name in names.items()}
    return names, unsupported_paths


def _configure_model(args: argparse.Namespace) -> Predictor[Any]:
    if args.tile is not None and args.tile < 0:
        raise FsdetError(f"--tile must be a size in pixels, or 0 for no tiles, not {args.tile}.")
    model = load_model(args)
    if model.task != "detection" and (args.labels or args.track or args.tile is not None):
        raise FsdetError(f"--labels, --track and --tile are for detectors, and {args.model} is a classifier.")
    if args.tile is not None:
        cast("Detector", model).tile = args.tile
    return model


def _print_summary(writer: PredictionWriter, output_directory: Path, unsupported_paths: list[Path]) -> None:
    from fsdet_ext.visualization.counts import COUNTS_NAME, TOTALS_NAME
    from fsdet_ext.visualization.predictions import JSON_NAME

    run = writer.run
    record_count = run.record_counts.total()
    if record_count:
        counts = writer.label_counts
        results = f"{counts.total()} objects in" if run.settings.has_boxes else f"{counts[None]} unknown among"
        print(f"{results} {record_count} images: {run.directory / JSON_NAME}")
        if run.settings.has_boxes and counts:
            print(f"Detections by class ({_format_counts(counts)}): {run.directory / COUNTS_NAME}")
        if run.settings.has_tracks:
            totals = sum(writer.totals_by_source.values(), Counter[str]())
            print(f"{totals.total()} tracked objects ({_format_counts(totals)}): {run.directory / TOTALS_NAME}")
        if writer.live_source:
            print(writer.live_source.format_statistics())
        if run.archive_directory:
            print(f"The earlier run was moved to {run.archive_directory}.")
        if run.directory != output_directory:
            print(f"This run is incomplete, so the earlier results in {output_directory} are unchanged.")
    if writer.lost_frame_count:
        print(f"{writer.lost_frame_count} frames could not be decoded.")
    if unsupported_paths:
        file_names = format_list([path.name for path in unsupported_paths])
        print(f"{len(unsupported_paths)} files are neither images nor videos, and were skipped: {file_names}")


def _format_counts(counts: Counter[Any]) -> str:
    return format_list([f"{name}: {count}" for name, count in counts.most_common()]) or "none"
