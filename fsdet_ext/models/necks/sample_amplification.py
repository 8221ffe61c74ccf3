"""The sample amplification block of Huang, Dou and Xiao (2024), section 2.4, equations 6 to 10.

For an image's feature f, the `top_d` most similar prototypes u_i of a bank give p = sum(w_i u_i). A new sample is drawn
uniformly between f and p, and keeps the image's labels.

Departures: the similarity uses the spatial mean of f. New samples are not stored: a feature map is replaced with the
probability that a draw from the enlarged training set would be a new sample.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from mmdet.registry import MODELS
from mmengine.logging import MMLogger
from mmengine.model import BaseModule
from torch import Tensor, nn

from fsdet_ext.errors import FsdetError, validate_choice
from fsdet_ext.models.layers.prototypes import DISTANCES, Prototypes

DRAWS = ("element", "channel", "sample")


@MODELS.register_module()
class SampleAmplificationNeck(BaseModule):
    """Amplifies the backbone's feature maps in training, once `SampleAmplificationHook` has set a bank.

    Args:
        num_samples: New samples per class.
        top_d: The number of bank classes that p averages.
        top_share: The maximum of `top_d` as a fraction of the bank's classes. The default suits 300 of 1,000.
        distance: "cosine", "euclidean" or "covariance".
        draw: Draw one uniform number per "element", "channel" or "sample".
        keep_detail: Move the map's mean towards p, and keep each position's offset from the mean. If False, every
            position moves towards p, which halves the map's contrast on average, in training only.
        neck: The detector's neck, such as an FPN, which runs afterwards. Its weights keep their names.

    Attributes:
        valid_ratios: Per image of the current batch, the fractions of the height and width that are not padding.
            The hook sets them. If empty, the maps are taken to have no padding.
    """

    def __init__(
        self,
        num_samples: int = 50,
        top_d: int = 300,
        top_share: float = 0.3,
        distance: str = "cosine",
        draw: str = "channel",
        keep_detail: bool = True,
        neck: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if num_samples < 0 or top_d < 1 or not 0 < top_share <= 1:
            raise FsdetError(
                "SampleAmplificationNeck needs num_samples >= 0, top_d >= 1 and 0 < top_share <= 1, "
                f"not {num_samples}, {top_d} and {top_share}."
            )
        self.num_samples = num_samples
        self.top_d = top_d
        self.max_bank_fraction = top_share
        self.distance = validate_choice("distance", distance, DISTANCES)
        self.draw = validate_choice("draw", draw, DRAWS)
        self.keep_detail = keep_detail
        self.neck = MODELS.build(neck) if neck else None
        self.bank: Sequence[Prototypes] = ()  # one per feature map; not in the state dict
        self.probability = 0.0
        self.valid_ratios: Sequence[tuple[float, float]] = ()
        self._has_warned = False
        self._register_state_dict_hook(_remove_inner_prefix)

    def set_bank(self, bank: Sequence[Prototypes], shots: float) -> None:
        """Start amplifying a training set of `shots` real examples per class."""
        self.bank = tuple(bank)
        self.probability = self.num_samples / (self.num_samples + shots) if self.num_samples else 0.0

    def clear_bank(self) -> None:
        self.bank = ()

    def count_neighbors(self, bank_class_count: int) -> int:
        return min(self.top_d, math.ceil(round(self.max_bank_fraction * bank_class_count, 6)))

    def forward(self, feature_maps: Sequence[Tensor]) -> Sequence[Tensor]:
        if self.training and self.bank:
            is_replaced = torch.rand(len(feature_maps[0]), 1, 1, 1, device=feature_maps[0].device) < self.probability
            feature_maps = tuple(
                self._amplify_map(f, prototypes, is_replaced)
                for f, prototypes in zip(feature_maps, self.bank, strict=True)
            )
        elif self.training and not self._has_warned:
            self._has_warned = True
            MMLogger.get_current_instance().warning("No SampleAmplificationHook has set a bank: nothing is amplified.")
        self.valid_ratios = ()
        return self.neck(feature_maps) if self.neck else feature_maps

    def compute_corrected_prototype(self, pooled: Tensor, prototypes: Prototypes) -> Tensor:
        """Return p (equations 6 to 8) for `pooled` features. Both are (images, channels)."""
        similarity = prototypes.compute_similarity(pooled, self.distance)
        weights, neighbors = similarity.topk(self.count_neighbors(len(prototypes.means)))  # (images, d)
        weights = weights.clamp(min=1e-12)
        return torch.einsum("nd,ndc->nc", weights / weights.sum(1, keepdim=True), prototypes.means[neighbors])

    def _amplify_map(self, f: Tensor, prototypes: Prototypes, is_replaced: Tensor) -> Tensor:
        pooled = self._pool_map(f.detach().float())
        with torch.autocast(f.device.type, enabled=False):  # cosines tie in bf16, and the clamp underflows in fp16
            p = self.compute_corrected_prototype(pooled, prototypes)[:, :, None, None].to(f.dtype)
        start = pooled[:, :, None, None].to(f.dtype) if self.keep_detail else f
        shape = {"element": f.shape, "channel": p.shape, "sample": is_replaced.shape}[self.draw]
        return f + torch.rand(shape, device=f.device, dtype=f.dtype) * is_replaced * (p - start)  # equation 9

    def _pool_map(self, f: Tensor) -> Tensor:
        """Return each image's mean feature without its padding, which depends on the other images of the batch."""
        if not self.valid_ratios:
            return f.mean((2, 3))
        means = []
        for image_map, ratios in zip(f, self.valid_ratios, strict=True):
            rows, columns = (math.ceil(round(r * length, 6)) for r, length in zip(ratios, f.shape[2:], strict=True))
            means.append(image_map[:, :rows, :columns].mean((1, 2)))
        return torch.stack(means)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        for key in [key for key in state_dict if key.startswith(prefix) and self.neck]:
            state_dict[f"{prefix}neck.{key.removeprefix(prefix)}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


def _remove_inner_prefix(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    """Save `neck.neck.*` as `neck.*`, so that amplified and stock detectors load each other's checkpoints."""
    for key in [key for key in state if key.startswith(f"{prefix}neck.")]:
        state[prefix + key.removeprefix(f"{prefix}neck.")] = state.pop(key)
