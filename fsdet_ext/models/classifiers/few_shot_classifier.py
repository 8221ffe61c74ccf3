"""An mmpretrain classifier with any backbone and any few-shot head, which predicts from a stored support set."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
from mmpretrain.models import BaseClassifier
from mmpretrain.registry import MODELS
from mmpretrain.structures import DataSample
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.engine.precision import choose_precision
from fsdet_ext.errors import FsdetError, validate_choice
from fsdet_ext.models.acceleration import accelerate_modules
from fsdet_ext.models.backbones.normalization import resolve_normalization
from fsdet_ext.models.cls_heads.base import EpisodeBatch, FewShotHead
from fsdet_ext.models.layers.prototypes import ResizableBuffers

_MAX_FEATURE_MAP_SIZE = 5  # for a head that uses feature maps: a test holds every image's map in memory
_MAX_INPUT_SIZE = 1024  # bounds the memory that a model file can request
_MODEL_INDEX_ENTRY = SimpleNamespace(results=[SimpleNamespace(task="Image Classification")])


def compute_score_threshold(class_count: int) -> float:
    """Return half of the lowest possible top softmax probability, so that only out-of-distribution images fail it."""
    return 0.5 / max(1, class_count)


class SupportSet(ResizableBuffers):
    features: Tensor  # (supports, channels, ...), ordered by class
    labels: Tensor  # (supports,)

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("features", torch.zeros(0))
        self.register_buffer("labels", torch.zeros(0, dtype=torch.long))


@MODELS.register_module()
class FewShotClassifier(BaseClassifier):
    """The neck and the head receive the backbone's width as `channels`, so a new backbone needs no other change.

    Args:
        size: The input height and width. Inputs of another size are resized.
        num_classes: The number of training classes, which a run fills in. The support set defines the output classes.
    """

    def __init__(
        self,
        backbone: dict[str, Any],
        head: dict[str, Any],
        size: int,
        neck: dict[str, Any] | None = None,
        num_classes: int = 0,
        data_preprocessor: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(data_preprocessor=resolve_normalization(data_preprocessor, backbone))
        if not 0 < size <= _MAX_INPUT_SIZE:
            raise FsdetError(f"model.size must be from 1 to {_MAX_INPUT_SIZE}, not {size}.")
        self.size = size
        self.backbone = MODELS.build(backbone)
        self.neck = None
        channels = self._measure_channels()
        self.neck = MODELS.build({**neck, "channels": channels}) if neck else None
        self.head: FewShotHead[Any] = MODELS.build({**head, "channels": channels, "num_classes": num_classes})
        self.supports = SupportSet()
        self.precision: str | None = None
        self._adapted: Any = None  # the head's adaptation to `supports`; None if it is stale

    @torch.no_grad()
    def _measure_channels(self) -> int:
        self.backbone.eval()
        try:
            return self.extract_feature_maps(torch.zeros(1, 3, self.size, self.size)).shape[1]
        except (AssertionError, RuntimeError) as error:
            raise FsdetError(f"The backbone does not accept images of model.size={self.size}: {error}") from error
        finally:
            self.backbone.train()

    @property
    def device(self) -> torch.device:
        return self.supports.labels.device

    def set_precision(self, precision: str, accelerate: bool = True) -> None:
        """Run the backbone in "fp32", "bf16" or "fp16", or with "auto" in the device's default. The head uses fp32."""
        self.precision = choose_precision(precision, self.device)
        accelerate_modules([self.backbone], self.precision, accelerate)

    def freeze_unused_parameters(self) -> None:
        """Freeze backbone parameters that do not affect its output, whose gradients DDP would wait for."""
        parameters = [parameter for parameter in self.backbone.parameters() if parameter.requires_grad]
        if not parameters:
            return
        output = self.eval().extract_feature_maps(parameters[0].new_zeros(1, 3, self.size, self.size))
        gradients = torch.autograd.grad(output.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)
        self.train()

    def get_learned_weights(self) -> dict[str, float]:
        """Return the interpretable scalar weights by name, such as AFP's branch weights."""
        backbone_weights: dict[str, float] = getattr(self.backbone, "get_learned_weights", dict)()
        return backbone_weights | self.head.get_learned_weights()

    def extract_feature_maps(self, inputs: Tensor) -> Tensor:
        """Return (images, channels, height, width). A vector or a token sequence becomes a map of width 1."""
        if inputs.shape[2:] != (self.size, self.size):
            inputs = F.interpolate(inputs, (self.size, self.size), mode="bilinear", antialias=True)
        outputs = self.backbone(inputs)
        maps = outputs[-1] if isinstance(outputs, tuple | list) else outputs
        if maps.ndim < 4:
            maps = maps.reshape(maps.shape[0], -1, maps.shape[-1]).mT[..., None]
        return self.neck(maps) if self.neck else maps

    def pool_features(self, maps: Tensor) -> Tensor:
        if not self.head.uses_feature_maps:
            return maps.mean((2, 3))
        height, width = (min(size, _MAX_FEATURE_MAP_SIZE) for size in maps.shape[2:])
        return F.adaptive_avg_pool2d(maps, (height, width))

    def embed(self, inputs: Tensor) -> Tensor:
        """Map normalized images to the features that the head takes."""
        return self.pool_features(self.extract_feature_maps(inputs))

    def embed_batch(self, images: Tensor) -> Tensor:
        """`embed` for a pipeline's output: BGR from 0 to 255, on any device."""
        return self.embed(self.data_preprocessor({"inputs": images}, False)["inputs"])

    def extract_feat(self, inputs: Tensor) -> tuple[Tensor]:
        """`embed` in mmpretrain's convention: a tuple with one entry per output stage."""
        return (self.embed(inputs),)

    def set_supports(self, features: Tensor, class_sizes: Sequence[int]) -> None:
        """Replace the support set. `features` are ordered by class, with `class_sizes[label]` rows per class."""
        self.supports.features = features
        self.supports.labels = torch.repeat_interleave(torch.tensor(class_sizes)).to(features.device)
        self._adapted = None

    def adapt_to_supports(self) -> Any:
        """Return `head.adapt` of the support set. It is cached until the weights, the device or the mode change."""
        if self._adapted is None:
            if not len(self.supports.labels):
                raise FsdetError("The classifier has no support set. Load a model.safetensors, not a .pth checkpoint.")
            with torch.inference_mode(False), torch.no_grad():  # a head may adapt by gradient descent
                features = self.supports.features[None]
                adapted = self.head.adapt(features, F.one_hot(self.supports.labels).to(features))
                self.head.predict(adapted, features[:, :1])  # computes any lazy state outside of an ONNX trace
            self._adapted = adapted
        return self._adapted

    def score_features(self, features: Tensor) -> Tensor:
        """Return (images, classes) scores. A row sums to the probability that its image is of any known class."""
        return self.head.predict(self.adapt_to_supports(), features[None])[0]

    def forward(self, inputs: Tensor, data_samples: list[DataSample] | None = None, mode: str = "tensor") -> Any:
        """Return the logits ("tensor"), the result of `predict`, or the result of `loss`."""
        validate_choice("mode", mode, ("tensor", "predict", "loss"))
        if mode == "loss":
            return self.loss(inputs, data_samples or [])
        if mode == "predict":
            return self.predict(inputs, data_samples)
        return self.head.score(self.adapt_to_supports(), self.embed(inputs)[None])[0]

    def loss(self, inputs: Tensor, data_samples: Sequence[DataSample]) -> dict[str, Tensor]:
        """Return the losses of one `EpisodeDataset` item. Its labels are host integers, so nothing synchronizes."""
        class_indices = [sample.class_index for sample in data_samples]
        episode_classes, labels = np.unique(class_indices, return_inverse=True)
        indices = torch.from_numpy(np.stack([class_indices, labels])).to(inputs.device, torch.long, non_blocking=True)
        support_count = sum(sample.is_support for sample in data_samples)
        batch = EpisodeBatch(self.embed(inputs), indices[0], indices[1], len(episode_classes), support_count)
        return self.head.loss(batch)

    def predict(self, inputs: Tensor, data_samples: list[DataSample] | None = None) -> list[DataSample]:
        """Set `pred_score` (see `score_features`), `pred_label` (the top class) and `is_unknown` for each image."""
        if self.precision is None:
            self.set_precision("auto")  # as `fsdet predict` does
        scores = self.score_features(self.embed(inputs))
        top_scores, labels = scores.max(1, keepdim=True)
        is_unknown = top_scores < compute_score_threshold(scores.shape[1])
        data_samples = data_samples or [DataSample() for _ in range(len(inputs))]
        for index, sample in enumerate(data_samples):
            sample.set_pred_score(scores[index]).set_pred_label(labels[index])
            sample.is_unknown = is_unknown[index]
        return data_samples

    def train(self, mode: bool = True) -> Self:
        if mode:
            self._adapted = None
        super().train(mode)
        return self

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self._adapted = None
        super()._apply(function, recurse)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._adapted = None
        super()._load_from_state_dict(*args, **kwargs)

    def _dump_init_info(self) -> None:
        """Skipped: outside of a Runner, mmengine prints three lines per parameter."""

    @property
    def _metainfo(self) -> SimpleNamespace:
        """`mmpretrain.inference_model` reads the task from this model index entry."""
        return _MODEL_INDEX_ENTRY

    @_metainfo.setter
    def _metainfo(self, entry: object) -> None:
        """Ignored: `mmpretrain.get_model` assigns None to a model that it builds from a config."""
