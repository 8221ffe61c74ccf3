# ProtoNet at CPU scale: 32-pixel images, a narrow ResNet-12, and one short training at 5 shots for every test.
_base_ = "../baselines/protonet.py"

few_shot = dict(data_root="data/tiny-imagenet")
model = dict(size=32, backbone=dict(widths=(16, 32, 64, 128)))
train_dataloader = dict(
    num_workers=None,
    dataset=dict(
        shot=5,
        queries=5,
        image_count=50,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="RandomResizedCrop", scale=32, crop_ratio_range=(0.6, 1.0), interpolation="area"),
            dict(type="RandomFlip", prob=0.5),
        ],
    ),
)
test_dataloader = dict(
    num_workers=None,
    dataset=dict(
        pipeline=[dict(type="LoadImageFromFile"), dict(type="ToSquare", size=32, mode="crop"), dict(type="PackInputs")]
    ),
)
train_cfg = dict(max_iters=1600)
optim_wrapper = dict(optimizer=dict(lr=0.002, fused=True))
param_scheduler = dict(_delete_=True, type="WarmupDropLR", warmup=0.02, decay=0.5)
custom_hooks = [dict(type="KeepBestHook", interval=400, episodes=300)]
default_hooks = dict(logger=dict(interval=200))
