"""The interface between the stage driver and a task: detection, classification or continual detection."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from mmengine.config import Config

from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.protocols import AnyExperiment
from fsdet_ext.structures.metadata import ModelMetadata, TaskName


@dataclass(frozen=True)
class Stage:
    """One training run of mmengine's Runner.

    Attributes:
        cfg: A plain mmengine config.
        metadata: What the stage's checkpoints and model file record.
        prepare: Freezes and accelerates the newly built model.
        initialize: Sets the model's initial weights. A resumed stage skips it.
        shared_directory: Where runs share the result, under a hash of all that it depends on. None trains the stage
            in the work directory.
    """

    cfg: Config
    metadata: ModelMetadata
    prepare: Callable[[Any], None]
    initialize: Callable[[Any], None]
    shared_directory: Path | None = None


@dataclass(frozen=True)
class Evaluation:
    """The scores and the protocol for `metrics.json`, and the precision in which they were computed."""

    content: dict[str, Any]
    precision: str


class BenchmarkTask[Plan](Protocol):
    """What `train`, `test` and `sweep` need from a task. A `Plan` holds a run's checked data, and must be picklable.

    Every rank calls each method, unless its docstring says otherwise.
    """

    name: TaskName
    description: str  # for messages: "a detector"

    def normalize_config(self, cfg: Config) -> None:
        """Move what stock blocks say about the data into `cfg.few_shot`, and reject blocks that do not apply."""

    def read_experiment(self, cfg: Config) -> AnyExperiment:
        """Return the validated `few_shot` block, without reading any data."""

    def check_data(self, cfg: Config) -> None:
        """Raise FsdetError if the training data is missing."""

    def plan_training(self, cfg: Config) -> Plan:
        """Read, sample and check the data before the first iteration. Rank zero only."""

    def read_base_model(self, cfg: Config, plan: Plan) -> StoredModel:
        """Return the model that `cfg.load_from` names. Raise FsdetError if it was trained on a novel class."""

    def resolve_config(self, cfg: Config, plan: Plan, base_model: StoredModel | None) -> Config:
        """Return a copy of `cfg` from which the framework's inference APIs can build the final model."""

    def list_stages(self, cfg: Config, plan: Plan) -> Sequence[str]:
        """Return the names of the stages to train, in order."""

    def build_stage(self, name: str, cfg: Config, plan: Plan, previous: StoredModel | None) -> Stage:
        """Return the stage `name`. `previous` is the result of the stage before it, or else the base model."""

    def finalize_model(self, cfg: Config, plan: Plan, model: StoredModel | None) -> StoredModel:
        """Return the model to save, given the last stage's result. Only rank zero's return value is used."""

    def read_test_model(self, cfg: Config, location: str) -> StoredModel:
        """Read the model file or checkpoint that `test` was given, by path or by URL."""

    def adopt_protocol(self, cfg: Config, model: StoredModel, options: Mapping[str, object]) -> None:
        """Set `cfg.few_shot` to the experiment that `model` was trained for. `options` are the user's overrides."""

    def evaluate(self, cfg: Config, model: StoredModel, show_dir: Path | None) -> Evaluation:
        """Score `model` on the test set, and save visualizations in `show_dir`."""
