"""The operations of each task. Imports are inside the methods, so that only the task in use loads its libraries."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING, Any, Protocol

from fsdet_ext.compat.slow_imports import pause_garbage_collection
from fsdet_ext.errors import FsdetError

if TYPE_CHECKING:
    from mmengine.config import Config

    from fsdet_ext.apis.classification.predictor import Classifier
    from fsdet_ext.apis.detection.predictor import Detector
    from fsdet_ext.apis.torch_predictor import TorchPredictor
    from fsdet_ext.datasets.user_data import UserData
    from fsdet_ext.deploy.onnx_export import Exporter
    from fsdet_ext.engine.model_file import StoredModel
    from fsdet_ext.structures.metadata import ModelMetadata, TaskName

# Per old class: its score before and after `add`, and the method of measurement.
type ScoreChanges = Mapping[str, tuple[float | None, float | None, str]]


class Task[Model: TorchPredictor[Any]](Protocol):
    registration_module: str
    fit_config_name: str  # in configs/fit
    metric_name: str  # of ScoreChanges

    def get_predictor_class(self) -> type[Model]: ...

    def fit(self, cfg: Config, data: UserData) -> StoredModel:
        """Fit a model, and fill in the settings that `cfg` leaves to the data."""

    def add(self, model: Model, data: UserData, cfg: Config) -> tuple[StoredModel, ScoreChanges]: ...

    def get_exporter(self) -> Exporter[Model]: ...

    def build_config(self, metadata: ModelMetadata) -> dict[str, Any]:
        """Return the config settings with which mmdet's or mmpretrain's inference APIs run the model."""

    def apply_config(self, metadata: ModelMetadata, cfg: Config) -> ModelMetadata:
        """Return `metadata` with the model and the test pipeline of `cfg`."""


class _DetectionTask:
    registration_module = "fsdet_ext.det"
    fit_config_name = "detector.py"
    metric_name = "AP50"

    def get_predictor_class(self) -> type[Detector]:
        from fsdet_ext.apis.detection.predictor import Detector

        return Detector

    def fit(self, cfg: Config, data: UserData) -> StoredModel:
        from fsdet_ext.apis.detection.fit import fitting
        from fsdet_ext.apis.detection.realtime import distillation

        stored = distillation.fit(cfg, data) if "student" in cfg else fitting.fit(cfg, data)
        settings = self.build_config(stored.info)
        cfg.test_dataloader = settings["test_dataloader"]
        cfg.visualizer = settings["visualizer"]
        return stored

    def add(self, model: Detector, data: UserData, cfg: Config) -> tuple[StoredModel, ScoreChanges]:
        from fsdet_ext.apis.detection.fit.adding import add
        from fsdet_ext.apis.detection.realtime.adding import add as add_to_student

        return add_to_student(model, data, cfg) if "student" in cfg else add(model, data, cfg)

    def get_exporter(self) -> Exporter[Detector]:
        from fsdet_ext.deploy import detector

        return detector

    def build_config(self, metadata: ModelMetadata) -> dict[str, Any]:
        from fsdet_ext.apis.detection.model_config import build_config

        return build_config(metadata)

    def apply_config(self, metadata: ModelMetadata, cfg: Config) -> ModelMetadata:
        from fsdet_ext.apis.detection.model_config import apply_config

        return apply_config(metadata, cfg)


class _ClassificationTask:
    registration_module = "fsdet_ext.cls"
    fit_config_name = "classifier.py"
    metric_name = "accuracy"

    def get_predictor_class(self) -> type[Classifier]:
        from fsdet_ext.apis.classification.predictor import Classifier

        return Classifier

    def fit(self, cfg: Config, data: UserData) -> StoredModel:
        from fsdet_ext.apis.classification.fit import fit

        return fit(cfg, data)

    def add(self, model: Classifier, data: UserData, cfg: Config) -> tuple[StoredModel, ScoreChanges]:
        from fsdet_ext.apis.classification.fit import add

        return add(model, data, cfg)

    def get_exporter(self) -> Exporter[Classifier]:
        from fsdet_ext.deploy import classifier

        return classifier

    def build_config(self, metadata: ModelMetadata) -> dict[str, Any]:
        from fsdet_ext.datasets.transforms.loading import restore_tuples

        return {
            "custom_imports": {"imports": [self.registration_module]},
            "default_scope": "mmpretrain",
            "model": metadata["model"],
            "test_dataloader": {"dataset": {"pipeline": restore_tuples(metadata["pipeline"])}},
        }

    def apply_config(self, metadata: ModelMetadata, cfg: Config) -> ModelMetadata:
        settings = cfg.to_dict()
        return {**metadata, "model": settings["model"], "pipeline": settings["test_dataloader"]["dataset"]["pipeline"]}


_TASKS: dict[str, Task[Any]] = {"detection": _DetectionTask(), "classification": _ClassificationTask()}


def get_task(name: str) -> Task[Any]:
    """Return the task, with its components registered."""
    if name not in _TASKS:
        raise FsdetError(f"The model's task, {name!r}, is unknown to this release. Upgrade fsdet-ext.")
    task = _TASKS[name]
    with pause_garbage_collection():
        import_module(task.registration_module)
    return task


def get_config_task_name(cfg: Config) -> TaskName:
    return "classification" if cfg.get("default_scope") == "mmpretrain" else "detection"
