# The frozen detector on your data in COCO format. Every annotated category that is not novel is a base class.
#   fsdet train fsod/custom_coco.py --data-root DIR --shot 5 --cfg-options 'few_shot.novel_classes=[tram,scooter]'
_base_ = "frozen/voc_split1_1shot.py"

few_shot = dict(
    dataset="coco",
    data_root="data/custom",
    train_sets=["train.json"],  # in data_root or in data_root/annotations
    test_set="test.json",
    novel_classes=["your_novel_class"],
)
test_evaluator = dict(style="coco")
