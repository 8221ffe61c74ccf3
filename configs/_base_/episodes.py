# 5-way episodes on miniImageNet, with ProtoNet on ResNet-12. An iteration is one update on `effective_batch` episodes.
_base_ = "runtime.py"

custom_imports = dict(imports=["fsdet_ext.cls"])
default_scope = "mmpretrain"

few_shot = dict(
    data_root="data/mini-imagenet",
    test_root=None,
    test_set="novel",
    way=5,
    shot=1,
    queries=15,
    episodes=2000,
    protocol="novel",
    support_seed=0,
    holdout=None,
    novel_classes=None,
)
model = dict(
    type="FewShotClassifier",
    size=84,
    # "auto" takes a timm backbone's statistics, and ImageNet's for any other. Or give RGB values from 0 to 255.
    data_preprocessor=dict(type="ImgDataPreprocessor", mean="auto", std="auto", bgr_to_rgb=True, non_blocking=True),
    backbone=dict(type="ResNet12"),
    head=dict(type="ProtoNetHead"),
)

train_dataloader = dict(
    num_workers=4,
    persistent_workers=False,
    pin_memory=None,  # on CUDA only
    collate_fn=dict(type="collate_episode"),
    dataset=dict(
        type="EpisodeDataset",
        way=None,  # way, shot and queries: None takes the value in `few_shot`
        shot=None,
        queries=None,
        image_count=128,  # the batch size of a non-episodic head
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="RandomResizedCrop", scale=84, crop_ratio_range=(0.3, 1.0), backend="pillow"),
            dict(type="RandomFlip", prob=0.5),
            dict(type="ColorJitter", brightness=0.4, contrast=0.4, saturation=0.4, backend="cv2"),
        ],
    ),
)
test_dataloader = dict(
    batch_size=64,
    num_workers=4,
    persistent_workers=False,
    pin_memory=None,  # on CUDA only
    sampler=dict(type="DefaultSampler", shuffle=False),
    collate_fn=dict(type="default_collate"),
    dataset=dict(
        type="ImageListDataset",
        pipeline=[dict(type="LoadImageFromFile"), dict(type="ToSquare", size=84, mode="crop"), dict(type="PackInputs")],
    ),
)

train_cfg = dict(type="UpdateLoop", effective_batch=1, max_iters=20000)
optim_wrapper = dict(type="GuardedOptimWrapper", max_norm=None, optimizer=dict(type="Adam", lr=0.001))
param_scheduler = dict(type="StepLR", step_size=2000, gamma=0.5)
custom_hooks = [dict(type="KeepBestHook", interval=500, episodes=300)]
shared_stages = None  # a directory that caches trained stages between runs; a sweep sets it
