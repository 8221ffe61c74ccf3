"""The small convolutional detector that `fsdet fit --preset realtime` distills. docs/realtime.md describes it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.models.pixel.layers import PIXEL_MEAN, PIXEL_STD, distort_colors
from fsdet_ext.models.task_modules.batched_inference import TiledDetector
from fsdet_ext.structures import grid

SIZE_DIVISOR = 32
FEATURE_STRIDE = 16  # of the map that imitates a teacher's features
_DISTORTION_STRENGTH = 0.5  # relative to the pixel branch's


@MODELS.register_module()
class RealtimeDetector(TiledDetector):
    """A single-stage detector. It distorts the colors of its training batches itself, on the device.

    Args:
        neck, bbox_head: Their `in_channels` are set from the preceding module, and the head's `num_classes` too.
        image_size: The square root of the area to which the test pipeline resizes an image, at its aspect ratio.
        train_cfg, test_cfg: The head's, and `train_cfg.feature_loss_weight` for `imitate_features`.
    """

    def __init__(
        self,
        backbone: Mapping[str, Any],
        neck: Mapping[str, Any],
        bbox_head: Mapping[str, Any],
        num_classes: int,
        image_size: int,
        train_cfg: Mapping[str, Any] | None = None,
        test_cfg: Mapping[str, Any] | None = None,
        data_preprocessor: Mapping[str, Any] | None = None,
        init_cfg: Mapping[str, Any] | None = None,
    ) -> None:
        default_preprocessor = dict(
            type="mmdet.DetDataPreprocessor",
            mean=[PIXEL_MEAN] * 3,
            std=[PIXEL_STD] * 3,
            bgr_to_rgb=True,
            pad_size_divisor=SIZE_DIVISOR,
        )
        super().__init__(data_preprocessor or default_preprocessor, init_cfg)
        self.num_classes = num_classes
        self.patches = grid.validate_patch_count(round((image_size / SIZE_DIVISOR) ** 2))
        self.image_size = image_size
        self.feature_loss_weight = (train_cfg or {}).get("feature_loss_weight", 0.0)
        self.feature_conv: nn.Module | None = None
        self.backbone = MODELS.build(backbone)
        self.neck = MODELS.build({**neck, "in_channels": self.backbone.channels})
        head_settings = dict(num_classes=num_classes, in_channels=neck["channels"])
        self.bbox_head = MODELS.build({**bbox_head, **head_settings, "train_cfg": train_cfg, "test_cfg": test_cfg})
        self.to(memory_format=torch.channels_last)

    def get_test_pipeline(self) -> list[dict[str, Any]]:
        return [
            dict(type="LoadImageFromFile"),
            dict(type="ResizeToPatchGrid", patches=self.patches, stride=SIZE_DIVISOR, cubic=False),
            dict(type="PackDetInputs", meta_keys=("img_id", "img_path", "ori_shape", "img_shape", "scale_factor")),
        ]

    def extract_feat(self, batch_inputs: Tensor) -> tuple[Tensor, ...]:
        return self.neck(self.backbone(batch_inputs))

    def _forward(self, batch_inputs: Tensor, batch_data_samples: object = None) -> tuple[Tensor, Tensor]:
        return self.bbox_head(self.extract_feat(batch_inputs))

    def loss(self, batch_inputs: Tensor, batch_data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        maps = self.extract_feat(batch_inputs.lerp(distort_colors(batch_inputs), _DISTORTION_STRENGTH))
        losses = self.bbox_head.loss(maps, batch_data_samples)
        if self.feature_conv is not None:
            targets = torch.stack([sample.teacher_features for sample in batch_data_samples])
            similarities = F.cosine_similarity(self.feature_conv(maps[1]), targets)
            losses["loss_feature"] = self.feature_loss_weight * (1 - similarities).mean()
        return losses

    @contextmanager
    def imitate_features(self, channel_count: int) -> Iterator[None]:
        """Within the context, a linear map of the neck's output also learns each data sample's `teacher_features`.

        They are (`channel_count`, rows, columns) at FEATURE_STRIDE. This is FitNets' hint loss (Romero et al., 2015),
        with a cosine distance. A `channel_count` of 0 turns it off.
        """
        if channel_count:
            conv = nn.Conv2d(self.bbox_head.conv_cls.in_channels, channel_count, 1)
            self.feature_conv = conv.to(self.data_preprocessor.device)
        try:
            yield
        finally:
            self.feature_conv = None

    def predict(
        self, batch_inputs: Tensor, batch_data_samples: list[DetDataSample], rescale: bool = True
    ) -> list[DetDataSample]:
        for sample, *outputs in zip(batch_data_samples, *self._forward(batch_inputs), strict=True):
            bboxes, scores, labels = self.bbox_head.decode(*outputs)
            shape = sample.ori_shape if rescale else sample.img_shape
            bboxes = grid.to_pixels(grid.clip_boxes(bboxes, sample.img_shape), sample.img_shape, shape)
            sample.pred_instances = InstanceData(bboxes=bboxes, scores=scores, labels=labels)
        return batch_data_samples
