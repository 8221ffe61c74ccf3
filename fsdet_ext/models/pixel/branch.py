"""The pixel branch of one group of classes. docs/fit.md describes its design."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from mmdet.models.losses import DistributionFocalLoss
from mmdet.registry import MODELS
from mmdet.structures import DetDataSample
from mmengine.model import BaseModel
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import box_iou

from fsdet_ext.models.pixel import crops, fusion
from fsdet_ext.models.pixel.fusion import Candidates
from fsdet_ext.models.pixel.layers import PIXEL_MEAN, PIXEL_STD, distort_colors
from fsdet_ext.models.pixel.network import CROP_SIZE, MAP_SIZE, CropHead, CropPredictions, PixelEncoder
from fsdet_ext.models.pixel.sampling import sample_boxes
from fsdet_ext.models.prototype.projections import Projection, compute_half_whitening
from fsdet_ext.structures import grid

_CROPS_PER_IMAGE = 8
_SCORE_IOU_RANGE = 0.3, 0.9  # the IoUs with the ground truth whose target scores are 0 and 1
_MIN_REGRESSION_IOU = 0.4
_MIN_CLASSIFICATION_IOU = 0.5
_UNLABELED_OBJECT_IOU = 0.3  # with partial labels, a proposal that overlaps no box this much may be an object
_EDGE_LOSS_WEIGHT = 5.0
_DISTRIBUTION_LOSS_WEIGHT = 0.5
_CLASS_LOSS_WEIGHT = 0.5
# The standard deviations of the noise on a box's log size in training: on both axes, and on each.
_SCALE_NOISE = 0.25
_ASPECT_NOISE = 0.1


@MODELS.register_module()
class PixelBranch(BaseModel):
    """Crops each box from the image and from the encoder's features, and predicts its classes and its edges.

    Boxes are fractions of the image's size, and an image is uint8 RGB (height, width, 3) at any resolution.

    Args:
        in_channels: The number of leading feature channels that are the encoder's maps.
        image_size: The square root of the area to which the detector's pipeline reduces a larger image.
        backbone: A timm architecture, whose stages up to stride 8 stay frozen.
        channels: The width of the trained layers.
        feature_channels: The number of principal axes on which the features are projected.

    Attributes:
        fusion_weights: This branch's weight in a box and in a score, from 0 to 1.
        test_signs: The signs of the second pass's crops: -1 for an axis on which every class can be flipped.
        mean_log_size: That of the training boxes, relative to the square root of their image's area.
    """

    fusion_weights: Tensor
    test_signs: Tensor
    mean_log_size: Tensor

    def __init__(
        self,
        in_channels: int,
        num_classes: int,
        image_size: int = 512,
        backbone: str = "mobilenetv4_conv_small",
        channels: int = 48,
        feature_channels: int = 192,
    ) -> None:
        super().__init__()
        self.num_classes = num_classes
        self.image_size = image_size
        self.encoder = PixelEncoder(backbone)
        self.projection = Projection(in_channels, feature_channels)
        self.head = CropHead(self.encoder.out_channels, self.projection.out_channels, channels, num_classes)
        self.loss_distribution = DistributionFocalLoss(reduction="none")
        self.register_buffer("fusion_weights", torch.zeros(2))
        self.register_buffer("test_signs", torch.ones(2))
        self.register_buffer("mean_log_size", torch.zeros(()))
        self.to(memory_format=torch.channels_last)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.encoder.eval()
        return self

    def fit_projection(self, patches: Tensor) -> None:
        """Fit the feature projection on a sample of `patches`: their principal axes, half whitened."""
        patches = patches[:, : len(self.projection.origin)]
        self.projection.set_basis(*compute_half_whitening(patches, self.projection.out_channels, ridge=1e-3))

    def project_features(self, features: Tensor) -> Tensor:
        """Return (channels, rows, columns) for the detector's `features` (rows, columns, channels)."""
        centered = features[..., : len(self.projection.origin)].float() - self.projection.origin
        return (centered @ self.projection.axes).permute(2, 0, 1).contiguous()

    def forward(self, inputs: Any, data_samples: Sequence[DetDataSample] = (), mode: str = "loss") -> Any:
        return self.loss(inputs, data_samples)

    def predict(self, image: Tensor, features: Tensor, bboxes: Tensor) -> Candidates:
        """Refine `bboxes` twice, the second time on flipped crops. Return the mean of both, and the second's scores."""
        pixels = normalize_image(image)
        projected = self.project_features(features)
        refined = [crops.clip_boxes(bboxes)]
        for signs in (torch.ones_like(self.test_signs), self.test_signs):
            predictions = self._run_network(*self._crop_inputs(pixels, projected, refined[-1], signs))
            refined.append(crops.decode_edges(self.head.compute_edges(predictions.edge_logits), refined[-1], signs))
        return Candidates((refined[1] + refined[2]) / 2, predictions.class_logits.sigmoid())

    def predict_candidates(
        self, image: Tensor, features: Tensor, bboxes: Tensor, scores: Tensor, labels: Tensor
    ) -> tuple[Candidates, Candidates]:
        """Return the distinct boxes among the prototype head's detections, as that head and this branch see them."""
        torch._check(scores.shape[0] < 1 << 24)
        candidates = fusion.select_candidates(*fusion.pad_detections(bboxes, scores, labels), self.num_classes)
        torch._check(candidates.bboxes.shape[0] > (1 if torch.compiler.is_compiling() else 0))  # rules out a branch
        torch._check(candidates.bboxes.shape[0] < 1 << 16)  # in ONNX, a multiple of an unbounded count overflows
        return candidates, self.predict(image, features, candidates.bboxes)

    def refine_detections(
        self, image: Tensor, features: Tensor, bboxes: Tensor, scores: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        candidates = self.predict_candidates(image, features, bboxes, scores, labels)
        return fusion.fuse_candidates(*candidates, *self.fusion_weights.unbind())

    def loss(self, inputs: Mapping[str, Sequence[Tensor]], data_samples: Sequence[DetDataSample]) -> dict[str, Tensor]:
        """Return the losses on a few crops of each of `inputs["image"]` and its projected `inputs["features"]`.

        A data sample has `gt_instances` (`bboxes`, sampling `weights`, and `labels` that are negative for other
        objects), the prototype head's `proposals`, `is_flippable` per axis, and `is_partial`.
        """
        per_image = map(self._sample_crops, inputs["image"], inputs["features"], data_samples)
        pixels, features, log_sizes, class_ious, edges = map(torch.cat, zip(*per_image, strict=True))
        log_sizes = log_sizes + _SCALE_NOISE * torch.randn_like(log_sizes[:, :1])
        log_sizes = log_sizes + _ASPECT_NOISE * torch.randn_like(log_sizes)
        class_logits, edge_logits = self._run_network(distort_colors(pixels), features, log_sizes)

        min_iou, max_iou = _SCORE_IOU_RANGE
        target_scores = ((class_ious - min_iou) / (max_iou - min_iou)).clamp(0, 1)
        ious, labels = class_ious.max(1)
        is_positive = ious > _MIN_REGRESSION_IOU
        weights = is_positive / is_positive.sum().clamp(min=1)
        centers = self.head.bin_centers
        bins = ((edges - centers[0]) / (centers[1] - centers[0])).clamp(0, len(centers) - 1.001)
        distribution_losses = self.loss_distribution(edge_logits.flatten(0, 1), bins.flatten()).view(-1, 4)
        edge_errors = (self.head.compute_edges(edge_logits) - edges).abs()
        class_losses = F.cross_entropy(class_logits, labels, reduction="none") * (ious > _MIN_CLASSIFICATION_IOU)
        return {
            "loss_score": F.binary_cross_entropy_with_logits(class_logits, target_scores) * self.num_classes,
            "loss_class": _CLASS_LOSS_WEIGHT * class_losses @ weights,
            "loss_distribution": _DISTRIBUTION_LOSS_WEIGHT * distribution_losses.mean(1) @ weights,
            "loss_edges": _EDGE_LOSS_WEIGHT * edge_errors.mean(1) @ weights,
        }

    def _sample_crops(self, image: Tensor, features: Tensor, data_sample: DetDataSample) -> tuple[Tensor, ...]:
        """Return the network's three inputs, each crop's best IoU per class, and its target edges."""
        gt_instances = data_sample.gt_instances.cpu()
        proposals = data_sample.proposals.cpu()
        gt_bboxes = torch.cat([gt_instances.bboxes, torch.zeros(1, 4)])  # an empty image needs one to reduce over
        gt_labels = F.pad(gt_instances.labels, (0, 1), value=-1)
        if data_sample.is_partial:
            proposals = proposals[box_iou(proposals.bboxes, gt_bboxes).amax(1) > _UNLABELED_OBJECT_IOU]
        typical_size = self.mean_log_size.exp().cpu() / _get_relative_extent(image.shape[:2], gt_bboxes)
        bboxes = sample_boxes(gt_instances, proposals, typical_size, _CROPS_PER_IMAGE)
        is_flipped = torch.tensor(data_sample.is_flippable) & (torch.rand(len(bboxes), 2) < 0.5)
        signs = 1 - 2 * is_flipped.float()

        ious = box_iou(bboxes, gt_bboxes) * (gt_labels >= 0)
        class_ious = (ious[..., None] * (gt_labels[:, None] == torch.arange(self.num_classes))).amax(1)
        edges = crops.encode_edges(gt_bboxes[ious.argmax(1)], bboxes, signs)
        bboxes, signs, class_ious, edges = (
            x.to(features, non_blocking=True) for x in (bboxes, signs, class_ious, edges)
        )
        return *self._crop_inputs(normalize_image(image), features, bboxes, signs), class_ious, edges

    def _crop_inputs(self, pixels: Tensor, features: Tensor, bboxes: Tensor, signs: Tensor) -> tuple[Tensor, ...]:
        return (
            crops.crop_maps(pixels, bboxes, signs, CROP_SIZE),
            crops.crop_maps(features, bboxes, signs, MAP_SIZE),
            compute_log_sizes(bboxes, pixels.shape[1:]) - self.mean_log_size,
        )

    def _run_network(self, pixel_crops: Tensor, feature_crops: Tensor, log_sizes: Tensor) -> CropPredictions:
        with torch.no_grad():
            pixel_features = self.encoder(pixel_crops)
        return self.head(pixel_crops, pixel_features, feature_crops, log_sizes)


def normalize_image(image: Tensor) -> Tensor:
    """Return (3, height, width) of about zero mean and unit variance."""
    return image.permute(2, 0, 1).float().sub(PIXEL_MEAN).div_(PIXEL_STD)


def compute_log_sizes(bboxes: Tensor, image_shape: grid.Shape) -> Tensor:
    """Return each box's log (width, height), in units of the square root of the image's area."""
    return (grid.get_sizes(bboxes) * _get_relative_extent(image_shape, bboxes)).log()


def _get_relative_extent(image_shape: grid.Shape, like: Tensor) -> Tensor:
    extent = grid.get_extent(image_shape, like)
    return extent / (extent[0] * extent[1]).sqrt()
