_base_ = ["runtime.py", "schedule.py"]

few_shot = dict(
    dataset="voc",
    data_root="data/VOCdevkit",
    train_sets=["2007/trainval", "2012/trainval"],
    test_set="2007/test",
    split=1,
    shot=1,
    protocol="novel",
    support_seed=0,
    holdout=None,
    base_classes=None,
    novel_classes=None,
    bank=None,
    val_set=None,  # with `val_cfg`; None holds out the fraction `val_holdout` of the training images
    val_holdout=0.1,
)

# A run sets each data set's boxes and the head's `num_classes`.
# None selects the device's default: on CUDA 4 workers, pinned memory and test batches of 8; on a CPU 0, none and 1.
train_dataloader = dict(
    batch_size=4,  # the maximum number of images per step on one device
    num_workers=None,
    persistent_workers=False,
    pin_memory=None,
    dataset=dict(
        type="BoxListDataset",
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="LoadAnnotations"),
            dict(type="RandomChoiceResize", scales=[(1333, size) for size in range(480, 801, 32)], keep_ratio=True),
            dict(type="RandomFlip", prob=0.5),
            dict(type="PackDetInputs"),
        ],
    ),
)
test_dataloader = dict(
    batch_size=None,  # only images of one size are batched, so it does not change the results
    num_workers=None,
    persistent_workers=False,
    pin_memory=None,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(
        type="BoxListDataset",
        test_mode=True,
        pipeline=[
            dict(type="LoadImageFromFile"),
            dict(type="Resize", scale=(1333, 800), keep_ratio=True),
            dict(type="PackDetInputs"),
        ],
    ),
)
test_cfg = dict(type="TestLoop")
test_evaluator = dict(type="FewShotMetric", style="voc07")
