# ProtoNet on Omniglot, with Conv-4 on 28-pixel images. The test is the 20 official runs.
_base_ = "protonet.py"

few_shot = dict(data_root="data/omniglot", way=20, shot=1)
model = dict(size=28, backbone=dict(type="Conv4", widths=(64, 64, 64, 64)))
_pipeline = [dict(type="LoadImageFromFile"), dict(type="ToSquare", size=28), dict(type="PackInputs")]
train_dataloader = dict(dataset=dict(way=30, shot=1, queries=2, pipeline=_pipeline))
test_dataloader = dict(dataset=dict(pipeline=_pipeline))
train_cfg = dict(max_iters=600)
