# Plain Faster R-CNN, small enough for a CPU, at batch size 1. See docs/stream.md.
_base_ = "../../_base_/one_by_one.py"

# Without a `data_root`, synthetic portals are generated from the support seed. `shot` counts images.
few_shot = dict(data_root=None, shot=50, support_seed=0, held_back=0.0)
reviewer = "general"  # the one of stream.py's `reviewers` that `fsdet stream` uses for this model

model = dict(
    type="FasterRCNN",
    data_preprocessor=dict(
        type="DetDataPreprocessor",
        mean=[123.675, 116.28, 103.53],
        std=[58.395, 57.12, 57.375],
        bgr_to_rgb=True,
        pad_size_divisor=16,
    ),
    backbone=dict(
        type="ResNet",
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(2,),
        frozen_stages=1,
        norm_cfg=dict(type="BN", requires_grad=False),
        init_cfg=dict(type="TimmWeights", weights="resnet18.a1_in1k"),
    ),
    rpn_head=dict(
        type="RPNHead",
        in_channels=256,
        feat_channels=64,
        anchor_generator=dict(type="AnchorGenerator", scales=[1.75, 3, 5, 8], ratios=[0.7, 1.2], strides=[16]),
        bbox_coder=dict(type="DeltaXYWHBBoxCoder"),
        loss_cls=dict(type="CrossEntropyLoss", use_sigmoid=True),
        loss_bbox=dict(type="L1Loss"),
    ),
    roi_head=dict(
        type="StandardRoIHead",
        bbox_roi_extractor=dict(type="MatmulRoIExtractor", output_size=4, stride=16),
        bbox_head=dict(
            type="Shared2FCBBoxHead",
            in_channels=256,
            roi_feat_size=4,
            fc_out_channels=128,
            num_classes=1,
            reg_class_agnostic=True,
            bbox_coder=dict(type="DeltaXYWHBBoxCoder", target_stds=[0.1, 0.1, 0.2, 0.2]),
            loss_cls=dict(type="CrossEntropyLoss"),
            loss_bbox=dict(type="L1Loss"),
        ),
    ),
    train_cfg=_base_.assigning,
    test_cfg=dict(
        rpn=dict(nms_pre=200, max_per_img=30, nms=dict(type="nms", iou_threshold=0.7), min_bbox_size=0),
        rcnn=dict(score_thr=0.01, nms=dict(type="nms", iou_threshold=0.3), max_per_img=100),
    ),
)

resize = dict(type="Resize", scale=(256, 192), keep_ratio=True)
train_dataloader = dict(
    dataset=dict(pipeline=[dict(type="LoadImageFromFile"), dict(type="LoadAnnotations"), resize, *_base_.augmenting])
)
test_dataloader = dict(
    batch_size=1,
    num_workers=0,
    persistent_workers=False,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="BoxListDataset",
        test_mode=True,
        pipeline=[dict(type="LoadImageFromFile"), resize, dict(type="PackDetInputs")],
    ),
)
test_cfg = dict(type="TestLoop")
test_evaluator = dict(type="FewShotMetric", style="voc12")
del resize
