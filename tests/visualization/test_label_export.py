import json
from urllib.parse import parse_qs, urlsplit
from xml.etree import ElementTree

import pytest
from PIL import Image

from fsdet_ext.datasets.user_data import read_data
from fsdet_ext.visualization.label_export import write_labels

CLASSES = ["划痕", 'a<b> & "c"']
DETECTIONS = {
    "z 1&#%": [{"label": CLASSES[1], "score": 0.75, "box": [20.0, 10.0, 70.0, 60.0]}],
    "day/图": [{"label": CLASSES[0], "score": 0.5, "box": [0.0, 12.5, 200.0, 100.0]}],
    "empty": [],
}
EXPECTED = {
    f"{name}.jpg": [(detection["label"], tuple(detection["box"])) for detection in detections]
    for name, detections in DETECTIONS.items()
}


def export_labels(directory, label_format):
    with write_labels(directory, label_format, CLASSES) as add_image:
        for name, detections in DETECTIONS.items():
            add_image(name, Image.new("RGB", (200, 100)), detections)
    return directory


def read_boxes(directory):
    data = read_data(directory)
    data.raise_errors()
    return {
        record.path.partition("images/")[2]: [(box.label, box.xyxy) for box in record.boxes]
        for record in data.list_records(data.splits)
    }


@pytest.mark.parametrize("label_format", ["coco", "yolo", "cvat"])
def test_an_export_is_read_back_but_not_as_part_of_an_enclosing_data_set(tmp_path, label_format):
    assert read_boxes(export_labels(tmp_path / "out", label_format)) == EXPECTED
    assert "model-labelled" in read_data(tmp_path).errors[0]


def test_cvat_ids_follow_the_sorted_names_and_boxes_have_the_required_attributes(tmp_path):
    export_labels(tmp_path / "out", "cvat")
    images = ElementTree.parse(tmp_path / "out/annotations.xml").findall("image")
    assert [(int(image.get("id")), image.get("name")) for image in images] == list(enumerate(sorted(EXPECTED)))
    assert images[2][0].attrib.keys() >= {"label", "occluded", "xtl", "ytl", "xbr", "ybr"}
    assert [label["name"] for label in json.loads((tmp_path / "out/cvat_labels.json").read_text())] == CLASSES


def test_label_studio_tasks_match_their_config_and_are_labels_only_once_submitted(tmp_path):
    directory = export_labels(tmp_path / "out", "label-studio")
    tasks = json.loads((directory / "tasks.json").read_text())
    image_tag, control = ElementTree.parse(directory / "label_config.xml").getroot()
    (region,) = tasks[0]["predictions"][0]["result"]
    assert (region["from_name"], region["to_name"]) == (control.get("name"), image_tag.get("name"))
    assert [label.get("value") for label in control] == CLASSES
    assert region["value"] == {
        "x": 10,
        "y": 10,
        "width": 25,
        "height": 50,
        "rotation": 0,
        "rectanglelabels": CLASSES[1:],
    }
    assert all((directory / parse_qs(urlsplit(task["data"]["image"]).query)["d"][0]).is_file() for task in tasks)
    assert "no submitted annotation" in read_data(directory).errors[0]

    exported = [
        {"data": task["data"], "annotations": [{"result": task["predictions"][0]["result"]}], "predictions": [index]}
        for index, task in enumerate(tasks)
    ]
    region["value"]["width"] = 30
    (directory / "project-1.json").write_text(json.dumps(exported))
    expected = EXPECTED | {"z 1&#%.jpg": [(CLASSES[1], (20, 10, 80, 60))]}
    assert read_boxes(directory) == expected
    (directory / "project-1.json").write_text(json.dumps(exported[:1]))  # the other tasks are not submitted yet
    assert list(read_boxes(directory)) == ["z 1&#%.jpg"]
