"""`fsdet stream`: assembles the loop for a model, its inputs and an output directory."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from inspect import signature
from itertools import islice
from pathlib import Path

from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.registry import DefaultScope

from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.apis.evaluation.records import match_class_names
from fsdet_ext.continual import outputs
from fsdet_ext.continual.directory import StreamDirectory
from fsdet_ext.continual.gate import ValidationGate
from fsdet_ext.continual.live import LiveInput
from fsdet_ext.continual.loop import StreamLoop
from fsdet_ext.continual.replay import REVIEW_DIRECTORY
from fsdet_ext.continual.reviewers.base import Reviewer
from fsdet_ext.continual.source import GroundTruth
from fsdet_ext.continual.trainers.base import Trainer, Weights
from fsdet_ext.continual.trainers.heads import HeadTrainer
from fsdet_ext.continual.trainers.realtime import RealtimeTrainer
from fsdet_ext.continual.trainers.two_stage import TwoStageTrainer
from fsdet_ext.continual.updates import Updater
from fsdet_ext.continual.validation import ValidationPlan, plan_validation
from fsdet_ext.datasets.media.frame_source import Frame, FrameSource
from fsdet_ext.engine.model_file import StoredModel, digest_tensors, get_examples_path, read_model_file
from fsdet_ext.errors import FsdetError, format_list, validate_choice
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.models.detectors.realtime_detector import RealtimeDetector
from fsdet_ext.structures.annotations import ImageRecord
from fsdet_ext.visualization.progress import track_progress

log = logging.getLogger(__name__)


def run_stream(
    stored: StoredModel,
    model_path: Path,
    inputs: Sequence[Path],
    output_path: Path,
    cfg: Config,
    trusted: Sequence[ImageRecord] = (),
    labeled: Sequence[ImageRecord] = (),
    label_paths: Sequence[Path] = (),
    batch_size: int | None = None,
    live: LiveInput | None = None,
    max_frames: int | None = None,
) -> tuple[list[str], FrameSource]:
    """Run or resume the stream of the model `stored`. Return the lines of a summary, and the source of the frames.

    `trusted` is the validation data, `labeled` the inputs' ground truth, and `label_paths` name both.
    `batch_size` is the number of frames or tiles per forward pass. With `live`, `inputs` is empty.
    """
    directory = StreamDirectory(output_path)
    is_published_model = directory.model_path.is_file() and model_path.samefile(directory.model_path)
    if directory.model_path.exists() and not directory.is_started:
        raise FsdetError(f"{directory.model_path} exists, and the stream would overwrite it. Choose another -o.")
    if directory.is_served:
        raise FsdetError(f"{output_path} is the output directory of `fsdet serve`. Choose another -o.")
    model_files = [] if is_published_model else [model_path, get_examples_path(model_path)]
    names, patterns = outputs.list_output_files(bool(labeled), cfg.draw and not live)  # it takes unused names
    with (
        directory.open([*model_files, *inputs, *label_paths], names, patterns) as state,
        DefaultScope.overwrite_default_scope("mmdet"),
        ExitStack() as stack,
    ):
        first = _read_first_model(stored, directory, is_published_model)
        model = Detector(first, model_path, precision=cfg.precision, batch_size=batch_size)
        source = FrameSource(inputs, output_path / REVIEW_DIRECTORY, model.intensity)
        ground_truth = GroundTruth(match_class_names(labeled, model.classes)[0], source) if labeled else None
        validation = plan_validation(model, trusted, cfg)
        trainer = _choose_trainer(model)(model, validation.examples, cfg)
        reviewer = _build_reviewer(model, cfg)
        reviewer.prepare(validation.examples, model.classes, model.thresholds)

        directory.initialize(first, state)
        current_weights = None
        if state.version:
            current_weights = trainer.select_weights(read_model_file(directory.get_version_path(state.version)).state)
            model.model.load_state_dict(current_weights, strict=False)
        if state.frame_count:
            log.info("Resuming after %d frames, at version %d", state.frame_count, state.version)

        updater = _build_updater(trainer, validation, directory, current_weights)
        if live:
            records = directory.read_records()
            frames = stack.enter_context(
                live.open(directory.output, records, model.classes, model.intensity, cfg.draw, max_frames)
            )
        else:
            frames = _read_remaining_frames(source, directory, max_frames)
        StreamLoop(model, reviewer, updater, directory, state, trainer.cfg, live).run(frames, source.skip_file)
        summary = outputs.write_outputs(directory, state, source, model.classes, ground_truth, cfg.draw)
    if updater is None:
        summary.append(_describe_missing_validation(validation))
    return summary, source


def _read_remaining_frames(source: FrameSource, directory: StreamDirectory, max_frames: int | None) -> Iterator[Frame]:
    start_indices = {record["key"]: record.get("frame", 0) + 1 for record in directory.read_records()}
    frame_count = source.count_remaining(start_indices)
    frames = islice(source.read_remaining(start_indices), max_frames)
    return track_progress(frames, "Streaming", min(frame_count, max_frames or frame_count))


def _read_first_model(stored: StoredModel, directory: StreamDirectory, is_published_model: bool) -> StoredModel:
    """A stream resumes only with its first model or its published model.

    Both digests are computed after migration, so a directory from an earlier release matches despite renamed tensors.
    """
    if not directory.is_started:
        return stored
    first = read_model_file(directory.get_version_path(0))
    if not is_published_model and digest_tensors(first.state) != digest_tensors(stored.state):
        raise FsdetError(f"{directory.path} holds the stream of another model. Choose another -o.")
    return replace(first, examples=stored.examples, examples_error=stored.examples_error)


def _choose_trainer(model: Detector) -> type[Trainer]:
    if isinstance(model.model, RealtimeDetector):
        return RealtimeTrainer
    return HeadTrainer if isinstance(model.model, FrozenDetector) else TwoStageTrainer


def _build_reviewer(model: Detector, cfg: Config) -> Reviewer:
    name = validate_choice("reviewer", cfg.reviewer or model.stored.info.get("reviewer", "general"), cfg.reviewers)
    settings = dict(cfg.reviewers[name])
    reviewer_class = MODELS.get(settings["type"])
    if reviewer_class and "precision" in signature(reviewer_class).parameters:
        settings.setdefault("precision", model.precision)
    return MODELS.build(settings)


def _build_updater(
    trainer: Trainer, validation: ValidationPlan, directory: StreamDirectory, current_weights: Weights | None
) -> Updater | None:
    """Decide how the model is updated. Return None if it must not change."""
    if validation.missing_classes:
        log.warning("%s", _describe_missing_validation(validation))
        return None
    model = trainer.model
    settings = trainer.cfg.guards.trusted
    tolerances = settings.tolerance, settings.class_tolerance, settings.f1_tolerance
    gate = ValidationGate(validation.held_out, model.classes, model.thresholds, *tolerances)
    updater = Updater(trainer, gate, settings.steps, directory, current_weights)
    log.info("Updates are validated on %d held-out images", len(updater.validation_sources))
    return updater


def _describe_missing_validation(validation: ValidationPlan) -> str:
    return (
        "The model is not updated, because no update can be validated: it has trained on all of its examples of "
        f"{format_list(validation.missing_classes)}. Repeat the command with --trusted DATA, further labeled images "
        "of every class, to train on the buffered frames."
    )
