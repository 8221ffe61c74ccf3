# CLFS on GC10: 7 base classes, and the 3 rarest as novel.
_base_ = "clfs.py"

few_shot = dict(data_root="data/GC10-DET")
train_dataloader = dict(dataset=dict(way=5))
