import shutil
from itertools import count
from pathlib import Path

import pytest
from PIL import Image

from fsdet_ext.datasets.domains import Domain, DomainExperiment
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.annotations import Box, ImageRecord, count_boxes

BOXES = (Box("a", (0, 0, 8, 8)), Box("a", (8, 8, 16, 16)), Box("b", (16, 16, 24, 24)))
ODINW_LABELS = "annotations_without_background.json"


@pytest.fixture
def write_split(write_coco):
    """Writes distinct images that each have BOXES, and their label file."""
    colors = count()

    def write(image_directory, label_file, image_count, prefix=""):
        image_directory.mkdir(parents=True, exist_ok=True)
        records = [ImageRecord(f"{prefix}{index}.png", 32, 32, BOXES) for index in range(image_count)]
        for record in records:
            Image.new("L", (32, 32), next(colors)).save(image_directory / record.path)
        write_coco(label_file, records, ["a", "b"])
        return records

    return write


@pytest.fixture
def root(tmp_path, write_split):
    for split, image_count in (("train", 10), ("val", 2), ("test", 3)):
        write_split(tmp_path / "set" / split, tmp_path / "set" / split / "_annotations.coco.json", image_count)
    return tmp_path / "set"


def split_images(root, shot, **settings):
    domain = Domain(root)
    return domain.split_images(domain.resolve_experiment(DomainExperiment(str(root), shot, **settings)))


def list_names(images, root):
    return [Path(image.path).relative_to(root).as_posix() for image in images]


def test_shots_count_images_or_boxes(root):
    split = split_images(root, 1)
    assert 1 <= len(split.support) <= 2 and all(len(image.boxes) == 3 for image in split.support)
    assert (split.test_set, len(split.test), split.unlabeled, split.shot_source) == ("test", 3, [], "seeded draw")
    assert count_boxes(split_images(root, 3, shot_unit="boxes").support, "ab") == {"a": 3, "b": 3}
    assert list_names(split_images(root, "all").support, root) == [f"train/{index}.png" for index in range(10)]


def test_a_holdout_partitions_the_training_images(root):
    first, second = (split_images(root, 1, support_seed=seed, holdout=0.3, unlabeled_rest=True) for seed in (0, 1))
    assert first.test == second.test and len(first.test) == 3 and first.support != second.support
    names = list_names([*first.support, *first.unlabeled, *first.test], root)
    assert sorted(names) == [f"train/{index}.png" for index in range(10)]


def test_a_copy_of_a_held_out_image_is_not_trained_on(root):
    split = split_images(root, "all", holdout=0.3)
    shutil.copy(split.test[0].path, split.support[0].path)
    assert split_images(root, "all", holdout=0.3).support == split.support[1:]


def test_an_overlap_with_the_test_images_is_rejected(root):
    unlabeled_path = split_images(root, 1, unlabeled_rest=True).unlabeled[0].path
    shutil.copy(root / "test/0.png", unlabeled_path)
    assert split_images(root, 1).support
    for shot, settings in (("all", {}), (1, {"unlabeled_rest": True})):
        with pytest.raises(FsdetError, match=r"overlap.*test/0\.png"):
            split_images(root, shot, **settings)


def test_a_data_set_needs_a_held_out_split_or_a_holdout(root):
    for directory in (root / "train", root / "val"):
        with pytest.raises(FsdetError, match=r"no val or test split.*--holdout"):
            split_images(directory, 1)
    assert len(split_images(root / "train", 1, holdout=0.5).test) == 5


