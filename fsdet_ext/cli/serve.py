"""Serve a model over HTTP, also as Label Studio's ML backend."""

from __future__ import annotations

import argparse
import logging
import os
from contextlib import ExitStack, closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdet_ext.cli.loading import add_model_arguments, load_model
from fsdet_ext.cli.predict import add_threshold_argument, check_threshold_argument
from fsdet_ext.cli.run_options import add_cfg_options
from fsdet_ext.errors import FsdetError

if TYPE_CHECKING:
    from fsdet_ext.deploy.server.inference import InferenceQueue
    from fsdet_ext.deploy.server.label_studio.backend import Learner
    from fsdet_ext.deploy.server.label_studio.client import LabelStudioClient

log = logging.getLogger(__name__)

_REQUIRED_MODULES = ("fastapi", "fastapi_offline", "httpx2", "uvicorn")
_MAX_PORT = 65535


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_arguments(parser)
    add_threshold_argument(parser)
    parser.add_argument("--host", default="127.0.0.1", help="any but loopback needs a token (default: %(default)s)")
    parser.add_argument("--port", type=int, default=9090, metavar="P", help="0 for a free one (default: %(default)s)")
    parser.add_argument("--token", help="what clients must send (default: $FSDET_TOKEN, which other users cannot see)")
    parser.add_argument(
        "--max-queue", type=int, default=64, metavar="N", help="further requests get a 503 (default: %(default)s)"
    )
    parser.add_argument(
        "--max-body-mb", type=float, default=32, metavar="MB", help="a larger body gets a 413 (default: %(default)s)"
    )
    group = parser.add_argument_group("Label Studio (its token is read from $LABEL_STUDIO_API_KEY)")
    group.add_argument("--label-studio", metavar="URL", help="be the ML backend of the Label Studio at this address")
    group.add_argument(
        "-o", "--output", type=Path, metavar="DIR", help="for corrections and versions; it is resumed (default: serve)"
    )
    group.add_argument("--trusted", type=Path, metavar="DATA", help="labeled images to validate updates on")
    group.add_argument("--no-updates", action="store_true", help="only predict")
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    token = _read_secret(args.token, "FSDET_TOKEN")
    _validate_arguments(args)
    if not all(map(find_spec, _REQUIRED_MODULES)):
        raise FsdetError('`fsdet serve` needs the extra `serve`. In the repository, run: pip install ".[serve]"')

    from fsdet_ext.deploy.server.app import create_app
    from fsdet_ext.deploy.server.inference import InferenceQueue, ServedModel, digest_model_file
    from fsdet_ext.deploy.server.label_studio.backend import LabelStudioBackend
    from fsdet_ext.deploy.server.label_studio.client import LabelStudioClient
    from fsdet_ext.deploy.server.listening import create_server, format_url, open_socket

    max_body_bytes = int(args.max_body_mb * 2**20)
    with ExitStack() as stack:
        client = None
        if args.label_studio is not None:
            client_token = _read_secret(None, "LABEL_STUDIO_API_KEY")
            client = stack.enter_context(closing(LabelStudioClient(args.label_studio, client_token, max_body_bytes)))
        listener = stack.enter_context(open_socket(args.host, args.port, has_token=token is not None))
        queue = InferenceQueue(
            ServedModel(load_model(args), digest_model_file(args.model)), args.max_queue, args.score_threshold
        )
        backend = None
        if client:
            learner = None if args.no_updates else _start_learner(args, queue, client, stack)
            backend = LabelStudioBackend(queue, client, learner)
        server = create_server(create_app(queue, max_body_bytes, token, backend))
        log.info("Serving %s at %s (see /docs). Ctrl-C stops it", args.model, format_url(listener))
        server.run([listener])


def _read_secret(argument: str | None, variable: str) -> str | None:
    secret = (argument or os.environ.get(variable, "")).strip()
    if not all("!" <= character <= "~" for character in secret):
        raise FsdetError(f"The token ({variable}) must consist of printable ASCII characters, without spaces.")
    return secret or None


def _validate_arguments(args: argparse.Namespace) -> None:
    check_threshold_argument(args)
    if not 0 <= args.port <= _MAX_PORT:
        raise FsdetError(f"--port must be from 0 to {_MAX_PORT}, not {args.port}.")
    for flag, value in {"--max-queue": args.max_queue, "--max-body-mb": args.max_body_mb}.items():
        if not 0 < value < float("inf"):
            raise FsdetError(f"{flag} must be a positive number, not {value}.")
    if _has_update_arguments(args) and (args.label_studio is None or args.no_updates):
        raise FsdetError("-o, --trusted and --cfg-options are for updates, which need --label-studio URL.")


def _has_update_arguments(args: argparse.Namespace) -> bool:
    return bool(args.output or args.trusted or args.cfg_options)


def _start_learner(
    args: argparse.Namespace, queue: InferenceQueue, client: LabelStudioClient, stack: ExitStack
) -> Learner | None:
    """Return None for a model that `add` cannot update."""
    stored = getattr(queue.model.predictor, "stored", None)
    if stored is None or args.config:
        obstacle = "Updates need a model.safetensors from `fsdet fit`, without --config."
    elif stored.info["task"] == "detection" and not stored.examples:
        obstacle = f"Updates need the model's examples. {stored.describe_missing_examples()}"
    else:
        from fsdet_ext.apis.loading import load
        from fsdet_ext.continual.corrections.learner import BackgroundLearner
        from fsdet_ext.continual.corrections.update import create_update_settings
        from fsdet_ext.continual.corrections.versions import VersionDirectory

        directory = VersionDirectory(args.output or Path("serve"))
        settings = create_update_settings(
            stored, directory.path, args.trusted, args.cfg_options, args.device, args.batch_size
        )
        stack.enter_context(directory.claim(stored, args.model, [args.trusted] if args.trusted else []))
        load_version: Any = partial(load, device=args.device, batch_size=args.batch_size, precision=args.precision)
        learner = BackgroundLearner(settings, queue, client, load_version)
        stack.enter_context(learner.run_thread())
        log.info("Corrections and new versions go to %s", directory.path)
        return learner
    if _has_update_arguments(args):
        raise FsdetError(obstacle)
    log.warning("%s The server only predicts", obstacle)
    return None
