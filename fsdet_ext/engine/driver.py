"""The stage driver: trains and tests a few-shot config of any task."""

import logging
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmengine.config import Config

from fsdet_ext.engine import model_file, record
from fsdet_ext.engine.checkpoints import read_stored_model, unwrap_model
from fsdet_ext.engine.hooks.checkpoint_hook import BEST_CHECKPOINT_NAME
from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.engine.runner import StageRunner, run_on_rank_zero
from fsdet_ext.engine.stages import save_config, save_model
from fsdet_ext.engine.task import BenchmarkTask, Stage
from fsdet_ext.files import check_writable
from fsdet_ext.outputs.checkpoint_files import list_checkpoints, remove_checkpoints

log = logging.getLogger(__name__)


def train_model[Plan](task: BenchmarkTask[Plan], cfg: Config) -> Path:
    """Train the stages of `cfg`, and return the path of the model file."""
    plan = run_on_rank_zero(partial(task.plan_training, cfg))
    model = task.read_base_model(cfg, plan) if cfg.get("load_from") else None
    run_on_rank_zero(partial(save_config, cfg, task.resolve_config(cfg, plan, model)))
    for name in task.list_stages(cfg, plan):
        stage = task.build_stage(name, cfg, plan, model)
        if stage.shared_directory:
            model = train_once(name, stage, stage.shared_directory)
        else:
            log.info("Training the %s stage for %d iterations in %s", name, stage.cfg.train_cfg.max_iters, cfg.work_dir)
            model = _train_stage(stage)
    work_directory = Path(cfg.work_dir)
    run_on_rank_zero(partial(save_model, work_directory, task.finalize_model(cfg, plan, model)))
    return work_directory / model_file.FILE_NAME


def evaluate_model[Plan](
    task: BenchmarkTask[Plan], cfg: Config, model: StoredModel, show_dir: Path | None
) -> dict[str, Any]:
    """Score `model` on the test set of `cfg`. Write `metrics.json` to the work directory, and return its content."""
    evaluation = task.evaluate(cfg, model, show_dir)
    path = Path(cfg.work_dir, record.FILE_NAME)
    return run_on_rank_zero(partial(record.write_metrics, path, evaluation.content, model, evaluation.precision))


def train_once(name: str, stage: Stage, directory: Path) -> StoredModel:
    """Return the model in `directory`. If it is missing, train it there, while other runs that need it wait."""
    with ExitStack() as locks:
        if run_on_rank_zero(partial(_lock_if_untrained, name, directory, locks)):
            stage.cfg.work_dir = str(directory)
            stage.cfg.resume = run_on_rank_zero(lambda: bool(list_checkpoints(directory)))
            iteration_count = stage.cfg.train_cfg.max_iters
            log.info("Training the %s stage for %d iterations, once, in %s", name, iteration_count, directory)
            run_on_rank_zero(partial(save_model, directory, _train_stage(stage)))
            run_on_rank_zero(partial(_remove_stage_checkpoints, directory))
        else:
            log.info("Reusing the %s stage in %s", name, directory)
    return read_stored_model(directory / model_file.FILE_NAME)


def _train_stage(stage: Stage) -> StoredModel:
    """Return the final weights, or the best ones if a hook selects them."""
    with closing(StageRunner(stage.cfg, stage.metadata, stage.prepare, stage.initialize, training=True)) as runner:
        runner.train()
        return StoredModel(unwrap_model(runner).state_dict(), stage.metadata)


def _remove_stage_checkpoints(directory: Path) -> None:
    remove_checkpoints(directory)
    (directory / BEST_CHECKPOINT_NAME).unlink(missing_ok=True)


def _lock_if_untrained(name: str, directory: Path, locks: ExitStack) -> bool:
    """Return whether the stage is still untrained once its lock is held."""
    model_path = directory / model_file.FILE_NAME
    if model_path.is_file():
        return False
    check_writable(directory)
    lock = FileLock(directory / "lock")
    try:
        locks.enter_context(lock.acquire(blocking=False))
    except Timeout:
        log.info("Another run is training the %s stage. Waiting for it.", name)
        locks.enter_context(lock.acquire())
    return not model_path.is_file()
