"""The real-time detector as exportable tensor code, from an RGB image to its detections."""

from collections.abc import Sequence

from torch import Tensor

from fsdet_ext.deploy.preprocessing import resize_image
from fsdet_ext.models.detectors.realtime_detector import SIZE_DIVISOR, RealtimeDetector
from fsdet_ext.structures import grid


class ExportableRealtimeDetector:
    """The sizes are the rows and columns of the coarsest map."""

    size_divisor = SIZE_DIVISOR

    def __init__(self, model: RealtimeDetector) -> None:
        self.model = model

    def compute_sizes(self, image_shape: Tensor) -> Tensor:
        return grid.choose_grid_shape(image_shape, self.model.patches)

    def preprocess(self, image: Tensor, *sizes: int) -> Tensor:
        preprocessor = self.model.data_preprocessor
        resized = resize_image(image, sizes[0] * SIZE_DIVISOR, sizes[1] * SIZE_DIVISOR, cubic=False)
        return (resized.permute(2, 0, 1)[None] - preprocessor.mean) / preprocessor.std

    def run_network(self, inputs: Tensor) -> Sequence[Tensor]:
        return self.model.bbox_head.predict_maps(self.model.extract_feat(inputs))

    def detect(self, image: Tensor, features: Sequence[Tensor], *sizes: int) -> tuple[Tensor, Tensor, Tensor]:
        head = self.model.bbox_head
        logits, bboxes = head.flatten_maps(*features)
        bboxes, scores, labels = head.decode(logits[0], bboxes[0])
        shape = [size * SIZE_DIVISOR for size in sizes]
        return grid.to_pixels(grid.clip_boxes(bboxes, shape), shape, image.shape[:2]), scores, labels
