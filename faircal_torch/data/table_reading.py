"""Reading a table from text, a workbook or Parquet."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from zipfile import is_zipfile

import polars as pl

from ..core.errors import InputError
from ..core.files import StrPath
from .delimited import layout_by_header, no_header, read_delimited
from .fork_safety import check_fork_safety
from .suffixes import PARQUET, WORKBOOKS
from .tables import Table
from .text import check_zip_size, read_text


def read_table(
    path: StrPath,
    required: Sequence[str],
    otherwise: Callable[[Path, bytes], Table] | None = None,
    *,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
    plain: Sequence[str] = (),
) -> Table:
    """Read a table whose header is the first line with the `required` columns.

    Args:
        otherwise: Reads text with no such line, or any text if nothing is required.
        columns: The user's own header for any of our columns.
        sheet: The sheet of a workbook; by default the only one that has the columns.
        plain: The columns whose values seldom repeat, so that categories would not pay.
    """
    check_fork_safety()
    path, roles = Path(path), columns or {}
    required = [roles.get(name, name) for name in required]
    suffix = path.suffix.lower()
    if suffix in PARQUET:
        table = _read_parquet(path)
    else:
        text = _read_sheet(path, sheet, required) if suffix in WORKBOOKS else read_text(path)
        text = text.removesuffix(b"```\n")  # a table pasted from Markdown; above, it is a title
        if not text or text.isspace():
            raise InputError(f"{path} is empty")
        numbered = any(name.isdecimal() for name in roles.values())
        if required and (layout := layout_by_header(text, required, has_column_numbers=numbered)):
            table = read_delimited(path, text, layout, plain)
        elif otherwise:
            table = otherwise(path, text)
        else:
            raise no_header(path, text, required)
    if table.frame.is_empty():
        raise InputError(f"{path} has no rows below its header")
    return table if table.dataset else table.with_roles(**roles)


def _read_sheet(path: Path, name: str | None, required: Sequence[str]) -> bytes:
    """A sheet as CSV, so that it is understood exactly as the same table in text would be."""
    import fastexcel

    path.open("rb").close()  # a missing or forbidden file is not a damaged one
    if is_zipfile(path):
        check_zip_size(path)
    try:
        book = fastexcel.read_excel(path.read_bytes())
        frames = [_cells(book, title) for title in book.sheet_names if name in (None, title)]
    except fastexcel.FastExcelError as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{path} is damaged, has a password or is no workbook: {cause}") from error
    filled = [frame for frame in frames if len(frame)]
    tables = [frame for frame in filled if frame.width > 1] or filled  # notes have one column
    texts = [frame.write_csv(include_header=False).encode() for frame in tables]
    if len(texts) > 1 and required:
        texts = [text for text in texts if layout_by_header(text, required)] or texts
    if len(texts) > 1 or not frames:
        remedy = "Choose one with --sheet" if required else "Save the embeddings' sheet alone"
        raise InputError(f"{path} has the sheets {', '.join(book.sheet_names)}. {remedy}.")
    return b"".join(texts)


def _cells(book: Any, title: str) -> pl.DataFrame:
    texts, numbers = (
        book.load_sheet(title, header_row=None, skip_rows=0, dtypes=kind).to_polars()
        for kind in ("string", "float")
    )
    # As text, a number is rounded to nine decimals. As a number, the name 007 would be 7.
    return pl.DataFrame(
        number.cast(pl.String).zip_with(
            (text.cast(float, strict=False) != number).fill_null(False), text
        )
        for text, number in zip(texts, numbers, strict=True)
    )


def _read_parquet(path: Path) -> Table:
    # An open file, since polars would take a name as a pattern or an address.
    with path.open("rb") as file:
        try:
            frame = pl.read_parquet(file)
        except pl.exceptions.PolarsError as error:
            raise InputError(f"{path} is truncated or is not a Parquet file: {error}") from error
    return Table(path, frame, pl.int_range(1, len(frame) + 1, eager=True), "row")
