"""Download, verify and extract VOC or COCO."""

import argparse
from pathlib import Path

_DEFAULT_ROOTS = {"voc": "data/VOCdevkit", "coco": "data/coco", "coco2017": "data/coco"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "dataset", choices=_DEFAULT_ROOTS, help="voc: 2007 and 2012; coco: 2014 with the benchmark's split"
    )
    parser.add_argument("--data-root", type=Path, metavar="DIR", help="default: data/VOCdevkit or data/coco")
    parser.add_argument("--mirror", metavar="URL", help="a web directory that holds the same files under their names")


def run(args: argparse.Namespace) -> None:
    from fsdet_ext.datasets.download import download_dataset

    root = (args.data_root or Path(_DEFAULT_ROOTS[args.dataset])).expanduser()
    download_dataset(args.dataset, root, args.mirror)
    print(f"{args.dataset} is ready in {root}")
