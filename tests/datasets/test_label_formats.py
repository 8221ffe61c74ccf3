"""Label files as users' tools write them."""

import base64
import json
import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from fsdet_ext.datasets.formats.shapes import enclose_rotated_box
from fsdet_ext.datasets.user_data import read_data
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.annotations import Box
from tests.datasets.label_writers import (
    CAT,
    FORMATS,
    SCRATCH,
    YOLO_ROW,
    build_coco,
    format_voc,
    read_boxes,
    read_error,
    write_files,
    write_images,
    write_labels,
)

CORNERS = st.tuples(st.integers(0, 18), st.integers(0, 13), st.integers(20, 40), st.integers(15, 30))


@pytest.mark.parametrize("format_name", FORMATS)
def test_boxes_round_trip(format_name, tmp_path):
    write_images(tmp_path, "IMAGES/my 图.JPG")
    system_files = ("IMAGES/._my 图.JPG", "Thumbs.db", "__MACOSX/a.xml", "README.txt", ".DS_Store")
    write_files(tmp_path, dict.fromkeys(system_files, "text"))
    labels = st.sampled_from(["cat", "<b>", "../x", "=1+1", "a;b, c"])

    @settings(max_examples=10)
    @given(st.lists(st.builds(Box, labels, CORNERS), min_size=format_name == "Label Studio", max_size=4))
    def check_round_trip(boxes):
        write_labels(format_name, tmp_path / "Labels", "C:\\other\\my 图.png", boxes)
        assert read_boxes(tmp_path) == read_boxes(tmp_path / "Labels") == [boxes]

    check_round_trip()
    assert read_data(tmp_path).formats == [format_name]


@given(CORNERS, st.floats(-360, 360))
def test_rotated_box_has_the_projected_size(corners, angle):
    x1, y1, x2, y2 = enclose_rotated_box(corners, angle)
    cosine, sine = np.abs([np.cos(np.radians(angle)), np.sin(np.radians(angle))])
    expected_size = np.array([[cosine, sine], [sine, cosine]]) @ np.subtract(corners[2:], corners[:2])
    np.testing.assert_allclose([x2 - x1, y2 - y1], expected_size, atol=1e-5)
    np.testing.assert_allclose([x1 + x2, y1 + y2], np.add(corners[:2], corners[2:]), atol=1e-5)


def build_voc_file(shape):
    return {"a.xml": f"<annotation><object><name>cat</name>{shape}</object></annotation>"}


def build_coco_file(**annotation):
    return {"all.json": build_coco("a.png") | {"annotations": [{"image_id": 0, "category_id": 0, **annotation}]}}


def build_labelme_file(*shapes):
    return {"a.json": {"shapes": [{"label": "cat", **shape} for shape in shapes]}}


def build_label_studio_file(*values, image="/data/upload/3/0a1b2c3d-a.png"):
    results = [{"id": "r", "original_width": 40, "original_height": 30, "value": value} for value in values]
    annotations = [{"result": results}, {"result": [], "was_cancelled": True}]
    unannotated = {"data": {"image": "missing.png"}, "annotations": [], "predictions": [{"result": results}]}
    return {"project.json": [{"data": {"photo": image}, "annotations": annotations}, unannotated]}


def build_cvat_file(shape):
    return {"all.xml": f'<annotations><image name="a.png">{shape}</image></annotations>'}


