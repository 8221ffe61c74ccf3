# The frozen detector on COCO: 60 base classes, and VOC's 20 as novel. Not tuned; these are VOC's settings, enlarged.
_base_ = "voc_split1_1shot.py"

few_shot = dict(
    dataset="coco",
    data_root="data/coco",
    train_sets=["cocosplit/datasplit/trainvalno5k.json"],
    test_set="cocosplit/datasplit/5k.json",
)
model = dict(num_classes=80)
test_evaluator = dict(style="coco")
base_stage = dict(train_cfg=dict(max_iters=6000))
