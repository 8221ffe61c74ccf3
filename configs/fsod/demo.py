# The config of `fsdet demo`: the small config with ResNet-18, on the scenes that the command generates.
_base_ = "small/voc_split1_1shot.py"

few_shot = dict(
    data_root="demo_output/scenes",
    train_sets=["2007/train"],
    test_set="2007/test",
    base_classes=["disc", "square", "triangle", "cross", "flower", "arrow"],
    novel_classes=["star", "heart", "moon"],
    shot=5,
    protocol="generalized",
)
model = dict(
    backbone=dict(depth=18, init_cfg=dict(weights="resnet18.a1_in1k")),
    rpn_head=dict(in_channels=256, feat_channels=128, anchor_generator=dict(scales=[3, 4.5], ratios=[1.0, 2.0])),
    roi_head=dict(
        bbox_roi_extractor=dict(output_size=4),
        shared_head=dict(depth=18, init_cfg=dict(weights="resnet18.a1_in1k")),
        bbox_head=dict(in_channels=512, num_classes=9),
    ),
    calibration=dict(size=(384, 288), surround=0.0, ridge=None),
    train_cfg=dict(rpn_proposal=dict(nms_pre=200, max_per_img=60), rcnn=dict(sampler=dict(num=24))),
    test_cfg=dict(rpn=dict(nms_pre=200, max_per_img=30)),
)
_base_.train_dataloader.dataset.pipeline[2].scales = [(256, 192)]
_base_.test_dataloader.dataset.pipeline[1].scale = (256, 192)
_base_.custom_hooks[1].update(size=64, max_per_class=30)

train_cfg = dict(max_iters=140)
optim_wrapper = dict(optimizer=dict(lr=0.003))  # at 0.01, rounding alone can move a short run by 20 points
score_threshold = 0.4
base_stage = dict(train_cfg=dict(max_iters=280), optim_wrapper=dict(optimizer=dict(lr=4e-4)))
