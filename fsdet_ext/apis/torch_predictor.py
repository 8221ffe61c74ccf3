"""The base class of the models that run in PyTorch."""

import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from mmengine.config import Config, ConfigDict
from mmengine.dataset import Compose
from mmengine.registry import MODELS, DefaultScope

from fsdet_ext.apis.adding import add_data
from fsdet_ext.apis.loading import PathArgument
from fsdet_ext.apis.model_config import format_model_config, get_config_path
from fsdet_ext.apis.predictor import Predictor, validate_batch_size, validate_score_threshold
from fsdet_ext.apis.tasks import ScoreChanges
from fsdet_ext.datasets.media.intensity import IntensityMapping
from fsdet_ext.datasets.transforms.loading import replace_image_loader, restore_tuples
from fsdet_ext.engine.batching import get_default_batch_size
from fsdet_ext.engine.model_file import StoredModel, check_components, remove_examples, write_model_file
from fsdet_ext.engine.precision import choose_precision, get_default_device, parse_device
from fsdet_ext.engine.process_state import preserve_process_state
from fsdet_ext.engine.record import build_metrics
from fsdet_ext.engine.runner import load_state
from fsdet_ext.errors import FsdetError
from fsdet_ext.outputs.configs import write_generated_config

# A model file may build the components of these packages. Their constructors must not read or download anything.
COMPONENT_PACKAGES = ("fsdet_ext.models.", "fsdet_ext.datasets.transforms.")

_DISCARDED_PARAMETER_COUNT = 50_000_000  # such as a classifier that is built and then dropped
_TENSOR_COST = 10_000  # in parameters, so that very many tiny layers reach the limit too
_INVALID_SETTINGS_ERRORS = (
    ArithmeticError,
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)
# mmengine's default scope and torch's parameter hooks and generator are process-wide.
_BUILD_LOCK = threading.RLock()


class TorchPredictor[Result](Predictor[Result]):
    """A model that is built from the settings and weights in `stored`.

    Args:
        source: Identifies the model in error messages.
        cfg: The user's config, if the settings in `stored` come from it. They may then name any component.
    """

    scope: ClassVar[str]  # of mmengine's registries
    components: ClassVar[Collection[str]]  # the registered names that a model file may build

    def __init__(
        self,
        stored: StoredModel,
        source: Path,
        device: str | None = None,
        precision: str = "auto",
        batch_size: int | None = None,
        cfg: Config | None = None,
    ) -> None:
        validate_batch_size(batch_size)
        self.stored = stored
        self.source = source
        self.device = parse_device(device) if device else get_default_device()
        self.precision = choose_precision(precision, self.device)
        self.batch_size = batch_size or self._get_default_batch_size()
        self.config_text: str | None = None  # the config that `fit` ran
        self.score_changes: ScoreChanges = {}  # after `add`
        self.accelerate: bool = True if cfg is None else cfg.get("accelerate", True)
        is_trusted = cfg is not None
        metadata = stored.info
        try:
            self.classes = [str(name) for name in metadata["classes"]]
            self.score_threshold = float(metadata["score_threshold"])
            intensity = metadata.get("intensity")
            self.intensity = None if intensity is None else IntensityMapping.from_json(intensity)
            self.training_hashes = metadata.get("run", {}).get("sources", ())
            if not is_trusted:
                check_components([metadata["model"], metadata["pipeline"]], self.components, source)
            self._build_model(is_trusted)
        except torch.cuda.OutOfMemoryError:
            raise
        except _INVALID_SETTINGS_ERRORS as error:
            if is_trusted:
                raise FsdetError(f"The config does not describe the model in {source} ({error!r}).") from error
            raise FsdetError(f"{source} is corrupt: its settings do not describe a model ({error!r}).") from error

    def _build_model(self, is_trusted: bool) -> None:
        metadata = self.stored.info
        pipeline = replace_image_loader(metadata["pipeline"])
        parameter_limit = nullcontext() if is_trusted else _limit_parameter_count(self.stored)
        with _BUILD_LOCK, torch.random.fork_rng(devices=[]):
            with DefaultScope.overwrite_default_scope(self.scope), parameter_limit:
                self.model: Any = MODELS.build(ConfigDict(metadata["model"]))
                self.pipeline = Compose(pipeline if is_trusted else restore_tuples(pipeline))
            load_state(self.model, self.stored.state)
            self.model.requires_grad_(False).to(self.device).eval()
            with torch.no_grad():
                self._prepare_model()

    def _get_default_batch_size(self) -> int:
        return get_default_batch_size(self.device)

    def _prepare_model(self) -> None:
        """Prepare the loaded model for inference. Raise ValueError if it does not match `classes`."""
        raise NotImplementedError

    def build_metrics(self, scores: dict[str, Any]) -> dict[str, Any]:
        return build_metrics(scores, self.stored, self.precision)

    def add(
        self,
        data: PathArgument,
        images: PathArgument | None = None,
        negatives: PathArgument | None = None,
        partial_labels: bool = False,
        cfg_options: Sequence[str] = (),
    ) -> "TorchPredictor[Result]":
        """Return a new model that has also learned the classes or images in `data`, as `fsdet add` does.

        This model is unchanged. The new one's `score_changes` has the old classes' scores before and after.
        """
        return add_data(
            self.stored,
            self.source,
            data,
            images,
            negatives,
            partial_labels,
            cfg_options,
            str(self.device),
            self.batch_size,
        )

    def export(
        self,
        path: PathArgument,
        *,
        batch: bool = False,
        precision: str = "fp32",
        score_threshold: float | None = None,
        check_on: PathArgument | None = None,
        calibrate_on: PathArgument | None = None,
    ) -> Path:
        """Write the model, with its current `tile`, as ONNX, as `fsdet export` does. Return `path`."""
        validate_score_threshold(score_threshold)
        with preserve_process_state():
            from fsdet_ext.deploy.exporting import export_model

            export_model(
                replace(self.stored, info={**self.stored.info, "tile": getattr(self, "tile", 0)}),
                self.source,
                Path(path),
                batch=batch,
                precision=precision,
                score_threshold=None if score_threshold is None else float(score_threshold),
                check_on=None if check_on is None else Path(check_on),
                calibrate_on=None if calibrate_on is None else Path(calibrate_on),
            )
        return Path(path)

    def save(self, path: PathArgument, examples: bool = True, config: bool = False) -> None:
        """Write the model file, NAME.safetensors.

        Args:
            examples: Also write a detector's labeled images to NAME.examples.safetensors.
            config: Also write NAME.config.py, for mmdet's and mmpretrain's inference APIs.
        """
        path = Path(path)
        write_model_file(path, self.stored if examples else remove_examples(self.stored))
        if config:
            write_generated_config(get_config_path(path), self.config_text or format_model_config(self.stored.info))


@contextmanager
def _limit_parameter_count(stored: StoredModel) -> Iterator[None]:
    """Abort this thread's build of a model with far more parameters than its file, before they are initialized."""
    remaining_count = 2 * sum(tensor.numel() for tensor in stored.state.values()) + _DISCARDED_PARAMETER_COUNT
    building_thread = threading.get_ident()

    def count_parameter(module: object, name: str, parameter: torch.Tensor) -> None:
        nonlocal remaining_count
        if threading.get_ident() != building_thread:
            return
        remaining_count -= parameter.numel() + _TENSOR_COST
        if remaining_count < 0:
            raise ValueError("the settings describe more weights than the file holds")

    with torch.nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        yield
