"""The flags that `train`, `test` and `sweep` have in common, and their effect on the config."""

from __future__ import annotations

import argparse
import os
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fsdet_ext.bundled import find_config
from fsdet_ext.cli.device_options import add_device_arguments
from fsdet_ext.cli.tasks import get_benchmark_task
from fsdet_ext.compat.slow_imports import pause_garbage_collection
from fsdet_ext.errors import FsdetError
from fsdet_ext.protocols import PROTOCOLS

if TYPE_CHECKING:
    from mmengine.config import Config

BATCH_SIZE_HELP = "the maximum number of images per forward pass; train_cfg.effective_batch stays"
_FEW_SHOT_FLAGS = (
    *("data_root", "split", "shot", "support_seed", "protocol", "train_sets", "test_set", "holdout", "bank"),
    *("way", "episodes", "test_root"),
)


def add_cfg_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--cfg-options", nargs="+", action="extend", default=[], metavar="KEY=VALUE", help="override config settings"
    )


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse._ArgumentGroup:
    """Add the flags that also apply to a sweep. Return the group of those that set the `few_shot` block."""
    parser.add_argument("config", help="a config file, or a name that `fsdet config` lists")
    add_cfg_options(parser)
    add_device_arguments(parser, BATCH_SIZE_HELP)
    data = parser.add_argument_group("the benchmark (the config holds the defaults)")
    data.add_argument("--data-root", metavar="DIR", help="the data set's directory, such as VOCdevkit")
    data.add_argument("--protocol", choices=PROTOCOLS, help="test the novel classes alone, or all")
    data.add_argument("--train-sets", nargs="+", metavar="SET", help="such as 2007/trainval; for COCO, JSON files")
    test_data = data.add_mutually_exclusive_group()
    test_data.add_argument(
        "--test-set", metavar="SET", help="such as 2007/test; for COCO, a JSON file; for a classifier, novel or val"
    )
    test_data.add_argument(
        "--holdout", type=float, metavar="FRACTION", help="test on this fraction of the training images"
    )
    data.add_argument(
        "--bank", metavar="DIR", help="class directories for the amplification bank (default: base crops)"
    )
    episodes = parser.add_argument_group("classifiers")
    episodes.add_argument("--way", type=int, metavar="N", help="classes per episode")
    episodes.add_argument("--episodes", type=int, metavar="N", help="test episodes")
    episodes.add_argument("--test-root", metavar="DIR", help="another data set to test on, for a cross-domain run")
    return data


def add_arguments(parser: argparse.ArgumentParser) -> None:
    benchmark = add_config_arguments(parser)
    benchmark.add_argument("--split", type=int, help="VOC's class split: 1, 2 or 3")
    benchmark.add_argument("--shot", type=int, metavar="K", help="labeled boxes or images per class")
    benchmark.add_argument("--support-seed", type=int, metavar="N", help="the seed of the K shots, or of the episodes")
    parser.add_argument("--work-dir", metavar="DIR", help="the output directory (default: under work_dirs/)")
    parser.add_argument(
        "--show-dir", type=Path, metavar="DIR", help="save the test's detections, or a classifier's plots"
    )
    parser.add_argument("--launcher", choices=("none", "pytorch", "slurm", "mpi"), help="default: detects torchrun")
    parser.add_argument("--local_rank", "--local-rank", type=int, default=0, help=argparse.SUPPRESS)


def read_config_argument(args: argparse.Namespace) -> Config:
    """Return the config that `args.config` names, without the flags, and with its task's components registered."""
    path = find_config(args.config)

    with pause_garbage_collection():
        from fsdet_ext.engine.config import read_config

        cfg = read_config(path)
        get_benchmark_task(cfg)
    return cfg


def get_few_shot_flags(args: argparse.Namespace) -> dict[str, Any]:
    """Return the flags on the command line that set the `few_shot` block."""
    return {name: getattr(args, name) for name in _FEW_SHOT_FLAGS if getattr(args, name, None) is not None}


