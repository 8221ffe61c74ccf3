"""Add classes or images to a model, without its original training data."""

import argparse
from pathlib import Path

from fsdet_ext.cli.fit import add_training_arguments, check_model_outputs, list_cfg_options, save_and_summarize
from fsdet_ext.cli.loading import read_model
from fsdet_ext.errors import FsdetError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model.safetensors from `fsdet fit`")
    add_training_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="MODEL2", help="the new model file")


def run(args: argparse.Namespace) -> None:
    from fsdet_ext.apis.tasks import get_task
    from fsdet_ext.outputs import InputFiles
    from fsdet_ext.visualization.scores import format_percent
    from fsdet_ext.visualization.tables import Table, print_table

    if args.output in InputFiles([args.model]):
        raise FsdetError("-o names the input model itself. Give the new model another name.")
    check_model_outputs(args)

    stored = read_model(args.model)

    from fsdet_ext.apis.adding import add_data

    new_model = add_data(
        stored,
        args.model,
        args.data,
        args.images,
        args.negatives,
        args.partial_labels,
        list_cfg_options(args),
        args.device,
        args.batch_size,
    )
    rows = [
        [name, format_percent(before), format_percent(after), method]
        for name, (before, after, method) in new_model.score_changes.items()
    ]
    metric_name = get_task(new_model.task).metric_name
    print_table(Table(f"The old classes' {metric_name}.", ["Class", "Before", "After", "Measured"], rows))
    save_and_summarize(new_model, args)
