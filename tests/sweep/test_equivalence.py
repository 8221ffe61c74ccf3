import pytest

from fsdet_ext.apis.detection.benchmark.task import DetectionTask
from fsdet_ext.bundled import find_config
from fsdet_ext.engine.config import format_config, read_config
from fsdet_ext.sweep.equivalence import are_configs_equivalent


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("'num_workers': None", "'num_workers': 2", True),
        ("'val_holdout': 0.1", "", True),
        ("LoadImageFromFile", "LoadPicture", True),
        ("'lr': 0.01", "'lr': 0.03", False),
        ("'shot': 1", "'shot': 2", False),
        ("resume = False", "resume = bool(0)", False),
    ],
)
def test_only_settings_that_change_the_result_differ(old, new, expected):
    text = format_config(read_config(find_config("fsod/voc_split1_1shot.py")))
    assert old in text
    stored_text = text.replace(old if new else f"{old},", new)
    assert are_configs_equivalent(DetectionTask(), stored_text, text) == expected
