# The default: ridge regression on frozen DINOv2-S. It needs no training. `fsdet fit` runs it on class directories.
_base_ = "../_base_/episodes.py"

few_shot = dict(data_root="data/NEU-DET")
model = dict(
    size=224,
    backbone=dict(type="FrozenSummary", name="vit_small_patch14_dinov2.lvd142m", weights="pretrained"),
    head=dict(type="RidgeHead", ridge=0.3, tolerance=1.25),
)
test_dataloader = dict(
    batch_size=8,
    num_workers=None,
    dataset=dict(
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="ToSquare", size=224, mode="squash"),
            dict(type="PackInputs"),
        ]
    ),
)
train_cfg = dict(max_iters=0)
