"""Renders a table as Markdown, as LaTeX or in the terminal, with any markup in its text escaped."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

_LATEX_ESCAPES = str.maketrans(
    {char: rf"\{char}" for char in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}"}
)


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


def format_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(text.split()))

    lines = [table.header, ["---"] * len(table.header), *table.rows]
    return f"{escape(table.caption)}\n\n" + "".join(f"| {' | '.join(map(escape, line))} |\n" for line in lines)


def format_latex(table: Table) -> str:
    """The result requires the booktabs package."""
    header, *rows = (
        " & ".join(text.translate(_LATEX_ESCAPES) for text in row) + r" \\" for row in (table.header, *table.rows)
    )
    lines = [
        r"\begin{table}\centering",
        rf"\caption{{{table.caption.translate(_LATEX_ESCAPES)}}}",
        rf"\begin{{tabular}}{{l{'c' * (len(table.header) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *rows, r"\bottomrule"),
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def print_table(table: Table) -> None:
    rich_table = rich.table.Table(
        *(rich.table.Column(Text(name), overflow="fold") for name in table.header), box=rich.box.SIMPLE_HEAD
    )
    for row in table.rows:
        rich_table.add_row(*map(Text, row))
    Console().print(Text(table.caption), rich_table)
