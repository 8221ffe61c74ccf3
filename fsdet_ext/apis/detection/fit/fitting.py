"""`fsdet fit` for a detector."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope

from fsdet_ext.apis.detection.benchmark.stages import serialize_model_config
from fsdet_ext.apis.detection.fit import samples
from fsdet_ext.apis.detection.fit.augmented_copies import Augmentations
from fsdet_ext.apis.detection.fit.base_heads import read_base_head
from fsdet_ext.apis.detection.fit.estimate import SampleResults, split_folds
from fsdet_ext.apis.detection.fit.group_fitter import GroupFitter, get_requested_pixel_iterations
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.fit.schedule import Schedule
from fsdet_ext.apis.detection.fit.time_budget import TimeBudget
from fsdet_ext.datasets.media.intensity import fit_intensity_mapping
from fsdet_ext.datasets.resolution import choose_pixel_size, choose_resolution
from fsdet_ext.datasets.user_data import UserData
from fsdet_ext.engine.model_file import StoredModel, remove_examples
from fsdet_ext.engine.precision import DTYPES, get_default_device
from fsdet_ext.engine.record import describe_environment
from fsdet_ext.engine.tensor_store import TensorStore
from fsdet_ext.files import get_cache_directory
from fsdet_ext.models.task_modules.class_exclusion import find_overlapping_classes
from fsdet_ext.structures import tiling
from fsdet_ext.structures.annotations import ImageRecord, count_boxes
from fsdet_ext.structures.metadata import Estimate, ModelMetadata, RunRecord

log = logging.getLogger(__name__)

_LABELED_BUDGET_FRACTION = 0.4  # self-training repeats the schedule, and encodes further images


def fit(cfg: Config, data: UserData) -> StoredModel:
    """Return the fitted model, and write the settings that `cfg` leaves to the data into it."""
    budget_fraction = _LABELED_BUDGET_FRACTION if cfg.own_data.get("unlabeled") else 1
    model, _ = fit_detector(cfg, data, TimeBudget(cfg.get("time_budget"), budget_fraction))
    return model


def fit_detector(cfg: Config, data: UserData, budget: TimeBudget) -> tuple[StoredModel, SampleResults | None]:
    """Also return the cross-validation's results."""
    with closing(open_tensor_store()) as store:
        return _fit_detector(cfg, data, store, budget)


def open_tensor_store() -> TensorStore:
    directory = get_cache_directory() / "tmp"
    directory.mkdir(parents=True, exist_ok=True)
    return TensorStore(directory)


def _build_self_training(cfg: Config) -> Any:
    """The component is named by the config, because it builds on the stream's code, which builds on this package."""
    paths = cfg.own_data.get("unlabeled")
    return MODELS.build({**cfg.self_training, "paths": paths}) if paths and cfg.self_training else None


def _choose_input_sizes(cfg: Config, records: Sequence[ImageRecord]) -> None:
    patch_count, tile_size = choose_resolution(records)
    cfg.model.backbone.patches = cfg.model.backbone.patches or patch_count
    if cfg.tile is None:
        cfg.tile = tiling.enlarge_tile([(record.width, record.height) for record in records], tile_size)
    if get_requested_pixel_iterations(cfg) == 0:
        cfg.model.pixel_branch = None
    if cfg.model.get("pixel_branch") is not None:
        cfg.model.pixel_branch.image_size = cfg.model.pixel_branch.image_size or choose_pixel_size(records, cfg.tile)
    unit = f"tile of {cfg.tile} px" if cfg.tile else "image"
    log.info("Input size: about %d patches per %s", cfg.model.backbone.patches, unit)


