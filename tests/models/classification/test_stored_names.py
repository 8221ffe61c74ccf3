import pytest
from mmengine.registry import init_default_scope
from mmpretrain.registry import MODELS

from fsdet_ext.structures.migrations import migrate_settings, migrate_state


@pytest.mark.parametrize(
    ("head", "old_names"),
    [
        (dict(type="CLFSHead"), ["head.pictures.weight", "head.labels.bias", "supports.labels"]),
        (dict(type="ACL2NHead"), ["head.unit.mean", "backbone.1.near.0.0.weight", "backbone.1.far.4.1.bias"]),
        (dict(type="RelationNetHead"), ["head.of_class.weight", "head.of_query.weight", "backbone.1.excite.fc1.bias"]),
        (dict(type="MatchingNetHead", context=True), ["head.supports.bias_hh_l0", "head.reader.weight_ih"]),
    ],
)
def test_tensor_names_of_version_1_map_to_the_model(head, old_names):
    init_default_scope("mmpretrain")
    backbone = dict(type="AFPResNet10", widths=(8,))
    state = MODELS.build(dict(type="FewShotClassifier", size=16, backbone=backbone, head=head)).state_dict()
    assert set(migrate_state(dict.fromkeys(old_names))) <= set(state)
    assert list(migrate_state(state)) == list(state)


def test_an_old_argument_overrides_its_inherited_new_name():
    settings = [
        dict(type="ToSquare", grey=False, grayscale=True),
        dict(type="CentreTuningHead", test_cfg=dict(batch=2)),
    ]
    assert migrate_settings(settings) == [
        dict(type="ToSquare", grayscale=False),
        dict(type="CentreTuningHead", test_cfg=dict(batch_size=2)),
    ]
