# Prototypes on frozen DINOv2-S, with a class-agnostic head. docs/frozen.md describes it.
_base_ = "../../_base_/voc.py"

few_shot = dict(protocol="generalized")
model = dict(
    type="FrozenDetector",
    backbone=dict(type="FrozenEncoder", name="vit_small_patch14_dinov2.lvd142m", weights="pretrained", patches=864),
    num_classes=20,
    channels=48,
    train_cfg=dict(zoom=0.6, classes_per_picture=2, proposals=12, spare_above=0.25),
    test_cfg=dict(max_classes=None, min_presence=0.01, min_proposals=16, nms_iou=0.45, score_thr=0.005),
)
custom_hooks = [dict(type="PrototypeHook")]
score_threshold = 0.3  # the best F1 on held-out training images

# A run sets the arguments of ResizeToPatchGrid from model.backbone. The head augments the feature maps.
train_dataloader = dict(
    batch_size=8,
    dataset=dict(
        balanced=True,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="ResizeToPatchGrid"),
            dict(type="PackDetInputs"),
        ],
    ),
)
test_dataloader = dict(
    batch_size=32,
    batch_sampler=None,  # the detector groups images of one size itself
    dataset=dict(pipeline=[dict(type="LoadImageFromFile"), dict(type="ResizeToPatchGrid"), dict(type="PackDetInputs")]),
)

train_cfg = dict(effective_batch=8)
schedule_scale = 0.016
optim_wrapper = dict(max_norm=5.0, optimizer=dict(_delete_=True, type="MuonAdam", lr=0.002))
param_scheduler = dict(warmup=0.0, drops=[], decay=0.6)

base_stage = dict(
    model=dict(train_cfg=dict(spare_above=1.0)),
    train_cfg=dict(effective_batch=8, max_iters=2000),
    optim_wrapper=dict(max_norm=5.0, optimizer=dict(_delete_=True, type="MuonAdam", lr=0.012, weight_decay=0.15)),
    param_scheduler=dict(warmup=0.02, drops=[], decay=0.6),
    custom_hooks=[dict(type="PrototypeHook")],
)
