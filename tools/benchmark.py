"""Times this package and a baseline alternately, on the same inputs. docs/speed.md describes the rows."""

import argparse
import gc
import traceback
from fnmatch import fnmatchcase
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from benchmarks.common import Row, Setup

from fsdet_ext.compat.allocator import keep_freed_memory
from fsdet_ext.engine.precision import parse_device, use_device
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import write_json


class Benchmark(NamedTuple):
    function: str  # in benchmarks/; imported on use, so that a row needs only its baseline's package
    batch_size: int | None = None
    default_devices: tuple[str, ...] = ("cpu", "cuda")  # on which it runs without --rows


BENCHMARKS = {
    "frozen_predict": Benchmark("frozen.compare_with_stock"),
    "frozen_inference_batch1": Benchmark("frozen.measure_inference", 1),
    "frozen_inference_batch16": Benchmark("frozen.measure_inference", 16),
    "frozen_training_batch1": Benchmark("frozen.measure_training", 1),
    "frozen_training_batch16": Benchmark("frozen.measure_training", 16),
    "paper_predict": Benchmark("paper.measure_prediction"),
    "paper_inference_batch1": Benchmark("paper.measure_inference", 1),
    "paper_inference_batch16": Benchmark("paper.measure_inference", 16, ("cuda",)),
    "paper_finetune": Benchmark("paper.measure_training"),
    "paper_training_batch1": Benchmark("paper.measure_training", 1),
    "paper_training_batch16": Benchmark("paper.measure_training", 16, ("cuda",)),
    "episodic_eval": Benchmark("episodes.measure_from_features"),
    "episodic_eval_from_pictures": Benchmark("episodes.measure_from_images"),
    "centre_tuning": Benchmark("episodes.measure_center_tuning"),
    "coco_eval": Benchmark("scoring.measure_coco_evaluation", default_devices=("cpu",)),
    "exported_predict": Benchmark("realtime.compare_with_yolo", default_devices=()),
    "exported_video": Benchmark("realtime.measure_video", default_devices=()),
}


def main() -> int:
    parser = build_parser()
    args = parser.parse_args()
    if args.trained and not args.data:
        parser.error("--trained requires --data.")
    try:
        device = parse_device(args.device)
        names = select_rows(args.rows or (["exported_*"] if args.exported else None), device)
    except FsdetError as error:
        parser.error(str(error))
    if not args.exported and any(name.startswith("exported_") for name in names):
        parser.error("The exported_* rows require --exported.")
    keep_freed_memory()
    results = {}
    with use_device(device), TemporaryDirectory() as directory:
        setup = Setup(
            device, Path(directory), args.data, args.trained, args.smoke, args.exported, args.peer_cache, args.threads
        )
        for name in names:
            try:
                results[name] = run_benchmark(BENCHMARKS[name], setup)
            except Exception:  # the other rows still run
                print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
            else:
                print(format_row(name, results[name]), flush=True)
            if args.json:
                write_json(args.json, results)
            gc.collect()
            torch.cuda.empty_cache()
    return int(len(results) < len(names))


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data",
        type=Path,
        metavar="DIR",
        help="contains VOCdevkit and tiny-imagenet (default: generated images and random weights, with no network)",
    )
    parser.add_argument("--device", default="cpu", help="cpu (default), cuda or cuda:INDEX")
    parser.add_argument(
        "--trained", type=Path, metavar="MODEL", help="a two-stage model whose AP paper_predict compares"
    )
    parser.add_argument(
        "--exported",
        type=Path,
        nargs=2,
        action="append",
        default=[],
        metavar=("MODEL.onnx", "DIR"),
        help="an exported detector and its images, for the exported_* rows; may be repeated",
    )
    parser.add_argument("--peer-cache", type=Path, metavar="DIR", help="keeps YOLO26n's ONNX files between runs")
    parser.add_argument("--threads", type=int, default=1, help="of onnxruntime in exported_predict (default: 1)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results to this file")
    parser.add_argument("--rows", nargs="+", metavar="NAME", help=f"names or glob patterns of: {', '.join(BENCHMARKS)}")
    parser.add_argument("--smoke", action="store_true", help="run on tiny inputs, to check that the rows work")
    return parser


def select_rows(patterns: list[str] | None, device: torch.device) -> list[str]:
    if patterns is None:
        return [name for name, benchmark in BENCHMARKS.items() if device.type in benchmark.default_devices]
    names = []
    for pattern in patterns:
        matches = [name for name in BENCHMARKS if fnmatchcase(name, pattern)]
        if not matches:
            raise FsdetError(f"No row matches {pattern!r}. Choose from: {', '.join(BENCHMARKS)}.")
        names += matches
    return list(dict.fromkeys(names))


def run_benchmark(benchmark: Benchmark, setup: Setup) -> Row:
    module_name, function_name = benchmark.function.split(".")
    measure = getattr(import_module(f"benchmarks.{module_name}"), function_name)
    row: Row = measure(setup, benchmark.batch_size) if benchmark.batch_size else measure(setup)
    if "batch_size" in row:
        row["images_per_s"] = 1 / row["ours_s"]
    if "baseline_s" in row:
        row["ratio"] = row["baseline_s"] / row["ours_s"]
    if "ours_fp32_s" in row:
        row["ratio_fp32"] = row["baseline_s"] / row["ours_fp32_s"]
    if "baseline_amp_s" in row:
        row["ratio_amp"] = row["baseline_amp_s"] / row["ours_s"]
    return row


def format_row(name: str, row: Row) -> str:
    text = f"{name}: {row['ours_s']:.3g} s"
    if "images_per_s" in row:
        text += f" per image, {row['images_per_s']:.1f} images/s at batch {row['batch_size']} in {row['precision']}"
    if "baseline_s" in row:
        text += f"\n  {row['ratio']:.2f}x the baseline ({row['baseline_s']:.3g} s): {row['baseline']}"
    if "ratio_fp32" in row and row["precision"] != "fp32":
        text += f"\n  {row['ratio_fp32']:.2f}x with both in fp32 (ours {row['ours_fp32_s']:.3g} s)"
    if "ratio_amp" in row:
        text += f"\n  {row['ratio_amp']:.2f}x the baseline with AMP ({row['baseline_amp_s']:.3g} s)"
    return "\n  ".join([text, *row.get("notes", ())])


if __name__ == "__main__":
    raise SystemExit(main())
