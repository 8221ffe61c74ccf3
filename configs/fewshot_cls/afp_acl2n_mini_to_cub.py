# Xu et al. across domains: all 100 classes of miniImageNet train, and CUB's validate and test.
_base_ = "afp_acl2n.py"

few_shot = dict(test_root="data/CUB_200_2011")
