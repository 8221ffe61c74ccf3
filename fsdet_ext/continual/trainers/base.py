"""The trainer interface."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from mmengine.config import Config
from mmengine.structures import InstanceData
from torch import Tensor

from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.apis.detection.predictor import Detector
from fsdet_ext.engine.config import copy_config
from fsdet_ext.structures.annotations import ImageRecord

Weights = dict[str, Tensor]
StepCallback = Callable[[], None]  # called between steps; it may raise to cancel the update
DetectFunction = Callable[[Sequence[Sample]], list[InstanceData]]  # without the score thresholds


class Trainer:
    """`first_weights` are the trainable weights of the stream's first model. `model` is never changed."""

    config_key: ClassVar[str]  # the block of the stream's config that is merged into `cfg`

    def __init__(self, model: Detector, examples: Sequence[Sample], cfg: Config) -> None:
        self.model = model
        self.examples = examples
        self.cfg = copy_config(cfg)
        self.cfg.merge_from_dict(self.cfg.pop(self.config_key).to_dict())
        self.cfg.precision = model.precision
        self.first_weights = self.select_weights(model.stored.state)

    def select_weights(self, state: Weights) -> Weights:
        return {name: tensor.to(self.model.device) for name, tensor in state.items() if self.is_trainable(name)}

    def is_trainable(self, name: str) -> bool:
        raise NotImplementedError

    def get_start(self, current: Weights) -> Weights:
        """Return the weights from which an update starts, given those in use."""
        return current

    def train(
        self, start: Weights, new: Sequence[ImageRecord], old: Sequence[ImageRecord], step_callback: StepCallback
    ) -> Weights:
        """Train on the examples and on the `new` and `old` frames, which may show unlabeled objects.

        Uses `cfg.randomness.seed` and `cfg.work_dir`.
        """
        raise NotImplementedError

    def build_detector(self, weights: Weights) -> DetectFunction:
        """Return a function for batches of up to `model.batch_size`. It is valid until the next call of any method."""
        raise NotImplementedError
