# The frozen detector on DINOv2-B.
_base_ = "voc_split1_1shot.py"

model = dict(backbone=dict(name="vit_base_patch14_dinov2.lvd142m"))
