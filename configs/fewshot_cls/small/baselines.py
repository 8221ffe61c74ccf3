# The five baselines at CPU scale, for `fsdet sweep`. All train on the same number of images.
_base_ = "protonet.py"

variants = {
    "ProtoNet": {},
    "MatchingNet": {"model.head": dict(_delete_=True, type="MatchingNetHead")},
    "RelationNet": {"model.head": dict(_delete_=True, type="RelationNetHead", width=32)},
    "Baseline++": {"model.head": dict(_delete_=True, type="BaselinePlusHead")},
    "SimpleShot": {"model.head": dict(_delete_=True, type="SimpleShotHead")},
}
