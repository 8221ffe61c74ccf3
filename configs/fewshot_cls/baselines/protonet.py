# ProtoNet (Snell et al., 2017) on miniImageNet, with ResNet-12.
_base_ = "../../_base_/episodes.py"

model = dict(head=dict(type="ProtoNetHead", distance="squared"))
