from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fsdet_ext.data.formats.voc import write_annotation
from fsdet_ext.datasets.formats.voc import read_annotation
from fsdet_ext.datasets.voc import VocData
from fsdet_ext.errors import FsdetError
from fsdet_ext.structures.annotations import Box, BoxSanitizer, ImageRecord

VALID_XML = """<annotation>
<filename>one.jpg</filename>
<size><width>60</width><height>40</height></size>
<object><name>cat</name><difficult>0</difficult>
<part><name>head</name><bndbox><xmin>2</xmin><ymin>2</ymin><xmax>5</xmax><ymax>5</ymax></bndbox></part>
<bndbox><xmin>1</xmin><ymin>11</ymin><xmax>30</xmax><ymax>40</ymax></bndbox></object>
</annotation>"""


def write_and_read(root, xml, image="one.jpg", listing="one\n"):
    for directory in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / "VOC2007" / directory).mkdir(parents=True)
    (root / "VOC2007/Annotations/one.xml").write_bytes(xml if isinstance(xml, bytes) else xml.encode())
    Image.new("RGB", (60, 40)).save(root / "VOC2007/JPEGImages" / image)
    (root / "VOC2007/ImageSets/Main/train.txt").write_bytes(listing.encode())
    return list(map(BoxSanitizer(["cat"]), VocData(root).read_set("2007/train")))


@pytest.mark.parametrize(
    "variant",
    [
        dict(xml=VALID_XML),
        dict(xml="\ufeff" + VALID_XML.replace("\n", "\r\n\r\n"), listing="\ufeff\r\n one \r\n\r\none"),
        dict(xml='\n<?xml version="1.0"?>\n' + VALID_XML),
        dict(xml=VALID_XML.encode("utf-16")),
        dict(xml=VALID_XML.replace(">30<", "> 30.0 <").replace(">cat<", "> Cat <")),
        dict(xml=VALID_XML.replace("<difficult>0</difficult>", "").replace("one.jpg", "C:\\old\\other.jpg")),
        dict(xml=VALID_XML.replace(">60<", ">0<")),
        dict(xml=VALID_XML.replace("<size><width>60</width><height>40</height></size>", "")),
        dict(xml=VALID_XML.replace("<xmin>1<", "<xmin>30<").replace("<xmax>30<", "<xmax>1<")),
        dict(xml=VALID_XML, image="one.PNG"),
    ],
)
def test_ordinary_variants_give_the_clean_result(tmp_path, variant):
    (image,) = write_and_read(tmp_path, **variant)
    assert (image.width, image.height, image.boxes) == (60, 40, (Box("cat", (0, 10, 30, 40)),))


ENTITY_EXPANSION = '<!DOCTYPE a [<!ENTITY e0 "xxxxxxxxxx">' + "".join(
    f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9)
)


@pytest.mark.parametrize(
    ("xml", "message"),
    [
        (VALID_XML[:90], "not a valid VOC"),
        (VALID_XML.replace("<xmax>30</xmax>", ""), "xmax"),
        (VALID_XML.replace(">30<", ">30,5<"), "30,5"),
        ("<annotations/>", "root"),
        (ENTITY_EXPANSION + "]><annotation>&e9;</annotation>", "amplification"),
        (VALID_XML + " " * (17 << 20), "limit"),
    ],
    ids=range(6),
)
def test_an_invalid_file_is_named(tmp_path, xml, message):
    with pytest.raises(FsdetError, match=rf"one\.xml.*{message}"):
        write_and_read(tmp_path, xml)


corners = st.tuples(*[st.integers(0, 400).map(lambda value: value / 4)] * 4)


@given(st.lists(st.tuples(st.sampled_from(["划痕", "<b>", "a&b", "../x"]), corners, st.booleans())))
def test_written_boxes_read_back(tmp_path_factory, rows):
    boxes = tuple(Box(name, (x, y, x + w + 2, y + h + 2), difficult) for name, (x, y, w, h), difficult in rows)
    write_annotation(path := tmp_path_factory.mktemp("xml") / "a.xml", (300, 250), boxes)
    assert (read_annotation(path).size, read_annotation(path).boxes) == ((300, 250), boxes)


@given(st.lists(st.tuples(*[st.floats(-50, 150) | st.just(float("nan"))] * 4)))
def test_sanitized_boxes_lie_inside_the_image_and_dropped_ones_are_counted(rows):
    sanitizer = BoxSanitizer(["a"])
    image = sanitizer(ImageRecord("p", 100, 80, tuple(Box("a", row) for row in rows)))
    assert all(0 <= x1 < x2 <= 100 and 0 <= y1 < y2 <= 80 for x1, y1, x2, y2 in (box.xyxy for box in image.boxes))
    assert len(image.boxes) + sanitizer.notes["boxes dropped: no area inside the image"] == len(rows)
    assert sanitizer(image) == image


def test_each_correction_is_counted():
    sanitizer = BoxSanitizer(["cat"])
    boxes = Box("Cat", (9, 9, 1, 1)), Box("cat", (-5, 0, 5, 5)), Box("cat", (3, 3, 3, 9)), Box("dog", (0, 0, 5, 5))
    assert sanitizer(ImageRecord("p", 10, 10, boxes)).boxes == (Box("cat", (1, 1, 9, 9)), Box("cat", (0, 0, 5, 5)))
    assert list(sanitizer.notes.values()) == [1] * 5


def test_real_box_counts(real_data):
    data = VocData(real_data / "VOCdevkit")
    for name, images, boxes in (("2007/train", 1400, 3520), ("2007/val", 700, 1778)):
        records = data.read_set(name)
        assert (len(records), Counter(box.difficult for record in records for box in record.boxes)[False]) == (
            images,
            boxes,
        )
