"""Text as a table: finding its separator and header, and splitting its lines."""

import csv
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import polars as pl

from ..core.errors import InputError
from .tables import Table, header_key, matching_columns, new_categorical, unused_name

HEADER_LINES = 50  # how far down a title or notes may push the header
SEPARATORS = ",;\t| "
PHOTO_EXTENSION = r"(?i:\.(jpe?g|png|webp|bmp|tiff?|hei[cf]|avif|gif|jp2|p[gp]m))"
NUMERIC_CELL = re.compile(r"[-+]?[\d.,]*\d([eE][-+]?\d+)? ?%?")


class Layout(NamedTuple):
    """How a text is laid out: the lines above its rows, and each column's header, or ""."""

    skip: int
    separator: str
    header: list[str]


def first_lines(text: bytes) -> list[str]:
    """The lines that may hold a header."""
    return text[:120_000].decode(errors="ignore").split("\n")[:HEADER_LINES]


def layout_by_header(
    text: bytes, required: Sequence[str], *, has_column_numbers: bool = False
) -> Layout | None:
    """The layout whose header is the first line with all the `required` columns.

    `has_column_numbers` says that the user chose some column by a number.
    """
    # The space is tried last, so that a title which mentions the columns is not taken for it.
    lines = product(SEPARATORS, enumerate(first_lines(text), 1))
    layouts = (Layout(number, sep, _cells(line, sep)) for sep, (number, line) in lines)
    found = [at for at in layouts if all(matching_columns(at.header, name) for name in required)]
    if all(name.isdecimal() for name in required):
        found = [at for at in found if _is_numbered_header(text, at, required, has_column_numbers)]
    # Notes such as "File,export.csv" above the header may hold another word for one of our columns.
    first = header_key(required[0])
    exact = [at for at in found if at.separator != " " and first in map(header_key, at.header)]
    return next(iter(exact or found), None)


def layout_by_content(text: bytes, weigh: Callable[[list[str]], Iterable[int]]) -> Layout | None:
    """The layout of a table with unknown headers or none. `weigh` counts the data in each cell."""
    lines = first_lines(text)
    split = {sep: [_trimmed(_cells(line, sep)) for line in lines] for sep in SEPARATORS}
    cells = list({cell for rows in split.values() for row in rows for cell in row})
    weight = dict(zip(cells, weigh(cells), strict=True))
    weights = {sep: [sum(map(weight.__getitem__, row)) for row in split[sep]] for sep in split}
    separator = max(weights, key=lambda sep: sum(weights[sep]))
    rows, weights_of_rows = split[separator], weights[separator]
    if not (most := max(weights_of_rows)):
        return None

    def is_data(number: int) -> bool:
        # A first row that is faulty must be reported, and not pass for the header.
        names_photo = any(re.search(f"{PHOTO_EXTENSION}$", cell) for cell in rows[number])
        has_data = 2 * weights_of_rows[number] >= most and not _counts_columns(rows[number])
        return names_photo or has_data

    start = next(filter(is_data, range(len(rows))), 0)
    above = max((number for number in range(start) if rows[number]), default=None)
    width, header = max(map(len, rows[start:])), [] if above is None else rows[above]
    widest = width if separator == " " else len(header)  # a title has any number of words
    if above is not None and len(rows[start]) <= len(header) <= widest:
        if _counts_columns(header) or not any(re.fullmatch(r"-?[\d.]+", name) for name in header):
            return Layout(start, separator, header)
        start = above
    return Layout(start, separator, [""] * width)


def find_headerless_layout(path: Path, text: bytes, numeric_columns: Sequence[int]) -> Layout:
    """The layout of text with no header and numbers in `numeric_columns`, counted from 1.

    Only blank lines and `#` comments may precede the rows: a title could pass for a faulty row.
    """
    lines, last_column = first_lines(text), max(numeric_columns)
    skip = next((index for index, line in enumerate(lines) if not _is_comment(line)), 0)
    split = {sep: [_cells(line, sep) for line in lines[skip:]] for sep in SEPARATORS}

    def count_numbers(separator: str) -> int:
        rows = (row for row in split[separator] if len(row) >= last_column)
        return sum(
            bool(NUMERIC_CELL.fullmatch(row[n - 1])) for row in rows for n in numeric_columns
        )

    separator = max(SEPARATORS, key=count_numbers)
    rows = split[separator]
    if not count_numbers(separator) or len(rows[0]) < last_column:
        raise InputError(
            f"{path} has no header {last_column}, and line {skip + 1} has no number in column "
            f"{last_column}: {lines[skip][:100]!r}. Columns count from 1. In a file with no "
            "header, start each title line with #."
        )
    return Layout(skip, separator, [""] * max(map(len, rows)))


def no_header(path: Path, text: bytes, required: Sequence[str]) -> InputError:
    """The error for text that is no table with these columns."""
    return InputError(
        f"{path} needs a header with the columns {' and '.join(required)} in its first "
        f"{HEADER_LINES} lines. Line 1 is {first_lines(text)[0][:100]!r}."
    )


