# CLFS at CPU scale: 64-pixel images, half of the width, and a short training at 5 shots for every test.
_base_ = "../clfs.py"

few_shot = dict(data_root="data/neu-det")
model = dict(size=64, backbone=dict(stem_channels=32, base_channels=32))
_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="ToSquare", size=64, mode="pad", grayscale=True),
    dict(type="PackInputs"),
]
train_dataloader = dict(num_workers=None, dataset=dict(shot=5, pipeline=_pipeline))
test_dataloader = dict(num_workers=None, dataset=dict(pipeline=_pipeline))
train_cfg = dict(max_iters=300)
param_scheduler = dict(step_size=100)
default_hooks = dict(logger=dict(interval=100))

# For `fsdet sweep`: the authors' ablation.
variants = {
    "ProtoNet": {"model.head": dict(_delete_=True, type="ProtoNetHead")},
    "contrast": {"model.head.label_embedding": False},
    "label-embedding": {"model.head.contrast": False},
    "all": {},
}