def test_cd_fsod(tmp_path, write_split, write_coco):
    training = write_split(tmp_path / "train", tmp_path / "annotations/train.json", 6)
    write_split(tmp_path / "test", tmp_path / "annotations/test.json", 2)
    support = [training[1].replace_boxes(BOXES[:1]), training[4].replace_boxes(BOXES[2:])]
    write_coco(tmp_path / "annotations/1_shot.json", support, ["a", "b"])
    split = split_images(tmp_path, 1, unlabeled_rest=True)
    assert list_names(split.support, tmp_path) == ["train/1.png", "train/4.png"]
    assert count_boxes(split.support, "ab") == {"a": 1, "b": 1} and len(split.unlabeled) == 4
    assert list_names(split.test, tmp_path) == ["test/0.png", "test/1.png"]
    assert split.shot_source == "published CD-FSOD files" and len(split_images(tmp_path, "all").support) == 6
    held_out = list_names(split_images(tmp_path, 1, holdout=0.9).test, tmp_path)
    assert sorted(held_out) == [f"train/{index}.png" for index in (0, 2, 3, 5)]
    assert Domain(tmp_path).resolve_experiment(DomainExperiment(str(tmp_path), 1)).shot_unit == "boxes"
    for shot, seed in ((5, 0), (1, 1)):
        with pytest.raises(FsdetError, match=r"CD-FSOD layout.*files for --shots 1 and --support-seeds 0\."):
            split_images(tmp_path, shot, support_seed=seed)


@pytest.mark.parametrize("splits", [("valid", "test"), ("valid",)])
def test_odinw(tmp_path, write_split, write_coco, splits):
    training = write_split(tmp_path / "train", tmp_path / "train" / ODINW_LABELS, 4)
    for name in splits:
        records = write_split(tmp_path / name, tmp_path / name / ODINW_LABELS, 2)
        write_coco(tmp_path / name / "fewshot_val_shot1_seed3.json", records[:1], ["a", "b"])
    for index, seed in enumerate((3, 30)):
        write_coco(tmp_path / f"train/fewshot_train_shot1_seed{seed}.json", [training[index]], ["a", "b"])
    split = split_images(tmp_path, 1, support_seed=30, unlabeled_rest=True)
    assert list_names(split.support, tmp_path) == ["train/1.png"] and len(split.unlabeled) == 3
    assert list_names(split.test, tmp_path) == [f"{splits[-1]}/0.png", f"{splits[-1]}/1.png"]
    with pytest.raises(FsdetError, match=r"ODinW layout.*--support-seeds 3 30\."):
        split_images(tmp_path, 1)


def test_odinw_without_split_directories(tmp_path, write_split, write_coco):
    training = write_split(tmp_path, tmp_path / f"train_{ODINW_LABELS}", 3, "x")
    test = write_split(tmp_path, tmp_path / f"test_{ODINW_LABELS}", 1, "y")
    write_coco(tmp_path / "fewshot_train_shot1_seed3.json", training[:1], ["a", "b"])
    write_coco(tmp_path / "fewshot_train_shot1_seed30.json", test, ["a", "b"])
    split = split_images(tmp_path, 1, support_seed=3, unlabeled_rest=True)
    assert list_names([*split.support, *split.unlabeled, *split.test], tmp_path) == [
        "x0.png",
        "x1.png",
        "x2.png",
        "y0.png",
    ]
    with pytest.raises(FsdetError, match="overlap"):
        split_images(tmp_path, 1, support_seed=30)


@pytest.mark.parametrize("marker", ["readme", "name"])
def test_rf20_vl(root, marker):
    (root / "README.dataset.txt").write_text("https://universe.roboflow.com/someone/smoke")
    assert Domain(root).layout is None
    if marker == "readme":
        (root / "README.dataset.txt").write_text("https://universe.roboflow.com/rf100-vl-fsod/smoke-fsod-myxt-fwv5t")
    else:
        root = root.rename(root.with_name("smoke-fsod-myxt"))
    split = split_images(root, 10)
    assert (len(split.support), len(split.test), split.shot_source) == (10, 3, "published RF20-VL files")
    assert Domain(root).resolve_experiment(DomainExperiment(str(root), "all")).shot_unit == "boxes"
    with pytest.raises(FsdetError, match="files for --shots 10 and"):
        split_images(root, 5)
    with pytest.raises(FsdetError, match="--holdout needs fully labeled"):
        split_images(root, 10, holdout=0.3)
