"""The experiments of Chen et al., on synthetic portals."""

from argparse import Namespace
from pathlib import Path
from statistics import fmean

from fsdet_ext.data.portals import CLASS_NAME
from fsdet_ext.datasets.user_data import read_data
from fsdet_ext.files import get_cache_directory, read_json

from . import compute_ap50, run_fsdet, run_stream

SHOTS = (10, 50, 100)
VARIANTS = ("mcnn_lls", "faster_rcnn", "no_reviewer", "mcnn")


def run_experiment(args: Namespace, name: str, shot: int, variant: str, seed: int) -> dict[str, float]:
    config = "baselines/faster_rcnn" if variant == "faster_rcnn" else "mcnn_lls"
    data = get_cache_directory() / "portals" / f"seed{seed}"
    directory = args.work_dir / name / f"{shot}_{seed}" / variant
    training_directory = directory.with_name(f"{Path(config).name}_trained")
    train_flags = "--shot", shot, "--support-seed", seed, "--work-dir", training_directory, "--no-test"
    run_fsdet(training_directory, "train", f"continual/{config}.py", *train_flags)
    model = training_directory / "model.safetensors"
    reviewer_metrics = {}
    if variant in ("faster_rcnn", "mcnn"):
        run_fsdet(directory, "predict", model, data / "video.mp4", "-o", directory, "--no-pictures")
    else:
        flags = "--foreground", "--reviewer", "ellipse" if variant == "mcnn_lls" else "none"
        model = run_stream(directory, model, data / "video.mp4", args.cfg_options, "--labels", data / "frames", *flags)
        reviewer_metrics = read_json(directory / "metrics.json")["reviewer"]
    return {
        "frame_error": compute_frame_error(directory, data),
        "first_domain_AP50": compute_ap50(model, data / "pictures"),
        **reviewer_metrics,
    }


def compute_frame_error(directory: Path, data: Path) -> float:
    from fsdet_ext.continual.outputs import is_frame_correct

    labels = read_data(data / "frames")
    ground_truth = sorted(labels.list_records(list(labels.boxes)), key=lambda image: image.path)
    records = read_json(directory / "predictions.json")
    return 1 - fmean(is_frame_correct(*pair, [CLASS_NAME]) for pair in zip(ground_truth, records, strict=True))
