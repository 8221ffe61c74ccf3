# Huang, Dou and Xiao (2024): gradient control, sample amplification and classification calibration.
_base_ = "baselines/plain_voc_split1_1shot.py"

model = dict(
    neck=dict(type="SampleAmplificationNeck", num_samples=50, top_d=300, distance="cosine"),
    calibration=dict(
        type="ClassificationCalibration", alpha=0.6, backbone="convnext_xlarge.fb_in22k_ft_in1k", distance="cosine"
    ),
    roi_head=dict(bbox_head=dict(dropout=0.8)),
)
frozen = ["roi_head.shared_head"]
custom_hooks = [
    dict(type="GradientControlHook", rpn_scale=0.0, rcnn_scale=0.1),
    dict(type="SampleAmplificationHook"),
    dict(type="CalibrationHook", rivals="base"),
]

base_stage = dict(
    model=dict(roi_head=dict(bbox_head=dict(dropout=0.0))),
    custom_hooks=[dict(type="GradientControlHook", rpn_scale=0.25, rcnn_scale=0.75)],
)
