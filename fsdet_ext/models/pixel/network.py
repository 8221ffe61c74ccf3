"""The pixel branch's network: from a crop's pixels and encoder features to class scores and box edges.

Each edge is a distribution over positions along its axis, pooled over the other axis, as in LocNet (Gidaris and
Komodakis, 2016). That head is convolutional, so it learns from few boxes. Departure: a fixed Gaussian prior centers
each distribution on the input box, so an untrained network changes no box.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from fsdet_ext.models.backbones.mobilenet import MobileNetStages
from fsdet_ext.models.pixel.crops import CONTEXT
from fsdet_ext.models.pixel.layers import build_conv, build_residual_branch

CROP_SIZE = 64
STRIDE = 8
MAP_SIZE = CROP_SIZE // STRIDE
EDGE_STD = 0.15  # of an input box's edges, as a fraction of its size
_BINS_PER_CELL = 4
_SIMILARITY_CHANNELS = 6
_DILATIONS = 1, 2
_CLASSIFIER_CHANNELS = 64, 128
_INITIAL_CLASS_LOGIT = -2.0
_CHANNEL_DROPOUT = 0.2
_FEATURE_DROPOUT = 0.2  # the fraction of training crops without encoder features, which makes the pixels count


class CropPredictions(NamedTuple):
    class_logits: Tensor  # (crops, classes)
    edge_logits: Tensor  # (crops, 4, bins), for x1, y1, x2 and y2


class PixelEncoder(MobileNetStages):
    """A frozen MobileNet up to stride 8. Returns that map, joined with the stride-4 map rearranged to the same grid."""

    def __init__(self, name: str) -> None:
        super().__init__(name, max_stride=STRIDE)
        self.out_channels = 4 * self.channels[0] + self.channels[1]

    def forward(self, crops: Tensor) -> Tensor:
        fine, coarse = super().forward(crops)
        return torch.cat([coarse, F.pixel_unshuffle(fine, 2)], 1)


class CropHead(nn.Module):
    bin_centers: Tensor
    edge_prior: Tensor

    def __init__(self, pixel_channels: int, feature_channels: int, channels: int, num_classes: int) -> None:
        super().__init__()
        self.from_pixels = build_conv(pixel_channels, channels, 1, act_cfg=None)
        self.from_features = nn.Conv2d(feature_channels, channels, 1, bias=False)
        self.from_similarity = nn.Conv2d(_SIMILARITY_CHANNELS, channels, 3, padding=1)
        self.from_size = nn.Linear(2, channels, bias=False)
        self.position = nn.Parameter(torch.zeros(channels * MAP_SIZE**2))
        self.blocks = nn.ModuleList(build_residual_branch(channels, dilation) for dilation in _DILATIONS)
        self.edge_conv = nn.Conv2d(channels, 4 * _BINS_PER_CELL, 3, padding=1)
        self.class_convs = nn.Sequential(
            build_conv(channels, _CLASSIFIER_CHANNELS[0], 3, stride=2, padding=1),
            build_conv(*_CLASSIFIER_CHANNELS, 3, stride=2, padding=1),
        )
        self.classifier = nn.Linear(_CLASSIFIER_CHANNELS[1], num_classes)
        self.feature_classifier = nn.Linear(feature_channels, num_classes, bias=False)
        for layer in (self.edge_conv, *self.get_domain_layers()):
            nn.init.zeros_(layer.weight)
        nn.init.constant_(self.classifier.bias, _INITIAL_CLASS_LOGIT)

        bin_count = _BINS_PER_CELL * MAP_SIZE
        bin_centers = ((torch.arange(bin_count) + 0.5) / bin_count - 0.5) * CONTEXT
        input_edges = torch.tensor([-0.5, -0.5, 0.5, 0.5])[:, None]
        self.register_buffer("bin_centers", bin_centers, persistent=False)
        self.register_buffer("edge_prior", -(((bin_centers - input_edges) / EDGE_STD) ** 2) / 2, persistent=False)

    def get_domain_layers(self) -> list[nn.Conv2d | nn.Linear]:
        """Return the layers whose inputs mean something else in every data set. They start at 0."""
        return [self.from_features, self.from_size, self.feature_classifier]

    def forward(self, crops: Tensor, pixel_features: Tensor, features: Tensor, log_sizes: Tensor) -> CropPredictions:
        """`crops` is (crops, 3, CROP_SIZE, CROP_SIZE), both feature maps have MAP_SIZE, `log_sizes` is (crops, 2)."""
        similarity = _compute_similarity_maps(crops, features)
        if self.training:
            is_kept = torch.rand_like(features[:, :1, :1, :1]) >= _FEATURE_DROPOUT
            features = F.dropout2d(features, _CHANNEL_DROPOUT) * is_kept
        x = self.from_pixels(pixel_features) + self.from_features(features) + self.from_similarity(similarity)
        x = x + self.position.view(-1, MAP_SIZE, MAP_SIZE) + self.from_size(log_sizes)[..., None, None]
        for block in self.blocks:
            x = x + block(F.relu(x))
        x = F.relu(x)

        cells = self.edge_conv(x).unflatten(1, (2, 2, _BINS_PER_CELL))  # (crops, corner, axis, bins, rows, columns)
        x_logits = cells[:, :, 0, :, 1:-1].mean(3).transpose(2, 3).flatten(2)
        y_logits = cells[:, :, 1, :, :, 1:-1].mean(4).transpose(2, 3).flatten(2)
        class_logits = self.classifier(self.class_convs(x).mean((2, 3)))
        class_logits = class_logits + self.feature_classifier(_average_center(features, MAP_SIZE // 4).flatten(1))
        return CropPredictions(class_logits, torch.stack([x_logits, y_logits], 2).flatten(1, 2) + self.edge_prior)

    def compute_edges(self, edge_logits: Tensor) -> Tensor:
        """Return the expected edges (crops, 4), in the frame of `encode_edges`."""
        return (edge_logits.softmax(2) * self.bin_centers).sum(2)


def _average_center(maps: Tensor, margin: int) -> Tensor:
    return maps[:, :, margin:-margin, margin:-margin].mean((2, 3), keepdim=True)


def _average_border(maps: Tensor) -> Tensor:
    inner_fraction = (1 - 2 / MAP_SIZE) ** 2
    return (maps.mean((2, 3), keepdim=True) - inner_fraction * _average_center(maps, 1)) / (1 - inner_fraction)


def _compute_similarity_maps(crops: Tensor, features: Tensor) -> Tensor:
    """Return class-agnostic maps of about unit scale.

    They hold each cell's feature similarity and color distance to the crop's center and to its border, and its feature
    distances to the cells on its right and below it.
    """
    unit = F.normalize(features, dim=1)
    colors = F.avg_pool2d(crops, STRIDE)
    maps = []
    for average in (partial(_average_center, margin=MAP_SIZE // 2 - 1), _average_border):
        maps.append(3 * (unit * F.normalize(average(unit), dim=1)).sum(1, keepdim=True) - 1.5)
        maps.append((colors - average(colors)).square().sum(1, keepdim=True).sqrt())
    maps.append(F.pad(4 - 4 * (unit[..., 1:] * unit[..., :-1]).sum(1, keepdim=True), (0, 1)))
    maps.append(F.pad(4 - 4 * (unit[:, :, 1:] * unit[:, :, :-1]).sum(1, keepdim=True), (0, 0, 0, 1)))
    return torch.cat(maps, 1)
