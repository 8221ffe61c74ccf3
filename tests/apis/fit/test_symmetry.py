"""Classes that a flip or a rotation turns into each other."""

import numpy as np
import pytest

from fsdet_ext.apis.detection.fit import symmetry
from fsdet_ext.apis.detection.fit.augmented_copies import Augmentations
from fsdet_ext.apis.detection.fit.samples import Sample
from fsdet_ext.data.scenes import SHAPES
from tools.write_stress_scenes import SceneSet, draw_scene

ARROW = SHAPES["arrow"]()
OUTLINES = {"right": ARROW, "left": -ARROW, "up": -1j * ARROW, "moon": SHAPES["moon"](), "disc": SHAPES["disc"]()}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("names", "transforms", "expected"),
    [
        (["left", "right", "up", "disc"], [symmetry.mirror_crops], {"left", "right"}),
        (["right", "moon", "disc"], [symmetry.mirror_crops], set()),
        (["right", "up", "disc"], symmetry.ROTATIONS, {"right", "up"}),
    ],
)
def test_only_classes_that_map_onto_each_other_are_confusable(names, transforms, expected, seed):
    scenes = SceneSet({name: (OUTLINES[name], None) for name in names}, 4 * len(names), (320, 240))
    image, boxes = draw_scene(scenes, np.random.default_rng(seed))
    crops = symmetry.collect_crops([Sample(image, tuple(boxes), "")])
    assert symmetry.find_confusable_classes(crops, transforms) == expected


def test_one_unmirrored_class_keeps_its_image_from_being_flipped():
    augmentations = Augmentations(mirrored=["cell", "cat"], rotated=["cell", "spiral"])
    cases = ["cell"], ["cell", "cat"], ["cell", "left"], ["spiral"]
    expected = [(True, True), (True, False), (False, False), (False, False)]
    assert list(map(augmentations.get_flippable_axes, cases)) == expected
