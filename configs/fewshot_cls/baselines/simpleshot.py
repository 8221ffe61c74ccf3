# SimpleShot (Wang et al., 2019) on miniImageNet, with ResNet-12.
_base_ = "../../_base_/episodes.py"

model = dict(head=dict(type="SimpleShotHead"))
