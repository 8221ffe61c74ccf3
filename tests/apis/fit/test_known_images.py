from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from fsdet_ext.apis.detection.fit import samples
from fsdet_ext.apis.detection.fit.known_images import replace_known_images
from fsdet_ext.data.scenes import make_scene
from fsdet_ext.structures.annotations import Box, ImageRecord


@pytest.fixture
def records(tmp_path):
    records = []
    for seed in range(3):
        image, boxes = make_scene(np.random.default_rng(seed), ["star"], (600, 400))
        image.save(path := tmp_path / f"{seed}.png")
        records.append(ImageRecord(str(path), *image.size, tuple(boxes)))
    return records


def store(records, tile_size):
    return samples.cut_samples(records, 200, tile_size, 100, partial=False)


@pytest.mark.parametrize("tile_size", [0, 250])
@pytest.mark.parametrize("recompressed", [False, True])
def test_an_image_that_comes_again_replaces_all_of_its_samples(records, tmp_path, tile_size, recompressed):
    stored = store(records, tile_size)
    repeated = records[0]
    if recompressed:
        Image.open(repeated.path).save(tmp_path / "copy.jpg", quality=90)
        repeated = replace(repeated, path=str(tmp_path / "copy.jpg"))
    result = replace_known_images(stored, [repeated], tile_size, None, keep_other_objects=False)
    assert result.kept == [sample for sample in stored if sample.source != stored[0].source] != stored
    assert result.removed_counts == {"star": len(repeated.boxes)} and len(result.known_sources) == 1


@pytest.mark.parametrize("tile_size", [0, 250])
def test_labels_of_a_new_class_replace_only_the_boxes_that_they_cover(records, tile_size):
    stored = store(records[:1], tile_size)
    first, *others = records[0].boxes
    relabeled = records[0].replace_boxes([Box("moon", first.xyxy)])
    result = replace_known_images(stored, [relabeled], tile_size, None, keep_other_objects=True)
    assert result.removed_counts == {"star": 1} and sum(len(sample.boxes) for sample in result.kept) >= len(others)


def test_a_fixed_cameras_image_with_a_small_change_is_a_new_image(records, tmp_path):
    image = Image.open(records[0].path)
    image.paste("white", (300, 200, 308, 208))
    image.save(path := tmp_path / "next.png")
    stored = store(records, 0)
    result = replace_known_images(stored, [replace(records[0], path=str(path))], 0, None, keep_other_objects=False)
    assert result.kept == stored and not result.known_sources
