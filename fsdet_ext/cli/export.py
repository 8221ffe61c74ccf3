"""Write a model as ONNX, checked against PyTorch."""

import argparse
from pathlib import Path

from fsdet_ext.cli.loading import read_model
from fsdet_ext.cli.predict import add_threshold_argument, check_threshold_argument
from fsdet_ext.errors import FsdetError

_ONNX_OPTIONS = "batch", "precision", "check_on", "calibrate_on", "one_tile", "device"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=Path, help="a model.safetensors")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        metavar="FILE",
        help="FILE.onnx; or FILE.safetensors, for a copy without an examples file",
    )
    parser.add_argument("--batch", action="store_true", help="add a leading batch axis, of any length")
    parser.add_argument("--precision", choices=("fp32", "fp16", "int8"), help="of the network (default: fp32)")
    add_threshold_argument(parser)
    parser.add_argument("--check-on", type=Path, metavar="DIR", help="images for the check (default: its examples)")
    parser.add_argument("--calibrate-on", type=Path, metavar="DIR", help="images for int8 (default: its examples)")
    parser.add_argument("--one-tile", action="store_true", help="for a tiled model: omit the note on tiling")
    parser.add_argument("--device", help="of the PyTorch model in the check: cpu (default), cuda or cuda:INDEX")


def run(args: argparse.Namespace) -> None:
    if args.output.suffix not in (".onnx", ".safetensors"):
        raise FsdetError(f"-o names an .onnx or a .safetensors file, not {args.output}.")
    check_threshold_argument(args)
    if args.output.suffix == ".onnx":
        _export_onnx(args)
    else:
        _copy_model(args)


def _export_onnx(args: argparse.Namespace) -> None:
    stored = read_model(args.model)  # first, since it imports the libraries faster

    from fsdet_ext.deploy.exporting import export_model

    tile = stored.info.get("tile", 0)
    if args.one_tile and not tile:
        raise FsdetError(f"--one-tile applies only to a tiled detector, and {args.model} is none. Remove the option.")
    export_model(
        stored,
        args.model,
        args.output,
        batch=args.batch,
        precision=args.precision or "fp32",
        score_threshold=args.score_threshold,
        check_on=args.check_on,
        calibrate_on=args.calibrate_on,
        device=args.device,
    )
    if tile and not args.one_tile:
        print(
            f"The graph takes one tile. `fsdet predict` and `fsdet_ext.load` tile the images; if you run the graph "
            f"directly, pass it overlapping squares of {tile} pixels and merge their detections."
        )


def _copy_model(args: argparse.Namespace) -> None:
    from fsdet_ext.deploy.exporting import set_score_threshold
    from fsdet_ext.engine.model_file import get_examples_path, read_model_file, remove_examples, write_model_file
    from fsdet_ext.outputs import check_output_file

    for name in _ONNX_OPTIONS:
        if getattr(args, name):
            option = "--" + name.replace("_", "-")
            raise FsdetError(f"{option} applies only to an .onnx output, not to {args.output}. Remove the option.")
    check_output_file(args.output, [args.model, get_examples_path(args.model)])
    stored = set_score_threshold(read_model_file(args.model), args.score_threshold)
    write_model_file(args.output, remove_examples(stored))
    print(f"{args.output} is the model without its examples.")