def read_delimited(path: Path, text: bytes, layout: Layout, plain: Sequence[str] | None) -> Table:
    """Split the rows. A column with no header is named by its position, as `column2`.

    Columns are held as categories, which suits long lists of repeated names. Those in `plain` are
    held as text, and so are all for None.
    """
    skip, separator, header = layout
    names: list[str] = []
    for number, name in enumerate(header, 1):
        names.append(unused_name(name or f"column{number}", names))
    if b'"' in text and f'{separator} "'.encode() in text:
        # Typed lists have spaces around a quoted value, which would hide the quotes' meaning.
        padded = rf'(?:(?<=[{separator}]) +)?("[^"]*")(?: +(?=[{separator}]))?'
        text = re.sub(padded.encode(), rb"\1", text) if separator != " " else text
    if separator == " " and (b"  " in text or b"\n " in text or text.startswith(b" ")):
        text = re.sub(rb'("[^"\n]*")|(?<![^ \n]) +', rb"\1", text)  # columns aligned by spaces
    as_text = names if plain is None else [c for n in plain for c in matching_columns(names, n)]
    table = _split(path, text, separator, names, set(names) - set(as_text), skip)
    padding = [
        name
        for name, given in zip(names, header, strict=True)
        if not given and any(header) and table.frame.select(_is_blank(name).all()).item()
    ]
    return replace(table, frame=table.frame.drop(padding), separator=separator)


def split_fields(path: Path, text: bytes, names: Sequence[str], skip: int = 0) -> Table:
    """Read lines with no header, of up to `len(names)` fields between spaces or tabs."""
    return read_delimited(path, text.replace(b"\t", b" "), Layout(skip, " ", list(names)), ())


def _cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((number for number, cell in enumerate(cells, 1) if cell), default=0)]


def _counts_columns(cells: list[str]) -> bool:
    """Whether this is the header that pandas gives columns with no name: 0, 1, 2 and so on."""
    numbers = [cell for cell in cells if re.fullmatch(r"-?[\d.,]+", cell)]
    first = int(numbers[:1] == ["1"])
    return len(numbers) > 2 and numbers == [str(first + n) for n in range(len(numbers))]


def _is_comment(line: str) -> bool:
    return not line.strip(SEPARATORS) or bool(re.match(r"#(?!\d)|```|sep=.$", line))


def _is_numbered_header(
    text: bytes, layout: Layout, required: Sequence[str], has_column_numbers: bool
) -> bool:
    """Whether a line that contains the `required` numbers is a header, and not a row of data."""
    if not all(1 <= int(name) <= len(layout.header) for name in required):
        return True  # they cannot be column numbers
    lines = first_lines(text)
    if not all(map(_is_comment, lines[: layout.skip - 1])):
        return False
    if not _counts_columns(layout.header):
        return not has_column_numbers
    below = [cell for line in lines[layout.skip :] for cell in _cells(line, layout.separator)]
    if has_column_numbers and all(map(str.isdecimal, [*layout.header, *below])):
        raise InputError(
            f"line {layout.skip}, {lines[layout.skip - 1][:100]!r}, may be a header or a row of "
            "data. Give the table a header with names that are not numbers."
        )
    return True


def _is_blank(name: str) -> pl.Expr:
    return pl.col(name).cast(pl.String).str.strip_chars().fill_null("") == ""


def _split(
    path: Path, text: bytes, separator: str, names: Sequence[str], coded: set[str], skip: int
) -> Table:
    # Polars reads some names as patterns, so columns go by position until the end.
    *fields, surplus = (str(position) for position in range(len(names) + 1))
    rows = pl.scan_csv(
        text,
        has_header=False,
        separator=separator,
        skip_lines=skip,
        schema=dict.fromkeys([*fields, surplus], pl.String),
        missing_columns="insert",
        extra_columns="ignore",
        raise_if_empty=False,
    )
    inner_breaks = pl.sum_horizontal(pl.all().str.count_matches("\n", literal=True))
    # Coded as they stream by, the names of a long list are never all in memory as text.
    columns = rows.select(
        *(
            pl.col(field).cast(new_categorical() if name in coded else pl.String)
            for field, name in zip(fields, names, strict=True)
        ),
        too_long=~_is_blank(surplus),
        starts_blank=_is_blank(fields[0]),
        n_lines=1 + (inner_breaks if b'"' in text else pl.lit(0, pl.UInt32)),
    )
    try:
        frame = columns.collect(engine="streaming")
    except pl.exceptions.PolarsError as error:
        raise InputError(f"{path}, {_find_stray_quote(text, separator, skip) or error}") from error

    table = Table(
        path,
        frame[fields].rename(dict(zip(fields, names, strict=True))),
        frame["n_lines"].cum_sum() - frame["n_lines"] + (skip + 1),
    )
    table.refuse(
        frame["too_long"],
        lambda _: f"there are more than {len(names)} fields. Quote values that hold {separator!r}.",
    )
    blank = frame["starts_blank"]
    if len(suspects := blank.arg_true()):
        all_blank = frame[suspects].select(pl.all_horizontal(map(_is_blank, fields)))
        blank.scatter(suspects, all_blank.to_series())
    return table.filter(~blank) if blank.any() else table


def _find_stray_quote(text: bytes, separator: str, skip: int) -> str | None:
    field = rf'(?:"(?:[^"]|"")*"|[^"{re.escape(separator)}]*)'
    well_quoted = re.compile(rf"{field}(?:{re.escape(separator)}{field})*")
    for number, line in enumerate(text.decode().split("\n")[skip:], skip + 1):
        if '"' in line and not well_quoted.fullmatch(line):
            return f"line {number}: a quote is not closed, or does not enclose a whole value"
    return None
