"""`--device` and `--batch-size`, for every subcommand that runs a model."""

import argparse


def add_device_arguments(
    parser: argparse.ArgumentParser, batch_size_help: str | None = "images per forward pass (default: by device)"
) -> None:
    """Add `args.device`, for `use_device`, and unless `batch_size_help` is None, `args.batch_size`."""
    parser.add_argument("--device", help="cpu, cuda or cuda:INDEX (default: cuda if it is available)")
    if batch_size_help is not None:
        parser.add_argument("--batch-size", type=_parse_batch_size, metavar="N", help=batch_size_help)


def _parse_batch_size(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)