PERCENT_BOX = {"x": 10, "y": 20, "width": 50, "height": 200 / 3}
CAT_FILES = {
    "voc polygon": build_voc_file("<polygon><x1>4</x1><y1>6</y1><x2>24</x2><y2>9</y2><x3>9</x3><y3>26</y3></polygon>"),
    "voc points": build_voc_file("<polygon><pt><x>4</x><y>6</y></pt><pt><x>24</x><y>26</y></pt></polygon>"),
    "voc robndbox": build_voc_file("<robndbox><cx>14</cx><cy>16</cy><w>20</w><h>20</h><angle>0</angle></robndbox>"),
    "coco rotation": build_coco_file(bbox=[4, 6, 20, 20], attributes={"rotation": 90}),
    "coco polygon": build_coco_file(segmentation=[[4, 6, 24, 9, 9, 26]]),
    "coco rle": build_coco_file(bbox=[], segmentation={"size": [30, 40], "counts": [126, *[20, 10] * 19, 20, 484]}),
    "cvat ellipse": build_cvat_file('<ellipse label="cat" cx="14" cy="16" rx="10" ry="10" rotation="90"/>'),
    "cvat polygon": build_cvat_file('<polygon label="cat" points="4,6;24,9;9,26"/><tag label="day"/>'),
    "labelme circle": build_labelme_file(
        {"shape_type": "circle", "points": [[14, 16], [20, 24]]}, {"shape_type": "point", "points": [[1, 1]]}
    ),
    "labelme group": build_labelme_file(
        {"group_id": 0, "points": [[4, 6], [9, 9]]},
        {"group_id": 0, "points": [[20, 20], [24, 26]]},
        {"label": "__ignore__", "points": [[1, 1], [9, 9]]},
    ),
    "label studio labels": build_label_studio_file(PERCENT_BOX, PERCENT_BOX | {"labels": ["cat"]}),
    "label studio rotation": build_label_studio_file(
        PERCENT_BOX | {"x": 60, "rotation": 90, "rectanglelabels": ["cat"]}, image="/data/local-files/?d=x%2Fa.png"
    ),
    "label studio polygon": build_label_studio_file({"points": [[10, 20], [60, 260 / 3]], "polygonlabels": ["cat"]}),
    "label studio min": {
        "min.json": [{"image": "a.png", "label": [PERCENT_BOX | {"rectanglelabels": ["cat"], "original_width": 40}]}]
    },
    "csv retinanet": {"all.csv": "x/a.png,4,6,24,26,cat\n"},
    "csv class first": {"all.csv": "a.png\tcat\t4\t6\t24\t26\n"},
    "csv tensorflow": {"all.csv": "a.png,40,30,cat,4,6,24,26\n"},
    "csv makesense": {"all.csv": "cat,4,6,20,20,a.png,40,30\n"},
    "csv spreadsheet": {"all.csv": "My boxes;;\n\nImage;Label;X;Y;Width (px);Height (px)\na.png;cat;4,0;6;20;20\n;;\n"},
    "csv totals": {"all.csv": "file,class,x1,y1,x2,y2\n,,px,px,px,px\na.png,cat,4,6,24,26\nTotal,,4,6,24,26"},
    "csv centers": {"all.tsv": "file\tclass\tcx\tcy\tw\th\na\tcat\t0.35\t0.533333\t0.5\t0.666667\n"},
    "yolo score": {"a.txt": f"{YOLO_ROW} 0.93", "classes.txt": "cat"},
    "yolo track": {"a.txt": f"{YOLO_ROW} 0.93 17", "classes.txt": "cat"},
    "yolo first track": {"a.txt": f"{YOLO_ROW} 0.93 1", "classes.txt": "cat"},
    "yolo pose": {"a.txt": f"{YOLO_ROW} 0.9 0.9 0.1 0.1", "data.yaml": "kpt_shape: [2, 2]\nnames: [cat]"},
    "yolo undeclared pose": {"a.txt": f"{YOLO_ROW} 0.9 0.9 2 0 0 0", "classes.txt": "cat"},
    "yolo triangle": {"a.txt": "0 0.1 0.2 0.6 0.3 0.3 0.866667", "classes.txt": "cat"},
    "yolo tracked polygon": {"a.txt": "0 0.1 0.2 0.6 0.3 0.3 0.866667 0.99 4", "classes.txt": "cat"},
    "yolo upload prefix": {"labels/0a1b2c3d-a.txt": YOLO_ROW, "classes.txt": "cat"},
    "stale name list": {"labels/a.txt": YOLO_ROW, "labels/classes.txt": "dog", "data.yaml": "names: [cat]"},
    "blank name": {"a.txt": f"2{YOLO_ROW[1:]}", "classes.txt": "ant\n\ncat\ndog"},
    "names without space": {"a.txt": YOLO_ROW, "data.yaml": "names:\n  0:cat\n  1:dog"},
    "numbered names": {"a.txt": YOLO_ROW, "classes.txt": "0: cat\n1: dog"},
    "foreign yaml": {"a.txt": YOLO_ROW, "classes.txt": "cat", "../data.yaml": "train: other\nnames: [dog]"},
    "converted copy": {"a.xml": format_voc(), "train.record": "binary"},
}


