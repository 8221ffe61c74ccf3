# Huang, Dou and Xiao (2024), sized for two CPU cores: ResNet-50, 320-pixel images and ConvNeXt-T.
_base_ = "../voc_split1_1shot.py"

model = dict(
    backbone=dict(depth=50, init_cfg=dict(weights="resnet50.a1_in1k")),
    rpn_head=dict(feat_channels=256, anchor_generator=dict(scales=[2, 4, 7, 11, 17])),
    roi_head=dict(
        bbox_roi_extractor=dict(_delete_=True, type="MatmulRoIExtractor", output_size=7, stride=16),
        shared_head=dict(depth=50, init_cfg=dict(weights="resnet50.a1_in1k")),
        bbox_head=dict(reg_class_agnostic=True),
    ),
    calibration=dict(
        backbone="convnext_tiny.fb_in22k_ft_in1k", size=(448, 320), centre=True, nms_iou=0.3, surround=1.0, ridge=0.3
    ),
    train_cfg=dict(
        rpn=dict(sampler=dict(num=128)),
        rpn_proposal=dict(nms_pre=600, max_per_img=200),
        rcnn=dict(sampler=dict(num=32)),
    ),
    test_cfg=dict(rpn=dict(nms_pre=600, max_per_img=64), rcnn=dict(score_thr=0.01)),
)

train_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="RandomChoiceResize", scales=[(352, 256), (384, 288), (448, 320)], keep_ratio=True),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ]
    ),
)
test_dataloader = dict(
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="Resize", scale=(448, 320), keep_ratio=True),
            dict(type="PackDetInputs"),
        ]
    ),
)

train_cfg = dict(effective_batch=4)
schedule_scale = 0.075
frozen = []  # res5 is trained too: the schedule is too short to train only the classifier
optim_wrapper = dict(max_norm=10.0, optimizer=dict(lr=0.025))
param_scheduler = dict(warmup=0.1)
default_hooks = dict(logger=dict(interval=20), checkpoint=dict(interval=100))
score_threshold = 0.2  # centered cosine similarities are low; this had the best F1 on held-out training images

base_stage = dict(
    train_cfg=dict(effective_batch=4, max_iters=2000),
    optim_wrapper=dict(
        max_norm=10.0,
        optimizer=dict(_delete_=True, type="AdamW", lr=2e-4, weight_decay=0.05, fused=True),
        paramwise_cfg=dict(custom_keys=dict(rpn_head=dict(lr_mult=5.0), bbox_head=dict(lr_mult=5.0))),
    ),
    param_scheduler=dict(warmup=0.05, drops=[0.75, 0.93]),
)
