# Xu et al. on CUB-200-2011.
_base_ = "afp_acl2n.py"

few_shot = dict(data_root="data/CUB_200_2011")
