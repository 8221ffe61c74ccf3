"""Tests a detector that a few-shot config has trained, or an mmdet checkpoint."""

import logging
import math
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from mmengine.config import Config

from fsdet_ext.apis.detection.benchmark import evaluators, record, stages, weights
from fsdet_ext.apis.detection.benchmark.dataset_configs import BoxFile
from fsdet_ext.apis.detection.benchmark.evaluators import SourceIds
from fsdet_ext.datasets.benchmark import Benchmark
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.coco import CocoData
from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.engine.runner import StageRunner, load_state, run_on_rank_zero
from fsdet_ext.engine.task import Evaluation
from fsdet_ext.errors import FsdetError
from fsdet_ext.evaluation.few_shot_metric import FewShotMetric
from fsdet_ext.files import get_cache_directory
from fsdet_ext.models.roi_heads.calibration import SCORING_SETTINGS
from fsdet_ext.protocols import normalize_class_name

log = logging.getLogger(__name__)

# The `few_shot` settings that training has fixed.
_TRAINED_SETTINGS = ("split", "shot", "support_seed", "protocol", "base_classes", "novel_classes")
_ABSENT_CATEGORY_ID = -1


@dataclass(frozen=True)
class EvaluationPlan:
    """`protocol` describes the test set. With `refits_calibration`, the model's stored calibration is discarded."""

    test: BoxFile
    protocol: dict[str, Any]
    shots: BoxFile | None = None
    base: BoxFile | None = None
    refits_calibration: bool = False
    source_ids: SourceIds = field(default_factory=SourceIds)


def adopt_protocol(cfg: Config, trained: Mapping[str, Any], options: Mapping[str, object]) -> None:
    """Copy the protocol `trained` to `cfg.few_shot`. Raise FsdetError if one of `options` contradicts it."""
    if trained["dataset"] != cfg.few_shot.dataset:
        raise FsdetError(
            f"The model was trained on {trained['dataset']}, and the config is for {cfg.few_shot.dataset}."
        )
    for key in filter(trained.__contains__, _TRAINED_SETTINGS):
        if key in options and options[key] != trained[key]:
            raise FsdetError(f"The model was trained with {key} {trained[key]}, not {options[key]}. Omit that flag.")
        cfg.few_shot[key] = trained[key]
    if "holdout" in options and options["holdout"] != trained["holdout"]:
        raise FsdetError(f"The model was trained with holdout {trained['holdout']}, so it has seen those images.")
    if trained["holdout"] and "test_set" not in options:
        cfg.few_shot.holdout = trained["holdout"]
        if "train_sets" not in options and trained["train_sets"]:
            cfg.few_shot.train_sets = trained["train_sets"]


def evaluate_on_benchmark(cfg: Config, model: StoredModel, show_dir: Path | None) -> Evaluation:
    return run_test(cfg, model, run_on_rank_zero(partial(_plan_test, cfg, model)), show_dir)


def run_test(cfg: Config, model: StoredModel, plan: EvaluationPlan, show_dir: Path | None) -> Evaluation:
    stage = stages.build_test_config(cfg, plan.test, plan.shots, plan.base, show_dir)
    state = weights.remove_calibration(model.state) if plan.refits_calibration else model.state
    optional_prefixes = (weights.CALIBRATION_PREFIX,) if plan.refits_calibration else ()
    log.info("Testing on %d images", plan.protocol["test_pictures"])
    runner = StageRunner(
        stage,
        model.info,
        partial(weights.prepare_stage, stage=stage),
        lambda detector: load_state(detector, state, optional_prefixes),
        training=False,
    )
    with closing(runner):
        results = runner.test()

    def summarize_results() -> dict[str, Any]:
        evaluators.finalize_results_files(stage.test_evaluator, plan.source_ids)
        metric = next(metric for metric in runner.test_evaluator.metrics if isinstance(metric, FewShotMetric))
        other_metrics = {
            key: None if isinstance(value, float) and math.isnan(value) else value  # JSON has no NaN
            for key, value in results.items()
            if _is_other_metric(key, metric.prefix)
        }
        return {
            **metric.scores,
            **({"other_metrics": other_metrics} if other_metrics else {}),
            "protocol": {**model.info["run"]["protocol"], **plan.protocol, "metric": metric.style},
            "calibration": record.describe_calibration(stage),
        }

    return Evaluation(run_on_rank_zero(summarize_results), stage.precision)


def _is_other_metric(key: str, few_shot_prefix: str) -> bool:
    """The logger adds its timings, which have no prefix."""
    return "/" in key and not key.startswith(f"{few_shot_prefix}/")


def _plan_test(cfg: Config, model: StoredModel) -> EvaluationPlan:
    experiment = stages.read_experiment(cfg)
    run = model.info["run"]
    if experiment.holdout is None and record.strip_local_path(experiment.test_set) in run["protocol"]["train_sets"]:
        raise FsdetError(f"The model was trained on {experiment.test_set}. Test it on other images.")
    data = Benchmark(experiment)
    write_boxes = partial(BoxFile.write_to_cache, root=data.root, cache_directory=get_cache_directory(cfg.cache_dir))
    test_set = data.read_test_set(model.info["classes"])
    data.check_images(test_set)
    source_ids = _get_source_ids(data.reader, test_set) if isinstance(data.reader, CocoData) else SourceIds()
    shots = None
    if "shots" in run:
        shots = BoxList.from_json(run["shots"], Path("the model's shots"))
        data.reject_test_overlap(shots.images, "support")
    calibration = _get_prototype_settings(stages.serialize_model_config(cfg.model))
    refits_calibration = not shots or calibration != _get_prototype_settings(model.info["model"])
    return EvaluationPlan(
        write_boxes(test_set),
        {"test_set": record.get_test_set_name(experiment), "test_pictures": len(test_set.images)},
        write_boxes(shots) if shots else None,
        write_boxes(data.read_base_set()) if shots and calibration and refits_calibration else None,
        refits_calibration,
        source_ids,
    )


def _get_source_ids(reader: CocoData, test_set: BoxList) -> SourceIds:
    category_ids = {normalize_class_name(name): category_id for name, category_id in reader.category_ids.items()}
    return SourceIds(
        [reader.image_ids[image.path] for image in test_set.images],
        [category_ids.get(normalize_class_name(name), _ABSENT_CATEGORY_ID) for name in test_set.classes],
    )


def _get_prototype_settings(model: Mapping[str, Any]) -> dict[str, Any]:
    """Return the calibration settings on which the stored prototypes depend."""
    return {key: value for key, value in (model.get("calibration") or {}).items() if key not in SCORING_SETTINGS}
