"""The resolver of splits, task and label files, and its report in `fsdet check`."""

import json

import pytest
from PIL import Image

from fsdet_ext.datasets import image_index
from fsdet_ext.datasets.examples import list_directory_examples
from fsdet_ext.datasets.formats.labels import ImageLabels
from fsdet_ext.datasets.resolution import choose_resolution
from fsdet_ext.datasets.user_data import read_data
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.annotations import Box, ImageRecord
from tests.datasets.label_writers import (
    CAT,
    FORMATS,
    SCRATCH,
    YOLO_ROW,
    build_coco,
    format_voc,
    read_boxes,
    read_error,
    read_splits,
    write_files,
    write_images,
    write_labels,
)


def write_yolo_set(root, *stems):
    write_images(root, *(f"{stem}.png" for stem in stems))
    write_files(root, {f"{stem.replace('images', 'labels')}.txt": YOLO_ROW for stem in stems})


FLAT = "images/a images/b images/c"
TRAIN_VAL = {"train": "a b", "val": "c"}
SPLIT_CASES = {
    "yaml directories": (
        "images/x/a images/x/b images/y/c",
        {"data.yaml": "train: images/x\nval: images/y"},
        TRAIN_VAL,
    ),
    "yaml over directory names": (
        "test/a test/b train/c",
        {"data.yaml": "path: C:\\sets\\mine\ntrain: test\nval: [train]"},
        TRAIN_VAL,
    ),
    "yaml lists": (
        f"{FLAT} images/unlisted",
        {"data.yaml": "train: x.txt\nval: y.txt", "x.txt": "./images/a.png\n/old/images/b.png", "y.txt": "c.png"},
        TRAIN_VAL,
    ),
    "val inside train": ("images/a images/b images/y/c", {"data.yaml": "train: images\nval: images/y"}, TRAIN_VAL),
    "val repeats train": (FLAT, {"data.yaml": "train: images\nval: images"}, {"all": "a b c"}),
    "val repeats train around test": (
        "images/a images/test/c",
        {"data.yaml": "train: images\nval: images"},
        {"all": "a", "test": "c"},
    ),
    "image sets": (
        f"{FLAT} images/d",
        {
            f"ImageSets/Main/{name}.txt": text
            for name, text in dict(train="a\nb", val="c", trainval="a\nb\nc", test="d", train_val="a -1").items()
        },
        TRAIN_VAL | {"test": "d"},
    ),
    "image sets per class": (
        FLAT,
        {"ImageSets/Main/train_train.txt": "a 1\nb -1", "ImageSets/Main/train_val.txt": "c  1"},
        TRAIN_VAL,
    ),
    "only a test list": (FLAT, {"ImageSets/Main/test.txt": "c"}, {"all": "a b", "test": "c"}),
    "listed twice": (FLAT, {"train.txt": "a.png\nb.png\nc.png", "valid.txt": "c.png"}, TRAIN_VAL),
    "split table": (FLAT, {"folds.csv": "file;split\na.png;train\nb.png;train\nc.png;val"}, TRAIN_VAL),
    "darknet": ("obj_train_data/a obj_train_data/b obj_valid_data/c", {}, TRAIN_VAL),
    "suffixed": ("training_set/a TestSet/b", {}, {"train": "a", "test": "b"}),
    "prefixed": ("drone-train/a drone-test-dev/b", {}, {"train": "a", "test": "b"}),
    "batches": ("batch1/a batch2/b test/c", {}, {"all": "a b", "test": "c"}),
    "wrapper": ("test/train/a test/train/b test/valid/c", {}, TRAIN_VAL),
    "separate exports": (
        "train/obj_train_data/a test/obj_train_data/b",
        {"train/train.txt": "data/obj_train_data/a.png", "test/train.txt": "data/obj_train_data/b.png"},
        {"train": "a", "test": "b"},
    ),
}


@pytest.mark.parametrize("name", SPLIT_CASES)
def test_detection_splits(name, tmp_path):
    stems, files, expected = SPLIT_CASES[name]
    write_yolo_set(tmp_path, *stems.split())
    write_files(tmp_path, files)
    assert read_splits(tmp_path) == expected
    assert read_data(tmp_path).get_splits(testing=False) == [split for split in expected if split in ("train", "all")]
    if "data.yaml" in files:
        assert read_splits(tmp_path / "data.yaml") == expected


def test_yaml_outside_the_data_set(tmp_path):
    write_yolo_set(tmp_path, "sets/mine/images/x/a", "sets/mine/images/y/b", "sets/other/images/c")
    write_files(tmp_path, {"cfg/mine.yaml": "path: ../sets/mine\ntrain: images/x\nval: images/y\nnames: [cat]"})
    assert read_splits(tmp_path / "cfg/mine.yaml") == {"train": "a", "val": "b"}
    assert read_boxes(tmp_path / "cfg/mine.yaml") == [[CAT], [CAT]]


