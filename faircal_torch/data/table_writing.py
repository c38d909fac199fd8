"""Writing tables that are safe to open in a spreadsheet."""

import gzip
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import polars as pl

from ..core.errors import InputError
from ..core.files import FileKind, StrPath, atomic_path
from .fork_safety import check_fork_safety
from .suffixes import PARQUET, WORKBOOKS
from .text import escape_surrogates

FORMULA_START = r"[=+\-@\t\r]"  # a spreadsheet runs a cell that starts with one of these
# CSV under one of these names would not open.
OTHER_FORMATS = (*WORKBOOKS, ".json", ".npz", ".npy", ".feather", ".zip")


def table_kind(name: str, columns: str) -> FileKind:
    """The tables from `write_table` whose column names, joined by commas, match an expression."""

    def test(path: Path) -> bool:
        suffix = path.suffix.lower()
        with gzip.open(path) if suffix == ".gz" else path.open("rb") as file:
            if suffix in PARQUET:
                header = ",".join(pl.read_parquet_schema(file))  # type: ignore[arg-type]
            else:
                header = file.readline(1_000_000).decode().rstrip("\n").replace("\t", ",")
        return bool(re.fullmatch(columns, header))

    return FileKind(name, test)


def write_table(frame: pl.DataFrame | Mapping[str, Any], path: StrPath) -> None:
    """Write a table atomically: Parquet, TSV or CSV by the extension, with gzip for `.gz`.

    Text that a spreadsheet would run as a formula gets a leading apostrophe, except in Parquet.

    Args:
        frame: A data frame, or a list or array for each header. Pass image names in this second
            form: a data frame cannot hold a file name that is not UTF-8, which is escaped here.
        path: The file.
    """
    check_fork_safety()
    if isinstance(frame, Mapping):
        columns = {header: _escape_strings(values) for header, values in frame.items()}
        frame = pl.DataFrame(columns, nan_to_null=True)
    name = Path(path).name.lower()
    if name.endswith(OTHER_FORMATS):
        raise InputError(f"cannot write {Path(name).suffix}: use .csv, .tsv or .parquet")
    if name.endswith(".names.txt"):
        raise InputError(f"{path} would be read as the names of an embeddings file")
    with atomic_path(path) as scratch, scratch.open("wb") as file:
        try:
            if name.endswith(PARQUET):
                frame.lazy().cast({pl.Categorical: pl.String}).sink_parquet(file)
            else:
                _as_plain_text(frame).write_csv(
                    file,
                    separator="\t" if name.removesuffix(".gz").endswith(".tsv") else ",",
                    compression="gzip" if name.endswith(".gz") else "uncompressed",
                    check_extension=False,
                )
        except pl.exceptions.PolarsError as error:
            raise InputError(f"cannot write {path}: {error}") from error


def _escape_strings(values: Any) -> Any:
    if not isinstance(values, list):
        return values
    return [escape_surrogates(value) if isinstance(value, str) else value for value in values]


def _as_plain_text(frame: pl.DataFrame) -> pl.DataFrame:
    def guard(column: pl.Series) -> pl.Series:
        if not isinstance(column.dtype, pl.String | pl.Categorical | pl.Enum):
            return column
        values = column if column.dtype == pl.String else column.unique().cast(pl.String)
        if not values.str.contains(f"^{FORMULA_START}").any():
            return column
        text = column.cast(pl.String)
        risky = text.str.contains(f"^{FORMULA_START}")
        is_number = text.str.contains(r"^[+-]\d*[.,]?\d+([eE][+-]?\d+)?$")
        return ("'" + text).zip_with((risky & ~is_number).fill_null(False), text).alias(text.name)

    names = guard(pl.Series(frame.columns, dtype=pl.String))
    return pl.DataFrame([guard(c).alias(name) for c, name in zip(frame, names, strict=True)])
