# CLFS (Wu et al., 2024) on NEU: 4 base and 2 novel classes, tested together. Queries equal shots.
_base_ = "../_base_/episodes.py"

few_shot = dict(data_root="data/NEU-DET", shot=5, queries=None, protocol="generalized")
model = dict(
    size=150,
    backbone=dict(type="ResNet", depth=18, num_stages=2, strides=(1, 2), dilations=(1, 1), out_indices=(1,)),
    head=dict(type="CLFSHead", metric_weight=0.2, temperature=2.0, contrast=True, label_embedding=True),
)
_pipeline = [
    dict(type="LoadImageFromFile"),
    dict(type="ToSquare", size=150, mode="pad", grayscale=True),
    dict(type="PackInputs"),
]
train_dataloader = dict(dataset=dict(way=4, pipeline=_pipeline))
test_dataloader = dict(dataset=dict(pipeline=_pipeline))
train_cfg = dict(max_iters=10000)  # Wu et al. give no iteration count
