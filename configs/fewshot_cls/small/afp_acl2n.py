# Xu et al.'s method at CPU scale.
_base_ = "protonet.py"

model = dict(
    backbone=dict(type="AFPResNet10", block="afp", weighting="softmax", stem_stride=2),
    head=dict(type="ACL2NHead", scale=1.0),
)

# For `fsdet sweep`: the authors' ablation.
_plain = {"model.head.type": "ProtoNetHead", "model.head.scale": 1.0}
variants = {
    "ProtoNet": {"model.backbone.block": "basic", **_plain},
    "SE": {"model.backbone.block": "se", **_plain},
    "AFP": _plain,
    "ACL2N": {"model.backbone.block": "basic"},
    "all": {},
    "fixed-weights": {"model.backbone.weighting": "fixed"},
    "unnormalised-weights": {"model.backbone.weighting": "unnormalised"},
}
