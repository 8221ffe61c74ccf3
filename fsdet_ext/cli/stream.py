"""Detect in a video, a directory of frames or a live source, and keep training on it."""

import argparse
from pathlib import Path

from fsdet_ext.bundled import find_config
from fsdet_ext.cli import loading
from fsdet_ext.cli.device_options import add_device_arguments
from fsdet_ext.cli.run_options import add_cfg_options
from fsdet_ext.cli.source_options import add_source_arguments, parse_inputs
from fsdet_ext.datasets.media.addresses import LiveAddress
from fsdet_ext.errors import FsdetError
from fsdet_ext.outputs.interrupts import interrupt_on_sigterm


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a detector's model.safetensors")
    add_source_arguments(parser)
    parser.add_argument(
        "-o", "--output", type=Path, default=Path("stream"), metavar="DIR", help="a stream in it is resumed"
    )
    parser.add_argument("--trusted", type=Path, metavar="DATA", help="labeled images to validate updates on")
    parser.add_argument("--labels", type=Path, metavar="DATA", help="the input's labels, only to plot the accuracy")
    parser.add_argument("--reviewer", metavar="NAME", help="general, ellipse or none (default: set by the model)")
    parser.add_argument("--foreground", action="store_true", help="wait for each update, so that a run repeats exactly")
    parser.add_argument("--no-pictures", action="store_true", help="draw no video")
    parser.add_argument("--config", default="continual/stream.py", help="default: %(default)s")
    add_device_arguments(parser, "frames or tiles per forward pass (default: by device)")
    add_cfg_options(parser)


def run(args: argparse.Namespace) -> None:
    inputs = parse_inputs(args)
    if isinstance(inputs, LiveAddress) and args.labels:
        raise FsdetError(f"--labels describes files, and {inputs} is a live source.")
    model = loading.read_model(args.model)
    if model.info.get("task") != "detection":
        raise FsdetError(f"{args.model} is not a detector. A classifier learns more with `fsdet add`.")
    from fsdet_ext.apis.fitting import read_validated_data
    from fsdet_ext.continual.live import LiveInput
    from fsdet_ext.continual.streaming import run_stream
    from fsdet_ext.engine.config import apply_options, parse_options, read_config
    from fsdet_ext.engine.precision import use_device
    from fsdet_ext.structures.migrations.stream import migrate_stream_config

    cfg = read_config(find_config(args.config))
    migrate_stream_config(cfg)
    apply_options(cfg, parse_options(args.cfg_options))
    cfg.reviewer = args.reviewer or cfg.reviewer
    cfg.foreground = args.foreground or cfg.foreground
    cfg.draw &= not args.no_pictures
    trusted = []
    labeled = []
    if args.trusted:
        data = read_validated_data(args.trusted, None, None, testing=True, task="detection")
        trusted = data.list_records(data.get_splits(testing=True))
    if args.labels:
        data = read_validated_data(args.labels, None, None, testing=True, task="detection")
        labeled = data.list_records(list(data.boxes))
    label_paths = [path for path in (args.trusted, args.labels) if path]
    live = LiveInput(inputs, args.reconnect_timeout) if isinstance(inputs, LiveAddress) else None
    paths = [] if isinstance(inputs, LiveAddress) else inputs
    with interrupt_on_sigterm(), use_device(args.device):
        summary, source = run_stream(
            model,
            args.model,
            paths,
            args.output,
            cfg,
            trusted,
            labeled,
            label_paths,
            args.batch_size,
            live,
            args.max_frames,
        )
    print("\n".join(summary))
    if live and live.error:
        raise live.error
    if source.skipped:
        raise FsdetError(f"{len(source.skipped)} of {len(source.files)} files were skipped. The others are written.")
