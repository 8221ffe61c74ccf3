# mmdet's RetinaNet (Lin et al., ICCV 2017) on ResNet-50 FPN, fine-tuned with its backbone frozen. Not tuned.
_base_ = ["mmdet::_base_/models/retinanet_r50_fpn.py", "../../_base_/voc.py"]

model = dict(
    backbone=dict(init_cfg=dict(_delete_=True, type="TimmWeights", weights="resnet50.tv_in1k")),
    bbox_head=dict(num_classes=5),
)
frozen = ["backbone"]
optim_wrapper = dict(max_norm=35.0, optimizer=dict(lr=0.005))
param_scheduler = dict(warmup=0.1)

base_stage = dict(optim_wrapper=dict(max_norm=35.0, optimizer=dict(lr=0.01)))  # mmdet's learning rate for RetinaNet
