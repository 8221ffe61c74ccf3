"""The real-time detector's training views: crops, mosaics and pasted objects, which carry their samples' labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import Any

import numpy as np
import torch
from mmdet.structures import DetDataSample
from torch.utils.data import Dataset

from fsdet_ext.apis.detection.fit.augmented_copies import Augmentations
from fsdet_ext.apis.detection.realtime.layers import Layer, compose_features, compose_image, compose_labels
from fsdet_ext.apis.detection.realtime.soft_labels import SoftSample
from fsdet_ext.evaluation.boxes import FloatArray
from fsdet_ext.models.detectors.realtime_detector import FEATURE_STRIDE

_MOSAIC_CENTER_RANGE = 0.3, 0.7  # as a fraction of the view's size
_PASTE_MARGIN_RANGE = 0.1, 0.6  # per edge, as a fraction of the box's size, so that no seam marks the box
_MAX_PASTE_SIZE = 0.6  # as a fraction of the view's size
_BORDER_OVERSHOOT = 8  # in pixels; a window may extend this far past its image
_VIEW_COUNT = 1024  # any number: an index does not determine its view
_QUARTER_TURN = np.array([[0, -1], [1, 0]])


@dataclass(frozen=True)
class ViewSettings:
    """The `view` block of configs/_base_/student.py describes the fields."""

    size: int
    zoom: float
    stretch: float
    mosaic_probability: float
    max_pastes: int
    object_probability: float


class ViewDataset(Dataset[dict[str, Any]]):
    """Random views, as the inputs and data samples of `RealtimeDetector.loss`.

    Args:
        image_size: The detector's. A view shows a sample at about the scale at which the detector sees it.
    """

    def __init__(
        self,
        sources: Sequence[SoftSample],
        classes: Sequence[str],
        augmentations: Augmentations,
        image_size: int,
        settings: ViewSettings,
    ) -> None:
        self.metainfo = {"classes": classes}
        self.image_size = image_size
        self.settings = settings
        self.is_mirrored = np.isin(classes, augmentations.mirrored)
        self.is_rotated = np.isin(classes, augmentations.rotated)
        self.feature_channels = next((len(item.load_features()) for item in sources if item.load_features), 0)
        self.set_sources(sources)

    def set_sources(self, sources: Sequence[SoftSample]) -> None:
        self.sources = sources
        self.source_weights = np.array([source.weight for source in sources])
        self.objects = [(source, bbox) for source in sources for bbox in source.bboxes]
        self.object_weights = _weigh_objects(sources)

    def __len__(self) -> int:
        return _VIEW_COUNT

    def __getitem__(self, index: int) -> dict[str, Any]:
        layers = self.draw_layers(np.random.default_rng(np.random.randint(1 << 31)))  # which the sampler has seeded
        size = self.settings.size
        gt_instances, ignored_instances = compose_labels(layers)
        data_sample = DetDataSample(
            metainfo=dict(img_shape=(size, size)), gt_instances=gt_instances, ignored_instances=ignored_instances
        )
        if self.feature_channels:
            data_sample.teacher_features = compose_features(layers, size, FEATURE_STRIDE, self.feature_channels)
        bgr = np.asarray(compose_image(layers, size))[..., ::-1]
        return {"inputs": torch.from_numpy(bgr.copy()).permute(2, 0, 1), "data_samples": data_sample}

    def draw_layers(self, rng: np.random.Generator) -> list[Layer]:
        size = self.settings.size
        edges = [[0, size]] * 2
        if rng.random() < self.settings.mosaic_probability:
            edges = [[0, round(size * rng.uniform(*_MOSAIC_CENTER_RANGE)), size] for _ in "xy"]
        layers = [
            self._draw_window(np.array([x1, y1, x2, y2], float), rng)
            for (x1, x2), (y1, y2) in product(*map(pairwise, edges))
        ]
        paste_count = rng.integers(self.settings.max_pastes + 1) if self.object_weights.any() else 0
        return layers + [layer for _ in range(paste_count) if (layer := self._draw_paste(rng))]

    def _draw_transform(self, source: SoftSample, rng: np.random.Generator) -> Layer:
        """Return a layer with a random scale, and with the flips and rotations that the source's classes allow."""
        log_scales = rng.uniform(-1, 1) * self.settings.zoom + rng.uniform(-1, 1) * self.settings.stretch * np.r_[1, -1]
        matrix = np.diag(np.exp(log_scales) * self.image_size / np.sqrt(np.prod(source.sample.size)))
        is_present = source.scores.any(0)
        if self.is_mirrored[is_present].all() and rng.random() < 0.5:
            matrix[0] *= -1
        if self.is_rotated.any() and self.is_rotated[is_present].all():
            matrix = np.linalg.matrix_power(_QUARTER_TURN, int(rng.integers(4))) @ matrix
        return Layer(source, np.zeros(4), matrix, np.zeros(2))

    def _draw_object(self, rng: np.random.Generator) -> tuple[Layer, FloatArray]:
        """Return a layer without a position, and the box of one of its objects."""
        source, bbox = _draw_item(self.objects, self.object_weights, rng)
        layer = self._draw_transform(source, rng)
        return layer, layer.transform_boxes(bbox)[0]

    def _draw_window(self, bounds: FloatArray, rng: np.random.Generator) -> Layer:
        """Fill `bounds` with a window that holds a random object, or with any window."""
        half_size = (bounds[2:] - bounds[:2]) / 2
        if self.object_weights.any() and rng.random() < self.settings.object_probability:
            layer, bbox = self._draw_object(rng)
            slack = np.maximum(half_size - (bbox[2:] - bbox[:2]) / 2, half_size / 5)
            center = (bbox[:2] + bbox[2:]) / 2 + rng.uniform(-slack, slack)
        else:
            layer = self._draw_transform(_draw_item(self.sources, self.source_weights, rng), rng)
            center = rng.uniform(layer.get_extent()[:2], layer.get_extent()[2:])
        top_left, bottom_right = layer.get_extent().reshape(2, 2)
        margin = np.minimum(half_size, (bottom_right - top_left) / 2) - _BORDER_OVERSHOOT
        center = center.clip(top_left + margin, bottom_right - margin)
        return layer._replace(bounds=bounds, offset=bounds[:2] + half_size - center)

    def _draw_paste(self, rng: np.random.Generator) -> Layer | None:
        """Return a random object with some of its surroundings, or None if it would cover most of the view."""
        layer, bbox = self._draw_object(rng)
        window = bbox + np.tile(bbox[2:] - bbox[:2], 2) * rng.uniform(*_PASTE_MARGIN_RANGE, 4) * (-1, -1, 1, 1)
        window_size = np.ceil(window[2:] - window[:2])
        if window_size.max() > _MAX_PASTE_SIZE * self.settings.size:
            return None
        origin = rng.uniform(0, self.settings.size - window_size).round()
        return layer._replace(bounds=np.r_[origin, origin + window_size], offset=origin - window[:2])


def _draw_item[Item](items: Sequence[Item], weights: FloatArray, rng: np.random.Generator) -> Item:
    return items[rng.choice(len(items), p=weights / weights.sum())]


def _weigh_objects(sources: Sequence[SoftSample]) -> FloatArray:
    """Favor probable objects of rare classes, and among them those that share their image with few of their class."""
    class_counts = sum(source.weight * source.scores.sum(0) for source in sources)
    weights = [
        source.weight * (source.scores**2 / np.sqrt((1 + class_counts) * (1 + source.scores.sum(0)))).sum(1)
        for source in sources
    ]
    return np.concatenate(weights)
