"""Report the splits, classes, unused files and errors of a labeled data set, and with --model, suspicious labels."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdet_ext.cli.loading import add_model_arguments, load_model
from fsdet_ext.errors import FsdetError, format_list

if TYPE_CHECKING:
    from fsdet_ext.datasets.user_data import UserData

_DEFAULT_AUDIT_DIRECTORY = "label_audit"
_MAX_LISTED_FILES = 10  # per reason; further files are counted per directory


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, help="a directory of labeled images or class directories, a zip, a data.yaml or a label file"
    )
    parser.add_argument("--images", type=Path, metavar="DIR", help="where the images are, if not with the labels")
    parser.add_argument("--negatives", type=Path, metavar="DIR", help="further images that show no object")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print only JSON")
    add_model_arguments(parser, "--model")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="DIR",
        help=f"with --model, for the labels that look wrong or missing (default: {_DEFAULT_AUDIT_DIRECTORY})",
    )


def run(args: argparse.Namespace) -> int:
    from fsdet_ext.datasets.user_data import UserData, read_data

    if not args.model and (args.output or args.config or args.device or args.batch_size or args.precision != "auto"):
        raise FsdetError("-o, --config, --device, --batch-size and --precision need --model.")
    try:
        data = read_data(args.data, args.images, args.negatives)
    except (FsdetError, OSError) as error:
        data = UserData(args.data, errors=[str(error)])
    is_readable = not data.errors
    data.validate_for_training()
    if not args.json:
        _print_report(data)
    audit = _audit_labels(args, data) if args.model and is_readable else {}
    if args.json:
        print(json.dumps(_build_report(data) | audit))
    elif args.model and not is_readable:
        print("The labels are not audited until the data can be read.")
    return int(bool(data.errors))


def _audit_labels(args: argparse.Namespace, data: UserData) -> dict[str, Any]:
    """Write the audit's files, print it unless `args.json` is set, and return its keys of the JSON report."""
    from fsdet_ext.apis.labeling import audit_report
    from fsdet_ext.apis.labeling.audit import audit_labels
    from fsdet_ext.files import write_json, write_text
    from fsdet_ext.outputs import open_output_directory
    from fsdet_ext.visualization.html import render_report
    from fsdet_ext.visualization.tables import print_table

    directory = args.output or Path(_DEFAULT_AUDIT_DIRECTORY)
    json_path = directory / audit_report.JSON_NAME
    page_path = directory / audit_report.PAGE_NAME
    with open_output_directory(directory, "check", [args.model, args.data], [json_path.name, page_path.name]):
        model = load_model(args)
        audit = audit_labels(model, data)
        content = audit_report.build_json(audit, data)
        write_json(json_path, content)
        title = f"The labels of {data.root.name}, audited by {args.model.name}"
        write_text(page_path, render_report(title, audit_report.build_page(audit, data, model)))
    if not args.json:
        if audit.issues:
            print_table(audit_report.build_table(audit, data))
        print("\n".join([audit_report.format_headline(audit), *(f"WARNING: {text}" for text in audit.warnings)]))
        print(f"The drawings are in {page_path}, and the whole list is in {json_path}")
    return {"warnings": data.warnings + audit.warnings, "label_issues": content["label_issues"]}


def _build_report(data: UserData) -> dict[str, Any]:
    image_count, class_counts = data.count_labels(data.splits)
    splits = {}
    for split in data.splits:
        split_image_count, split_class_counts = data.count_labels([split])
        splits[split] = {
            "images": split_image_count,
            "per_class": split_class_counts,
            "used_by": _list_uses(data, split),
        }
    return {
        "task": data.task if splits else None,
        "images": image_count,
        "per_class": class_counts,
        "problems": data.errors + data.format_notes(),
        "usable": not data.errors,
        "formats": data.formats,
        "parts": {split: summary["images"] for split, summary in splits.items()},
        "splits": splits,
        "warnings": data.warnings,
        "unused": [
            {"reason": reason, "files": [data.format_path(path) for path in paths]}
            for reason, paths in data.group_unused().items()
        ],
    }


def _list_uses(data: UserData, split: str) -> list[str]:
    splits_by_subcommand = {"fit": data.training_splits, "eval": data.get_splits(testing=True)}
    return [subcommand for subcommand, splits in splits_by_subcommand.items() if split in splits]


def _print_report(data: UserData) -> None:
    if data.splits:
        _print_classes(data)
    for split in data.splits:
        uses = " and ".join(f"`fsdet {subcommand}`" for subcommand in _list_uses(data, split))
        print(f"split {split}: {data.count_labels([split])[0]} images, {f'used by {uses}' if uses else 'held out'}")
    for note, count in data.notes.items():
        print(f"note: {count} {note}")
    for reason, paths in data.group_unused().items():
        print(f"note: {len(paths)} {reason}")
        _print_files(paths, data)
    for warning in data.warnings:
        print(f"WARNING: {warning}")
    for error in data.errors:
        print(f"ERROR: {error}")
    print("`fsdet fit` cannot use this yet." if data.errors else "`fsdet fit` can use this.")


def _print_files(paths: Sequence[Path], data: UserData) -> None:
    for path in paths[:_MAX_LISTED_FILES]:
        print(f"    {data.format_path(path)}")
    counts = Counter(path.parent for path in paths[_MAX_LISTED_FILES:])
    if counts:
        directories = [f"{data.format_path(directory)}/ ({count})" for directory, count in counts.most_common()]
        print(f"    and {counts.total()} more, which --json lists: {format_list(directories)}")


def _print_classes(data: UserData) -> None:
    from fsdet_ext.visualization.tables import Table, print_table

    image_count, class_counts = data.count_labels(data.splits)
    counts_by_split = [data.count_labels([split])[1] for split in data.splits]
    unit = "Images" if data.images_by_split else "Boxes"
    header = ["Class", *(f"{unit} in {split}" if len(data.splits) > 1 else unit for split in data.splits)]
    rows = [[name, *(str(counts.get(name, 0)) for counts in counts_by_split)] for name in class_counts]
    caption = f"{data.task.capitalize()}: {image_count} images, labeled as {' and '.join(data.formats)}."
    negative_count = 0 if data.images_by_split else sum(not image.boxes for image in data.list_records(data.splits))
    if negative_count:
        caption += f" {negative_count} show no object."
    print_table(Table(caption, header, rows))
