"""Resolution, tiles and stored examples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fsdet_ext.apis.detection.fit import samples
from fsdet_ext.apis.detection.fit.training import limit_negatives
from fsdet_ext.datasets.resolution import choose_pixel_size, choose_resolution
from fsdet_ext.engine.model_file import StoredModel
from fsdet_ext.engine.tensor_store import TensorStore
from fsdet_ext.structures import tiling
from fsdet_ext.structures.annotations import Box, ImageRecord
from fsdet_ext.structures.detections import DetectionArrays

IMAGE_SIZES = st.tuples(st.integers(40, 3000), st.integers(40, 3000))


@given(IMAGE_SIZES, st.integers(100, 700), st.tuples(*[st.floats(0, 1)] * 4))
def test_any_object_is_reported_once_from_the_tiles(image_size, tile_size, fractions):
    box_size = 2 + (np.array(image_size) - 2) * np.array(fractions[:2]) ** 3
    top_left = (image_size - box_size) * fractions[2:]
    box = Box("a", (*top_left, *(top_left + box_size)))
    windows = tiling.plan_windows(image_size, tile_size)
    detections = []
    for window in windows:  # a perfect detector of the object's visible region
        cropped = samples.crop_box(box, window.box, 0)
        bboxes = np.reshape([cropped.xyxy] if cropped else [], (-1, 4))
        detections.append(DetectionArrays(bboxes, np.ones(len(bboxes)), np.zeros(len(bboxes), int)))
    np.testing.assert_allclose(tiling.merge_detections(detections, windows).bboxes, [box.xyxy], atol=0.01)


def test_the_resolution_follows_the_object_size():
    def choose_for(image_size, box_size):
        return choose_resolution([ImageRecord("", *image_size, (Box("a", (0, 0, box_size, box_size)),))])

    assert choose_for((200, 200), 50) == (425, 0) and choose_for((4000, 3000), 900) == (750, 0)
    assert choose_for((640, 480), 35) == (1200, 0) and choose_for((6000, 4000), 36) == (900, 432)


def test_tiles_show_every_box_and_represent_the_empty_tiles(tmp_path):
    image = Image.new("RGB", (1500, 900))
    boxes = tuple(Box("a", (x, 400, x + 20, 420)) for x in (0, 190, 1480))
    for box in boxes:
        image.paste("white", box.xyxy)
    image.save(tmp_path / "a.png")
    records = [ImageRecord(str(tmp_path / "a.png"), 1500, 900, boxes)]
    tiles = samples.cut_samples(records, 100, 200, 12, partial=False)
    assert len(tiles) <= 12 and sum(len(tile.boxes) for tile in tiles) >= 3
    for tile in samples.decode_examples(samples.attach_examples(StoredModel({}, {"run": {}}), tiles)):
        assert all(np.mean(tile.image.crop(box.xyxy)) > 200 for box in tile.boxes)
        assert tile.boxes or tile.weight > 5
    assert all(tile.boxes for tile in samples.cut_samples(records, 100, 200, 12, partial=True))


def test_the_pixel_size_follows_the_median_box_unless_a_class_is_small():
    def choose_for(*box_sizes):
        boxes = tuple(Box(str(size), (0, 0, size, size)) for size in box_sizes)
        return choose_pixel_size([ImageRecord("", 1000, 1000, boxes)], 0)

    assert [choose_for(100), choose_for(200, 200, 40), choose_for(900), choose_for(10)] == [600, 600, 160, 1024]


def test_a_tile_grows_only_to_save_windows():
    """Two tiles that overlap by a quarter cover 1.75 times their size: 640 pixels from 366 on."""
    assert tiling.enlarge_tile([(640, 512)], 330) == 370
    assert tiling.enlarge_tile([(640, 512)], 370) == 370


def test_every_image_is_used_and_only_the_stored_examples_are_limited(tmp_path):
    records = []
    for index in range(300):
        Image.new("RGB", (8, 8), (index % 256, index // 256, 0)).save(tmp_path / f"{index}.png")
        boxes = (Box("rare" if index == 0 else "common", (1, 1, 5, 5)),) * (index < 200)
        records.append(ImageRecord(str(tmp_path / f"{index}.png"), 8, 8, boxes))
    all_samples = samples.cut_all_samples(records, 100, 0, False, None, TensorStore())
    model = samples.attach_examples(StoredModel({}, {"run": {}}), all_samples, 40)
    labels = [box.label for sample in samples.decode_examples(model) for box in sample.boxes]
    assert len(all_samples) == len(model.info["run"]["sources"]) == 300
    assert (len(model.examples), labels.count("rare"), labels.count("common")) == (40, 1, 29)


def test_many_negatives_fill_a_third_of_the_batches():
    assert limit_negatives([1, 0.5, 1, 2], [True, True, False, False]) == pytest.approx([1, 0.5, 0.25, 0.5])
    assert limit_negatives([2, 2, 1], [True, True, False]) == [1, 1, 0.5]