@pytest.mark.parametrize("name", CAT_FILES)
def test_file_gives_the_enclosing_box(name, tmp_path):
    write_images(tmp_path / "set", "a.png")
    write_files(tmp_path / "set", CAT_FILES[name])
    assert read_boxes(tmp_path / "set") == [[CAT]]


def test_coco_rotation_applies_about_the_center(tmp_path):
    write_images(tmp_path, "a.png")
    write_files(tmp_path, build_coco_file(bbox=[10, 14, 10, 2], attributes={"rotation": 90}))
    assert read_boxes(tmp_path) == [[Box("cat", (14, 10, 16, 20))]]


def test_yaml_of_another_data_set_gives_no_names(tmp_path):
    write_images(tmp_path, "mine/images/a.png", "other/images/b.png")
    write_files(tmp_path, {"mine/labels/a.txt": YOLO_ROW, "data.yaml": "path: other\ntrain: images\nnames: [dog]"})
    assert read_boxes(tmp_path / "mine") == [[Box("0", CAT.xyxy)]]


def test_yaml_names_stay_text(tmp_path):
    write_images(tmp_path, "a.png")
    write_files(tmp_path, {"a.txt": f"{YOLO_ROW}\n1{YOLO_ROW[1:]}", "data.yaml": "names: {0: no, 1: 007}"})
    assert [box.label for box in read_boxes(tmp_path)[0]] == ["no", "007"]


def test_voc_in_a_declared_encoding(tmp_path):
    write_images(tmp_path, "a.png")
    (tmp_path / "a.xml").write_text(f'<?xml version="1.0" encoding="GB2312"?>{format_voc([SCRATCH])}', "gb2312")
    assert read_boxes(tmp_path) == [[SCRATCH]]


def test_labelme_with_only_image_data(tmp_path):
    write_images(tmp_path, "a.png")
    content = (tmp_path / "a.png").read_bytes()
    shapes = [{"label": "cat", "points": [[4, 6], [24, 26]]}]
    write_files(tmp_path, {"set/b.json": {"shapes": shapes, "imageData": base64.b64encode(content).decode()}})
    data = read_data(tmp_path / "set")
    assert [path.read_bytes() for path in data.list_paths(["all"])] == [content]
    assert data.boxes["all"][0].boxes == (CAT,)


def test_cvat_tracks_are_interpolated_until_outside(tmp_path):
    template = '<box frame="{}" outside="{}" xtl="{}" ytl="6" xbr="24" ybr="26"/>'
    shapes = "".join(template.format(*values) for values in ((0, 0, 4), (2, 0, 8), (3, 1, 8)))
    write_files(tmp_path, {"annotations.xml": f'<annotations><track label="cat">{shapes}</track></annotations>'})
    assert "Save images" in read_error(tmp_path)
    write_images(tmp_path, *(f"images/frame_{index:06d}.PNG" for index in range(5)))
    assert read_boxes(tmp_path) == [[Box("cat", (x, 6, 24, 26))] for x in (4, 6, 8)] + [[], []]


def test_coco_annotation_without_a_box_is_counted(tmp_path):
    write_images(tmp_path, "a.png")
    write_files(tmp_path, build_coco_file(bbox=[], segmentation=[]))
    assert read_data(tmp_path).format_notes() == ["1 boxes dropped: no area inside the image"]


@pytest.mark.parametrize("wrapper", ["", "my set/"])
def test_zip_archive(tmp_path, wrapper):
    write_images(tmp_path, "a.png")
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        for name in ("cat/a.png", "dog/b.png"):
            archive.write(tmp_path / "a.png", wrapper + name)
    assert read_data(tmp_path / "set.zip").count_labels(["all"]) == (2, {"cat": 1, "dog": 1})
    write_files(tmp_path, {"set.zip": "truncated"})
    with pytest.raises(FsdetError, match=r"set\.zip is a corrupt zip"):
        read_data(tmp_path / "set.zip")


