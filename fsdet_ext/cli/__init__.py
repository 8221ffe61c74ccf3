"""The `fsdet` command. Each subcommand is a module with `add_arguments` and `run`. Only `run` imports torch."""

import argparse
import atexit
import io
import logging
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from fsdet_ext.cli.source_options import RedactingParser
from fsdet_ext.compat.allocator import keep_freed_memory
from fsdet_ext.errors import FsdetError
from fsdet_ext.version import __version__

SUBCOMMANDS = (
    *("check", "fit", "predict", "eval", "select", "add", "stream", "serve", "rollback", "export"),
    *("demo", "train", "test", "sweep", "download", "config", "doctor"),
)


def build_parser(subcommands: Sequence[str] = SUBCOMMANDS) -> argparse.ArgumentParser:
    parser = RedactingParser(prog="fsdet", description="Learn new objects from a few labeled examples.")
    parser.add_argument("--version", action="version", version=f"fsdet-ext {__version__}")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    for name in subcommands:
        module = import_module(f"{__name__}.{name}")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    is_subcommand = bool(argv) and argv[0] in SUBCOMMANDS  # importing the others would delay it
    args = build_parser(argv[:1] if is_subcommand else SUBCOMMANDS).parse_args(argv)
    keep_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name must not crash a narrow terminal
    handler = logging.StreamHandler(sys.stdout)
    handler.setFormatter(logging.Formatter("fsdet: %(message)s"))
    log = logging.getLogger("fsdet_ext")
    log.setLevel(logging.INFO if os.environ.get("RANK", os.environ.get("SLURM_PROCID", "0")) == "0" else logging.ERROR)
    log.addHandler(handler)
    try:
        return args.run(args) or 0
    except (FsdetError, OSError) as error:
        status, message = 1, f"error: {error}"
    except KeyboardInterrupt:
        status, message = 130, "interrupted. Finished files are intact."
    finally:
        log.removeHandler(handler)
    print(f"fsdet: {message}", file=sys.stderr)  # after the exception is released, and with it any progress bar
    return status


def run_process(argv: Sequence[str] | None = None) -> NoReturn:
    """`main` as a whole process, which ends after its threads and exit handlers.

    Finalizing PyTorch's modules would take another second, and Triton reports those frozen by `gc.freeze` as leaks.
    """
    status: int | None = None

    @atexit.register  # before the libraries' handlers, so that it runs after them
    def exit_immediately() -> None:
        if status is not None:
            logging.shutdown()
            sys.stdout.flush()
            os._exit(status)

    sys.exit(status := main(argv))
