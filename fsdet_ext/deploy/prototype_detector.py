"""The frozen detector as exportable tensor code, from an RGB image to its detections."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fsdet_ext.datasets.transforms.patches import LUMINANCE_SAMPLES
from fsdet_ext.deploy.preprocessing import resize_image, to_grayscale
from fsdet_ext.models.detectors.class_group import UNIT_SHAPE, refine_by_group
from fsdet_ext.models.detectors.frozen_detector import FrozenDetector
from fsdet_ext.models.prototype.head import predict_with_heads
from fsdet_ext.structures import grid


class ExportableFrozenDetector:
    """The network is the encoder. The sizes are the grid's shape, and then that of the pixel branches' input."""

    def __init__(self, model: FrozenDetector) -> None:
        self.model = model
        self.size_divisor: int = model.backbone.stride
        for head in model.heads:
            head.prototypes.get_templates()  # computed now, so that they are constants of the export

    def compute_sizes(self, image_shape: Tensor) -> Tensor:
        grid_shape = grid.choose_grid_shape(image_shape, self.model.backbone.patches)
        if not self.model.pixel_size:
            return grid_shape
        return torch.cat([grid_shape, grid.limit_shape(image_shape, self.model.pixel_size)])

    def preprocess(self, image: Tensor, *sizes: int) -> Tensor:
        encoder = self.model.backbone
        resized = resize_image(image, sizes[0] * encoder.stride, sizes[1] * encoder.stride)
        return encoder.normalize(resized[None].permute(0, 3, 1, 2))

    def run_network(self, inputs: Tensor) -> Sequence[Tensor]:
        return [torch.stack(self.model.backbone(inputs), 1)]  # one tensor, so that the maps share their sizes

    def detect(self, image: Tensor, features: Sequence[Tensor], *sizes: int) -> tuple[Tensor, Tensor, Tensor]:
        model = self.model
        image = image.float()
        maps = features[0].unbind(1)
        rows, columns = maps[0].shape[1:3]
        luminance = None
        if model.with_adapter:
            sample_counts = rows * LUMINANCE_SAMPLES, columns * LUMINANCE_SAMPLES
            luminance = resize_image(to_grayscale(image), *sample_counts, cubic=False)[None, :, :, 0]
        head_input = model.combine_maps(maps, luminance).float()
        if model.pixel_size:
            pixels = resize_image(image, sizes[2], sizes[3], cubic=False)
            proposals = [
                (grid.to_pixels(bboxes, (rows, columns), UNIT_SHAPE), scores, labels)
                for _, bboxes, scores, labels in (head.predict(head_input) for head in model.heads)
            ]
            bboxes, scores, labels = refine_by_group(model.get_groups(), pixels, head_input[0], proposals)
        else:
            _, bboxes, scores, labels = predict_with_heads(model.heads, head_input)
        order = scores.argsort(descending=True)
        frame = UNIT_SHAPE if model.pixel_size else (rows, columns)
        return grid.to_pixels(bboxes[order], frame, image.shape[:2]), scores[order], labels[order]
