import numpy as np
import pytest
import torch
from torchvision.ops import batched_nms

from fsdet_ext.structures.detections import DetectionArrays
from fsdet_ext.structures.overlaps import suppress_non_maxima


@pytest.mark.parametrize("image_size", [(60, 60), (2000, 20), (20, 2000)])
@pytest.mark.parametrize("count", [0, 1, 900])
@pytest.mark.parametrize("iou_threshold", [0.1, 0.45])
def test_nms_equals_torchvisions(image_size, count, iou_threshold):
    generator = np.random.default_rng(count)
    corners = generator.random((count, 2)) * image_size
    boxes = np.hstack([corners, corners + generator.random((count, 2)) ** 2 * 100])
    scores = generator.random(count)
    labels = generator.integers(3, size=count)
    expected = batched_nms(*map(torch.from_numpy, (boxes, scores, labels)), iou_threshold).numpy()
    actual = suppress_non_maxima(DetectionArrays(boxes, scores, labels), iou_threshold)
    np.testing.assert_array_equal(actual.bboxes, boxes[expected])