def _fit_detector(
    cfg: Config, data: UserData, store: TensorStore, budget: TimeBudget
) -> tuple[StoredModel, SampleResults | None]:
    splits = data.get_splits(testing=False)
    records = data.list_records(splits)
    classes = list(data.count_labels(splits)[1])
    read_base_head(cfg.load_from, cfg.model.backbone.name)  # raises before anything is downloaded
    self_training = _build_self_training(cfg)
    cfg.model.num_classes = len(classes)
    _choose_input_sizes(cfg, records)
    intensity = fit_intensity_mapping([Path(record.path) for record in records])
    with DefaultScope.overwrite_default_scope("mmdet"):
        detector = MODELS.build(cfg.model).to(get_default_device()).eval()
        fitter = GroupFitter(cfg, detector, store, budget)
        detector.backbone.init_weights()
        detector.backbone.set_precision(DTYPES[fitter.cfg.precision])

    patch_count = samples.get_working_patch_count(detector)
    training_samples = samples.cut_all_samples(
        records, patch_count, cfg.tile, cfg.own_data.partial_labels, intensity, store
    )
    encoded = fitter.encoder.encode_with_copies(training_samples, budget)
    folds = fitter.select_folds(split_folds(training_samples, classes, cfg.folds))
    schedule = fitter.fit_schedule_to_budget(encoded, classes, fitter.choose_schedule(encoded, classes), len(folds))
    _write_choices(cfg, fitter.encoder.augmentations, schedule, max(map(len, encoded)))
    log.info("Iterations: %d for the head, %d for the pixel branch", schedule.iterations, schedule.pixel_iterations)
    result = fitter.fit_group(encoded, classes, schedule, folds)
    self_training_record = None
    if self_training:
        result, self_training_record = self_training.improve(fitter, result, classes, schedule, cfg.tile, intensity)
    detector.set_group(0, result.final.group)
    if detector.pixel_branches:
        log.info("The pixel branch's weight is %.2f in the boxes and %.2f in the scores", *result.fusion_weights)

    thresholds, estimate = summarize_results(cfg, classes, result.held_out)
    training_record = {
        "iterations": schedule.iterations,
        "rate": schedule.learning_rate,
        "learned_share": schedule.update_fraction,
        "pixel_iterations": schedule.pixel_iterations,
        "self_training": self_training_record,
        "mirror": cfg.mirror,
        "rotate": cfg.rotate,
        "environment": describe_environment(fitter.cfg.precision),
    }
    metadata = ModelMetadata(
        task="detection",
        classes=classes,
        model=serialize_model_config(cfg.model),
        pipeline=detector.get_test_pipeline(),
        score_threshold=cfg.score_threshold,
        class_thresholds=thresholds,
        overlapping_classes=find_overlapping_classes(sample.boxes for sample in training_samples),
        tile=cfg.tile,
        intensity=intensity.to_json() if intensity else None,
        run=RunRecord(training={"fit": training_record}, counts=count_boxes(records, classes), estimate=estimate),
    )
    model = StoredModel(detector.state_dict(), metadata)
    return store_examples(cfg, model, mark_partial(cfg, training_samples)), result.held_out


def summarize_results(
    cfg: Config, classes: Sequence[str], held_out: SampleResults | None
) -> tuple[list[float], Estimate]:
    """Return the class thresholds and the accuracy estimate."""
    if held_out is None:
        return [cfg.score_threshold] * len(classes), Estimate(value=None, interval=None, pictures=0, per_class={})
    return held_out.choose_thresholds(cfg.score_threshold, cfg.own_data.partial_labels), held_out.compute_estimate()


def _write_choices(cfg: Config, augmentations: Augmentations, schedule: Schedule, view_count: int) -> None:
    """Make `cfg` repeat this run, on a machine of any speed."""
    cfg.mirror = augmentations.mirrored
    cfg.rotate = augmentations.rotated
    cfg.learned_share = schedule.update_fraction
    cfg.train_cfg.max_iters = schedule.iterations
    cfg.optim_wrapper.optimizer.lr = schedule.learning_rate
    if "pixel_training" in cfg:
        cfg.pixel_training.train_cfg.max_iters = schedule.pixel_iterations
    if cfg.get("time_budget"):
        cfg.views = view_count
        cfg.time_budget = None


def store_examples(
    cfg: Config, model: StoredModel, examples: Sequence[Sample], capacity_factor: int = 1
) -> StoredModel:
    """Record the images that the model has trained on. Keep some, unless `own_data.save_examples` is off."""
    max_count = capacity_factor * max(cfg.most_samples, 2 * len(model.info["classes"]))
    model = samples.attach_examples(model, examples, max_count)
    if not cfg.own_data.get("save_examples", True):
        return remove_examples(model)
    if len(model.examples) < len(examples):
        log.info("%d of %d images or tiles are stored for `add` and `stream` (most_samples)", max_count, len(examples))
    return model


def mark_partial(cfg: Config, examples: Sequence[Sample]) -> list[Sample]:
    return [replace(sample, partial=bool(cfg.own_data.partial_labels and sample.boxes)) for sample in examples]
