"""A table for people, and how it is written for a terminal and for LaTeX."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tabulate import LATEX_ESCAPE_RULES, tabulate

TEXT_WIDTH = 100
LATEX = str.maketrans(LATEX_ESCAPE_RULES | {"|": r"\textbar{}", "[": "{[}", "*": "{*}"})


class Entry(NamedTuple):
    """`detail` goes under `text` in small print, and `tone` is a style class."""

    text: str
    detail: str = ""
    tone: str = ""


@dataclass
class Table:
    """The first cell of a row is its label. A row of one cell heads the rows under it."""

    title: str
    headers: Sequence[str]
    rows: Sequence[Sequence[Entry]]


def as_text(finding: Iterable[str], tables: Iterable[Table], notes: Iterable[str]) -> str:
    """For a terminal, without the intervals."""
    blocks = [textwrap.fill(paragraph, TEXT_WIDTH) for paragraph in finding]
    for table in tables:
        rows = [
            [cell.text for cell in row] if row[1:] else [f"{row[0].text}:"] for row in table.rows
        ]
        headers = [textwrap.fill(header, 15) for header in table.headers]
        aligned = ["left"] + ["right"] * (len(headers) - 1)
        body = tabulate(rows, headers, disable_numparse=True, colalign=aligned)
        blocks.append(f"{table.title}\n{body}")
    blocks += [textwrap.fill(f"Note: {note}", TEXT_WIDTH) for note in notes]
    return "\n\n".join(blocks)


def as_latex(table: Table) -> str:
    """A `tabular` for the booktabs package, with each interval under its figure."""

    def cell(lines: Sequence[str], detail: str = "") -> str:
        lines = [_escape(line) for line in lines] + [rf"{{\scriptsize {_escape(detail)}}}"] * bool(
            detail
        )
        stacked = r"\\".join(lines)
        return (
            rf"\begin{{tabular}}[t]{{@{{}}r@{{}}}}{stacked}\end{{tabular}}"
            if lines[1:]
            else stacked
        )

    def row(cells: Sequence[Entry]) -> str:
        if not cells[1:]:
            heading = rf"\emph{{{_escape(cells[0].text)}}}"
            return rf"\multicolumn{{{len(table.headers)}}}{{l}}{{{heading}}} \\"
        return " & ".join(cell([entry.text], entry.detail) for entry in cells) + r" \\"

    return "\n".join(
        [
            r"% Made by faircal-torch. Needs \usepackage{booktabs}.",
            f"% {_escape(table.title)}",
            rf"\begin{{tabular}}{{l{'r' * (len(table.headers) - 1)}}}",
            r"\toprule",
            " & ".join(cell(textwrap.wrap(header, 15)) for header in table.headers) + r" \\",
            r"\midrule",
            *map(row, table.rows),
            r"\bottomrule",
            "\\end{tabular}\n",
        ]
    )


def _escape(text: str) -> str:
    return " ".join(text.split()).translate(LATEX)
