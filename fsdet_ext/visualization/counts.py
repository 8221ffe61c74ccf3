"""`counts.csv`, the detections per image and class, and `totals.csv`, the tracked objects per source and class."""

import codecs
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from fsdet_ext.outputs import OutputDirectory
from fsdet_ext.outputs.growing_file import GrowingFile
from fsdet_ext.outputs.legacy import read_prefix
from fsdet_ext.visualization.predictions import Record, encode_csv_rows

COUNTS_NAME = "counts.csv"
TOTALS_NAME = "totals.csv"

# One row per class rather than one column: a class may be named "image" or "frame".
_COUNT_COLUMNS = "image", "frame", "label", "count"
_TOTAL_COLUMNS = "source", "label", "count"


@contextmanager
def append_counts(
    output: OutputDirectory, directory: Path, classes: Sequence[str]
) -> Iterator[Callable[[Record], None]]:
    """Yield a function that appends a record's row for every class. The file is valid on disk after each call."""

    def append_record(record: Record) -> None:
        counts = Counter(detection["label"] for detection in record["detections"])
        file.append(encode_csv_rows((record["image"], record.get("frame"), name, counts[name]) for name in classes))

    output.write_bytes(directory / COUNTS_NAME, codecs.BOM_UTF8 + encode_csv_rows([_COUNT_COLUMNS]))
    with closing(GrowingFile(output, directory / COUNTS_NAME)) as file:
        yield append_record


def encode_totals(totals_by_source: Mapping[str, Counter[str]], classes: Sequence[str]) -> bytes:
    rows = [(source, name, totals[name]) for source, totals in totals_by_source.items() for name in classes]
    return codecs.BOM_UTF8 + encode_csv_rows([_TOTAL_COLUMNS, *rows])


def is_counts_file(path: Path) -> bool:
    """Return whether `path` has the name and the header of a file that this module writes."""
    columns = {COUNTS_NAME: _COUNT_COLUMNS, TOTALS_NAME: _TOTAL_COLUMNS}.get(path.name)
    return columns is not None and read_prefix(path).startswith(",".join(columns) + "\n")