def apply_flags(args: argparse.Namespace) -> tuple[Config, dict[str, Any]]:
    """Return the config with the flags applied, and the settings that they override, by dotted key."""
    cfg = read_config_argument(args)

    from fsdet_ext.engine.config import apply_options, parse_options

    path = cfg.filename
    task = get_benchmark_task(cfg)
    options = parse_options(args.cfg_options)
    flags = get_few_shot_flags(args)
    if "own_data" in cfg:
        reject_inapplicable_flags(flags.keys() - {"data_root"}, f"{path}, which has `own_data`")
        apply_options(cfg, options | {"own_data.data": flags["data_root"]} if flags else options)
    elif "few_shot" in cfg:
        reject_inapplicable_flags(flags.keys() - cfg.few_shot.keys(), f"{path}, which is for {task.description}")
        options |= {f"few_shot.{name}": value for name, value in flags.items()}
        if "test_set" in flags:
            options["few_shot.holdout"] = None
        apply_options(cfg, options)
        task.normalize_config(cfg)
        # The command line also overrides what a stock data set has just set.
        cfg.merge_from_dict({key: value for key, value in options.items() if key.startswith("few_shot.")})
    elif flags or getattr(args, "show_dir", None):
        flag = format_flag(next(iter(flags), "show_dir"))
        raise FsdetError(f"{flag} needs a few-shot config, and {path} has no `few_shot` block.")
    else:
        cfg.merge_from_dict(options)
    if "bank" in flags and not _has_bank_hook(cfg) and not cfg.get("variants"):
        raise FsdetError(f"--bank has no effect: no hook in {path} takes a `bank`. Remove the flag.")
    if args.batch_size:
        _set_batch_size(cfg, args.batch_size)
    return cfg, options


def load_config(args: argparse.Namespace) -> tuple[Config, dict[str, Any]]:
    """Return the result of `apply_flags`, after initializing the process group of a distributed run."""
    cfg, options = apply_flags(args)

    from fsdet_ext.compat import cpu_distributed

    cfg.launcher = args.launcher or ("pytorch" if "TORCHELASTIC_RUN_ID" in os.environ else "none")
    os.environ.setdefault("LOCAL_RANK", str(args.local_rank))
    cpu_distributed.init_process_group(cfg.launcher, cfg.get("env_cfg", {}).get("dist_cfg", {}))
    if cfg.launcher != "none":
        wrapper_options = {
            cpu_distributed.BUFFER_SYNC_OPTION: False,
            "find_unused_parameters": cfg.get("find_unused_parameters", False),
        }
        cfg.setdefault("model_wrapper_cfg", dict(type="AnyDeviceDataParallel", **wrapper_options))
    return cfg, options


def set_work_dir(cfg: Config, args: argparse.Namespace, subdirectory: str = "") -> None:
    """By default, each experiment of each config has a separate directory."""
    path = Path(cfg.filename).resolve()
    experiment_name = get_benchmark_task(cfg).read_experiment(cfg).name if cfg.get("few_shot") else ""
    default = Path("work_dirs", path.parent.name, path.stem, experiment_name, subdirectory)
    cfg.work_dir = str(Path(args.work_dir or cfg.get("work_dir") or default).resolve())


def reject_launcher(cfg: Config) -> None:
    if cfg.launcher != "none":
        raise FsdetError("A config with `own_data` runs in one process. Remove torchrun and --launcher.")


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def reject_inapplicable_flags(names: Collection[str], config_description: str) -> None:
    if names:
        raise FsdetError(f"{format_flag(min(names))} does not apply to {config_description}.")


def _has_bank_hook(cfg: Config) -> bool:
    from fsdet_ext.engine.components import get_parameter_defaults

    hooks = cfg.get("custom_hooks") or ()
    return any("bank" in get_parameter_defaults(hook["type"], cfg.default_scope) for hook in hooks)


def _set_batch_size(cfg: Config, batch_size: int) -> None:
    """A classifier's training batch is one episode, so its dataloader has no `batch_size`."""
    for settings in (cfg, cfg.get("base_stage") or {}):
        for key in ("train_dataloader", "val_dataloader", "test_dataloader"):
            if "batch_size" in (settings.get(key) or {}):
                settings[key]["batch_size"] = batch_size
