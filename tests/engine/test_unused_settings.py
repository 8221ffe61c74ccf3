import inspect

import pytest
from mmengine.config import Config
from mmengine.runner import Runner

from fsdet_ext.bundled import find_config
from fsdet_ext.engine.config import apply_options, read_config
from fsdet_ext.engine.runner_arguments import COMMON_KEYS, TEST_KEYS, TRAINING_KEYS
from fsdet_ext.engine.unused_settings import reject_unused_settings
from fsdet_ext.errors import FsdetError

FROZEN = "fsod/frozen/voc_split1_1shot.py"


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("fewshot_cls/frozen.py", "val_cfg", {}),
        ("continual/stream.py", "val_cfg", dict(type="ValLoop")),
        (FROZEN, "base_stage.train_cfg.val_begin", 5),
        (FROZEN, "default_hooks.checkpoint.save_best", "auto"),
        (FROZEN, "optim_wrapper.accumulative_counts", 2),
        (FROZEN, "base_stage.load_from", "model.safetensors"),
        (FROZEN, "train_cfg.val_interval", 100),
        (FROZEN, "train_dataloader.sampler", dict(type="InfiniteSampler")),
        (FROZEN, "auto_scale_lr.enable", True),
        (FROZEN, "data_preprocessor", dict(type="DetDataPreprocessor")),
        ("continual/mcnn.py", "load_from", "model.safetensors"),
        ("fewshot_cls/frozen.py", "score_threshold", 0.9),
        ("fit/detector.py", "val_dataloader", dict(batch_size=1)),
        ("fit/detector.py", "frozen", ["backbone"]),
        ("fit/classifier.py", "own_data.partial_labels", True),
    ],
)
def test_a_setting_without_effect_is_rejected_by_name(name, key, value):
    cfg = read_config(find_config(name))
    apply_options(cfg, {})
    cfg.merge_from_dict({key: value})
    with pytest.raises(FsdetError, match=f"'{key}' would have no effect"):
        apply_options(cfg, {})


@pytest.mark.parametrize(
    ("name", "key"),
    [("fit/classifier.py", "optim_wrapper.optimizer.lr"), ("continual/mcnn.py", "assigning.rpn.pos_weight")],
)
def test_an_option_for_an_inherited_setting_without_effect_is_rejected(name, key):
    with pytest.raises(FsdetError, match=f"'{key}' would have no effect"):
        apply_options(read_config(find_config(name)), {key: 0.5})


def test_every_runner_argument_is_passed_on_or_rejected():
    handled = {*COMMON_KEYS, *TRAINING_KEYS, *TEST_KEYS, "cfg", "log_level", "load_from"}
    values = {"auto_scale_lr": dict(enable=True), "data_preprocessor": {}, "experiment_name": "name"}
    assert inspect.signature(Runner).parameters.keys() - handled == values.keys()
    for key, value in values.items():
        with pytest.raises(FsdetError, match="would have no effect"):
            reject_unused_settings(Config({key: value}))


def test_helper_variables_and_disabled_settings_are_accepted():
    cfg = read_config(find_config("fsod/demo.py"))
    cfg.merge_from_dict(dict(val_cfg=None, train_pipeline=[1], data_preprocessor=cfg.model.data_preprocessor))
    cfg.auto_scale_lr = dict(enable=False, base_batch_size=16)
    apply_options(cfg, {"precision": "fp32"})
    assert cfg.precision == "fp32"
