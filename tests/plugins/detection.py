import pytest
import torch
from mmdet.registry import MODELS
from mmdet.testing import demo_mm_inputs
from mmengine.config import Config
from mmengine.registry import init_default_scope

from fsdet_ext.compat.external_configs import get_installed_path

STOCK_CONFIGS = {
    "c4": "faster-rcnn_r50-caffe-c4.py",
    "fpn": "faster-rcnn_r50_fpn.py",
    "cascade_mask": "cascade-mask-rcnn_r50_fpn.py",
    "retinanet": "retinanet_r50_fpn.py",
    "fcos": "../../fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py",
}


@pytest.fixture
def stock_detector():
    """Return a function that builds a stock mmdet detector with ResNet-18 and random weights."""

    def build(kind, edit_config=lambda model: None):
        init_default_scope("mmdet")
        model = Config.fromfile(f"{get_installed_path('mmdet')}/.mim/configs/_base_/models/{STOCK_CONFIGS[kind]}").model
        model.backbone.update(depth=18, init_cfg=None)
        if kind == "c4":
            model.rpn_head.update(in_channels=256, feat_channels=32)
            model.roi_head.shared_head.update(depth=18, init_cfg=None)
            model.roi_head.bbox_roi_extractor.out_channels = 256
            model.roi_head.bbox_head.in_channels = 512
        else:
            model.neck.in_channels = [64, 128, 256, 512]
        if "roi_head" in model:
            stages = model.train_cfg.rcnn
            for stage in stages if isinstance(stages, list) else [stages]:
                stage.sampler.num = 4
            model.test_cfg.rpn.max_per_img = 6
            model.test_cfg.rcnn.update(score_thr=0.0, max_per_img=12)
        else:
            model.neck.out_channels = 32
            model.bbox_head.update(in_channels=32, feat_channels=32, stacked_convs=1, num_classes=3)
            model.test_cfg.update(score_thr=0.0, nms_pre=20)
        edit_config(model)
        torch.manual_seed(0)
        return MODELS.build(model)

    return build


@pytest.fixture
def batch():
    return lambda: demo_mm_inputs(2, [[3, 64, 96], [3, 96, 64]], num_items=[2, 1], num_classes=3, with_mask=True)
