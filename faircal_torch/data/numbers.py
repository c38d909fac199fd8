"""Columns of real numbers, with a decimal point or a decimal comma."""

import re

import polars as pl
from torch import Tensor

from .columns import normalize_cells
from .tables import Table

NO_NUMBER = r"^(|#?n/?a|nan|null|none|[-–—?])$"  # noqa: RUF001
DECIMAL_SEPARATORS = (".", ",")
_SAMPLE_ROW_COUNT = 1000


def read_numbers(table: Table, name: str, decimal: str | None = None) -> Tensor:
    """A float64 column, with NaN for an empty cell. A % sign divides by 100.

    With `decimal`, the other of "." and "," may separate thousands. Without it, the decimal
    separator is "." if the column has one and "," otherwise, and thousands have no separator.
    """
    column = table.column(name)
    if column.dtype.is_numeric():
        return column.cast(pl.Float64).fill_null(float("nan")).to_torch()
    text = column.cast(pl.String)
    numbers = text.cast(pl.Float64, strict=False)
    if decimal == "," or numbers.null_count() > column.null_count():
        text = normalize_cells(text).fill_null("")
        numbers = _parse_numbers(text.str.strip_chars_end("% "), decimal)
        table.refuse(
            numbers.is_null() & ~text.str.contains(NO_NUMBER),
            lambda row: (
                f"{column.name} must be a number such as 1234{decimal or '.'}5, not "
                f"{column[row]!r}{_suggest_decimal(text[row]) if decimal is None else ''}"
            ),
        )
        if (is_percent := text.str.ends_with("%")).any():
            table.refuse(
                (~is_percent & (numbers.abs() > 1) & numbers.is_not_nan()).fill_null(False),
                lambda row: f"{column.name} is {column[row]!r}, but other rows have a % sign",
            )
            numbers /= 1 + 99 * is_percent.cast(pl.Float64)
    return numbers.fill_null(float("nan")).to_torch()


def check_decimal_separator(table: Table, name: str) -> None:
    """Refuse a column that reads both as decimals and as integers with a thousands separator.

    Those readings rank the rows differently if some cells have no separator: 7.120 beside 951.
    """
    column = table.column(name)
    if column.dtype.is_numeric():
        return
    # Locales in which "." separates thousands write a decimal comma, so they do not delimit by ",".
    for mark in ".," if table.separator in (";", "\t", "|") else ",":
        grouped = f"^{_build_grouped_pattern(mark)}$"
        # The first rows rule out almost every column, at no cost for a long table.
        for cells in (column.head(_SAMPLE_ROW_COUNT), column):
            text = normalize_cells(cells.cast(pl.String)).fill_null("").str.strip_chars_end("% ")
            is_grouped, is_integer = text.str.contains(grouped), text.str.contains(r"^[+-]?\d+$")
            if not (is_grouped | is_integer | text.str.contains(NO_NUMBER)).all():
                break
        else:
            if is_integer.any():
                _refuse_ambiguous(table, column, is_grouped, mark)


def _refuse_ambiguous(table: Table, column: pl.Series, is_grouped: pl.Series, mark: str) -> None:
    table.refuse(
        is_grouped,
        lambda row: (
            f"{column.name} {column[row]!r} is ambiguous beside integers: {mark!r} may separate "
            f"decimals or thousands. Give --decimal {mark!r} for decimals, or "
            f"--decimal {_get_thousands_separator(mark)!r} for thousands."
        ),
    )


def _parse_numbers(text: pl.Series, decimal: str | None) -> pl.Series:
    if decimal is None:
        decimal = "." if text.str.contains(".", literal=True).any() else ","
    else:
        thousands = _get_thousands_separator(decimal)
        is_grouped = text.str.contains(rf"^{_build_grouped_pattern(thousands)}([{decimal}]\d*)?$")
        is_misplaced = text.str.contains(thousands, literal=True) & ~is_grouped
        text = text.str.replace_all(thousands, "", literal=True).set(is_misplaced, None)
    return text.str.replace(decimal, ".", literal=True).cast(pl.Float64, strict=False)


def _suggest_decimal(cell: str) -> str:
    for decimal in DECIMAL_SEPARATORS:
        grouped = _build_grouped_pattern(_get_thousands_separator(decimal))
        if re.fullmatch(rf"{grouped}([{decimal}]\d*)?", cell):
            return f". For scores with a thousands separator, give --decimal {decimal!r}."
    return ""


def _build_grouped_pattern(thousands: str) -> str:
    return rf"[+-]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+"


def _get_thousands_separator(decimal: str) -> str:
    return "," if decimal == "." else "."
