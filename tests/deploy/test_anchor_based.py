"""The exportable code of the FPN detectors against mmdet's, without the cost of a trace."""

import numpy as np
import pytest
import torch
from mmengine.dataset import Compose

from fsdet_ext.deploy.anchor_based import ExportableRetinaNet
from fsdet_ext.deploy.two_stage import ExportableTwoStageDetector


def shrink_fpn(model):
    model.neck.out_channels = model.roi_head.bbox_roi_extractor.out_channels = 16
    model.rpn_head.update(in_channels=16, feat_channels=16)
    model.roi_head.bbox_head.update(in_channels=16, fc_out_channels=16, num_classes=3)
    model.roi_head.bbox_roi_extractor.finest_scale = 12  # so that a small image's RoIs reach every level
    model.test_cfg.rpn.update(nms_pre=6, max_per_img=30)
    model.test_cfg.rcnn.max_per_img = 40


def use_bgr(model):
    model.data_preprocessor.bgr_to_rgb = False
    model.test_cfg.max_per_img = 25


@torch.no_grad()
@pytest.mark.parametrize(
    ("kind", "edit_config", "exportable_class", "keep_ratio"),
    [("fpn", shrink_fpn, ExportableTwoStageDetector, True), ("retinanet", use_bgr, ExportableRetinaNet, False)],
)
def test_detections_match_mmdet(stock_detector, kind, edit_config, exportable_class, keep_ratio):
    model = stock_detector(kind, edit_config).eval()
    pipeline = Compose([dict(type="Resize", scale=(140, 100), keep_ratio=keep_ratio), dict(type="PackDetInputs")])
    rgb = np.random.default_rng(0).integers(0, 256, (75, 113, 3), np.uint8)
    packed = pipeline({"img": rgb[..., ::-1].copy(), "ori_shape": rgb.shape[:2]})
    (sample,) = model.test_step({key: [value] for key, value in packed.items()})
    expected = sample.pred_instances

    detector = exportable_class(model, pipeline.transforms)
    image = torch.from_numpy(rgb)
    sizes = detector.compute_sizes(torch.tensor(rgb.shape[:2])).tolist()
    boxes, scores, labels = detector.detect(image, detector.run_network(detector.preprocess(image, *sizes)), *sizes)
    is_detection = scores > 0
    assert len(expected) > 10
    assert labels[is_detection].tolist() == expected.labels.tolist()
    torch.testing.assert_close(scores[is_detection], expected.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(boxes[is_detection], expected.bboxes, atol=0.05, rtol=0)
