# The CPU-sized config on COCO. Its base stage sees a small fraction of the training set: raise max_iters if you can.
_base_ = "voc_split1_1shot.py"

few_shot = dict(
    dataset="coco",
    data_root="data/coco",
    train_sets=["cocosplit/datasplit/trainvalno5k.json"],
    test_set="cocosplit/datasplit/5k.json",
)
model = dict(roi_head=dict(bbox_head=dict(num_classes=20)))
test_evaluator = dict(style="coco")
