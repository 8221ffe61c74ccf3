"""Put an earlier version of a streamed or served model back in use."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", type=Path, metavar="DIR", help="the -o of `fsdet stream` or `fsdet serve`")
    parser.add_argument("version", type=int, nargs="?", help="a number in DIR/versions (default: the previous version)")


def run(args: argparse.Namespace) -> None:
    from fsdet_ext.continual.directory import roll_back

    version = roll_back(args.directory, args.version)
    print(f"{args.directory / 'model.safetensors'} is now version {version}.")