def test_coco_file_names_override_directories(tmp_path):
    write_images(tmp_path, "val2014/a.png", "val2014/b.png", "test2017/c.png")
    unlabeled = {"images": build_coco("c.png", "missing.png")["images"], "categories": []}
    files = {"instances_train": build_coco("a.png", "b.png"), "myVal": build_coco("b.png"), "info_test": unlabeled}
    write_files(tmp_path, {f"annotations/{name}.json": content for name, content in files.items()})
    assert read_splits(tmp_path) == {"train": "a", "val": "b"}


def test_cvat_subsets_with_one_image_name(tmp_path):
    write_images(tmp_path, "images/Train/a.png", "images/Validation/a.png", "images/b.png")
    entries = (("a", "Validation"), ("a", "Train"), ("b", "Test"))
    images = "".join(f'<image name="{stem}.png" subset="{subset}"/>' for stem, subset in entries)
    write_files(tmp_path, {"annotations.xml": f"<annotations>{images}</annotations>"})
    data = read_data(tmp_path)
    directories = {split: data.list_paths([split])[0].parent.name for split in data.splits}
    assert directories == {"train": "Train", "val": "Validation", "test": "images"}


@pytest.mark.parametrize("format_name", FORMATS)
def test_splits_with_the_same_file_names(format_name, tmp_path):
    for split, box in (("train", CAT), ("valid", SCRATCH)):
        write_images(tmp_path, f"images/{split}/1.png")
        write_labels(format_name, tmp_path / "labels" / split, "1.png", [box])
    data = read_data(tmp_path)
    assert [data.count_labels(data.get_splits(testing))[1] for testing in (False, True)] == [{"cat": 1}, {"划痕": 1}]
    assert "valid" in data.boxes["val"][0].path
    (tmp_path / "images/train/1.png").unlink()
    assert "no such image exists" in read_error(tmp_path)


def test_held_out_split_is_trained_on_only_if_named(tmp_path):
    write_images(tmp_path, "test/a.png")
    write_files(tmp_path, {"test/instances_test.json": build_coco("a.png")})
    with pytest.raises(FsdetError, match="only test images"):
        read_data(tmp_path).get_splits(testing=False)
    assert read_data(tmp_path).get_splits(testing=True) == ["test"]
    for argument in ("test", "test/instances_test.json"):
        assert read_data(tmp_path / argument).get_splits(testing=False) == ["test"]


