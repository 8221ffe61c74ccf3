import numpy as np
import pytest

from fsdet_ext.cli import main
from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.data.scenes import make_scene


@pytest.fixture(scope="session")
def write_shapes():
    def write(directory, classes, count, seed):
        directory.mkdir(parents=True)
        for index in range(count):
            image, boxes = make_scene(np.random.default_rng([seed, index]), classes, (160, 120))
            image.save(directory / f"{seed}_{index}.png")
            write_annotation(directory / f"{seed}_{index}.xml", image.size, boxes)
        return directory

    return write


@pytest.fixture(scope="session")
def small_fit(tmp_path_factory, write_shapes):
    """A directory with `data` and an accurate detector of it, `m.safetensors`, at a low resolution."""
    root = tmp_path_factory.mktemp("small_fit")
    write_shapes(root / "data/train", ["star", "disc"], 4, 0)
    write_shapes(root / "data/test", ["star", "disc"], 4, 1)
    options = "model.backbone.patches=108", "views=1", "folds=2", "train_cfg.max_iters=4"
    options += ("pixel_training.train_cfg.max_iters=2",)
    assert main(["fit", str(root / "data"), "-o", str(root / "m.safetensors"), "--cfg-options", *options]) == 0
    return root
