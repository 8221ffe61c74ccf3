import json
from dataclasses import replace

import pytest
from PIL import Image

from fsdet_ext.datasets.coco import CocoData
from fsdet_ext.datasets.formats.coco import read_annotations
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.annotations import Box, ImageRecord

BOXES = Box("cat", (1.5, 2, 11.5, 22)), Box("dog", (0, 0, 5, 5), crowd=True)
IMAGES = [ImageRecord("val/a b.jpg", 60, 40, BOXES), ImageRecord("val/划痕.jpg", 60, 40)]


@pytest.fixture
def read_changed(tmp_path, write_coco):
    def read(change=lambda content: None, encoding="utf-8"):
        (tmp_path / "val").mkdir(exist_ok=True)
        for image in IMAGES:
            Image.new("RGB", (60, 40)).save(tmp_path / image.path)
        path = tmp_path / "annotations/instances_val.json"
        content = write_coco(path, IMAGES, ["cat", "dog"])
        change(content)
        path.write_text(json.dumps(content, ensure_ascii=False), encoding=encoding)
        images = CocoData(tmp_path).read_set("instances_val.json")
        return [image.replace_boxes(replace(box, area=None) for box in image.boxes) for image in images]

    return read


def change_rows(key, change):
    return lambda content: [change(row) for row in content[key]]


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content["categories"].reverse(),
        lambda content: content["categories"].insert(0, {"id": 0, "name": "dummy"}),
        lambda content: content["images"].append(content["images"][0]),
        change_rows("annotations", lambda row: row.update(id=0, image_id=str(row["image_id"]), area=None)),
        lambda content: content["annotations"][0].pop("iscrowd"),
        change_rows(
            "images", lambda row: row.update(file_name="C:\\data\\" + row["file_name"].replace("/", "\\").upper())
        ),
        change_rows("images", lambda row: row.update(file_name=row["file_name"].removeprefix("val/"), width=0)),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_ordinary_variants_give_the_clean_result(read_changed, change, encoding):
    assert read_changed(change, encoding) == IMAGES


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: content.pop("categories"), "'categories' is missing"),
        (change_rows("annotations", lambda row: row.update(category_id=9)), "unknown category_id 9"),
        (change_rows("annotations", lambda row: row.update(bbox=[1, 2])), "not a valid COCO"),
        (change_rows("images", lambda row: row.update(id=0)), "two images have the id"),
        (change_rows("images", lambda row: row.update(file_name="gone.jpg")), "fsdet download coco"),
    ],
)
def test_an_invalid_file_is_named(read_changed, change, message):
    with pytest.raises(FsdetError, match=rf"instances_val\.json.*{message}"):
        read_changed(change)


def test_one_name_in_two_directories(read_changed, tmp_path):
    (tmp_path / "train").mkdir()
    Image.new("RGB", (9, 9)).save(tmp_path / "train/a b.jpg")
    remove_directories = change_rows("images", lambda row: row.update(file_name=row["file_name"].removeprefix("val/")))
    assert read_changed() == read_changed(remove_directories) == IMAGES
    (tmp_path / "annotations/instances_val.json").rename(tmp_path / "labels.json")
    with pytest.raises(FsdetError, match="could be any of"):
        CocoData(tmp_path).read_set("labels.json")
    assert CocoData(tmp_path, {"labels.json": "val"}).read_set("labels.json")[0].path == "val/a b.jpg"


def test_real_exports(real_data):
    (export,) = (real_data / "roboflow-export/train").glob("*.json")
    assert sum(len(image.boxes) for image in read_annotations(export)) == 63
    assert sum(len(image.boxes) for image in CocoData(real_data / "coco").read_set("instances_val2017.json")) == 267
