"""Detections as a labeled data set, which a user corrects and trains on."""

from __future__ import annotations

import json
import shutil
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING
from urllib.parse import quote
from xml.etree import ElementTree

from fsdet_ext.errors import FsdetError
from fsdet_ext.files import create_partial_directory

if TYPE_CHECKING:
    from PIL import Image

    from fsdet_ext.visualization.draw import Detection

type AddImage = Callable[[str, Image.Image, Sequence[Detection]], None]
# Takes an image's path relative to IMAGE_DIRECTORY, its (width, height) and its detections.
type AddAnnotations = Callable[[str, tuple[int, int], Sequence[Detection]], None]

IMAGE_DIRECTORY = "images"
LABEL_FILE_NAMES = (
    "data.yaml",
    "annotations.json",
    "annotations.xml",
    "cvat_labels.json",
    "tasks.json",
    "label_config.xml",
)
_JPEG_QUALITY = 95
_LOCAL_FILES_URL = "/data/local-files/?d="  # Label Studio's; the path is relative to its document root


def check_labels_output(directory: Path) -> None:
    if directory.exists():
        raise FsdetError(f"{directory} exists, and may hold your corrections. Move it away, or choose another -o.")


@contextmanager
def write_labels(directory: Path, label_format: str, classes: Sequence[str]) -> Iterator[AddImage]:
    """Yield a function that adds an upright copy of an image, with its labels, under a name.

    `directory` appears, with every image added so far, when the block ends or raises.
    """
    check_labels_output(directory)
    directory.parent.mkdir(parents=True, exist_ok=True)
    with create_partial_directory(directory.parent) as partial_directory:
        body_error: BaseException | None = None
        with write_annotations(partial_directory, label_format, classes, "predict") as add_annotations:

            def add_image(name: str, image: Image.Image, detections: Sequence[Detection]) -> None:
                image_path = partial_directory / IMAGE_DIRECTORY / f"{name}.jpg"
                try:
                    image_path.parent.mkdir(parents=True, exist_ok=True)
                    save_image(image, image_path)
                    add_annotations(f"{name}.jpg", image.size, detections)
                except OSError:
                    with suppress(OSError):
                        image_path.unlink()  # an image without annotations would be read as a negative
                    raise

            try:
                yield add_image
            except BaseException as error:
                body_error = error
        partial_directory.rename(directory)
        if body_error:
            raise body_error


def save_image(image: Image.Image, destination: Path | IO[bytes]) -> None:
    image.save(destination, "JPEG", quality=_JPEG_QUALITY, subsampling=0)


def write_annotations(
    directory: Path, label_format: str, classes: Sequence[str], subcommand: str
) -> AbstractContextManager[AddAnnotations]:
    """Write the label files, in one of LABEL_FORMATS, for the images in `directory`/IMAGE_DIRECTORY."""
    return _WRITERS[label_format](directory, list(classes), format_provenance(subcommand))


def format_provenance(subcommand: str) -> str:
    """The label readers identify an export by this exact text."""
    return f"Model-labelled by fsdet {subcommand}"


@contextmanager
def _write_yolo(directory: Path, classes: list[str], provenance: str) -> Iterator[AddAnnotations]:
    import yaml

    def add_annotations(file_name: str, size: tuple[int, int], detections: Sequence[Detection]) -> None:
        rows = []
        for detection in detections:
            x1, y1, x2, y2 = (value / length for value, length in zip(detection["box"], size * 2, strict=True))
            cxcywh = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
            rows.append(f"{classes.index(detection['label'])} {' '.join(f'{value:.6f}' for value in cxcywh)}\n")
        path = (directory / "labels" / file_name).with_suffix(".txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(rows), encoding="utf-8")

    yield add_annotations
    # Ultralytics requires `val`, and there is no held-out split.
    settings = {"train": IMAGE_DIRECTORY, "val": IMAGE_DIRECTORY, "names": dict(enumerate(classes))}
    text = yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)
    (directory / "data.yaml").write_text(f"# {provenance}.\n{text}", encoding="utf-8")


