# Huang, Dou and Xiao (2024) on COCO: 60 base classes, and VOC's 20 as novel.
_base_ = "voc_split1_1shot.py"

few_shot = dict(
    dataset="coco",
    data_root="data/coco",
    train_sets=["cocosplit/datasplit/trainvalno5k.json"],
    test_set="cocosplit/datasplit/5k.json",
)
model = dict(roi_head=dict(bbox_head=dict(num_classes=20)))
test_evaluator = dict(style="coco")
_base_.train_dataloader.dataset.pipeline[2].scales = [(1333, side) for side in range(640, 801, 32)]

base_stage = dict(
    train_cfg=dict(max_iters=110000),
    param_scheduler=dict(warmup=1000 / 110000, drops=[85000 / 110000, 100000 / 110000]),
)
