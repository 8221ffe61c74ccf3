"""A detector whose classes are prototypes on a frozen encoder. docs/frozen.md describes its design and settings."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, starmap, zip_longest
from typing import Any

import numpy as np
import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.config import Config
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.datasets.transforms.patches import LUMINANCE_SAMPLES, ResizeToPatchGrid
from fsdet_ext.engine.components import iterate_blocks
from fsdet_ext.engine.feature_cache import FeatureCache
from fsdet_ext.engine.fingerprint import digest_functions
from fsdet_ext.errors import FsdetError
from fsdet_ext.models.detectors.class_group import ClassGroup, detect_with_groups
from fsdet_ext.models.pixel.branch import PixelBranch
from fsdet_ext.models.prototype import geometry
from fsdet_ext.models.prototype.batching import iterate_batches
from fsdet_ext.models.prototype.head import PrototypeHead
from fsdet_ext.models.task_modules.batched_inference import TiledDetector

_LUMINANCE_SCALE = 32  # gray levels per unit
_META_KEYS = "img_id", "img_path", "ori_shape", "img_shape", "scale_factor", "luminance"


@MODELS.register_module()
class FrozenDetector(TiledDetector):
    """Takes BGR images from `ResizeToPatchGrid`. In a run, `PrototypeHook` computes its prototypes.

    Args:
        channels, adapter, train_cfg, test_cfg: The arguments of each head.
        groups: The number of classes of each head; by default there is one head. `fsdet add` appends a head for new
            classes, which leaves the results of the others unchanged.
        bbox_head: The config of another head class, by default `PrototypeHead`.
        pixel_branch: The arguments of a `PixelBranch` per head, which `fsdet fit` trains, or None.
    """

    def __init__(
        self,
        backbone: Mapping[str, Any],
        num_classes: int,
        channels: int = 48,
        adapter: Mapping[str, Any] | None = None,
        groups: Sequence[int] | None = None,
        bbox_head: Mapping[str, Any] | None = None,
        train_cfg: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
        data_preprocessor: Mapping[str, Any] | None = None,
        init_cfg: Mapping[str, Any] | None = None,
        pixel_branch: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(data_preprocessor or dict(type="mmdet.DetDataPreprocessor", non_blocking=True), init_cfg)
        if groups and sum(groups) != num_classes:
            raise FsdetError(f"model.groups={list(groups)} must sum to model.num_classes={num_classes}.")
        self.backbone = MODELS.build(backbone)
        self.with_adapter = adapter is not None
        self.head_cfg = {
            "type": PrototypeHead,
            "in_channels": self.backbone.channels,
            "channels": channels,
            "adapter": adapter,
            "train_cfg": train_cfg,
            "test_cfg": test_cfg,
            **(bbox_head or {}),
        }
        self.heads: Any = nn.ModuleList(map(self.build_head, groups or [num_classes]))
        self.pixel_branch_cfg = pixel_branch
        self.pixel_branches: Any = nn.ModuleList(
            self.build_pixel_branch(count) for count in groups or [num_classes] if pixel_branch is not None
        )
        self.feature_cache: FeatureCache | None = None

    @classmethod
    def complete_config(cls, cfg: Config) -> None:
        """Make every `ResizeToPatchGrid` in `cfg` match `cfg.model.backbone`."""
        steps = [block for block in iterate_blocks(list(cfg.values())) if block["type"] == ResizeToPatchGrid.__name__]
        if steps and cfg.model.backbone.get("patches", True):  # `fit` chooses a patch count that is None
            with torch.device("meta"):
                backbone = MODELS.build(cfg.model.backbone)
            for step in steps:
                step.update(patches=backbone.patches, stride=backbone.stride)  # type: ignore[attr-defined]

    @property
    def num_classes(self) -> int:
        return sum(head.num_classes for head in self.heads)

    def build_head(self, num_classes: int) -> PrototypeHead:
        return MODELS.build({**self.head_cfg, "num_classes": num_classes})

    def build_pixel_branch(self, num_classes: int) -> PixelBranch:
        settings = {"type": PixelBranch, **(self.pixel_branch_cfg or {})}
        return MODELS.build({**settings, "in_channels": sum(self.backbone.channels), "num_classes": num_classes})

    @property
    def pixel_size(self) -> int:
        """The pixel branches' `image_size`, or 0 without them."""
        return self.pixel_branches[0].image_size if self.pixel_branches else 0

    def get_groups(self) -> list[ClassGroup]:
        return list(starmap(ClassGroup, zip_longest(self.heads, self.pixel_branches)))

    def set_group(self, index: int, group: ClassGroup) -> None:
        """Replace a group's modules, or append them if `index` is the number of groups."""
        for modules, module in zip((self.heads, self.pixel_branches), group, strict=True):
            if module is not None:
                modules.add_module(str(index), module)

    def split_classes(self, classes: Sequence[str]) -> list[list[str]]:
        """Return the class names of each head."""
        names = iter(classes)
        return [list(islice(names, head.num_classes)) for head in self.heads]

    def get_test_pipeline(self) -> list[dict[str, Any]]:
        resize = dict(patches=self.backbone.patches, stride=self.backbone.stride, luminance=self.with_adapter)
        meta_keys: tuple[str, ...] = _META_KEYS
        if self.pixel_size:
            resize["pixel_size"] = self.pixel_size
            meta_keys += ("pixels",)
        return [
            dict(type="LoadImageFromFile"),
            dict(type="ResizeToPatchGrid", **resize),
            dict(type="PackDetInputs", meta_keys=meta_keys),
        ]

    def resize_class_state(
        self, state: Mapping[str, Tensor], old_classes: Sequence[str], new_classes: Sequence[str]
    ) -> dict[str, Tensor]:
        """Reorder the prototypes by class name. Those of classes that `new_classes` lacks stay as negative classes."""
        resized = dict(state)
        for key in ("heads.0.prototypes.means", "heads.0.prototypes.shots"):
            rows = dict(zip(old_classes, state[key], strict=False))
            class_rows = [rows.pop(name, torch.zeros_like(state[key][0])) for name in new_classes]
            resized[key] = torch.stack([*class_rows, *rows.values(), *state[key][len(old_classes) :]])
        return resized

    def combine_maps(self, maps: Sequence[Tensor], luminance: Tensor | None) -> Tensor:
        """Return the heads' input (images, rows, columns, channels): the last two maps, and last the geometry.

        For an adapter, the first map and the `luminance` (images, height, width) come between them.
        """
        self_similarity = geometry.compute_geometry(maps, self.backbone.dtype)
        if luminance is None:
            return torch.cat([*maps[1:], self_similarity], 3).half()  # as cached, so that a cache changes no result
        centered = (luminance - luminance.mean((1, 2), keepdim=True)) / _LUMINANCE_SCALE
        pixels = F.pixel_unshuffle(centered[:, None], LUMINANCE_SAMPLES).permute(0, 2, 3, 1)
        return torch.cat([*maps[1:], maps[0], pixels, self_similarity], 3)

    def extract_feat(
        self, batch_inputs: Tensor, batch_data_samples: Sequence[DetDataSample] | None = None
    ) -> list[Tensor]:
        """Return each image's features (rows, columns, channels). The batch's padding never reaches the encoder."""
        features = dict(self._encode_batches(batch_inputs, batch_data_samples))
        return [features[index] for index in range(len(batch_inputs))]

    def _forward(self, batch_inputs: Tensor, batch_data_samples: Sequence[DetDataSample] | None = None) -> list[Tensor]:
        return self.extract_feat(batch_inputs, batch_data_samples)

    def loss(self, batch_inputs: Tensor, batch_data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        if len(self.heads) > 1:
            raise FsdetError("A FrozenDetector with several model.groups is trained by `fsdet add` or `fsdet stream`.")
        return self.heads[0].loss(self.extract_feat(batch_inputs, batch_data_samples), batch_data_samples)

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        features = self.extract_feat(batch_inputs, batch_data_samples)
        shapes = [sample.ori_shape if rescale else sample.img_shape for sample in batch_data_samples]
        images = [_get_pixels(sample, batch_inputs.device) for sample in batch_data_samples if self.pixel_size]
        results = detect_with_groups(self.get_groups(), features, images, shapes)
        for sample, detections in zip(batch_data_samples, results, strict=True):
            sample.pred_instances = detections
        return batch_data_samples

    def _encode_batches(self, inputs: Tensor, samples: Sequence[DetDataSample] | None) -> Iterator[tuple[int, Tensor]]:
        stride = self.backbone.stride
        image_shapes = [sample.img_shape[:2] for sample in samples] if samples else [inputs.shape[2:]] * len(inputs)
        for height, width in image_shapes:
            if height % stride or width % stride:
                raise FsdetError(
                    f"FrozenDetector got an image of {width}x{height} pixels. Resize it last with "
                    f"dict(type='ResizeToPatchGrid', patches={self.backbone.patches}, stride={stride})."
                )
        grid_shapes = [(height // stride, width // stride) for height, width in image_shapes]
        for indices in iterate_batches(grid_shapes, inputs.device):
            height, width = image_shapes[indices[0]]
            bgr = torch.stack([inputs[index, :, :height, :width] for index in indices])
            luminance = (
                _stack_luminance(samples or (), indices).to(bgr, non_blocking=True) if self.with_adapter else None
            )
            yield from zip(indices, self._encode(bgr, luminance).to(self.backbone.dtype), strict=True)

    def _encode(self, bgr: Tensor, luminance: Tensor | None) -> Tensor:
        def compute_maps(images: Tensor) -> list[Tensor]:
            return self.backbone(self.backbone.normalize(images.flip(1)))

        if self.feature_cache is None:
            return self.combine_maps(compute_maps(bgr), luminance)
        settings = [self.backbone.name, self.backbone.levels]
        if self.with_adapter or getattr(self.combine_maps, "__func__", None) is not _BUILT_IN_COMBINE_MAPS:
            return self.combine_maps(
                self.feature_cache.fetch_batch(self.backbone, settings, bgr, compute_maps), luminance
            )
        # The built-in combination depends on the maps alone, has a third of their size, and costs as much as a step.
        settings.append(digest_functions(_BUILT_IN_COMBINE_MAPS, geometry.compute_geometry))
        (features,) = self.feature_cache.fetch_batch(
            self.backbone, settings, bgr, lambda images: [self.combine_maps(compute_maps(images), None)]
        )
        return features


_BUILT_IN_COMBINE_MAPS = FrozenDetector.combine_maps


def _get_pixels(sample: DetDataSample, device: torch.device) -> Tensor:
    if "pixels" not in sample:
        raise FsdetError(
            "A FrozenDetector with a pixel branch needs ResizeToPatchGrid(pixel_size=...) in its pipeline, and "
            "'pixels' among the meta_keys of PackDetInputs."
        )
    return torch.from_numpy(sample.pixels).to(device, non_blocking=True)


def _stack_luminance(samples: Sequence[DetDataSample], indices: Sequence[int]) -> Tensor:
    if not samples or any("luminance" not in samples[index] for index in indices):
        raise FsdetError(
            "A FrozenDetector with an adapter needs ResizeToPatchGrid(luminance=True) in its pipeline, and "
            "'luminance' among the meta_keys of PackDetInputs."
        )
    return torch.from_numpy(np.stack([samples[index].luminance for index in indices]))
