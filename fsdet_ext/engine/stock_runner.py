"""mmengine's own Runner, for a config that has neither `few_shot` nor `own_data`."""

from pathlib import Path
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.registry import RUNNERS
from mmengine.runner import Runner

from fsdet_ext.compat.checkpoint_loader import load_checkpoint
from fsdet_ext.engine.work_directory import StockRunner


class _DiscardConfigTextHook(Hook):
    """`Runner.resume` executes a checkpoint's `meta["config"]` as Python."""

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict[str, Any]) -> None:
        checkpoint.get("meta", {}).pop("config", None)


def build_stock_runner(cfg: Config) -> Runner:
    """Return the config's Runner, which executes no config text from a checkpoint."""
    if cfg.get("load_from") and Path(cfg.load_from).expanduser().is_file():
        load_checkpoint(cfg.load_from, map_location="meta")  # rejects a corrupt or unsafe file by name
    runner = RUNNERS.build(cfg) if "runner_type" in cfg else StockRunner.from_cfg(cfg)
    runner.register_hook(_DiscardConfigTextHook())
    return runner
