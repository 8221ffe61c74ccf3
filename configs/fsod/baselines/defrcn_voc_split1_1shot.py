# DeFRCN (Qiao et al., ICCV 2021): gradient scales with a learned affine, and calibration by ResNet-101's logits.
_base_ = "plain_voc_split1_1shot.py"

model = dict(
    rpn_head=dict(type="AffineRPNHead"),
    roi_head=dict(bbox_roi_extractor=dict(type="AffineRoIExtractor"), bbox_head=dict(dropout=0.8)),
    calibration=dict(
        type="ClassificationCalibration", alpha=0.5, backbone="resnet101.tv_in1k", features="logits", min_score=0.05
    ),
)
frozen = ["roi_head.shared_head"]
custom_hooks = [
    dict(type="GradientControlHook", rpn_scale=0.0, rcnn_scale=0.01),  # as in its paper; its VOC configs say 0.001
    dict(type="CalibrationHook", novel_only=True),
]

base_stage = dict(
    model=dict(roi_head=dict(bbox_head=dict(dropout=0.0))),
    custom_hooks=[dict(type="GradientControlHook", rpn_scale=0.0, rcnn_scale=0.75)],
)
