"""The few-shot detection task: base training unless the cache has it, fine-tuning on the shots, and the test."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mmengine import dist
from mmengine.config import Config

import fsdet_ext.det  # noqa: F401 (registers the components)
from fsdet_ext.apis.detection.benchmark import checkpoints, fitted, record, stages, testing, weights
from fsdet_ext.apis.detection.benchmark.dataset_configs import BoxFile, convert_stock_datasets, describe_dataset
from fsdet_ext.apis.detection.fit import samples
from fsdet_ext.datasets.benchmark import Benchmark
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.examples import list_directory_examples
from fsdet_ext.datasets.samplers import split_batch
from fsdet_ext.engine.components import fetch_component_weights
from fsdet_ext.engine.model_file import FILE_NAME, StoredModel, digest_tensors
from fsdet_ext.engine.runner import run_on_rank_zero
from fsdet_ext.engine.stages import digest_stage, has_validation
from fsdet_ext.engine.task import Evaluation, Stage
from fsdet_ext.errors import FsdetError, format_list
from fsdet_ext.files import digest_files, digest_json, get_cache_directory, read_json, write_json
from fsdet_ext.protocols import Experiment, respell_classes
from fsdet_ext.structures.metadata import RunRecord, TaskName

log = logging.getLogger(__name__)

SHOTS_FILE = "shots.json"
_BASE_STAGE = "base"
_FINETUNE_STAGE = "fine-tuning"


@dataclass(frozen=True)
class DetectionPlan:
    experiment: Experiment  # with the base classes that the data has
    protocol: dict[str, Any]
    base: BoxFile
    base_images_digest: str
    shots: BoxFile
    base_validation: BoxFile | None
    validation: BoxFile | None


class DetectionTask:
    """Implements `engine.task.BenchmarkTask`."""

    name: TaskName = "detection"
    description = "a detector"

    def normalize_config(self, cfg: Config) -> None:
        convert_stock_datasets(cfg)

    def read_experiment(self, cfg: Config) -> Experiment:
        return stages.read_experiment(cfg)

    def check_data(self, cfg: Config) -> None:
        Benchmark(stages.read_experiment(cfg)).read_base_set()

    def plan_training(self, cfg: Config) -> DetectionPlan:
        for train_cfg in (cfg.base_stage.train_cfg, cfg.train_cfg):
            split_batch(train_cfg.effective_batch, dist.get_world_size(), cfg.train_dataloader.batch_size)
        data = Benchmark(stages.read_experiment(cfg), has_validation(cfg) or has_validation(cfg.base_stage))
        experiment = data.experiment
        base = data.read_base_set()
        shots = data.read_shots()
        protocol = record.describe_finetune_protocol(experiment, shots, data.has_published_shots)
        _log_shots(protocol)
        data.check_images(shots)
        data.check_images(data.read_test_set(experiment.classes))
        if experiment.bank and stages.has_amplification(cfg.model):
            list_directory_examples(Path(experiment.bank))
        write_boxes = partial(
            BoxFile.write_to_cache, root=data.root, cache_directory=get_cache_directory(cfg.cache_dir)
        )

        def plan_validation(training_set: BoxList) -> BoxFile:
            boxes = data.read_validation_set(training_set)
            data.check_images(boxes)
            protocol["val_set"] = record.get_validation_set_name(experiment)
            log.info("Validation set: %s (%d images)", protocol["val_set"], len(boxes.images))
            return write_boxes(boxes)

        plan = DetectionPlan(
            experiment,
            protocol,
            write_boxes(base),
            digest_files([data.root / image.path for image in base.images]),
            write_boxes(shots),
            base_validation=plan_validation(base) if has_validation(cfg.base_stage) else None,
            validation=plan_validation(shots) if has_validation(cfg) else None,
        )
        for note, count in data.sanitizer.notes.items():
            log.info("%d %s", count, note)
        if not cfg.load_from and not (_get_base_directory(cfg, plan) / FILE_NAME).is_file():
            # Fine-tuning takes its other weights from the base stage.
            base_cfg = stages.build_base_config(cfg, plan.base)
            components = base_cfg.model, base_cfg.custom_hooks, cfg.model.get("calibration"), cfg.custom_hooks
            fetch_component_weights(components, cfg.default_scope)
            data.check_images(base)
        return plan

    def read_base_model(self, cfg: Config, plan: DetectionPlan) -> StoredModel:
        experiment = plan.experiment
        path = checkpoints.fetch_weights_file(str(cfg.load_from), cfg)
        if checkpoints.is_mmdet_checkpoint(path):
            model = checkpoints.read_mmdet_checkpoint(path, cfg, experiment, experiment.base)
        else:
            model = checkpoints.read_detector(path)
        trained_classes = model.info["classes"]
        if fitted.is_fitted(model):
            trained_classes = [*trained_classes, *fitted.list_pretraining_classes()]
            model = fitted.convert_to_base_model(model, cfg)
        known_classes = experiment.base + experiment.novel
        leaked = [name for name in experiment.novel if name in respell_classes(trained_classes, known_classes)]
        if leaked:
            raise FsdetError(f"load_from names a model that was trained on the novel classes {format_list(leaked)}.")
        return replace(model, info=model.info | {"classes": respell_classes(model.info["classes"], known_classes)})

    def resolve_config(self, cfg: Config, plan: DetectionPlan, base_model: StoredModel | None) -> Config:
        return stages.build_inference_config(cfg, plan.shots.classes)

    def list_stages(self, cfg: Config, plan: DetectionPlan) -> Sequence[str]:
        return [_FINETUNE_STAGE] if cfg.load_from else [_BASE_STAGE, _FINETUNE_STAGE]

    def build_stage(self, name: str, cfg: Config, plan: DetectionPlan, previous: StoredModel | None) -> Stage:
        return _build_finetune_stage(cfg, plan, previous) if previous else _build_base_stage(cfg, plan)

    def finalize_model(self, cfg: Config, plan: DetectionPlan, model: StoredModel | None) -> StoredModel:
        """Write `shots.json`, and attach the shots as examples. Their images may have unlabeled objects."""
        assert model is not None
        run_on_rank_zero(partial(write_json, Path(cfg.work_dir, SHOTS_FILE), model.info["run"]["shots"]))
        if not dist.is_main_process():
            return model
        images = [
            replace(image, path=str(plan.shots.root / image.path)) for image in BoxList.read(plan.shots.path).images
        ]
        return samples.attach_examples(
            model, [replace(sample, partial=True) for sample in samples.select_examples(images)]
        )

    def read_test_model(self, cfg: Config, location: str) -> StoredModel:
        path = checkpoints.fetch_weights_file(location, cfg)
        if not checkpoints.is_mmdet_checkpoint(path):
            return checkpoints.read_detector(path)
        experiment = Benchmark(stages.read_experiment(cfg)).experiment
        return checkpoints.read_mmdet_checkpoint(path, cfg, experiment, experiment.classes)

    def adopt_protocol(self, cfg: Config, model: StoredModel, options: Mapping[str, object]) -> None:
        if fitted.is_fitted(model):
            fitted.reject_training_options(options)
        else:
            testing.adopt_protocol(cfg, model.info["run"]["protocol"], options)

    def evaluate(self, cfg: Config, model: StoredModel, show_dir: Path | None) -> Evaluation:
        if fitted.is_fitted(model):
            return fitted.evaluate_on_benchmark(cfg, model)
        return testing.evaluate_on_benchmark(cfg, model, show_dir)


def _log_shots(protocol: Mapping[str, Any]) -> None:
    shot = protocol["shot"]
    log.info("%d shots per class, support seed %d: %s", shot, protocol["support_seed"], protocol["shot_source"])
    incomplete = [f"{name} {count}" for name, count in protocol["shot_counts"].items() if count < shot]
    if incomplete:
        log.warning("Classes with fewer than %d boxes: %s", shot, ", ".join(incomplete))


def _get_base_directory(cfg: Config, plan: DetectionPlan) -> Path:
    stage = stages.build_base_config(cfg, plan.base, plan.base_validation)
    data_settings = describe_dataset(stage.train_dataloader)
    inputs = [plan.base.path.stem, plan.base_images_digest]
    if plan.base_validation:
        metrics = [{key: metric[key] for key in metric if key != "ann_file"} for metric in stage.val_evaluator]
        data_settings["validation"] = [describe_dataset(stage.val_dataloader), metrics, stage.default_hooks.checkpoint]
        inputs.append(plan.base_validation.path.stem)
    key = digest_stage(stage, cfg.base_stage.get("precision", cfg.precision), data_settings, inputs)
    return get_cache_directory(cfg.cache_dir) / "base" / key


def _build_base_stage(cfg: Config, plan: DetectionPlan) -> Stage:
    stage = stages.build_base_config(cfg, plan.base, plan.base_validation)
    directory = _get_base_directory(cfg, plan)
    run = RunRecord(
        protocol=record.describe_base_protocol(plan.experiment), training={"base": record.describe_stage(stage)}
    )
    return Stage(
        stage,
        stages.build_metadata(stage, plan.base.classes, directory.name, run),
        prepare=partial(weights.prepare_stage, stage=stage),
        initialize=weights.initialize_detector,
        shared_directory=directory,
    )


def _build_finetune_stage(cfg: Config, plan: DetectionPlan, base_model: StoredModel) -> Stage:
    base_classes = base_model.info["classes"]
    unseen_base_classes = [name for name in plan.experiment.base if name not in base_classes]
    stage = stages.build_finetune_config(cfg, plan.shots, plan.base, plan.validation, unseen_base_classes)
    bank = record.describe_bank(stage)
    if bank:
        log.info("Amplification bank: %s%s", bank, ", as no --bank was given" if bank == record.BASE_CROPS else "")
    shots = read_json(plan.shots.path)
    base_training = base_model.info["run"]["training"]
    training = {"base": base_training.get("base", base_training), "finetune": record.describe_stage(stage)}
    run = RunRecord(protocol=plan.protocol, training=training, shots=shots)
    start = digest_json([digest_tensors(base_model.state), shots])
    return Stage(
        stage,
        stages.build_metadata(stage, plan.shots.classes, start, run),
        prepare=partial(weights.prepare_stage, stage=stage),
        initialize=partial(
            weights.load_base_weights, state=base_model.state, old_classes=base_classes, new_classes=plan.shots.classes
        ),
    )
