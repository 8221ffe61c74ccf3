import pytest
from mmengine.config import Config

import fsdet_ext.models.backbones.frozen_encoder  # noqa: F401 (registers it)
from fsdet_ext.engine.config import apply_options, parse_options
from fsdet_ext.errors import FsdetError


def build_config(*pairs):
    cfg = Config(dict(model=dict(type="FrozenEncoder", alpha=1), hooks=[dict(scale=1)], base_stage=dict(model=dict())))
    apply_options(cfg, parse_options(pairs))
    return cfg


def test_known_keys_and_constructor_arguments_are_merged():
    cfg = build_config("hooks.0.scale=0.5", "model.patches=(4,3)", "base_stage.model.alpha=None")
    assert (cfg.hooks[0].scale, cfg.model.patches, cfg.base_stage.model) == (0.5, (4, 3), {"alpha": None})


def test_validation_can_be_enabled_by_an_option():
    assert build_config("val_cfg.type=ValLoop").val_cfg == {"type": "ValLoop"}


@pytest.mark.parametrize(
    ("pair", "hint"),
    [
        ("alpha=2", "model.alpha"),
        ("modle.alpha=2", "model.alpha"),
        ("model.alpah=2", "model.alpha"),
        ("model.pathces=2", "model.patches"),
        ("hooks.1.scale=2", "hooks.0.scale"),
        ("model.alpha", "KEY=VALUE"),
        ("model.alpha=[1", "KEY=VALUE"),
    ],
)
def test_an_unknown_key_is_rejected_with_the_nearest_match(pair, hint):
    with pytest.raises(FsdetError, match=hint):
        build_config(pair)
