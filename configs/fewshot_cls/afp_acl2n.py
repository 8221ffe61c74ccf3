# Xu et al. (2022) on miniImageNet: a four-branch ResNet-10 and a learned feature transform. Epochs are 100 episodes.
_base_ = "../_base_/episodes.py"

few_shot = dict(queries=16)
model = dict(backbone=dict(type="AFPResNet10", block="afp", weighting="softmax"), head=dict(type="ACL2NHead"))
train_cfg = dict(max_iters=60000)  # at 5 shots Xu et al. train for 40,000
param_scheduler = None
