"""A sweep's results as JSON, Markdown, LaTeX and a plot."""

import re
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import cast

from fsdet_ext.files import write_json, write_text
from fsdet_ext.outputs import OutputDirectory, open_output_directory
from fsdet_ext.outputs.legacy import back_up_file, read_prefix, read_stored_json
from fsdet_ext.sweep.domain_summary import DomainResults
from fsdet_ext.sweep.domain_tables import build_domain_tables, plot_domain_results
from fsdet_ext.sweep.summary import FORMAT, SweepResults
from fsdet_ext.sweep.tables import build_benchmark_tables, plot_benchmark_results
from fsdet_ext.visualization.tables import Table, format_latex, format_markdown

_JSON_NAME = "results.json"
_PLOT_NAME = "results.png"
_RENDERERS = {"results.md": format_markdown, "results.tex": format_latex}
_LEGACY_TABLE_PATTERN = re.compile(
    r"(Novel|Base|Overall) \w+\. |Cells that are missing|Published novel|\\begin\{table\}\\centering"
)
_LOCK_TIMEOUT = 30  # seconds


def check_outputs(directory: Path) -> None:
    """Raise, before any experiment runs, if the result files cannot be written."""
    with _open_directory(directory):
        pass


def write_outputs(directory: Path, results: SweepResults | DomainResults) -> list[Table]:
    """Write the result files, and return their tables."""
    if results["format"] == FORMAT:
        tables = list(build_benchmark_tables(cast(SweepResults, results)))
        write_plot = partial(plot_benchmark_results, results=cast(SweepResults, results))
    else:
        tables = list(build_domain_tables(cast(DomainResults, results)))
        write_plot = partial(plot_domain_results, results=cast(DomainResults, results))
    with _open_directory(directory) as output:
        write_json(directory / _JSON_NAME, results)
        for name, render in _RENDERERS.items():
            path = directory / name
            text = "\n".join(map(render, tables))
            # A table of release 0.1.0 has no recorded checksum, so an edit cannot be ruled out.
            if path.exists() and path not in output.list_recorded() and path.read_bytes() != text.encode():
                back_up_file(path)
            write_text(path, text)
        write_plot(directory / _PLOT_NAME)
    return tables


def _open_directory(directory: Path) -> AbstractContextManager[OutputDirectory]:
    """Sweeps may share `directory`, so each holds its lock only briefly, and waits for it."""
    has_results = read_stored_json(directory / _JSON_NAME, FORMAT) is not None

    def is_legacy_output(path: Path) -> bool:
        return has_results and (path.name not in _RENDERERS or bool(_LEGACY_TABLE_PATTERN.match(read_prefix(path))))

    names = [_JSON_NAME, *_RENDERERS, _PLOT_NAME]
    return open_output_directory(directory, "sweep", names=names, adopt=is_legacy_output, lock_timeout=_LOCK_TIMEOUT)
