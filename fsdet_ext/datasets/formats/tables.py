"""CSV and TSV files with one row per box or per image. The delimiter is a comma, a semicolon, a tab or a bar."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from fsdet_ext.datasets.formats.labels import MAX_NORMALIZED_COORDINATE, ImageLabels, parse_size, translate_errors
from fsdet_ext.datasets.formats.shapes import Corners, convert_center_box, convert_xywh_box
from fsdet_ext.datasets.media.images import SUFFIXES
from fsdet_ext.errors import FsdetError
from fsdet_ext.files import read_text
from fsdet_ext.structures.annotations import Box

_DELIMITERS = ",;\t|"
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_HEADER_SEARCH_ROWS = 20  # a title and notes may precede the header
_MAX_SWAPPED_FRACTION = 0.2  # of rows without a header; more suggests widths and heights instead of corners

# Each column's spellings, without case and punctuation, in order of precedence.
_COLUMN_NAMES = {
    "image": (
        *("filename", "imagepath", "filepath", "imgpath", "path", "imagename", "imagefile", "imagefilename"),
        *("imgname", "fname", "file", "image", "img", "imageid", "frame", "id"),
    ),
    "class": ("classname", "labelname", "categoryname", "class", "label", "category", "name", "classid", "categoryid"),
    "x1": ("xmin", "x1", "left", "xtl", "minx", "bboxx", "bboxleft", "x"),
    "y1": ("ymin", "y1", "top", "ytl", "miny", "bboxy", "bboxtop", "y"),
    "x2": ("xmax", "x2", "right", "xbr", "maxx"),
    "y2": ("ymax", "y2", "bottom", "ybr", "maxy"),
    "center_x": ("xcenter", "centerx", "xcentre", "cx", "xc"),
    "center_y": ("ycenter", "centery", "ycentre", "cy", "yc"),
    "width": ("bboxwidth", "boxwidth", "bboxw", "w", "width"),
    "height": ("bboxheight", "boxheight", "bboxh", "h", "height"),
    "image_width": ("imagewidth", "imgwidth"),
    "image_height": ("imageheight", "imgheight"),
    "split": ("split", "subset", "set", "partition"),
    "score": ("score", "confidence", "conf"),
}
_CORNER_COLUMNS = ("x1", "y1", "x2", "y2")
_XYWH_COLUMNS = ("x1", "y1", "width", "height")
_CENTER_COLUMNS = ("center_x", "center_y", "width", "height")
_HEADERLESS_LAYOUTS = (
    ("image", *_CORNER_COLUMNS, "class"),  # keras-retinanet
    ("image", "class", *_CORNER_COLUMNS),
    ("image", "width", "height", "class", *_CORNER_COLUMNS),  # TensorFlow Object Detection
    ("class", *_XYWH_COLUMNS, "image", "image_width", "image_height"),  # makesense.ai
)
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_GEOMETRY_COLUMN = re.compile(r"box|coord|poly|point|region|segment|rle|pixels|^[xy](min|max|\d)?$")

Row = dict[str, str]


@dataclass(frozen=True)
class LabelTable:
    path: Path
    columns: frozenset[str]  # keys of _COLUMN_NAMES
    rows: dict[int, Row]  # by line number
    skipped_row_count: int = 0  # rows that name no image, such as units and totals

    @property
    def box_columns(self) -> tuple[str, ...]:
        layouts = (_CORNER_COLUMNS, _CENTER_COLUMNS, _XYWH_COLUMNS)
        return next((layout for layout in layouts if self.columns.issuperset(layout)), ())

    @property
    def holds_predictions(self) -> bool:
        scores = [row["score"] for row in self.rows.values() if _is_number(row.get("score", ""))]
        return any(0 < _parse_number(score) < 1 for score in scores)


def read_table(path: Path) -> LabelTable | None:
    """Return None unless a header or a known headerless layout identifies the columns."""
    text = read_text(path)
    for delimiter in sorted(_DELIMITERS, key=text.count, reverse=True):
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = {}
        try:
            for row in reader:
                rows[reader.line_num] = [_unescape_formula(field.strip()) for field in row]
        except csv.Error as error:
            raise FsdetError(f"{path} is not a valid CSV file: {error}. Correct or export it again.") from error
        rows = {line_number: row for line_number, row in rows.items() if any(row) and not _is_comment(row)}
        if table := _parse_with_header(path, rows) or _parse_without_header(path, rows):
            return table
    return None


def parse_table(table: LabelTable) -> list[ImageLabels]:
    """Return boxes if the table has coordinates, else class labels, else only the images' splits."""
    with translate_errors(table.path, "label table"):
        for line_number, row in table.rows.items():
            if not row["image"]:
                raise ValueError(f"line {line_number} has no image name")
        if table.box_columns:
            return _parse_boxes(table)
        return [
            ImageLabels(
                row["image"],
                is_annotated=bool(row.get("class")),
                subset=row.get("split", ""),
                class_name=row.get("class", ""),
            )
            for row in table.rows.values()
        ]


