# MCNN for objects of any shape: Faster R-CNN with PReLU and guidance, with some images held back for the stream.
_base_ = "baselines/faster_rcnn.py"

few_shot = dict(held_back=0.2)
model = dict(type="MCNN", rpn_head=dict(type="PReLURPNHead"))
custom_hooks = [dict(type="GuidanceHook", strength=0.1, interval=50)]
