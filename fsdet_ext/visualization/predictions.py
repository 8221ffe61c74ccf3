"""`predictions.json` and `predictions.csv`, written one record at a time."""

import codecs
import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from fsdet_ext.datasets.formats.tables import escape_formula
from fsdet_ext.files import atomic_write
from fsdet_ext.outputs import OutputDirectory
from fsdet_ext.outputs.growing_file import GrowingFile
from fsdet_ext.outputs.legacy import read_prefix

Record = Mapping[str, Any]

JSON_NAME = "predictions.json"
CSV_NAME = "predictions.csv"

_JSON_HEADER = b"["
_JSON_TRAILER = b"\n]\n"
_COLUMNS = ("image", "frame", "label", "score")
_BOX_COLUMNS = ("x1", "y1", "x2", "y2")
_FIRST_RECORD = r'\[\n\{"image": "(\\.|[^"\\])*", ("frame": \d+, )?'
_JSON_PREFIX_PATTERN = re.compile(rf'\[\n\]\n$|{_FIRST_RECORD}"(detections|label|time)": ')
_LIVE_JSON_PREFIX_PATTERN = re.compile(rf'{_FIRST_RECORD}"time": ')


@contextmanager
def write_predictions(
    directory: Path, has_boxes: bool, extra_columns: Sequence[str] = ()
) -> Iterator[Callable[[Record], None]]:
    """Yield a function that appends a record. Both files are replaced atomically when the block ends."""
    with (
        atomic_write(directory / JSON_NAME) as json_path,
        atomic_write(directory / CSV_NAME) as csv_path,
        json_path.open("wb") as json_file,
        csv_path.open("wb") as csv_file,
    ):
        json_file.write(_JSON_HEADER)
        csv_file.write(_encode_csv_header(has_boxes, extra_columns))
        yield _create_appender(json_file.write, csv_file.write, has_boxes, extra_columns)
        json_file.write(_JSON_TRAILER)


@contextmanager
def append_predictions(
    output: OutputDirectory,
    directory: Path,
    has_boxes: bool,
    extra_columns: Sequence[str] = (),
    earlier_records: Iterable[Record] = (),
) -> Iterator[Callable[[Record], None]]:
    """Yield a function that appends a record after `earlier_records`. Both files are valid on disk after each call.

    `extra_columns` are further keys of a record or of its detections, for the CSV: "time" and "track_id".
    """
    has_records = False
    with write_predictions(directory, has_boxes, extra_columns) as write_record:
        for record in earlier_records:
            write_record(record)
            has_records = True
    with (
        closing(GrowingFile(output, directory / JSON_NAME, _JSON_TRAILER)) as json_file,
        closing(GrowingFile(output, directory / CSV_NAME)) as csv_file,
    ):
        yield _create_appender(json_file.append, csv_file.append, has_boxes, extra_columns, has_records)


def is_predictions_file(path: Path) -> bool:
    """Return whether `path` has the name and the layout of a file that this module writes."""
    prefix = read_prefix(path)
    if path.name == JSON_NAME:
        return bool(_JSON_PREFIX_PATTERN.match(prefix))
    columns = tuple(name for name in prefix.partition("\n")[0].split(",") if name not in ("time", "track_id"))
    return path.name == CSV_NAME and columns in (_COLUMNS, _COLUMNS + _BOX_COLUMNS)


def is_live_run(directory: Path) -> bool:
    """Return whether the records in `directory` are those of a live source."""
    return bool(_LIVE_JSON_PREFIX_PATTERN.match(read_prefix(directory / JSON_NAME)))


def _create_appender(
    write_json: Callable[[bytes], object],
    write_csv: Callable[[bytes], object],
    has_boxes: bool,
    extra_columns: Sequence[str],
    has_records: bool = False,
) -> Callable[[Record], None]:
    separator = "," if has_records else ""

    def append_record(record: Record) -> None:
        nonlocal separator
        write_json(f"{separator}\n{json.dumps(record)}".encode())
        separator = ","
        write_csv(encode_csv_rows(_to_csv_rows(record, has_boxes, extra_columns)))

    return append_record


def _to_csv_rows(record: Record, has_boxes: bool, extra_columns: Sequence[str]) -> Iterator[Sequence[object]]:
    """A detector has one row per detection, and one row without a label for an image that has none."""
    results = (record["detections"] or [{"box": [None] * len(_BOX_COLUMNS)}]) if has_boxes else [record]
    for result in results:
        values = record["image"], record.get("frame"), result.get("label"), result.get("score"), *result.get("box", ())
        yield *values, *(result.get(name, record.get(name)) for name in extra_columns)


def _encode_csv_header(has_boxes: bool, extra_columns: Sequence[str]) -> bytes:
    return codecs.BOM_UTF8 + encode_csv_rows([(*_COLUMNS, *(_BOX_COLUMNS if has_boxes else ()), *extra_columns)])


def encode_csv_rows(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(map(escape_formula, row) for row in rows)
    return text.getvalue().encode(errors="backslashreplace")
