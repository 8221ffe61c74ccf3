# Guo and Zhang's transfer to railway images: 20-way training, Manhattan distance, and class directories to test on.
_base_ = "centre_tuning.py"

few_shot = dict(test_root="data/railway")
model = dict(head=dict(distance="manhattan"))
train_dataloader = dict(dataset=dict(way=20))
