"""The classification calibration block of Huang, Dou and Xiao (2024), section 2.3, equations 2 to 4.

A separate, frozen ImageNet classifier embeds each detected box, and
score = alpha * similarity(embedding, prototype of the predicted class) + (1 - alpha) * detector score.

Departures: the prototypes come from the K-shot boxes, since the base data that the paper names has no novel class.
`centre`, `nms_iou`, `surround` and `ridge` are additions, and are off by default.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Self

import torch
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.ops import nms, roi_align

from fsdet_ext.datasets.examples import Example, group_by_image
from fsdet_ext.engine.feature_cache import FeatureCache
from fsdet_ext.engine.fingerprint import digest_functions
from fsdet_ext.engine.pretrained import create_network, load_pretrained, resolve_weights_name
from fsdet_ext.errors import FsdetError, validate_choice
from fsdet_ext.models.layers.prototypes import DISTANCES, Prototypes
from fsdet_ext.models.task_modules.inputs import convert_image_to_tensor, scale_boxes
from fsdet_ext.structures import grid
from fsdet_ext.visualization.progress import track_progress

# Settings that can change without fitting the prototypes again.
SCORING_SETTINGS = ("alpha", "distance", "min_score", "nms_iou", "surround")
ENCODER_STRIDE = 32
_NMS_GROUP_OFFSET = 2**20  # pixels: above any coordinate, and exact in fp64 for any number of groups


class ClassifierEncoder(nn.Module):
    """A frozen convolutional timm classifier, from RGB images in [0, 255] to its last feature map."""

    mean: Tensor
    std: Tensor

    def __init__(self, name: str) -> None:
        super().__init__()
        self.net = create_network(name)
        if getattr(self.net, "output_fmt", "NCHW") != "NCHW" or hasattr(self.net, "patch_embed"):
            raise FsdetError(f"Calibration needs a convolutional network such as ConvNeXt or ResNet, not {name}.")
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(self.net.pretrained_cfg[key])[:, None, None], persistent=False)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, images: Tensor) -> Tensor:
        return self.net.forward_features((images / 255 - self.mean) / self.std)


@MODELS.register_module()
class ClassificationCalibration(nn.Module):
    """Rescores the detections of a `CalibratedDetector`, with one classifier pass per distinct input size.

    Args:
        alpha: The weight of the similarity in the score.
        backbone: A convolutional timm model.
        weights: "pretrained" for the backbone's default weights, a local file, or None for random weights.
        size: The maximum (long, short) edge of the classifier's input.
        distance: "cosine", "euclidean" or "covariance".
        features: The classifier's "pooled" features, or its "logits" as in DeFRCN.
        min_score: Detections with a score at or below this keep it.
        centre: Subtract the mean feature of the support images first. Without it, all cosines are close together.
        nms_iou: If set, the IoU threshold of a second NMS on the calibrated scores.
        surround: From 0 to 1: the penalty for a box whose context is similar to its class too. Such a box probably
            covers only a fragment of an object.
        ridge: If set, the regularization with which each prototype is replaced by its residual after ridge regression
            on the others. For "cosine" only.

    Attributes:
        feature_cache: If set, stores the feature maps of images on the CPU. Other devices ignore it.
    """

    def __init__(
        self,
        alpha: float = 0.6,
        backbone: str = "convnext_tiny.fb_in22k_ft_in1k",
        weights: str | None = "pretrained",
        size: Sequence[int] = (1333, 800),
        distance: str = "cosine",
        features: str = "pooled",
        min_score: float = 0.0,
        centre: bool = False,
        nms_iou: float | None = None,
        surround: float = 0.0,
        ridge: float | None = None,
    ) -> None:
        super().__init__()
        for name, value in (("alpha", alpha), ("surround", surround)):
            if not 0 <= value <= 1:
                raise FsdetError(f"ClassificationCalibration's {name} must be between 0 and 1, not {value}.")
        if ridge is not None and ridge < 0:
            raise FsdetError(f"ClassificationCalibration's ridge must not be negative, but is {ridge}.")
        self.alpha = alpha
        self.backbone = backbone
        self.size = size
        self.distance = validate_choice("distance", distance, DISTANCES)
        self.use_logits = validate_choice("features", features, ("pooled", "logits")) == "logits"
        self.min_score = min_score
        self.center_features = centre
        self.nms_iou = nms_iou
        self.surround = surround
        self.ridge = ridge
        self.encoder = ClassifierEncoder(backbone)
        self.prototypes = Prototypes()
        self.weights = resolve_weights_name(self.encoder.net, weights)
        self.feature_cache: FeatureCache | None = None

    @torch.no_grad()
    def fit(self, examples: Sequence[Example], num_classes: int) -> None:
        """Load the classifier's weights and compute the prototypes (equation 2). Both are in the state dict.

        Labels from `num_classes` up are negative classes, which the detector does not predict.
        """
        if not examples:
            raise FsdetError("Calibration has no labeled box to compute prototypes from.")
        if self.weights is not None:
            load_pretrained(self.encoder.net, self.weights)
        device = self.prototypes.means.device
        box_embeddings = []
        image_embeddings = []
        image_count = len({example.path for example in examples})
        for image, group in track_progress(group_by_image(examples), "Computing calibration prototypes", image_count):
            boxes = torch.tensor([(0, 0, *image.size), *(example.box for example in group)], dtype=torch.float32)
            embeddings = self.embed_boxes(convert_image_to_tensor(image).to(device), boxes.to(device))
            if group[0].label < num_classes:
                image_embeddings.append(embeddings[0])
            box_embeddings.append(embeddings[1:])
        labels = [example.label for example in examples]
        self.prototypes.fit(
            torch.cat(box_embeddings),
            torch.tensor(labels, device=device),
            max(num_classes, max(labels) + 1),
            origin=torch.stack(image_embeddings).mean(0) if self.center_features else None,
        )

    def embed_boxes(self, image: Tensor, boxes: Tensor) -> Tensor:
        """Return the (boxes, channels) embeddings of pixel `boxes` in an RGB `image`, (3, height, width)."""
        feature_maps = self.encode_images([image], self.compute_input_size(*image.shape[1:]))
        return self._embed_rois(feature_maps, _convert_to_rois([boxes], [image], feature_maps))

    def compute_input_size(self, height: int, width: int) -> tuple[int, int]:
        """Return the classifier's input size for an image: a multiple of its stride, so that no edge is cut off."""
        scale = min(max(self.size) / max(height, width), min(self.size) / min(height, width))
        rows, columns = (max(1, round(length * scale / ENCODER_STRIDE)) for length in (height, width))
        return rows * ENCODER_STRIDE, columns * ENCODER_STRIDE

    def encode_images(self, images: Sequence[Tensor], input_size: Sequence[int]) -> Tensor:
        """Resize `images` to `input_size`, and return their feature maps, (images, channels, rows, columns)."""
        if self.feature_cache is None or images[0].device.type != "cpu":  # a GPU encodes faster than a CPU hashes
            return self._run_encoder(images, input_size)[0]
        feature_maps = []
        for image in images:
            settings = input_size, image.shape, digest_functions(ClassificationCalibration._run_encoder)
            compute = partial(self._run_encoder, [image], input_size)
            feature_maps += self.feature_cache.fetch(self.encoder, settings, image.numpy().tobytes(), compute)
        return torch.cat(feature_maps)

    def _run_encoder(self, images: Sequence[Tensor], input_size: Sequence[int]) -> list[Tensor]:
        resized = [F.interpolate(image[None], input_size, mode="bilinear", antialias=True) for image in images]
        return [self.encoder(torch.cat(resized)).float()]

    def forward(self, images: Sequence[Tensor], detections: Sequence[InstanceData]) -> list[Tensor]:
        """Return each image's calibrated scores.

        Args:
            images: Unpadded RGB images in [0, 255], each (3, height, width).
            detections: Each image's `bboxes` in its pixels, `labels` and `scores`.
        """
        if not self.prototypes.is_fitted:
            raise FsdetError("Calibration has no prototypes. Add dict(type='CalibrationHook') to custom_hooks.")
        scores = [instances.scores for instances in detections]
        indices_by_size = defaultdict(list)  # padding to one size would make a score depend on the other images
        for index, image in enumerate(images):
            if self.alpha > 0 and len(scores[index]):
                indices_by_size[self.compute_input_size(*image.shape[1:])].append(index)
        for input_size, indices in indices_by_size.items():
            group_images = [images[index] for index in indices]
            group = [detections[index] for index in indices]
            feature_maps = self.encode_images(group_images, input_size)
            calibrated = self.rescore_rois(
                feature_maps,
                _convert_to_rois([instances.bboxes for instances in group], group_images, feature_maps),
                torch.cat([instances.labels for instances in group]),
                torch.cat([instances.scores for instances in group]),
            )
            for index, image_scores in zip(indices, calibrated.split(list(map(len, group))), strict=True):
                scores[index] = image_scores
        return scores

    def rescore_rois(self, feature_maps: Tensor, rois: Tensor, labels: Tensor, scores: Tensor) -> Tensor:
        """Apply equations 3 and 4. A class without a prototype keeps the detector's score.

        `rois` is (RoIs, 5): the image index, and x1, y1, x2, y2 in feature map coordinates.
        """
        similarity = self._compute_similarity(self._embed_rois(feature_maps, rois)).gather(1, labels[:, None])[:, 0]
        if self.surround:
            similarity = similarity * (1 - self.surround * self._compute_context_ratio(feature_maps, rois, labels))
        is_calibrated = (self.prototypes.counts[labels] > 0) & (scores > self.min_score)
        return torch.where(is_calibrated, self.alpha * similarity + (1 - self.alpha) * scores, scores)

    def rank_detections(self, detections: Sequence[InstanceData]) -> list[Tensor]:
        """Return, per image, the indices of the detections to keep by descending score. One NMS covers the batch."""
        if self.nms_iou is None:
            return [instances.scores.argsort(descending=True, stable=True) for instances in detections]
        boxes, labels, scores = (
            torch.cat([instances[key] for instances in detections]) for key in ("bboxes", "labels", "scores")
        )
        images = torch.cat([torch.full_like(instances.labels, index) for index, instances in enumerate(detections)])
        indices = torch.cat([torch.arange(len(instances), device=boxes.device) for instances in detections])
        offsets = _NMS_GROUP_OFFSET * (labels * len(detections) + images)
        kept = nms(boxes.double() + offsets[:, None], scores.double(), self.nms_iou)
        kept_images, order = images[kept].sort(stable=True)
        return list(indices[kept[order]].split(kept_images.bincount(minlength=len(detections)).tolist()))

    def _embed_rois(self, feature_maps: Tensor, rois: Tensor) -> Tensor:
        return self._run_head(roi_align(feature_maps, rois, 1, aligned=True))

    def _run_head(self, pooled: Tensor) -> Tensor:
        return self.encoder.net.forward_head(pooled, pre_logits=not self.use_logits)

    def _compute_similarity(self, embeddings: Tensor) -> Tensor:
        return self.prototypes.compute_similarity(embeddings, self.distance, self.ridge).clamp(0, 1)

    def _compute_context_ratio(self, feature_maps: Tensor, rois: Tensor, labels: Tensor) -> Tensor:
        """Return the mean class similarity around each box, out to twice its size, over that inside it. At most 1."""
        embeddings = self._run_head(feature_maps.permute(0, 2, 3, 1).flatten(0, 2)[..., None, None])
        similarity = self._compute_similarity(embeddings).unflatten(0, (feature_maps.shape[0], -1))
        similarity = similarity.mT[rois[:, 0].long(), labels]  # (RoIs, positions)
        boxes = rois[:, 1:]
        sizes = boxes[:, 2:] - boxes[:, :2]
        inside, enlarged = (
            (grid.compute_coverage(region, feature_maps.shape[2:]) * similarity).sum(1)
            for region in (boxes, boxes + torch.cat([-sizes, sizes], 1) / 2)
        )
        return ((enlarged - inside) / 3 / inside.clamp(min=1e-6)).clamp(max=1)  # the context has 3 times the area


def _convert_to_rois(boxes_per_image: Sequence[Tensor], images: Sequence[Tensor], feature_maps: Tensor) -> Tensor:
    rows, columns = feature_maps.shape[2:]
    rois = [
        F.pad(scale_boxes(boxes, columns / image.shape[2], rows / image.shape[1]), (1, 0), value=index)
        for index, (boxes, image) in enumerate(zip(boxes_per_image, images, strict=True))
    ]
    return torch.cat(rois)
