"""Fit a detector to labeled boxes, or a classifier to one directory of images per class."""

from __future__ import annotations

import argparse
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdet_ext.apis.fitting import PRESETS, fit
from fsdet_ext.cli.check import add_data_arguments
from fsdet_ext.cli.device_options import add_device_arguments
from fsdet_ext.cli.run_options import add_cfg_options
from fsdet_ext.compat.slow_imports import pause_garbage_collection
from fsdet_ext.errors import FsdetError

if TYPE_CHECKING:
    from fsdet_ext.apis.torch_predictor import TorchPredictor

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600}


def add_training_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--partial-labels", action="store_true", help="not every object in the images has a box")
    parser.add_argument(
        "--no-examples",
        action="store_true",
        help="do not save a detector's labeled images to NAME.examples.safetensors",
    )
    add_device_arguments(parser, "images per forward pass of the encoder (default: by device)")
    add_cfg_options(parser)


def parse_duration(text: str) -> float:
    """Return seconds."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+) *(s|m|min|h)?", text.strip().lower())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive duration, such as 90s, 5m or 1h")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2] or "s"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_training_arguments(parser)
    parser.add_argument(
        "--preset",
        choices=PRESETS,
        default=PRESETS[0],
        help="realtime distills the accurate detector into a small convolutional one (default: %(default)s)",
    )
    parser.add_argument(
        "--unlabeled",
        type=Path,
        nargs="+",
        default=[],
        metavar="DIR",
        help="images or videos without labels, on which a detector self-trains or is distilled",
    )
    parser.add_argument(
        "--time-budget",
        type=parse_duration,
        metavar="TIME",
        help="scale a detector's training to this duration, such as 90s, 5m or 1h; a bare number is seconds",
    )
    parser.add_argument("-o", "--output", type=Path, default=Path("model.safetensors"), metavar="MODEL")


def run(args: argparse.Namespace) -> None:
    from fsdet_ext.apis.model_config import get_config_path

    check_model_outputs(args)
    cfg_options = list_cfg_options(args)
    model = fit(
        args.data,
        args.images,
        args.negatives,
        args.partial_labels,
        cfg_options,
        args.device,
        args.batch_size,
        args.unlabeled,
        args.time_budget,
        args.preset,
    )
    save_and_summarize(model, args)
    print(f"`fsdet train {get_config_path(args.output)}` repeats this run, with any changes that you make there.")


def list_cfg_options(args: argparse.Namespace) -> list[str]:
    """`--no-examples` is a config option, so that a rerun of the config keeps it."""
    return [*args.cfg_options, *(["own_data.save_examples=False"] if args.no_examples else [])]


def check_model_outputs(args: argparse.Namespace) -> None:
    """Raise, before the training, unless the model, its examples and its config can be saved at `args.output`."""
    from fsdet_ext.apis.model_config import get_config_path
    from fsdet_ext.outputs import check_output_file
    from fsdet_ext.outputs.configs import check_config_output

    path = args.output
    if path.is_dir() or path.suffix != ".safetensors":
        raise FsdetError(f"-o names the model file, such as {path.parent / path.stem / 'model.safetensors'}.")
    # An option such as load_from=FILE names an input.
    check_output_file(path, [Path(option.partition("=")[2]) for option in args.cfg_options])
    check_config_output(get_config_path(path))
    with pause_garbage_collection():
        from fsdet_ext.engine.model_file import check_model_output
    check_model_output(path)


def save_and_summarize(model: TorchPredictor[Any], args: argparse.Namespace) -> None:
    from fsdet_ext.engine.model_file import get_examples_path
    from fsdet_ext.visualization.fitting import describe_model_files, print_fit_summary

    model.save(args.output, examples=not args.no_examples, config=True)
    print_fit_summary(model.stored.info)
    print(describe_model_files(model.task, args.output, get_examples_path(args.output)))
