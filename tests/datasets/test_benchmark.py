import shutil
from dataclasses import replace

import pytest

from fsdet_ext.datasets.benchmark import Benchmark
from fsdet_ext.datasets.box_list import BoxList
from fsdet_ext.datasets.voc import VocData
from fsdet_ext.errors import FsdetError
from fsdet_ext.protocols import CLASSES, Experiment
from fsdet_ext.structures.annotations import Box, ImageRecord, count_boxes, filter_classes


@pytest.fixture
def experiment(scenes, tmp_path):
    root = str(shutil.copytree(scenes, tmp_path / "data"))
    return Experiment(
        "voc", root, ["2007/train"], "2007/test", shot=2, base_classes=["disc", "square"], novel_classes="star"
    )


def list_images(experiment, subset, name="star"):
    images = filter_classes(VocData(Benchmark(experiment).root).read_set(f"2007/{subset}"), [name])
    return [image for image in images if image.boxes]


def publish_shots(experiment, images, directory="vocsplit"):
    path = Benchmark(experiment).root / directory / f"box_{experiment.shot}shot_star_train.txt"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"/scratch/someone/VOCdevkit/{image.path}\n" for image in images))


def test_base_keeps_images_with_novel_objects_and_drops_those_boxes(experiment):
    base = Benchmark(experiment).read_base_set()
    assert {box.label for image in base.images for box in image.boxes} == {"disc", "square"}
    assert {image.path for image in base.images} & {image.path for image in list_images(experiment, "train")}


def test_published_lists_are_used_for_their_seed_and_truncated_to_k(experiment):
    listed = list_images(experiment, "train")[-3:]
    publish_shots(experiment, [*listed, listed[0]], "vocsplit/seed4")
    assert not Benchmark(experiment).has_published_shots
    data = Benchmark(replace(experiment, support_seed=4))
    assert data.has_published_shots and count_boxes(data.read_shots().images, ["star"]) == {"star": 2}
    assert {image.path for image in data.read_shots().images} <= {image.path for image in listed}


def test_published_lists_must_be_complete_and_disjoint_from_the_test_set(experiment):
    publish_shots(experiment, list_images(experiment, "train") + list_images(experiment, "test")[:1])
    with pytest.raises(FsdetError, match="support images are also test images"):
        Benchmark(experiment).read_shots()
    with pytest.raises(FsdetError, match=r"box_2shot_disc_train\.txt is missing"):
        Benchmark(replace(experiment, protocol="generalized")).read_shots()


def test_published_coco_lists(experiment, write_coco):
    root = Benchmark(experiment).root
    listed = list_images(experiment, "train")[:1]
    write_coco(root / "test.json", list_images(experiment, "test"), ["star"])
    write_coco(root / "cocosplit/seed1/full_box_2shot_star_trainval.json", listed, ["star"])
    shots = Benchmark(replace(experiment, dataset="coco", test_set="test.json", support_seed=1)).read_shots()
    assert [box.xyxy for image in shots.images for box in image.boxes] == [b.xyxy for b in listed[0].boxes[:2]]


def test_holdout_splits_the_training_images(experiment):
    data = Benchmark(replace(experiment, holdout=0.25, test_set="2007/absent"))
    test_paths = {image.path for image in data.read_test_set(experiment.classes).images}
    assert len(test_paths) == 3 and all("train" in path for path in test_paths)
    assert not test_paths & {image.path for image in [*data.read_base_set().images, *data.read_shots().images]}


def test_validation_changes_no_shot_and_takes_no_test_image(experiment):
    data = Benchmark(replace(experiment, val_holdout=0.5), has_validation=True)
    shots = data.read_shots()
    assert shots == Benchmark(experiment).read_shots()
    validation_paths = {image.path for image in data.read_validation_set(shots).images}
    assert all("train" in path for path in validation_paths)
    assert validation_paths.isdisjoint(image.path for image in [*shots.images, *data.read_base_set().images])


def test_validating_on_the_test_set_is_reported(experiment, caplog):
    Benchmark(replace(experiment, val_set="2007/test"), has_validation=True).read_base_set()
    assert "5 validation images are also test images" in caplog.text


def test_an_empty_set_is_rejected_even_beside_a_nonempty_one(experiment):
    (Benchmark(experiment).root / "VOC2007/ImageSets/Main/empty.txt").touch()
    with pytest.raises(FsdetError, match=r"empty\.txt names no image"):
        Benchmark(replace(experiment, train_sets=["2007/train", "2007/empty"])).read_base_set()


def test_box_list_version_1_stays_readable(tmp_path):
    path = tmp_path / "shots.json"
    path.write_text(
        """{"format": "fsdet_ext.boxes", "format_version": 1, "classes": ["a"], "novel_classes": ["a"], "pictures": [{
        "path": "x/1.jpg", "width": 9, "height": 8, "boxes": [{"label": "a", "box": [0, 1, 2, 3], "crowd": true}]}]}"""
    )
    assert BoxList.read(path) == BoxList(
        ["a"], ["a"], [ImageRecord("x/1.jpg", 9, 8, (Box("a", (0, 1, 2, 3), crowd=True),))]
    )
    path.write_text(path.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(FsdetError, match="Upgrade"):
        BoxList.read(path)


def test_every_real_published_list_is_read(real_data, tmp_path, monkeypatch):
    data = VocData(real_data / "shot-lists")
    monkeypatch.setattr(data, "_read_image", lambda year, stem, listing: (year, stem))  # most images are absent
    assert data.read_shots(data.get_shot_file("bird", 3, 0))[:2] == [("VOC2007", "003614"), ("VOC2012", "2009_001208")]
    for name in CLASSES["voc"]:
        for shot in (1, 2, 3, 5, 10):
            images = data.read_shots(data.get_shot_file(name, shot, 0))
            assert 1 <= len(images) <= shot and all(("_" in stem) == (year == "VOC2012") for year, stem in images)
