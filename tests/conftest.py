import json
import os
import sys
import zlib
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from fsdet_ext.bundled import get_configs_directory
from fsdet_ext.cli import main
from fsdet_ext.data.scenes import write_scenes

# Only `-m gpu` sees a GPU: the other tests expect a CPU's exact results.
if not {"gpu", "-mgpu"} & set(sys.argv) and "PYTEST_XDIST_WORKER" not in os.environ:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
from mmengine.runner import set_random_seed

import fsdet_ext.det  # noqa: F401 (must precede mmdet)

pytest_plugins = [
    f"tests.plugins.{name}" for name in ("classification", "continual", "detection", "fit", "labeling", "live")
]

settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=40,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],  # a busy machine is no fault
)
settings.load_profile("seeded")

TINY = """
_base_ = {base!r}
few_shot = dict(data_root={root!r}, base_classes=["disc", "square"], novel_classes=["star", "moon"], shot=2)
model = dict(
    backbone=dict(base_channels=16, stem_channels=16, init_cfg=dict(weights=None)),
    rpn_head=dict(in_channels=64, feat_channels=16, anchor_generator=dict(scales=[1.5, 2.5])),
    roi_head=dict(
        shared_head=dict(stage=1, init_cfg=dict(weights=None)),
        bbox_head=dict(in_channels=128, reg_class_agnostic=False),
    ),
    calibration=dict(backbone="test_convnext", weights=None, size=(96, 64)),
    train_cfg=dict(rcnn=dict(sampler=dict(num=8))),
    test_cfg=dict(rpn=dict(max_per_img=8)),
)
_base_.train_dataloader.dataset.pipeline[2].scales = [(96, 64)]
_base_.test_dataloader.dataset.pipeline[1].scale = (96, 64)
_base_.custom_hooks[1].update(size=32, max_per_class=3)
precision = "fp32"
score_threshold = 0.0
train_dataloader = dict(batch_size=1)
train_cfg = dict(max_iters=4, effective_batch=2)
default_hooks = dict(checkpoint=dict(interval=2))
base_stage = dict(train_cfg=dict(max_iters=2, effective_batch=2))
"""

TINY_FROZEN = """
_base_ = {base!r}
few_shot = dict(data_root={root!r}, train_sets=["2007/train"], test_set="2007/test", shot=2,
    base_classes=["disc", "square"], novel_classes=["star", "moon"])
model = dict(backbone=dict(name="test_vit", weights=None, patches=48), channels=12)
precision = "fp32"
score_threshold = 0.0
train_cfg = dict(effective_batch=2, max_iters=1)
default_hooks = dict(checkpoint=dict(interval=2))
base_stage = dict(train_cfg=dict(max_iters=3, effective_batch=2))
"""


def pytest_collection_modifyitems(items):
    """Long test files run first, or one worker would end a minute after the other."""
    long_files = {"commands", "configs", "train", "faults", "fitting", "docs", "runs", "sweep"}
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in long_files)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """The random numbers of a test and its fixtures must not depend on which tests ran before in the same worker."""
    set_random_seed(zlib.crc32(item.nodeid.encode()))


@pytest.fixture(scope="session", autouse=True)
def cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FSDET_CACHE", str(directory))
        yield directory


@pytest.fixture(scope="session")
def repo():
    return Path(__file__).parents[1]


@pytest.fixture(scope="session")
def real_data():
    if "FSDET_TEST_DATA" not in os.environ:
        pytest.skip("set FSDET_TEST_DATA to the directory of real test data")
    return Path(os.environ["FSDET_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    shapes = ["disc", "square", "star", "moon"]
    write_scenes(root, {"train": [shapes] * 12, "test": [shapes] * 5}, size=(120, 90))
    return root


@pytest.fixture(scope="session")
def tiny_config(tmp_path_factory, scenes):
    """Huang et al.'s whole recipe with random weights, small enough to train in a second."""
    path = tmp_path_factory.mktemp("config") / "tiny.py"
    path.write_text(TINY.format(base=str(get_configs_directory() / "fsod" / "demo.py"), root=str(scenes)))
    return path


@pytest.fixture(scope="session")
def trained(tmp_path_factory, tiny_config, cache):
    """The work directory of a finished run. Read it; do not change it."""
    directory = tmp_path_factory.mktemp("trained")
    assert main(["train", str(tiny_config), "--work-dir", str(directory)]) == 0
    return directory


@pytest.fixture(scope="session")
def frozen_config(tmp_path_factory, scenes):
    """The frozen detector on a tiny transformer with random weights."""
    path = tmp_path_factory.mktemp("config") / "frozen.py"
    path.write_text(
        TINY_FROZEN.format(base=str(get_configs_directory() / "fsod/frozen/voc_split1_1shot.py"), root=str(scenes))
    )
    return path


@dataclass
class Outcome:
    status: int
    out: str
    err: str


@pytest.fixture
def fsdet(capsys):
    """Runs the command in this process, and checks its exit status."""

    def run(*args, status=0):
        capsys.readouterr()
        outcome = Outcome(main([str(arg) for arg in args]), *capsys.readouterr())
        assert outcome.status == status, outcome.out + outcome.err
        return outcome

    return run


@pytest.fixture
def exporter():
    return (pytest.importorskip if sys.version_info >= (3, 15) else import_module)("onnxruntime")


@pytest.fixture
def read():
    return lambda path: json.loads(Path(path).read_text(encoding="utf-8"))


@pytest.fixture
def write_coco():
    """Writes image records as a COCO annotation file."""

    def write(path, images, classes):
        boxes = [(index, box) for index, image in enumerate(images) for box in image.boxes]
        stored = {
            "info": {},
            "images": [
                {"id": index, "file_name": p.path, "width": p.width, "height": p.height}
                for index, p in enumerate(images)
            ],
            "categories": [{"id": number, "name": name} for number, name in enumerate(classes, 1)],
            "annotations": [
                {
                    "id": number,
                    "image_id": index,
                    "category_id": classes.index(box.label) + 1,
                    "bbox": [*box.xyxy[:2], box.xyxy[2] - box.xyxy[0], box.xyxy[3] - box.xyxy[1]],
                    "area": (box.xyxy[2] - box.xyxy[0]) * (box.xyxy[3] - box.xyxy[1]),
                    "iscrowd": int(box.crowd),
                }
                for number, (index, box) in enumerate(boxes, 1)
            ],
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(stored))
        return stored

    return write