@pytest.mark.parametrize("size", [(40, 30), (30, 40), (0, 0)])
def test_label_size_decides_the_exif_rotation(tmp_path, size):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (40, 30)).save(tmp_path / "a.jpg", exif=exif)
    size_element = "<size><width>{}</width><height>{}</height></size>".format(*size)
    write_files(tmp_path, {"a.xml": format_voc().replace("<object>", f"{size_element}<object>")})
    data = read_data(tmp_path)
    assert not data.errors
    assert (data.boxes["all"][0].width, data.boxes["all"][0].height) == (size if size[0] else (30, 40))


ENTITIES = "".join(f'<!ENTITY e{index + 1} "{f"&e{index};" * 10}">' for index in range(10))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "0 20 15 10 10", "not pixels"),
        ("a.txt", "cat 0 0 0 4 6 24 26", "not a valid YOLO"),
        ("a.txt", "0 0.5 0.5 0.9 0.9", "give different boxes"),
        ("b.xml", "<annotation></annotation>", "--images"),
        ("b.xml", f'<!DOCTYPE a [<!ENTITY e0 "ha">{ENTITIES}]><a>&e10;</a>', "not a valid XML"),
        ("b.json", '{"images": [', "not valid JSON"),
        ("a.json", '{"shapes": [{"points": [[1, 1], [5, 5]]}]}', "'label' is missing"),
        ("b.csv", "a.png,30,20,5,5,cat", "ambiguous"),
        ("b.csv", "filename,class,x1,y1,x2,y2\na.png,cat,4,six,24,26", "line 2 has 'six'"),
        ("data.yaml", "nc: 3\nnames: [cat]", "nc is 3"),
        ("a.png", "", "a.png"),
        ("a.xml", "<annotation><size><width>9</width><height>9</height></size></annotation>", "9x9"),
    ],
    ids=range(12),
)
def test_bad_file_is_named_before_training(tmp_path, fsdet, name, content, message):
    write_images(tmp_path, "a.png")
    write_files(tmp_path, {"a.xml": format_voc([CAT, SCRATCH])} | {name: content})
    problem = json.loads(fsdet("check", tmp_path, "--json", status=1).out)["problems"][0]
    assert message in problem
    assert name.partition(".")[0] + "." in problem
    assert message in fsdet("fit", tmp_path, "-o", tmp_path / "m.safetensors", status=1).err


def test_conflicting_name_lists_are_rejected(tmp_path):
    write_images(tmp_path, "a.png")
    write_files(tmp_path, {"a.txt": YOLO_ROW, "classes.txt": "cat", "obj.names": "dog"})
    assert "name the classes differently" in read_error(tmp_path)


def test_empty_and_oversized_images_in_a_yolo_set_are_named(tmp_path):
    write_images(tmp_path, "a.jpg")
    content = (tmp_path / "a.jpg").read_bytes()
    (tmp_path / "huge.jpg").write_bytes(content.replace(b"\x08\x00\x1e\x00\x28", b"\x08\x7f\xff\x7f\xff"))
    write_files(tmp_path, {"empty.jpg": "", "a.txt": YOLO_ROW, "empty.txt": YOLO_ROW, "huge.txt": YOLO_ROW})
    empty_error, size_error = read_data(tmp_path).errors
    assert "empty.jpg" in empty_error
    assert "huge.jpg" in size_error


def test_real_exports_agree(real_data, tmp_path):
    def read_rows(directory, **options):
        data = read_data(directory, **options)
        records = data.list_records(data.splits)
        return sorted((record.path, box.label, *box.xyxy) for record in records for box in record.boxes)

    root = real_data / "label-formats"
    expected = read_rows(root / "cvat")
    shutil.copytree(root / "yolo", tmp_path / "yolo")
    exports = [read_rows(root / name) for name in ("", "voc", "coco-a", "coco-b", "labelme")]
    for rows in [*exports, read_rows(tmp_path / "yolo", images=root / "images")]:
        assert len(rows) == 273
        assert [row[:2] for row in rows] == [row[:2] for row in expected]
        for row in rows:
            candidates = [other[2:] for other in expected if other[:2] == row[:2]]
            assert np.abs(np.subtract(candidates, row[2:])).max(axis=1).min() <= 1
    assert sum(read_data(real_data / "roboflow-export").count_labels(["train"])[1].values()) == 63
