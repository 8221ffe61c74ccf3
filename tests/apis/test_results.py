"""The result objects, and frames from Python. The model is a fake."""

import gc
import io
import json
import pickle
import weakref
from collections.abc import Generator

import numpy as np
import pytest
from PIL import Image

from fsdet_ext import FsdetError
from fsdet_ext.apis import image_references
from fsdet_ext.apis.predictor import Predictor
from fsdet_ext.datasets.media.video import write_video
from fsdet_ext.visualization.draw import get_class_color

DETECTIONS = [
    {"label": "scratch", "score": 0.9, "box": [10.0, 30.0, 60.5, 70.0]},
    {"label": "dent", "score": 0.7, "box": [100.0, 40.0, 120.0, 60.0]},
    {"label": "scratch", "score": 0.6, "box": [130.0, 30.0, 150.0, 50.0]},
]
BOX_EDGE = 10, 60  # a pixel on the first box's left edge
BACKGROUND = 80, 90


class FakeDetector(Predictor):
    task = "detection"

    def __init__(self):
        self.classes = ["dent", "scratch", "stain"]
        self.intensity = None
        self.batch_size = 2
        self.images = []

    def _predict_batch(self, images, score_threshold):
        self.images += map(weakref.ref, images)
        return [[dict(item) for item in DETECTIONS if item["score"] >= (score_threshold or 0)] for _ in images]

    def count_live_images(self):
        gc.collect(1)
        return sum(image() is not None for image in self.images)


@pytest.fixture
def model():
    return FakeDetector()


def create_image(level=0):
    return Image.new("RGB", (160, 100), (level,) * 3)


def test_a_result_is_the_documented_list(model):
    result = model.predict(create_image())
    assert result == DETECTIONS and repr(result) == repr(DETECTIONS) and json.dumps(result) == json.dumps(DETECTIONS)
    content = pickle.dumps(result)
    assert len(content) < 1000
    assert pickle.loads(content) == DETECTIONS and pickle.loads(content).class_ids.tolist() == [1, 0, 1]


def test_arrays_and_counts(model):
    result = model.predict(create_image())
    assert result.boxes.tolist() == [[10, 30, 60.5, 70], [100, 40, 120, 60], [130, 30, 150, 50]]
    assert result.scores[result.labels == "scratch"].tolist() == [0.9, 0.6]
    assert result.count_by_class() == {"scratch": 2, "dent": 1} and result.count_by_class()["stain"] == 0
    del result[0]
    assert result.labels.tolist() == ["dent", "scratch"]
    empty = model.predict(create_image(), score_threshold=1)
    assert (empty.boxes.shape, empty.scores.shape, empty.labels.shape) == ((0, 4), (0,), (0,))


def test_to_supervision(model):
    pytest.importorskip("supervision")
    detections = model.predict(create_image()).to_supervision()
    assert detections.area.tolist() == [50.5 * 40, 400, 400]
    assert detections.class_id.tolist() == [1, 0, 1] and detections.confidence.tolist() == [0.9, 0.7, 0.6]
    assert detections[detections.class_id == 0]["class_name"].tolist() == ["dent"]
    assert len(model.predict(create_image(), score_threshold=1).to_supervision()) == 0


def test_each_result_is_drawn_on_its_image(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    create_image(10).save("a.png")
    array = np.array(create_image(20))
    results = model.predict(["a.png", array, create_image(30)])
    array[:] = 0
    monkeypatch.chdir("/")
    assert [result.plot().getpixel(BACKGROUND)[0] for result in results] == [10, 20, 30]
    assert results[0].plot().getpixel(BOX_EDGE) == get_class_color(1)
    assert Image.open(io.BytesIO(results[0]._repr_png_())).tobytes() == results[0].plot().tobytes()


def test_a_changed_file_is_not_drawn_on(model, tmp_path):
    create_image().save(tmp_path / "a.png")
    result = model.predict(tmp_path / "a.png")
    Image.new("RGB", (5, 5)).save(tmp_path / "a.png")
    with pytest.raises(FsdetError, match="has changed since the prediction"):
        result.plot()
    assert result._repr_png_() is None
    assert result.plot(create_image(7)).getpixel(BACKGROUND) == (7, 7, 7)


def test_results_of_paths_keep_no_image(model, tmp_path):
    create_image().save(tmp_path / "a.png")
    results = [*model.predict([tmp_path / "a.png"] * 20), model.predict(tmp_path / "a.png")]
    assert len(results) == 21 and model.count_live_images() == 0


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_RETAINED_PIXELS", 3 * 16_000), ("MAX_RETAINED_IMAGES", 3)])
def test_only_the_newest_in_memory_images_are_kept(model, monkeypatch, limit_name, limit):
    monkeypatch.setattr(image_references, limit_name, limit)
    results = [model.predict(create_image(level)) for level in range(10)]
    assert model.count_live_images() == 3
    assert results[7].plot().getpixel(BACKGROUND) == (7, 7, 7)
    with pytest.raises(FsdetError, match="no longer in memory"):
        results[6].plot()
    del results
    assert model.count_live_images() == 0


def test_a_classifiers_result_is_the_documented_dict(model, monkeypatch):
    monkeypatch.setattr(model, "_predict_batch", lambda images, score_threshold: [{"label": "stain", "score": 0.5}])
    result = model.predict(create_image())
    assert json.loads(json.dumps(result)) == pickle.loads(pickle.dumps(result)) == {"label": "stain", "score": 0.5}
    assert result.plot().getpixel((0, 100)) == get_class_color(2)


def test_a_video_gives_a_generator(model, tmp_path):
    path = tmp_path / "a.mp4"
    with write_video(path, 10) as add_frame:
        for level in (0, 100, 200):
            add_frame(create_image(level))
    results = model.predict(path)
    assert isinstance(results, Generator) and not model.images
    frames = [(result.frame_index, round(result.plot().getpixel(BACKGROUND)[0], -2)) for result in results]
    assert frames == [(0, 0), (1, 100), (2, 200)]
    assert list(model.predict_frames(path, max_frames=2)) == [(0, DETECTIONS), (1, DETECTIONS)]
    with pytest.raises(FsdetError, match=r"b\.mp4 does not exist"):
        model.predict(tmp_path / "b.mp4")
    with pytest.raises(FsdetError, match="max_frames must be a positive integer"):
        model.predict_frames(path, max_frames=0)


def test_a_live_source_is_not_read_ahead(model, camera):
    results = model.predict(camera.url)
    first, second = next(results), next(results)
    results.close()
    assert first == DETECTIONS and first.frame_index < second.frame_index and len(model.images) == 2
    with pytest.raises(FsdetError, match="predict_frames") as error:
        model.predict([camera.url])
    camera.assert_no_credentials(str(error.value))
