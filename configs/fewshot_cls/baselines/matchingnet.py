# MatchingNet (Vinyals et al., 2016) on miniImageNet, with ResNet-12.
_base_ = "../../_base_/episodes.py"

model = dict(head=dict(type="MatchingNetHead", context=True))
