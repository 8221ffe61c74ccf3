"""`fsdet fit --preset realtime`: fits the accurate detector, and distills it into a `RealtimeDetector`."""

import copy
import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from statistics import median

import torch
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope

from fsdet_ext.apis.detection.benchmark.stages import serialize_model_config
from fsdet_ext.apis.detection.fit import fitting, samples, unlabeled
from fsdet_ext.apis.detection.fit.estimate import SampleResults, split_folds
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.fit.time_budget import TimeBudget, format_duration, measure_step_seconds
from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.apis.detection.realtime import training
from fsdet_ext.apis.detection.realtime.soft_labels import SoftSample, mix_samples
from fsdet_ext.apis.detection.realtime.teaching import Teacher
from fsdet_ext.apis.detection.realtime.training import StudentTrainer
from fsdet_ext.datasets.media.frame_source import FrameSource
from fsdet_ext.datasets.resolution import choose_realtime_resolution
from fsdet_ext.datasets.user_data import UserData
from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.engine.precision import get_default_device
from fsdet_ext.engine.pretrained import fetch_weights
from fsdet_ext.engine.tensor_store import TensorStore
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.detectors.realtime_detector import RealtimeDetector
from fsdet_ext.structures import tiling
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.visualization.progress import track_progress

log = logging.getLogger(__name__)

_ITERATIONS = 800
_REFERENCE_SAMPLE_COUNT = 300  # with more samples, the iterations grow with the square root of their count
_MIN_LABELED_FRACTION = 1 / 3  # of the views
# The fractions of a time budget by which the teacher is fitted, has labeled the images, and the student has trained.
_TEACHER_DEADLINE = 0.35
_LABELING_DEADLINE = 0.55
_TRAINING_DEADLINE = 0.95
_MAX_BUDGET_SCALE = 20
_MIN_TIMED_ITERATIONS = 100


def fit(cfg: Config, data: UserData) -> StoredModel:
    """Return the student, and write the settings that `cfg` leaves to the data into it."""
    budget = TimeBudget(cfg.get("time_budget"))
    records = data.list_records(data.get_splits(testing=False))
    source = unlabeled.open_source(cfg.own_data.unlabeled) if cfg.own_data.get("unlabeled") else None
    _validate_student(cfg, records)
    with _select_teacher(cfg):
        stored, teacher_results = fitting.fit_detector(cfg, data, TimeBudget(budget.seconds, _TEACHER_DEADLINE))
    with closing(fitting.open_tensor_store()) as store, DefaultScope.overwrite_default_scope("mmdet"):
        return distill(cfg, stored, teacher_results, records, source, store, budget)


@contextmanager
def _select_teacher(cfg: Config) -> Iterator[None]:
    """Within the context, `cfg.model` is the teacher. Outside it, it is the student, which mmdet's APIs build."""
    student_model = cfg.model
    cfg.model = cfg.teacher_model
    try:
        yield
    finally:
        cfg.teacher_model = cfg.model
        cfg.model = student_model


def distill(
    cfg: Config,
    teacher_model: StoredModel,
    teacher_results: SampleResults | None,
    records: Sequence[ImageRecord],
    source: FrameSource | None,
    store: TensorStore,
    budget: TimeBudget,
) -> StoredModel:
    """`teacher_results` are the teacher's on the labeled images that its cross-validation has held out."""
    settings = cfg.student
    detector = Detector(teacher_model, Path("The teacher"), None, cfg.precision, cfg.get("inference_batch_size"))
    classes = detector.classes
    teacher = Teacher(detector, settings.feature_channels, store)
    patch_count = samples.get_patch_count(cfg.model.image_size)
    examples = samples.cut_all_samples(
        records, patch_count, settings.tile, cfg.own_data.partial_labels, detector.intensity, store
    )
    examples = fitting.mark_partial(cfg, examples)
    labeled = list(track_progress(teacher.label_samples(examples, patch_count), "Running the teacher", len(examples)))
    pseudo_labeled = list(_label_frames(cfg, teacher, source, examples, patch_count, budget)) if source else []
    sources = mix_samples(labeled, pseudo_labeled, _MIN_LABELED_FRACTION)

    cfg.model.num_classes = len(classes)
    if cfg.model.bbox_head.box_size is None:
        cfg.model.bbox_head.box_size = round(median(training.measure_boxes(sources, cfg.model.image_size)))
    torch.manual_seed(cfg.randomness.seed)
    student = MODELS.build(cfg.model)
    student.backbone.init_weights()
    student.to(get_default_device())
    trainer = StudentTrainer(cfg, classes, training.read_augmentations(teacher_model.info))
    settings.train_cfg.max_iters = _choose_iterations(trainer, student, sources, budget)
    held_out = _select_held_out(examples, classes, teacher_results, settings.validation_fraction)
    results = trainer.train_with_validation(student, sources, held_out, settings.train_cfg.max_iters)

    metadata = copy.deepcopy(teacher_model.info)
    metadata["model"] = serialize_model_config(cfg.model)
    metadata["pipeline"] = student.get_test_pipeline()
    metadata["tile"] = settings.tile
    metadata["class_thresholds"], metadata["run"]["estimate"] = fitting.summarize_results(cfg, classes, results)
    teacher_score = None
    if results and teacher_results:
        teacher_score = teacher_results.select_sources({sample.source for sample in held_out}).compute_mean_score()
    metadata["run"]["training"]["distillation"] = {
        "iterations": settings.train_cfg.max_iters,
        "unlabeled_images": len({item.sample.source for item in pseudo_labeled}),
        "teacher_score": teacher_score,
        "class_groups": [classes],
    }
    return fitting.store_examples(cfg, StoredModel(student.state_dict(), metadata), examples)


