"""The two files of an evaluation: the report and the metrics."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fsdet_ext.files import write_json, write_text
from fsdet_ext.outputs import InputFiles, check_output_file, open_output_directory
from fsdet_ext.outputs.checks import reject_overwrite
from fsdet_ext.outputs.legacy import METRICS_NAME, identify_metrics_owner
from fsdet_ext.outputs.manifest import compute_checksum
from fsdet_ext.visualization.html import Report, is_report, read_metrics_checksum, render_report

_REPORT_NAME = "report.html"


def write_outputs(report_path: Path, metrics_path: Path, title: str, metrics: object, report: Report) -> None:
    write_json(metrics_path, metrics)
    write_text(report_path, render_report(title, report, compute_checksum(metrics_path)))


@contextmanager
def claim_outputs(output: Path, inputs: list[Path]) -> Iterator[tuple[Path, Path]]:
    """Yield the paths of the report and of the metrics, after checking that both may be written."""
    if output.suffix == ".html":
        yield output, _check_report_file(output, inputs)
        return
    with open_output_directory(output, "eval", inputs, [_REPORT_NAME, METRICS_NAME], adopt=_is_legacy_output):
        yield output / _REPORT_NAME, output / METRICS_NAME


def _check_report_file(report_path: Path, inputs: list[Path]) -> Path:
    """Return the path of the metrics beside a report that the user named. The report holds their checksum."""
    check_output_file(report_path, inputs)
    metrics_path = report_path.with_suffix(".json")
    InputFiles(inputs).check_output(metrics_path)
    if metrics_path.exists():
        expected_checksum = read_metrics_checksum(report_path)
        if not _is_legacy_output(metrics_path):
            reject_overwrite(metrics_path, "was not written by `fsdet eval`")
        if expected_checksum not in (None, compute_checksum(metrics_path)):
            reject_overwrite(metrics_path, "has changed since `fsdet eval` wrote it")
    return metrics_path


def _is_legacy_output(path: Path) -> bool:
    return is_report(path) if path.suffix == ".html" else identify_metrics_owner(path) == "eval"