def test_named_split_directory_takes_names_from_the_enclosing_yaml(tmp_path):
    write_yolo_set(tmp_path, "train/images/a", "valid/images/b")
    write_files(tmp_path, {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [cat]"})
    for argument in ("valid", "valid/labels", "valid/images"):
        data = read_data(tmp_path / argument)
        assert data.count_labels(data.get_splits(testing=False)) == (1, {"cat": 1})


def test_negatives_exclude_held_out_images(tmp_path):
    write_yolo_set(tmp_path, "train/a", "test/b")
    write_images(tmp_path, "train/empty.png", "test/unlabeled.png")
    assert read_splits(tmp_path, negatives=tmp_path) == {"train": "a empty", "test": "b"}


CLASS_CASES = {
    "training_set/training_set/cat/a test_set/test_set/cat/b": {"train": "cat", "test": "cat"},
    "batch1/cat/a batch2/dog/b test/cat/c test/dog/d": {"all": "cat dog", "test": "cat dog"},
    "cat/a dog/b test/cat/c": {"all": "cat dog", "test": "cat"},
    "cat/train/a cat/test/b dog/train/c": {"train": "cat", "all": "dog", "test": "cat"},
    "train/cat/a train/dog/b test/c": {"train": "cat dog"},
    "bus/a train/b": {"all": "bus train"},
    "bus/day/a train/day/b train/night/c": {"all": "bus train"},
    "train/bus/a train/train/b val/train/c": {"train": "bus train", "val": "train"},
    "valid/x/a invalid/x/b": {"all": "invalid valid"},
    "test_tube/a train_station/b base/c": {"all": "base test_tube train_station"},
    "images/cat/a images/dog/b masks/cat/a masks/dog/b": {"all": "cat dog"},
    "good/a bad/b mask/a mask/b ground_truth/bad/b good/@eaDir/a": {"all": "bad good"},
    "mask/a no_mask/a": {"all": "mask no_mask"},
    "helmet/a mask/a vest/a": {"all": "helmet mask vest"},
    "scratch/day1/a scratch/day2/b": {"all": "scratch"},
}


@pytest.mark.parametrize("stems", CLASS_CASES)
def test_class_directories(stems, tmp_path):
    write_images(tmp_path, *(f"{stem}.png" for stem in stems.split()))
    data = read_data(tmp_path)
    assert not data.errors
    assert {split: " ".join(images_by_class) for split, images_by_class in data.images_by_split.items()} == CLASS_CASES[
        stems
    ]


@pytest.mark.parametrize("delimiter", ",;\t")
def test_class_tables_as_data_and_as_bank(tmp_path, delimiter):
    write_images(tmp_path, "images/a.png", "images/b.png", "images/c.png")
    tables = {"train.csv": "filename,label\na.png,cat\nb.png,dog", "test.csv": "filename,label\nc.png,cat"}
    write_files(tmp_path, {name: text.replace(",", delimiter) for name, text in tables.items()})
    assert read_splits(tmp_path) == {"train": "a b", "test": "c"}
    labels = {example.path.stem: example.label for example in list_directory_examples(tmp_path)}
    assert labels["a"] == labels["c"] != labels["b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("via.json", {"a.png1": {"filename": "a.png", "regions": []}}),
        ("ann/a.png.json", {"objects": [{"classTitle": "cat", "points": {"exterior": [[1, 2]]}}]}),
        ("_annotations.txt", "a.png 4,6,24,26,0"),
        ("_classes.csv", "filename,cat,dog\na.png,1,0"),
        ("rows.jsonl", {"file_name": "a.png", "objects": {"bbox": [[4, 6, 20, 20]]}}),
        ("dlib.xml", "<dataset><image file='a.png'><box top='1'/></image></dataset>"),
        ("part-0.tfrecord", "binary"),
        ("labels.xlsx", "binary"),
    ],
)
def test_unsupported_labels_prevent_class_directories(tmp_path, name, content):
    write_images(tmp_path, "day1/a.png", "day2/b.png")
    write_files(tmp_path / "day1", {name: content})
    assert f"Cannot read the labels in {tmp_path / 'day1' / name}" in read_error(tmp_path)


def test_split_directories_are_never_classes(tmp_path):
    write_images(tmp_path, "train/a.png", "valid/b.png")
    assert "holds neither labels" in read_error(tmp_path)


@pytest.mark.parametrize("directory", ["SegmentationClass", "AnnotationsVisualization", "masks", "ground_truth"])
def test_derived_image_is_not_the_labeled_image(tmp_path, directory):
    write_images(tmp_path, "JPEGImages/a.jpg", f"{directory}/a.jpg")
    write_files(tmp_path, {"Annotations/a.xml": format_voc()})
    assert read_data(tmp_path).list_paths(["all"]) == [tmp_path / "JPEGImages/a.jpg"]


@pytest.mark.parametrize(
    ("images", "files"),
    [
        ("day1/b.png day2/a.png", {"day1/a.xml": format_voc()}),
        ("images/b.png old/a.png", {"labels/a.txt": YOLO_ROW, "labels/b.txt": YOLO_ROW}),
        ("cam1/b.png cam2/a.png", {"all.json": build_coco("cam1/a.png", "cam1/b.png")}),
        ("cam2/a.png", {"all.json": build_coco("cam1/a.png", "cam2/a.png")}),
        ("train/b.png val/a.png", {"annotations/train.json": build_coco("a.png", "b.png")}),
    ],
)
def test_label_is_not_matched_to_a_same_named_image_elsewhere(tmp_path, images, files):
    write_images(tmp_path, *images.split())
    write_files(tmp_path, files)
    assert "which is in another directory" in read_error(tmp_path)


@pytest.mark.parametrize("spelling", ["labelled", "labeled"])
@pytest.mark.parametrize("format_name", ["YOLO", "COCO"])
def test_model_labels_are_read_only_if_named(tmp_path, format_name, spelling):
    marker = f"Model-{spelling} by fsdet predict"
    export = tmp_path / "out/labels"
    write_yolo_set(tmp_path, "images/a")
    write_images(export, "images/b.png")
    if format_name == "YOLO":
        write_files(export, {"labels/b.txt": YOLO_ROW, "data.yaml": f"# {marker}.\ntrain: images\nnames: [cat]"})
    else:
        write_files(export, {"annotations.json": {"info": {"description": marker}} | build_coco("b.png")})
    assert read_splits(tmp_path) == {"all": "a"}
    assert "fsdet predict" in read_data(tmp_path).unused[export / "images/b.png"]
    assert read_splits(export) == {"all": "b"}


@pytest.mark.parametrize("is_sidecar", [True, False])
def test_lookup_of_same_named_images_takes_linear_time(tmp_path, monkeypatch, is_sidecar):
    calls = []
    fold_case = image_index.fold_case
    monkeypatch.setattr(image_index, "fold_case", lambda name: calls.append(name) or fold_case(name))
    paths = [tmp_path / f"unit{unit}/top.jpg" for unit in range(800)]
    index = image_index.ImageIndex(paths, [tmp_path])
    labels = ImageLabels("top.jpg", is_sidecar=is_sidecar)
    assert [index.find_image(labels, path.with_suffix(".json")) for path in paths] == paths
    assert len(calls) < 50 * len(paths)


def test_check_counts_every_correction(tmp_path, fsdet):
    write_images(tmp_path, "a.png", "empty.png", "unlabeled.png", "more/plain.png")
    corners = {"Cat": (30, 20, 10, 5), " cat ": (30, 20, 50, 25), "cat": (5, 5, 5, 9)}
    boxes = [*(Box(*item) for item in corners.items()), CAT]
    write_files(tmp_path, {"all.json": build_coco("a.png", boxes=boxes), "empty.xml": format_voc([])})
    report = json.loads(fsdet("check", tmp_path, "--json", "--negatives", tmp_path / "more").out)
    assert (report["task"], report["images"], report["per_class"]) == ("detection", 3, {"cat": 3})
    for text in ("1 boxes dropped", "1 boxes clipped", "1 boxes reordered", "'Cat' read as 'cat'", "1 images left out"):
        assert any(text in problem for problem in report["problems"]), text


def test_check_lists_splits_and_unused_files(tmp_path, fsdet):
    write_images(tmp_path, "train/cat/a.png", "train/dog/b.png", "test/cat/c.png")
    unreadable = {f"train/cat/{index:02d}.cr2": "raw" for index in range(12)}
    write_files(tmp_path, unreadable | {"train/cat/a.json": {"title": "a.png", "exposure": 0.01}})
    page = Image.new("L", (40, 30))
    page.save(tmp_path / "train/dog/pages.tif", save_all=True, append_images=[page, page])
    report = json.loads(fsdet("check", tmp_path, "--json").out)
    assert report["parts"] == {"train": 3, "test": 1}
    assert report["splits"]["test"] == {"images": 1, "per_class": {"cat": 1}, "used_by": ["eval"]}
    assert [group["files"] for group in report["unused"]] == [[*unreadable, "train/cat/a.json"]]
    assert [problem.split()[:2] for problem in report["problems"]] == [["2", "further"], ["13", "files"]]
    text = fsdet("check", tmp_path).out
    assert "split train: 3 images, used by `fsdet fit`" in text
    assert "train/cat/09.cr2\n    and 3 more, which --json lists: train/cat/ (3)" in text


def test_check_warns_of_copies_across_splits(tmp_path):
    write_yolo_set(tmp_path, "train/a", "train/b", "val/c")
    assert not read_data(tmp_path).warnings
    (tmp_path / "val/c.png").write_bytes((tmp_path / "train/a.png").read_bytes())
    assert read_data(tmp_path).warnings[0].startswith("1 training images are copies")


def test_check_warns_of_an_outlier_box(tmp_path, fsdet):
    Image.new("L", (2000, 1500)).save(tmp_path / "a.png")
    boxes = [Box("cat", (0, 0, 600, 500)), Box("cat", (700, 0, 1400, 600))]
    write_files(tmp_path, {"a.xml": format_voc(boxes)})
    assert "WARNING" not in fsdet("check", tmp_path).out
    write_files(tmp_path, {"a.xml": format_voc([*boxes, Box("dog", (5, 5, 8, 9))])})
    (warning,) = json.loads(fsdet("check", tmp_path, "--json").out)["warnings"]
    assert f"from 750 patches per image to tiles of 330 px: 'dog' of 3x4 px in {tmp_path / 'a.png'}" in warning


@pytest.mark.parametrize(
    ("image_size", "box_size", "expected"),
    [(1000, 500, (750, 0)), (1000, 90, (968, 0)), (100, 50, (350, 0)), (4000, 60, (900, 720))],
)
def test_choose_resolution(image_size, box_size, expected):
    boxes = (Box("cat", (0, 0, box_size, box_size)), Box("cat", (0, 0, 1, 1), crowd=True))
    assert choose_resolution([ImageRecord("a.png", image_size, image_size, boxes)]) == expected


@pytest.mark.parametrize(
    ("name", "expected"),
    [("VOCdevkit", {"train": 1400, "val": 700}), ("domains/tables", {"train": 200, "val": 65})],
)
def test_real_splits(real_data, name, expected):
    data = read_data(real_data / name)
    assert {split: data.count_labels([split])[0] for split in data.splits} == expected
    assert not data.errors + data.format_notes()


def test_check_warns_of_similar_class_names(tmp_path):
    write_images(tmp_path, "oil spot/a.png", "oil_spot/b.png", "grade+/c.png", "grade-/d.png")
    (warning,) = read_data(tmp_path).warnings
    assert warning.startswith("'oil spot' and 'oil_spot' are read as different classes")
