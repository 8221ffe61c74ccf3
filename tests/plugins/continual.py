import pytest

from fsdet_ext.bundled import get_configs_directory
from fsdet_ext.cli import main
from fsdet_ext.data.portals import write_portals

TINY_CONFIG = """
_base_ = {base!r}
few_shot = dict(data_root={root!r}, shot=5)
model = dict(backbone=dict(base_channels=8, stem_channels=8, init_cfg=dict(weights=None)),
    rpn_head=dict(in_channels=32), roi_head=dict(bbox_head=dict(in_channels=32)),
    test_cfg=dict(rpn=dict(max_per_img=4)))
precision = "fp32"
score_threshold = 0.01
train_cfg = dict(max_iters=6)
custom_hooks = [dict(type="GuidanceHook", strength=10.0, interval=4)]
default_hooks = dict(checkpoint=dict(interval=3))
"""


@pytest.fixture(scope="session")
def portals(tmp_path_factory):
    root = tmp_path_factory.mktemp("portals")
    write_portals(root, 0, train=6, val=4, length=36)
    return root


@pytest.fixture(scope="session")
def mcnn_config(portals):
    path = portals / "tiny.py"
    path.write_text(
        TINY_CONFIG.format(base=str(get_configs_directory() / "continual/mcnn_lls.py"), root=str(portals / "pictures"))
    )
    return path


@pytest.fixture(scope="session")
def mcnn(tmp_path_factory, mcnn_config, cache):
    """A nearly untrained model, which reports every proposal."""
    directory = tmp_path_factory.mktemp("mcnn")
    assert main(["train", str(mcnn_config), "--work-dir", str(directory)]) == 0
    return directory / "model.safetensors"
