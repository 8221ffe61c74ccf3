"""Evaluate a model on labeled images, and write a report."""

import argparse
from pathlib import Path

from fsdet_ext.cli.check import add_data_arguments
from fsdet_ext.cli.loading import add_model_arguments, load_model
from fsdet_ext.cli.predict import add_threshold_argument, check_threshold_argument


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_data_arguments(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("evaluation"),
        metavar="DIR",
        help="for report.html and metrics.json; or NAME.html, with the metrics in NAME.json",
    )
    add_threshold_argument(parser)


def run(args: argparse.Namespace) -> None:
    from fsdet_ext.apis.evaluation import evaluate_data
    from fsdet_ext.apis.evaluation.outputs import claim_outputs, write_outputs
    from fsdet_ext.apis.fitting import read_validated_data
    from fsdet_ext.visualization.tables import print_table

    check_threshold_argument(args)
    with claim_outputs(args.output, [args.model, args.data]) as (report_path, metrics_path):
        model = load_model(args)
        data = read_validated_data(args.data, args.images, args.negatives, testing=True, task=model.task)
        metrics, report = evaluate_data(model, data, args.score_threshold, draw=True)
        write_outputs(report_path, metrics_path, f"{args.model.name} on {data.root.name}", metrics, report)
    print_table(report.tables[0])
    print("\n".join([*report.headlines, *report.warnings]))
    print(f"The report is {report_path}, and the scores are in {metrics_path}")
