import numpy as np
from PIL import Image

from fsdet_ext.visualization.draw import WARNING_COLOR, draw_detections, draw_record, get_class_color
from fsdet_ext.visualization.scores import print_scores

NAMES = ["划痕", "裂纹", "$a_$", "<b>", "[/red]", "two\nlines"]


def test_boxes_are_drawn_at_their_coordinates_and_names_are_distinguishable():
    blank = Image.new("RGB", (300, 200))
    drawings = [
        np.asarray(draw_detections(blank, [{"label": name, "score": 0.5, "box": [50, 60, 150, 160]}], [name]))
        for name in NAMES
    ]
    assert len({drawing.tobytes() for drawing in drawings}) == len(NAMES)
    rows, columns = drawings[0][100:].any(2).nonzero()
    assert (columns.min(), columns.max(), rows.max() + 100) == (50, 149, 159)
    assert not np.asarray(blank).any()


def test_the_table_escapes_markup_in_class_names(capsys):
    groups = {"base": {"AP50": None}, "novel": {"AP50": 12.34}, "overall": {"AP50": 12.34}}
    print_scores({**groups, "per_class": dict.fromkeys(NAMES, groups["novel"]), "protocol": {"novel_classes": NAMES}})
    table = capsys.readouterr().out
    assert all(name in table for name in NAMES[:-1]) and "base AP50 n/a, novel AP50 12.3" in table


def test_an_unknown_result_is_drawn_as_a_warning():
    classes = ["good", "defective"]  # a third class would be green
    image = Image.new("RGB", (300, 200), "gray")
    bottom_row = np.asarray(draw_record(image, {"label": None, "score": 0.2}, classes))[-1]
    assert set(map(tuple, bottom_row.tolist())) == {WARNING_COLOR, (0, 0, 0)}
    assert WARNING_COLOR not in map(get_class_color, range(1000))
