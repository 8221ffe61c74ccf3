"""A detector from `fsdet fit` in a benchmark run: as the model under test, or as `load_from`."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from mmengine.config import Config

from fsdet_ext.apis.detection.benchmark import evaluators, record, stages
from fsdet_ext.apis.detection.fit import base_heads
from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.apis.evaluation.records import detect_records
from fsdet_ext.datasets.benchmark import Benchmark
from fsdet_ext.engine.model_file import StoredModel, read_model_file
from fsdet_ext.engine.runner import run_on_rank_zero
from fsdet_ext.engine.task import Evaluation
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.evaluation.scores import score_detections
from fsdet_ext.protocols import respell_classes

log = logging.getLogger(__name__)

_TRAINING_OPTIONS = ("shot", "support_seed", "protocol", "bank")


def is_fitted(model: StoredModel) -> bool:
    return "fit" in model.info["run"]["training"]


def list_pretraining_classes() -> list[str]:
    """Return the classes on which the bundled heads, from which `fit` starts, were trained."""
    return read_model_file(base_heads.PATH).info["classes"]


def convert_to_base_model(model: StoredModel, cfg: Config) -> StoredModel:
    """Return the encoder and the first head, without its feature adapter."""
    settings = model.info["model"]
    backbone_name = settings["backbone"]["name"]
    if cfg.model.backbone.get("name") != backbone_name:
        raise FsdetError(
            f"load_from={cfg.load_from} comes from `fsdet fit`: it holds prototype heads on {backbone_name}. "
            "Use a config from configs/fsod/frozen/ with that backbone."
        )
    log.info("Starting from the first head in %s, without its feature adapter", cfg.load_from)
    class_count = (settings.get("groups") or [settings["num_classes"]])[0]
    metadata = model.info | {"classes": model.info["classes"][:class_count]}
    return StoredModel(base_heads.convert_to_base_state(model), metadata)


def reject_training_options(options: Mapping[str, object]) -> None:
    for key in filter(options.__contains__, _TRAINING_OPTIONS):
        raise FsdetError(f"The model comes from `fsdet fit`, so {key} does not apply. Omit that flag.")


def evaluate_on_benchmark(cfg: Config, model: StoredModel) -> Evaluation:
    """Score the model's classes on the config's test set. The model keeps its settings."""
    return run_on_rank_zero(partial(_evaluate, cfg, model))


def _evaluate(cfg: Config, model: StoredModel) -> Evaluation:
    metric, *other_metrics = evaluators.list_metrics(cfg.test_evaluator, cfg.few_shot.dataset)
    if other_metrics:
        raise FsdetError("A model from `fsdet fit` is scored by FewShotMetric alone. Remove the other test_evaluator.")
    data = Benchmark(stages.read_experiment(cfg))
    experiment = data.experiment
    benchmark_classes = experiment.base + experiment.novel
    classes = respell_classes(model.info["classes"], benchmark_classes)
    if set(classes).isdisjoint(benchmark_classes):
        raise FsdetError(
            f"The model comes from `fsdet fit`, and none of its classes ({format_list(classes)}) is in this "
            "benchmark. Score it with `fsdet eval MODEL DATA`."
        )
    ground_truth = data.read_test_set(classes)
    data.check_images(ground_truth)
    images = [replace(image, path=str(data.root / image.path)) for image in ground_truth.images]
    detector = Detector(model, Path("The model"), precision=cfg.precision, batch_size=cfg.test_dataloader.batch_size)
    detections = detect_records(detector, images)
    for warning in detector.get_warnings(Path(image.path) for image in images):
        log.warning("%s", warning)
    style = metric.get("style", "voc07")
    protocol = {
        "dataset": experiment.dataset,
        "split": experiment.split,
        "novel_classes": list(ground_truth.novel_classes),
        "shot_source": "fsdet fit",
        "test_set": record.get_test_set_name(experiment),
        "test_pictures": len(images),
        "metric": style,
    }
    return Evaluation(score_detections(ground_truth, detections, style) | {"protocol": protocol}, detector.precision)
