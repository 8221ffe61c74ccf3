"""Score a model file or checkpoint on a config's test set."""

from __future__ import annotations

import argparse
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fsdet_ext.apis.tasks import get_config_task_name
from fsdet_ext.cli import run_options
from fsdet_ext.cli.tasks import get_benchmark_task
from fsdet_ext.errors import FsdetError

if TYPE_CHECKING:
    from mmengine.config import Config

    from fsdet_ext.engine.model_file import StoredModel

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    run_options.add_arguments(parser)
    parser.add_argument("checkpoint", help="model.safetensors or a .pth checkpoint; for a detector, also a URL")


def run(args: argparse.Namespace) -> None:
    from fsdet_ext.engine.precision import use_device
    from fsdet_ext.engine.work_directory import claim_work_directory

    with use_device(args.device):
        cfg, options = run_options.load_config(args)
        if "own_data" in cfg:
            run_test = _prepare_own_data_test(cfg, args, options)
        elif "few_shot" in cfg:
            run_test = _prepare_few_shot_test(cfg, args, options)
        else:
            run_test = partial(_test_stock, cfg, args.checkpoint)
        run_options.set_work_dir(cfg, args, "test")
        with claim_work_directory(cfg, is_training=False, show_dir=args.show_dir, inputs=[Path(args.checkpoint)]):
            run_test()


def score_model(cfg: Config, model: StoredModel, show_dir: Path | None) -> None:
    """Test `model` with a few-shot config, and print its scores."""
    from mmengine.dist import is_main_process

    from fsdet_ext.engine.driver import evaluate_model
    from fsdet_ext.engine.record import FILE_NAME
    from fsdet_ext.visualization.scores import print_scores

    metrics = evaluate_model(get_benchmark_task(cfg), cfg, model, show_dir)
    if is_main_process():
        print_scores(metrics)
    log.info("The scores are in %s", Path(cfg.work_dir, FILE_NAME))
    if show_dir:
        log.info("The images are in %s", show_dir)


def _test_stock(cfg: Config, checkpoint: str) -> None:
    from fsdet_ext.engine.stock_runner import build_stock_runner

    cfg.load_from = checkpoint
    cfg.resume = False
    build_stock_runner(cfg).test()


def _prepare_few_shot_test(cfg: Config, args: argparse.Namespace, options: Mapping[str, object]) -> Callable[[], None]:
    task = get_benchmark_task(cfg)
    model = task.read_test_model(cfg, args.checkpoint)
    if task.name == "detection" and "fit" in model.info["run"]["training"]:
        _reject_unused_options(args, options, ("few_shot", "test_evaluator", "precision", "cache_dir"))
    few_shot_options = {
        key.removeprefix("few_shot."): value
        for key, value in options.items()
        if key.startswith("few_shot.") and value is not None
    }
    task.adopt_protocol(cfg, model, few_shot_options)
    return partial(score_model, cfg, model, args.show_dir)


def _prepare_own_data_test(cfg: Config, args: argparse.Namespace, options: Mapping[str, object]) -> Callable[[], None]:
    """The config's test-time settings override the model's."""
    from fsdet_ext.engine.checkpoints import read_stored_model

    run_options.reject_launcher(cfg)
    task_name = get_config_task_name(cfg)
    test_key = "head" if task_name == "classification" else "test_cfg"
    _reject_unused_options(args, options, ("own_data", "precision", "tile", f"model.{test_key}"))
    path = Path(args.checkpoint)
    stored = read_stored_model(path)
    if stored.info["task"] != task_name:
        raise FsdetError(f"{path} is a model for {stored.info['task']}, and {args.config} is not.")
    settings = stored.info["model"]
    if settings["type"] != cfg.model.type or settings["backbone"].get("name") != cfg.model.backbone.get("name"):
        raise FsdetError(
            f"{path} is not the model that {args.config} describes: model.type or model.backbone.name differs. "
            "Pass the model's config, or use `fsdet eval MODEL DATA`."
        )
    metadata = stored.info | {"model": settings | {test_key: cfg.model[test_key].to_dict()}}
    if cfg.get("tile") is not None:
        metadata["tile"] = cfg.tile
    return partial(_score_test_split, cfg, replace(stored, info=metadata), path, args.batch_size)


def _score_test_split(cfg: Config, stored: StoredModel, path: Path, batch_size: int | None) -> None:
    from fsdet_ext.apis.evaluation import evaluate_data
    from fsdet_ext.apis.fitting import read_validated_data
    from fsdet_ext.apis.loading import build_predictor
    from fsdet_ext.engine.record import FILE_NAME
    from fsdet_ext.files import write_json
    from fsdet_ext.visualization.tables import print_table

    source = cfg.own_data
    data = read_validated_data(source.data, source.images, source.negatives, testing=True, task=stored.info["task"])
    if set(data.get_splits(testing=True)) & set(data.get_splits(testing=False)):
        raise FsdetError(
            f"{data.root} has no test or validation split beside its training images. "
            f"Score other images with `fsdet eval {path} DATA`."
        )
    model = build_predictor(stored, path, precision=cfg.precision, batch_size=batch_size)
    metrics, report = evaluate_data(model, data)
    write_json(Path(cfg.work_dir, FILE_NAME), metrics)
    print_table(report.tables[0])
    print("\n".join([*report.headlines, *report.warnings]))
    log.info("The scores are in %s", Path(cfg.work_dir, FILE_NAME))


def _reject_unused_options(
    args: argparse.Namespace, options: Mapping[str, object], effective_keys: Sequence[str]
) -> None:
    if args.show_dir:
        raise FsdetError("--show-dir does not apply to this test of a model from `fit`. Use `fsdet predict`.")
    for option in options:
        if not any(f"{option}.".startswith(f"{key}.") for key in effective_keys):
            raise FsdetError(
                f"The option {option!r} would have no effect on this test of a model from `fit`, which reads "
                f"{', '.join(effective_keys)}."
            )
