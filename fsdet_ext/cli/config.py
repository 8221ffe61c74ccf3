"""Print the path of a bundled config, or list them all."""

import argparse

from fsdet_ext.bundled import find_config, list_bundled_configs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="such as fsod/small/voc_split1_1shot.py")


def run(args: argparse.Namespace) -> None:
    print(find_config(args.name).resolve() if args.name else "\n".join(list_bundled_configs()))
