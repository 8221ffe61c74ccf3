"""The inputs of `predict` and `stream`: files, or one camera or network stream."""

import argparse
import re
from pathlib import Path
from typing import NoReturn

from fsdet_ext.datasets.media.addresses import DEFAULT_RECONNECT_TIMEOUT, LiveAddress, parse_source
from fsdet_ext.errors import FsdetError


class RedactingParser(argparse.ArgumentParser):
    """argparse quotes the arguments that it rejects, and a URL among them may hold a password."""

    def error(self, message: str) -> NoReturn:
        super().error(re.sub(r"://.*", "://...", message, flags=re.DOTALL))


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="input",
        help="images, videos and directories of them; or one camera index, rtsp:// URL or http:// URL of MJPEG",
    )
    parser.add_argument("--max-frames", type=int, metavar="N", help="stop after N images or frames")
    parser.add_argument(
        "--reconnect-timeout",
        type=float,
        default=DEFAULT_RECONNECT_TIMEOUT,
        metavar="SECONDS",
        help="fail if a live source stays lost for this long; inf never fails (default: %(default)g)",
    )


def parse_inputs(args: argparse.Namespace) -> list[Path] | LiveAddress:
    if args.max_frames is not None and args.max_frames < 1:
        raise FsdetError(f"--max-frames must be at least 1, not {args.max_frames}.")
    if not args.reconnect_timeout >= 0:
        raise FsdetError(f"--reconnect-timeout must be at least 0 seconds, not {args.reconnect_timeout}.")
    if isinstance(model := parse_source(args.model), LiveAddress):
        raise FsdetError(f"The first argument must be a model file, not {model}.")
    sources = [parse_source(text) for text in args.inputs]
    for source in sources:
        if isinstance(source, LiveAddress):
            if len(sources) > 1:
                raise FsdetError(f"{source} is a live source, so it must be the only input. Run one command for each.")
            return source
    return [source for source in sources if isinstance(source, Path)]