@contextmanager
def _write_coco(directory: Path, classes: list[str], provenance: str) -> Iterator[AddAnnotations]:
    """Streams the `images` list to the output, and the `annotations` list to a temporary file that is appended."""
    record_counts: Counter[IO[str]] = Counter()

    def append_record(file: IO[str], **record: object) -> int:
        separator = "," if record_counts[file] else ""
        record_counts[file] += 1
        file.write(f"{separator}\n{json.dumps({'id': record_counts[file], **record})}")
        return record_counts[file]

    def add_annotations(file_name: str, size: tuple[int, int], detections: Sequence[Detection]) -> None:
        image_id = append_record(main_file, file_name=file_name, width=size[0], height=size[1])
        for detection in detections:
            x1, y1, x2, y2 = detection["box"]
            width = round(x2 - x1, 2)
            height = round(y2 - y1, 2)
            append_record(
                annotations_file,
                image_id=image_id,
                category_id=classes.index(detection["label"]) + 1,
                bbox=[x1, y1, width, height],
                area=width * height,
                iscrowd=0,
            )

    with (
        (directory / "annotations.json").open("w") as main_file,
        tempfile.TemporaryFile("w+", dir=directory) as annotations_file,
    ):
        info = json.dumps({"description": provenance})
        categories = json.dumps([{"id": category_id, "name": name} for category_id, name in enumerate(classes, 1)])
        main_file.write(f'{{"info": {info}, "categories": {categories}, "images": [')
        yield add_annotations
        main_file.write('], "annotations": [')
        annotations_file.seek(0)
        shutil.copyfileobj(annotations_file, main_file)
        main_file.write("]}\n")


@contextmanager
def _write_label_studio(directory: Path, classes: list[str], provenance: str) -> Iterator[AddAnnotations]:
    """Writes the tasks, with the detections as predictions, and the project's labeling configuration."""
    from fsdet_ext.datasets.formats.label_studio import format_regions

    separator = ""

    def add_annotations(file_name: str, size: tuple[int, int], detections: Sequence[Detection]) -> None:
        nonlocal separator
        url = _LOCAL_FILES_URL + quote(f"{IMAGE_DIRECTORY}/{file_name}", errors="surrogateescape")
        prediction = {"model_version": provenance, "result": format_regions(detections, size, "label", "image")}
        file.write(f"{separator}\n{json.dumps({'data': {'image': url}, 'predictions': [prediction]})}")
        separator = ","

    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoomControl="true")
    control = ElementTree.SubElement(view, "RectangleLabels", name="label", toName="image")
    for name in classes:
        ElementTree.SubElement(control, "Label", value=name)
    (directory / "label_config.xml").write_bytes(_encode_xml(view))
    with (directory / "tasks.json").open("w") as file:
        file.write("[")
        yield add_annotations
        file.write("\n]\n")


@contextmanager
def _write_cvat(directory: Path, classes: list[str], provenance: str) -> Iterator[AddAnnotations]:
    """Writes "CVAT for images 1.1", and the task's labels for CVAT's raw label editor.

    CVAT matches an image by its name, or else takes its `id` as the frame index. It sorts a task's images by name, so
    the ids follow that order, and the elements wait in a temporary file.
    """
    offsets: dict[str, int] = {}

    def add_annotations(file_name: str, size: tuple[int, int], detections: Sequence[Detection]) -> None:
        offset = pending_file.tell()
        pending_file.write(json.dumps([size, list(detections)]).encode() + b"\n")
        offsets[file_name] = offset

    labels = [{"name": name, "type": "rectangle", "attributes": []} for name in classes]
    (directory / "cvat_labels.json").write_text(json.dumps(labels, indent=2) + "\n")
    with (directory / "annotations.xml").open("wb") as file, tempfile.TemporaryFile(dir=directory) as pending_file:
        yield add_annotations
        header = f'<?xml version="1.0" encoding="utf-8"?>\n<!-- {provenance} -->\n<annotations>\n<version>1.1</version>'
        file.write(f"{header}\n".encode())
        for index, file_name in enumerate(sorted(offsets)):
            pending_file.seek(offsets[file_name])
            (width, height), detections = json.loads(pending_file.readline())
            image = ElementTree.Element("image", id=str(index), name=file_name, width=str(width), height=str(height))
            for detection in detections:
                corners = dict(zip(("xtl", "ytl", "xbr", "ybr"), map(str, detection["box"]), strict=True))
                attributes = {"label": detection["label"], "source": "auto", "occluded": "0", **corners, "z_order": "0"}
                ElementTree.SubElement(image, "box", attributes)
            file.write(_encode_xml(image))
        file.write(b"</annotations>\n")


def _encode_xml(element: ElementTree.Element) -> bytes:
    ElementTree.indent(element)
    return ElementTree.tostring(element, encoding="unicode").encode(errors="backslashreplace") + b"\n"


_WRITERS = {"coco": _write_coco, "yolo": _write_yolo, "label-studio": _write_label_studio, "cvat": _write_cvat}
LABEL_FORMATS = tuple(_WRITERS)