def _validate_student(cfg: Config, records: Sequence[ImageRecord]) -> None:
    """Choose the input size, and raise for invalid settings or missing weights before the teacher trains."""
    settings = cfg.student
    image_size, tile_size = choose_realtime_resolution(records, settings.tile)
    cfg.model.image_size = cfg.model.image_size or image_size
    if settings.tile is None:
        settings.tile = tiling.enlarge_tile([(record.width, record.height) for record in records], tile_size)
    tiling.plan_windows((records[0].width, records[0].height), settings.tile)
    training.validate_view_size(settings.view.size)
    if not 0 <= settings.validation_fraction <= 0.5:
        raise FsdetError(f"student.validation_fraction must be from 0 to 0.5, not {settings.validation_fraction}.")
    with DefaultScope.overwrite_default_scope("mmdet"):
        weights = MODELS.build(cfg.model.backbone).weights
    if weights:
        fetch_weights(weights)
    unit = f"tile of {settings.tile} px" if settings.tile else "image"
    log.info("The student's input size: about %d x %d px per %s", *[cfg.model.image_size] * 2, unit)


def _label_frames(
    cfg: Config, teacher: Teacher, source: FrameSource, examples: Sequence[Sample], patch_count: int, budget: TimeBudget
) -> Iterator[SoftSample]:
    source.intensity = teacher.detector.intensity
    max_count = cfg.student.max_unlabeled
    windows = unlabeled.read_windows(source, max_count, cfg.student.tile, {sample.source for sample in examples})
    deadline = math.inf if budget.seconds is None else _LABELING_DEADLINE * budget.seconds
    windows = takewhile(lambda _: budget.get_elapsed_seconds() < deadline, windows)
    labeled = teacher.label_samples((replace(window, partial=True) for window in windows), patch_count)
    count = min(max_count, source.count_remaining({})) * (unlabeled.TILES_PER_IMAGE if cfg.student.tile else 1)
    return track_progress(labeled, "Labeling the unlabeled images", count)


def _choose_iterations(
    trainer: StudentTrainer, student: RealtimeDetector, sources: Sequence[SoftSample], budget: TimeBudget
) -> int:
    """Time a few steps of a copy, and log an estimate. With a time budget, fill the time that is left."""
    iterations = trainer.stage.train_cfg.max_iters
    if iterations is None:
        iterations = round(_ITERATIONS * math.sqrt(max(1, len(sources) / _REFERENCE_SAMPLE_COUNT)))
    if budget.seconds is None and iterations < _MIN_TIMED_ITERATIONS:
        return iterations
    dataset = trainer.build_dataset(student, sources)
    step_seconds = measure_step_seconds(partial(trainer.train, copy.deepcopy(student), dataset))
    if budget.seconds is not None:
        available = _TRAINING_DEADLINE * budget.seconds - budget.get_elapsed_seconds()
        iterations = min(_MAX_BUDGET_SCALE * iterations, math.floor(available / step_seconds))
        if iterations < _MIN_TIMED_ITERATIONS:  # an untrained student detects nothing
            log.warning("The time budget of %s is too short, and is exceeded", format_duration(budget.seconds))
            iterations = _MIN_TIMED_ITERATIONS
    log.info(
        "The student trains for %d iterations, in about %s", iterations, format_duration(iterations * step_seconds)
    )
    return iterations


def _select_held_out(
    examples: Sequence[Sample], classes: Sequence[str], teacher_results: SampleResults | None, fraction: float
) -> list[Sample]:
    """Return about `fraction` of the images, among those that the teacher's validation has scored too."""
    if teacher_results is None or not fraction:
        return []
    scored_sources = {sample.source for sample in teacher_results.samples}
    target_count = fraction * len({sample.source for sample in examples})
    fold_count = max(1, round(len(scored_sources) / target_count))
    folds = split_folds([sample for sample in examples if sample.source in scored_sources], classes, fold_count)
    held_out_sources = scored_sources if fold_count == 1 else next(iter(folds), set())
    return [sample for sample in examples if sample.source in held_out_sources]