def escape_formula(value: object) -> object:
    """A spreadsheet would evaluate a cell that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_PREFIXES) else value


def _unescape_formula(field: str) -> str:
    return field[1:] if field.startswith("'") and field[1:].startswith(_FORMULA_PREFIXES) else field


def _is_comment(row: Sequence[str]) -> bool:
    return row[0].startswith("# ") and not any(map(_is_image_name, row)) and not _match_columns(row)


def _is_image_name(field: str) -> bool:
    return field.lower().endswith(SUFFIXES)


def _normalize_header(row: Sequence[str]) -> list[str]:
    """Drop case, punctuation and units such as `(px)`."""
    return [re.sub(r"[(\[].*[)\]]|[\W_]", "", field.casefold()) for field in row]


def _match_columns(row: Sequence[str]) -> dict[str, int]:
    """Return the index of each known column, or nothing if `row` is not a header."""
    names = _normalize_header(row)
    indices = {}
    for column, spellings in _COLUMN_NAMES.items():
        if matches := [names.index(spelling) for spelling in spellings if spelling in names]:
            indices[column] = matches[0]
    if "image" not in indices and "name" in names:
        indices = {column: index for column, index in indices.items() if names[index] != "name"}
        indices["image"] = names.index("name")
    return indices if "image" in indices and len(indices) > 1 else {}


def _parse_with_header(path: Path, rows: dict[int, list[str]]) -> LabelTable | None:
    leading_rows = islice(rows.items(), _HEADER_SEARCH_ROWS)
    header_line = next((line_number for line_number, row in leading_rows if _match_columns(row)), None)
    if header_line is None:
        return None
    header = rows[header_line]
    body = {line_number: row for line_number, row in rows.items() if line_number > header_line and row != header}
    indices = _match_columns(header)
    names = _normalize_header(header)
    table = _drop_summary_rows(_build_table(path, indices, body))
    if table.box_columns:
        is_supported = "x3" not in names  # a quadrilateral's first two points are not a box
    else:
        is_supported = bool(table.columns & {"class", "split"}) and not any(map(_GEOMETRY_COLUMN.search, names))
        is_supported &= "class" not in indices or names[indices["class"]] != "name"  # a table of ids and names
    if not is_supported:
        return None
    for line_number, row in body.items():
        if any(row[len(header) :]):
            raise FsdetError(
                f"{path} has {len(row)} values in line {line_number}, and {len(header)} columns in its header. "
                "Quote each value that contains the delimiter."
            )
    return table


def _parse_without_header(path: Path, rows: dict[int, list[str]]) -> LabelTable | None:
    body = {line_number: row for line_number, row in rows.items() if any(map(_is_image_name, row))}
    if len(rows) - len(body) > _HEADER_SEARCH_ROWS or any(_match_columns(row) for row in rows.values()):
        return None
    tables = []
    for layout in _HEADERLESS_LAYOUTS:
        table = _build_table(path, {column: index for index, column in enumerate(layout)}, body)
        if body and not any(any(row[len(layout) :]) for row in body.values()) and _fits_layout(table):
            tables.append(table)
    if not tables:
        return None
    plausible = [table for table in tables if _compute_swapped_fraction(table) <= _MAX_SWAPPED_FRACTION]
    skipped_rows = [row for line_number, row in rows.items() if line_number not in body]
    has_unknown_header = any(sum(map(bool, row)) >= len(tables[0].columns) for row in skipped_rows)
    if len(plausible) != 1 or has_unknown_header:
        raise FsdetError(
            f"{path} has no known header, and the meaning of its columns is ambiguous. "
            "Make its first line a header such as filename,xmin,ymin,xmax,ymax,class or filename,x,y,w,h,class."
        )
    return replace(plausible[0], skipped_row_count=len(skipped_rows))


def _drop_summary_rows(table: LabelTable) -> LabelTable:
    has_suffixes = any(_is_image_name(row["image"]) for row in table.rows.values())

    def is_summary(row: Row) -> bool:
        if _is_image_name(row["image"]) or (row["image"] and not has_suffixes):
            return False
        has_box = all(_is_number(row[column]) for column in table.box_columns)
        return not (has_box and (row.get("class") or row.get("split")))

    rows = {line_number: row for line_number, row in table.rows.items() if not is_summary(row)}
    return replace(table, rows=rows, skipped_row_count=len(table.rows) - len(rows))


def _build_table(path: Path, indices: dict[str, int], body: dict[int, list[str]]) -> LabelTable:
    rows = {
        line_number: {column: row[index] if index < len(row) else "" for column, index in indices.items()}
        for line_number, row in body.items()
    }
    return LabelTable(path, frozenset(indices), rows)


def _fits_layout(table: LabelTable) -> bool:
    box_rows = [row for row in table.rows.values() if any(row[column] for column in table.box_columns)]
    numeric_columns = table.columns - {"image", "class"}
    # A majority suffices, so that a bad value is reported with its line.
    valid_count = sum(bool(row["class"]) and all(_is_number(row[key]) for key in numeric_columns) for row in box_rows)
    return 2 * valid_count > len(box_rows) and all(_is_image_name(row["image"]) for row in table.rows.values())


def _compute_swapped_fraction(table: LabelTable) -> float:
    if table.box_columns != _CORNER_COLUMNS:
        return 0
    fields = [[row[column] for column in _CORNER_COLUMNS] for row in table.rows.values()]
    boxes = [list(map(_parse_number, row)) for row in fields if all(map(_is_number, row))]
    return sum(x2 < x1 or y2 < y1 for x1, y1, x2, y2 in boxes) / len(boxes)


def _is_number(field: str) -> bool:
    return bool(_NUMBER.fullmatch(unicodedata.normalize("NFKC", field)))


def _parse_number(field: str) -> float:
    return float(unicodedata.normalize("NFKC", field).replace(",", "."))


def _parse_field(row: Row, column: str, line_number: int) -> float:
    field = row[column]
    if not _is_number(field):
        raise ValueError(f"line {line_number} has {field!r} for {column}, which is not a number")
    if re.fullmatch(r"[1-9]\d?,\d{3}", field):
        raise ValueError(f"{field!r} in line {line_number} could have a decimal comma or a thousands separator")
    return _parse_number(field)


def _parse_boxes(table: LabelTable) -> list[ImageLabels]:
    """A row with an image name and no coordinates declares an image without objects."""
    if "class" not in table.columns:
        raise ValueError("it has box coordinates, but no column named class or label")
    columns = table.box_columns
    size_columns = ("image_width", "image_height")
    if columns == _CORNER_COLUMNS and "image_width" not in table.columns:
        size_columns = ("width", "height")
    boxes: dict[tuple[str, str], list[Box]] = defaultdict(list)
    sizes: dict[tuple[str, str], tuple[int, int]] = {}
    max_value = 0.0
    for line_number, row in table.rows.items():
        key = (row["image"], row.get("split", ""))
        image_boxes = boxes[key]
        if not any(row[column] for column in columns):
            continue
        values = [_parse_field(row, column, line_number) for column in columns]
        max_value = max(max_value, *values)
        box = Box(row["class"], _convert_to_corners(columns, values))
        image_boxes.append(box)
        size = parse_size(*(row.get(column) and _parse_field(row, column, line_number) for column in size_columns))
        # Beside corners, `width` and `height` may be the box's.
        if abs(box.xyxy[2] - box.xyxy[0] - size[0]) > 1 or abs(box.xyxy[3] - box.xyxy[1] - size[1]) > 1:
            sizes[key] = size
    return [
        ImageLabels(
            name,
            sizes.get((name, subset), (0, 0)),
            tuple(image_boxes),
            is_normalized=max_value < MAX_NORMALIZED_COORDINATE,
            subset=subset,
        )
        for (name, subset), image_boxes in boxes.items()
    ]


def _convert_to_corners(columns: Sequence[str], values: Sequence[float]) -> Corners:
    if columns == _CENTER_COLUMNS:
        return convert_center_box(*values)
    if columns == _XYWH_COLUMNS:
        return convert_xywh_box(*values)
    return tuple(values)
