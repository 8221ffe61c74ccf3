"""Train a config: the base stage if it is missing, fine-tuning, then the test."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from fsdet_ext.apis.tasks import get_config_task_name
from fsdet_ext.cli import run_options, test
from fsdet_ext.cli.tasks import get_benchmark_task
from fsdet_ext.errors import FsdetError

if TYPE_CHECKING:
    from mmengine.config import Config

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run_options.add_arguments(parser)
    parser.add_argument(
        "--resume",
        nargs="?",
        const="auto",
        metavar="CHECKPOINT",
        help="resume from the newest checkpoint, or from this one",
    )
    parser.add_argument("--auto-scale-lr", action="store_true", help="for configs without `few_shot`")
    parser.add_argument("--seed", type=int, help="the fine-tuning seed (default: the config's, which is fixed)")
    parser.add_argument("--amp", action="store_true", help="mixed precision, which few-shot configs use by default")
    parser.add_argument("--no-test", action="store_true", help="stop once model.safetensors is written")


def run(args: argparse.Namespace) -> None:
    from fsdet_ext.engine.precision import use_device

    with use_device(args.device):
        cfg, _ = run_options.load_config(args)
        run_config(cfg, args)


def run_config(cfg: Config, args: argparse.Namespace) -> None:
    from fsdet_ext.engine.work_directory import claim_work_directory

    run_options.set_work_dir(cfg, args)
    cfg.resume = True if args.resume == "auto" else args.resume or cfg.get("resume", False)
    if args.seed is not None:
        cfg.merge_from_dict({"randomness.seed": args.seed})
    if "own_data" in cfg:
        _apply_own_data_flags(cfg, args)
        train = _train_own_data
    elif "few_shot" in cfg:
        _apply_few_shot_flags(cfg, args)
        train = _train_few_shot
    else:
        _apply_stock_flags(cfg, args)
        train = _train_stock
    with claim_work_directory(cfg, is_training=True, show_dir=args.show_dir):
        train(cfg, args)


def _reject_flags(args: argparse.Namespace, names: list[str], reason: str) -> None:
    for name in names:
        if getattr(args, name):
            raise FsdetError(f"{run_options.format_flag(name)} has no effect: {reason}. Remove the flag.")


def _apply_few_shot_flags(cfg: Config, args: argparse.Namespace) -> None:
    from fsdet_ext.engine.precision import choose_precision, get_default_device

    _reject_flags(args, ["auto_scale_lr"], f"{args.config} fixes the batch size with train_cfg.effective_batch")
    if args.no_test:
        _reject_flags(args, ["show_dir"], "it saves the results of the test, which --no-test skips")
    if args.amp and cfg.precision == "fp32":
        cfg.precision = "auto"
    if args.amp and choose_precision(cfg.precision, get_default_device()) == "fp32":
        _reject_flags(args, ["amp"], "the device is a CPU without bf16 instructions")


def _apply_own_data_flags(cfg: Config, args: argparse.Namespace) -> None:
    _reject_flags(args, ["resume"], f"{args.config} has `own_data`, and such a run writes no checkpoints")
    _reject_flags(args, ["show_dir", "no_test"], f"{args.config} has no test set (`fsdet eval` scores its model)")
    run_options.reject_launcher(cfg)
    _apply_few_shot_flags(cfg, args)


def _apply_stock_flags(cfg: Config, args: argparse.Namespace) -> None:
    from mmengine.runner import find_latest_checkpoint

    from fsdet_ext.engine.precision import get_default_device

    _reject_flags(args, ["no_test"], f"{args.config} has no `few_shot` block, so training runs no test")
    if get_default_device().type != "cuda":
        _reject_flags(args, ["amp"], "mmengine's AmpOptimWrapper needs a CUDA device")
    if "base_batch_size" not in (cfg.get("auto_scale_lr") or {}):
        _reject_flags(args, ["auto_scale_lr"], f"{args.config} does not set auto_scale_lr.base_batch_size")
    if args.amp:
        cfg.optim_wrapper.update(type="AmpOptimWrapper", loss_scale="dynamic")
    if args.auto_scale_lr:
        cfg.auto_scale_lr.enable = True
    if args.resume:
        # By default the Runner would resume the run that `load_from` came from.
        checkpoint = find_latest_checkpoint(cfg.work_dir) if args.resume == "auto" else args.resume
        cfg.load_from = checkpoint or cfg.get("load_from")
        cfg.resume = bool(checkpoint)


def _train_few_shot(cfg: Config, args: argparse.Namespace) -> None:
    from fsdet_ext.engine.driver import train_model
    from fsdet_ext.engine.model_file import read_model_file

    model_path = train_model(get_benchmark_task(cfg), cfg)
    if not args.no_test:
        test.score_model(cfg, read_model_file(model_path), args.show_dir)
    _log_model_files(cfg, model_path)


def _train_own_data(cfg: Config, args: argparse.Namespace) -> None:
    """Run a config that `fsdet fit` wrote."""
    from fsdet_ext.apis.fitting import fit_config
    from fsdet_ext.engine.model_file import FILE_NAME, remove_examples
    from fsdet_ext.engine.stages import save_config, save_model
    from fsdet_ext.visualization.fitting import print_fit_summary

    model = fit_config(cfg)
    save_model(Path(cfg.work_dir), model if cfg.own_data.get("save_examples", True) else remove_examples(model))
    save_config(cfg)
    print_fit_summary(model.info)
    _log_model_files(cfg, Path(cfg.work_dir, FILE_NAME))


def _train_stock(cfg: Config, args: argparse.Namespace) -> None:
    """Run a plain mmdet or mmpretrain config."""
    from fsdet_ext.engine.stock_runner import build_stock_runner

    build_stock_runner(cfg).train()


def _log_model_files(cfg: Config, model_path: Path) -> None:
    from fsdet_ext.engine.model_file import get_examples_path
    from fsdet_ext.visualization.fitting import describe_model_files

    description = describe_model_files(get_config_task_name(cfg), model_path, get_examples_path(model_path))
    for line in description.splitlines():
        log.info("%s", line)
