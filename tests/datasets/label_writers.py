"""Writes small labeled data sets in every supported format."""

import csv
import json
from pathlib import PureWindowsPath
from xml.sax.saxutils import escape, quoteattr

from PIL import Image

from fsdet_ext.datasets.user_data import read_data
from fsdet_ext.structures.annotations import Box

WIDTH, HEIGHT = SIZE = (40, 30)
CAT = Box("cat", (4, 6, 24, 26))
SCRATCH = Box("划痕", (10, 2, 38, 12))
YOLO_ROW = "0 0.35 0.5333333 0.5 0.6666667"  # CAT
FORMATS = ("VOC", "COCO", "CVAT", "LabelMe", "Label Studio", "CreateML", "box CSV", "YOLO")


def write_images(root, *names, size=SIZE):
    """Write images whose bytes depend on their names."""
    for name in names:
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = (name.encode() + bytes(range(256)) * size[0] * size[1])[: size[0] * size[1]]
        Image.frombytes("L", size, pixels).save(path)


def write_files(root, contents):
    for name, content in contents.items():
        path = root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")


def format_voc(boxes=(CAT,)):
    template = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    shapes = [(box.label, template.format(box.xyxy[0] + 1, box.xyxy[1] + 1, *box.xyxy[2:])) for box in boxes]
    objects = "".join(f"<object><name>{escape(label)}</name>{shape}</object>" for label, shape in shapes)
    return f"<annotation>{objects}</annotation>"


def convert_to_xywh(box):
    x1, y1, x2, y2 = box.xyxy
    return [x1, y1, x2 - x1, y2 - y1]


def build_coco(*names, boxes=(CAT,)):
    labels = sorted({box.label for box in boxes})
    return {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(names)],
        "categories": [{"id": index, "name": label} for index, label in enumerate(labels)],
        "annotations": [
            {"image_id": index, "category_id": labels.index(box.label), "bbox": convert_to_xywh(box)}
            for index in range(len(names))
            for box in boxes
        ],
    }


def write_labels(format_name, directory, image_name, boxes):
    directory.mkdir(parents=True, exist_ok=True)
    stem = PureWindowsPath(image_name).stem
    rectangles = [(box.label, *convert_to_xywh(box)) for box in boxes]
    match format_name:
        case "VOC":
            write_files(directory, {f"{stem}.xml": format_voc(boxes)})
        case "COCO":
            write_files(directory, {"labels.json": build_coco(image_name, boxes=boxes)})
        case "CVAT":
            template = '<box label={} xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
            shapes = "".join(template.format(quoteattr(box.label), *box.xyxy) for box in boxes)
            text = f'\ufeff<annotations><image name={quoteattr(image_name)} width="0">{shapes}</image></annotations>'
            write_files(directory, {"all.xml": text})
        case "LabelMe":
            shapes = [{"label": b.label, "shape_type": "rectangle", "points": [b.xyxy[2:], b.xyxy[:2]]} for b in boxes]
            write_files(directory, {f"{stem}.json": {"imagePath": "stale.jpg", "shapes": shapes}})
        case "Label Studio":
            values = [
                dict(x=x / 0.4, y=y / 0.3, width=width / 0.4, height=height / 0.3, rectanglelabels=[label])
                for label, x, y, width, height in rectangles
            ]
            task = {"data": {"image": image_name}, "annotations": [{"result": [{"value": value} for value in values]}]}
            write_files(directory, {"project.json": [task]})
        case "CreateML":
            objects = [
                {"label": label, "coordinates": dict(x=x + width / 2, y=y + height / 2, width=width, height=height)}
                for label, x, y, width, height in rectangles
            ]
            write_files(directory, {"createml.json": [{"image": image_name, "annotations": objects}]})
        case "box CSV":
            rows = [[image_name, *SIZE, box.label, *box.xyxy] for box in boxes] or [[image_name]]
            with (directory / "boxes.csv").open("w", newline="", encoding="utf-8") as file:
                header = ["filename", "width", "height", "class", "xmin", "ymin", "xmax", "ymax"]
                csv.writer(file).writerows([header, *rows])
        case "YOLO":
            names = sorted({box.label for box in boxes})
            text = "".join(
                f"{names.index(label)} {(x + w / 2) / WIDTH} {(y + h / 2) / HEIGHT} {w / WIDTH} {h / HEIGHT}\r\n\r\n"
                for label, x, y, w, h in rectangles
            )
            write_files(directory, {f"{stem}.txt": f"\ufeff{text}", "classes.txt": "\n".join(names)})


def read_boxes(path, **options):
    """Return each image's boxes."""
    data = read_data(path, **options)
    assert not data.errors
    return [list(record.boxes) for record in data.list_records(data.splits)]


def read_splits(path, **options):
    """Return each split's sorted image stems, joined by spaces."""
    data = read_data(path, **options)
    assert not data.errors
    return {split: " ".join(sorted(path.stem for path in data.list_paths([split]))) for split in data.splits}


def read_error(path):
    data = read_data(path)
    data.validate_for_training()
    return "\n".join(data.errors)
