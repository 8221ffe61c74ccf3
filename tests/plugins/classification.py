import numpy as np
import pytest
from PIL import Image

import fsdet_ext.cls  # noqa: F401 (registers the components)
from fsdet_ext.bundled import get_configs_directory

TINY = """
_base_ = {base!r}
few_shot = dict(data_root={root!r}, way=3, shot=2, queries=2, episodes=40)
model = dict(size=16, backbone=dict(widths=(8, 8)), head=dict(test_cfg=dict(passes=2)))
_base_.train_dataloader.dataset.pipeline[1].scale = 16
_base_.test_dataloader.dataset.pipeline[1].size = 16
train_dataloader = dict(dataset=dict(shot=2, queries=2, image_count=12))
precision = "fp32"
train_cfg = dict(max_iters=4, effective_batch=2)
custom_hooks = [dict(type="KeepBestHook", interval=2, episodes=10)]
default_hooks = dict(checkpoint=dict(interval=2))
base_stage = dict(train_cfg=dict(max_iters=3, effective_batch=2))
"""


@pytest.fixture(scope="session")
def write_class_images():
    """Writes noisy images whose color depends on `class_index`."""

    def write(directory, class_index, count=6, start=0):
        directory.mkdir(parents=True, exist_ok=True)
        color = np.array([class_index % 3, class_index // 3 % 3, class_index // 9 % 3]) * 100 + 25
        for index in range(start, start + count):
            noise = np.random.default_rng([class_index, index]).integers(-20, 20, (24, 20, 3))
            Image.fromarray((color + noise).astype(np.uint8)).save(directory / f"{index}.png")

    return write


@pytest.fixture(scope="session")
def color_dataset(tmp_path_factory, write_class_images):
    root = tmp_path_factory.mktemp("color_dataset")
    for class_index, split in enumerate(["base"] * 4 + ["val"] * 3 + ["novel"] * 3):
        write_class_images(root / split / f"c{class_index}", class_index * 2, 14 if split == "base" else 7)
    return root


@pytest.fixture(scope="session")
def episodic_config(tmp_path_factory, color_dataset):
    """Guo and Zhang's full method, small enough to train in a second."""
    path = tmp_path_factory.mktemp("config") / "episodic.py"
    path.write_text(
        TINY.format(base=str(get_configs_directory() / "fewshot_cls/small/centre_tuning.py"), root=str(color_dataset))
    )
    return path
