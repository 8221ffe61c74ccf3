"""Run a config over splits or data sets, shots, support seeds and variants, and write its table."""

from __future__ import annotations

import argparse
import logging
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

from fsdet_ext.apis.tasks import get_config_task_name
from fsdet_ext.cli import run_options
from fsdet_ext.cli.tasks import get_benchmark_task
from fsdet_ext.errors import FsdetError

if TYPE_CHECKING:
    from mmengine.config import Config

    from fsdet_ext.datasets.domains import Shot
    from fsdet_ext.sweep.domain_summary import DomainResults
    from fsdet_ext.sweep.jobs import Job
    from fsdet_ext.sweep.summary import SweepResults

log = logging.getLogger(__name__)

_DEFAULT_DOMAIN_SHOT = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    grid = run_options.add_config_arguments(parser)
    grid.add_argument("--splits", type=int, nargs="+", metavar="N", help="VOC's class splits, of 1, 2 and 3")
    grid.add_argument(
        "--shots",
        type=_parse_shot,
        nargs="+",
        metavar="K",
        help="numbers of labeled boxes or images per class; with --datasets, also `all`",
    )
    grid.add_argument("--support-seeds", type=int, nargs="+", metavar="N", help="the seeds to average over")
    domains = parser.add_argument_group("a `fit` config across data sets, without base classes")
    domains.add_argument(
        "--datasets", type=Path, nargs="+", metavar="DIR", help="each with a train split and a val or test split"
    )
    domains.add_argument("--shot-unit", choices=("images", "boxes"), help="what --shots counts (default: images)")
    domains.add_argument(
        "--unlabeled-rest", action="store_true", help="the training images outside the support set are unlabeled data"
    )
    domains.add_argument("--run-experiment", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument(
        "--variant",
        nargs="+",
        action="append",
        default=[],
        metavar=("NAME", "KEY=VALUE"),
        help="a row of the table; repeat it for more (default: the config's `variants`, or the config alone)",
    )
    parser.add_argument("-o", "--work-dir", type=Path, metavar="DIR", help="default: under work_dirs/")
    parser.add_argument("--jobs", type=int, metavar="N", help="concurrent experiments (default: one per GPU, or one)")
    parser.add_argument("--no-models", action="store_true", help="delete each experiment's model once it is tested")


def _parse_shot(text: str) -> Shot:
    if text == "all":
        return "all"
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be an integer or `all`, not {text!r}") from None


def run(args: argparse.Namespace) -> None:
    if args.jobs is not None and args.jobs < 1:
        raise FsdetError("--jobs must be 1 or more.")
    if args.run_experiment:
        _run_domain_experiment(args)
    elif args.datasets:
        _sweep_domains(args)
    else:
        _sweep_benchmark(args)


def _sweep_benchmark(args: argparse.Namespace) -> None:
    for name in ("shot_unit", "unlabeled_rest"):
        if getattr(args, name):
            raise FsdetError(f"{run_options.format_flag(name)} needs --datasets.")
    cfg, _ = run_options.apply_flags(args)
    if not cfg.get("few_shot"):
        raise FsdetError(
            f"A sweep needs a few-shot config, and {cfg.filename} has no `few_shot` block. "
            "For a `fit` config, pass --datasets DIR..."
        )

    from fsdet_ext.sweep.planning import plan_benchmark_jobs, resolve_variants
    from fsdet_ext.sweep.summary import summarize_results

    task = get_benchmark_task(cfg)
    variants = resolve_variants(cfg, args.variant)
    directory = _get_output_directory(cfg, args)
    jobs = plan_benchmark_jobs(
        task, cfg, variants, directory, splits=args.splits, shots=args.shots, seeds=args.support_seeds
    )
    _run_sweep(cfg, args, jobs, lambda _: task.check_data(cfg), summarize_results)


def _sweep_domains(args: argparse.Namespace) -> None:
    flags = run_options.get_few_shot_flags(args).keys() - {"holdout"}
    run_options.reject_inapplicable_flags(flags | ({"splits"} if args.splits else set()), "a sweep with --datasets")
    cfg = run_options.read_config_argument(args)
    if "own_data" not in cfg or get_config_task_name(cfg) != "detection":
        raise FsdetError(f"--datasets needs a detector's `fit` config, such as fit/detector.py, not {cfg.filename}.")

    from fsdet_ext.datasets.domains import DomainExperiment
    from fsdet_ext.engine.config import parse_options
    from fsdet_ext.sweep.domain_summary import summarize_domain_results
    from fsdet_ext.sweep.planning import check_domain_data, plan_domain_jobs, resolve_variants

    if args.batch_size:
        cfg.inference_batch_size = args.batch_size
    common_options = parse_options(args.cfg_options)
    variants = {name: common_options | options for name, options in resolve_variants(cfg, args.variant).items()}
    roots = [str(path.expanduser().resolve()) for path in args.datasets]
    experiments = [
        DomainExperiment(root, shot, seed, args.shot_unit or "images", args.holdout, args.unlabeled_rest)
        for seed, shot, root in product(args.support_seeds or [0], args.shots or [_DEFAULT_DOMAIN_SHOT], roots)
    ]
    jobs = plan_domain_jobs(cfg, variants, _get_output_directory(cfg, args), experiments)
    _run_sweep(cfg, args, jobs, check_domain_data, summarize_domain_results)


def _run_domain_experiment(args: argparse.Namespace) -> None:
    """Run the config of one job, in a worker process."""
    cfg = run_options.read_config_argument(args)

    from fsdet_ext.apis.detection.domain_experiment import run_domain_experiment
    from fsdet_ext.engine.precision import use_device

    with use_device(args.device):
        run_domain_experiment(cfg, _get_output_directory(cfg, args))


def _get_output_directory(cfg: Config, args: argparse.Namespace) -> Path:
    path = Path(cfg.filename).resolve()
    return Path(args.work_dir or Path("work_dirs", path.parent.name, path.stem, "sweep")).resolve()


def _run_sweep[J: Job[Any]](
    cfg: Config,
    args: argparse.Namespace,
    jobs: list[J],
    check_data: Callable[[list[J]], None],
    summarize: Callable[[str, list[J], dict[str, str]], SweepResults | DomainResults],
) -> None:
    """Run the unfinished jobs, after `check_data` has accepted them, and write the results of all jobs."""
    from fsdet_ext.sweep.outputs import check_outputs, write_outputs
    from fsdet_ext.visualization.tables import print_table

    path = Path(cfg.filename).resolve()
    directory = _get_output_directory(cfg, args)
    pending_jobs = [job for job in jobs if not job.is_finished()]
    log.info("%d experiments, of which %d are finished, in %s", len(jobs), len(jobs) - len(pending_jobs), directory)
    if pending_jobs:  # missing data would fail every experiment in turn
        check_data(pending_jobs)
    check_outputs(directory)
    errors: dict[str, str] = {}
    with _restrict_visible_gpus(args.device) as device_type:
        try:
            _run_jobs(pending_jobs, args, device_type, errors)
        finally:  # an interrupted sweep leaves the table of its finished experiments
            tables = write_outputs(directory, summarize(f"{path.parent.name}/{path.name}", jobs, errors))
    for table in tables:
        print_table(table)
    log.info("The results are in %s, with .json, .tex and .png beside it", directory / "results.md")
    if errors:
        raise FsdetError(
            f"{len(errors)} of {len(jobs)} experiments failed; each has a run.log. The same command retries them."
        )


@contextmanager
def _restrict_visible_gpus(device_name: str | None) -> Iterator[str | None]:
    """Yield the device's type. The workers use every visible GPU, so `cuda:INDEX` hides the others, and `cpu` all."""
    from unittest import mock  # it imports asyncio, which would delay every command

    from fsdet_ext.engine.precision import parse_device
    from fsdet_ext.sweep.workers import list_visible_gpus

    if device_name is None:
        yield None
        return
    device = parse_device(device_name)
    gpu_ids = list_visible_gpus() if device.type == "cuda" else []
    visible_ids = gpu_ids if device.index is None else gpu_ids[device.index : device.index + 1]
    with mock.patch.dict(os.environ, CUDA_VISIBLE_DEVICES=",".join(visible_ids)):
        yield device.type


def _run_command(device_type: str | None, arguments: Sequence[str]) -> int:
    from fsdet_ext.cli import main

    return main([*arguments, f"--device={device_type}"] if device_type else arguments)


def _run_jobs(
    jobs: Sequence[Job[Any]], args: argparse.Namespace, device_type: str | None, errors: dict[str, str]
) -> None:
    """Add each failed job's message to `errors`, which the caller needs after an interrupt too."""
    from fsdet_ext.sweep.workers import list_visible_gpus, run_jobs

    gpu_count = 0 if device_type == "cpu" else len(list_visible_gpus())
    worker_count = max(1, min(len(jobs), args.jobs or gpu_count))
    command = partial(_run_command, device_type)
    outcomes = run_jobs(
        jobs, command, worker_count, not args.no_models, lambda job: log.info("Running %s", job.log_path)
    )
    durations = []
    for count, (job, outcome) in enumerate(outcomes, 1):
        if outcome.error:
            errors[job.name] = outcome.error
            log.warning("[%d/%d] %s failed: %s", count, len(jobs), job.name, outcome.error)
            continue
        durations.append(outcome.seconds)
        # The median, since the few jobs that train a base stage would skew a mean.
        remaining_seconds = median(durations) * math.ceil((len(jobs) - count) / worker_count)
        duration = timedelta(seconds=round(outcome.seconds))
        remaining = timedelta(seconds=round(remaining_seconds))
        log.info("[%d/%d] %s took %s; about %s left", count, len(jobs), job.name, duration, remaining)
