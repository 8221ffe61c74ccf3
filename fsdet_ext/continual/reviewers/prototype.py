"""The general reviewer: nearest-prototype classification by an independent network, and a minimum track length."""

from collections.abc import Sequence

import numpy as np
import torch
from mmdet.registry import MODELS
from mmengine.structures import InstanceData
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.continual.reviewers.base import Reviewer
from fsdet_ext.datasets.media.images import crop_image
from fsdet_ext.datasets.subsampling import subsample_evenly
from fsdet_ext.engine.batching import stack_on_device
from fsdet_ext.engine.precision import choose_precision, get_default_device
from fsdet_ext.engine.pretrained import load_pretrained, resolve_weights_name
from fsdet_ext.evaluation.boxes import IntArray
from fsdet_ext.models.acceleration import accelerate_modules
from fsdet_ext.models.roi_heads.calibration import ClassifierEncoder

_MAX_BOXES_PER_CLASS = 10
_RANDOM_CROP_COUNT = 64
_RANDOM_CROP_SIZE_RANGE = (0.15, 0.7)  # as a fraction of the image's width and height

Region = tuple[Image.Image, Sequence[float]]  # an image and a box in it


@MODELS.register_module()
class PrototypeReviewer(Reviewer):
    """Compares a box with each class's prototype by cosine similarity, orthogonally to the mean of random crops.

    It is never trained, so the detector's errors cannot reach it.

    Args:
        backbone: A convolutional timm model.
        weights: "pretrained", a local file, or None for random weights.
        crop_size: The size of the square to which a box is resized.
        similarity_range: The similarities to a box's class, which must be the nearest, between which the trust rises
            from 0 to the detector's score.
        min_frames: In a video, the number of consecutive earlier frames that must have had the box.
        precision: That of the network. `fsdet stream` sets it to the detector's.
    """

    min_score_ratio = 0.6  # a second opinion makes a lower score acceptable

    def __init__(
        self,
        backbone: str = "convnext_tiny.fb_in22k_ft_in1k",
        weights: str | None = "pretrained",
        crop_size: int = 128,
        similarity_range: tuple[float, float] = (0.2, 0.6),
        min_frames: int = 2,
        precision: str = "auto",
    ) -> None:
        self.crop_size = crop_size
        self.similarity_range = similarity_range
        self.min_frames = min_frames
        self.device = get_default_device()
        self.encoder = ClassifierEncoder(backbone).to(self.device)
        if weights_name := resolve_weights_name(self.encoder.net, weights):
            load_pretrained(self.encoder.net, weights_name)
        accelerate_modules([self.encoder], choose_precision(precision, self.device))

    def prepare(self, examples: Sequence[Sample], classes: Sequence[str], thresholds: Sequence[float]) -> None:
        super().prepare(examples, classes, thresholds)
        self.mean_direction = F.normalize(self._embed_regions(_draw_random_regions(examples)).mean(0), dim=0)
        self.prototypes = torch.stack([self._compute_prototype(examples, name) for name in classes])

    def review(self, image: Image.Image, detections: InstanceData, track_lengths: IntArray | None) -> InstanceData:
        trusts = detections.scores * (track_lengths is None or track_lengths >= self.min_frames)
        indices = np.flatnonzero(trusts)
        if len(indices):
            features = self._embed_regions([(image, bbox) for bbox in detections.bboxes[indices].tolist()])
            similarities = (self._project_features(features) @ self.prototypes.T).cpu().numpy()  # (boxes, classes)
            is_nearest = similarities.argmax(1) == detections.labels[indices]
            trusts[indices] *= is_nearest * np.interp(similarities.max(1), self.similarity_range, (0, 1))
        return InstanceData(bboxes=detections.bboxes, scores=trusts, labels=detections.labels)

    def _compute_prototype(self, examples: Sequence[Sample], class_name: str) -> Tensor:
        regions = [(sample.image, box.xyxy) for sample in examples for box in sample.boxes if box.label == class_name]
        regions = subsample_evenly(regions, _MAX_BOXES_PER_CLASS)
        if not regions:
            return torch.zeros_like(self.mean_direction)
        # Upsampling blurs a small box, and all blurred crops are similar, so a box is weighted by its resolution.
        resolutions = [min(self.crop_size, x2 - x1, y2 - y1) for _, (x1, y1, x2, y2) in regions]
        features = self._project_features(self._embed_regions(regions))
        return F.normalize(features.new_tensor(resolutions) @ features, dim=0)

    def _project_features(self, features: Tensor) -> Tensor:
        """Subtracting the mean instead would point all out-of-distribution crops one way, toward some class."""
        return F.normalize(features - (features @ self.mean_direction)[:, None] * self.mean_direction, dim=1)

    @torch.no_grad()
    def _embed_regions(self, regions: Sequence[Region]) -> Tensor:
        size = self.crop_size, self.crop_size
        crops = [crop_image(image, bbox).resize(size, Image.Resampling.BILINEAR) for image, bbox in regions]
        batch = stack_on_device([torch.from_numpy(np.array(crop)) for crop in crops], self.device)
        feature_maps = self.encoder(batch.permute(0, 3, 1, 2).float())
        return self.encoder.net.forward_head(feature_maps, pre_logits=True).float()


def _draw_random_regions(examples: Sequence[Sample]) -> list[Region]:
    rng = np.random.default_rng(0)
    regions: list[Region] = []
    for index in range(_RANDOM_CROP_COUNT):
        image = examples[index * len(examples) // _RANDOM_CROP_COUNT].image
        size = rng.uniform(*_RANDOM_CROP_SIZE_RANGE, 2) * image.size
        corner = rng.random(2) * (image.size - size)
        regions.append((image, (*corner, *(corner + size))))
    return regions
