# Training a two-stage detector at batch size 1, with the augmentations and the learning rate of Chen et al.
_base_ = "runtime.py"

custom_imports = dict(imports=["fsdet_ext.continual"])

assigning = dict(
    rpn=dict(
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.6, neg_iou_thr=0.3, min_pos_iou=0.2),
        sampler=dict(type="RandomSampler", num=64, pos_fraction=0.5, add_gt_as_proposals=False),
        allowed_border=-1,
        pos_weight=-1,
    ),
    rpn_proposal=dict(nms_pre=300, max_per_img=60, nms=dict(type="nms", iou_threshold=0.7), min_bbox_size=0),
    rcnn=dict(
        assigner=dict(type="MaxIoUAssigner", pos_iou_thr=0.5, neg_iou_thr=0.5, match_low_quality=False),
        sampler=dict(type="RandomSampler", num=48, pos_fraction=0.33, add_gt_as_proposals=True),
        pos_weight=-1,
    ),
)
augmenting = [
    dict(type="RandomAffine", max_rotate_degree=6, max_shear_degree=2, scaling_ratio_range=(0.85, 1.15)),
    dict(type="RandomFlip", prob=0.5),
    dict(type="RandomBlur", sigma=1.0),
    dict(type="PhotoMetricDistortion", brightness_delta=16, contrast_range=(0.8, 1.2), hue_delta=8),
    dict(type="PackDetInputs"),
]

train_dataloader = dict(batch_size=1, num_workers=0, persistent_workers=False, dataset=dict(type="BoxListDataset"))
train_cfg = dict(type="UpdateLoop", effective_batch=1, max_iters=600)
optim_wrapper = dict(
    type="GuardedOptimWrapper",
    max_norm=10.0,
    optimizer=dict(type="AdamW", lr=0.001, weight_decay=0.0, fused=True),
    paramwise_cfg=dict(custom_keys=dict(backbone=dict(lr_mult=0.1))),
)
param_scheduler = dict(type="WarmupDropLR", warmup=0.05, decay=0.5)
frozen = []
custom_hooks = []
