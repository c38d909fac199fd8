"""Embeddings that were exported as a table or as JSON."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ..core.errors import InputError
from .delimited import PHOTO_EXTENSION, layout_by_content, read_delimited
from .embedding_json import NUMBER, read_json_table
from .numbers import NO_NUMBER, read_numbers
from .table_reading import read_table
from .tables import NAME_ROLES, Table, matching_columns

# What Python, numpy, torch and databases print around the numbers of a vector.
WRAPPING = r"""np\.float\d+|(dtype|device)=[\w.:']+|tensor|array|[\[\](){}'", \n]"""


def read_embedding_table(path: Path, columns: Mapping[str, str]) -> tuple[Tensor, list[str] | None]:
    """Embeddings and names, from a column of vectors or a column per dimension.

    If a name has several vectors, it is a person's, and the rows are named `NAME/1`, `NAME/2`.
    """
    if re.search(r"(?i)\.(jsonl?|ndjson)(\.gz)?$", path.name):
        table = read_json_table(path, columns.get("embedding", "embedding")).with_roles(**columns)
    else:
        table = read_table(path, (), _read_text, columns=columns)
    used = _vector_columns(table)
    name_column = _name_column(table, used)
    if len(used) == 1:
        row_count, table = len(table.frame), _explode_vectors(table, used[0])
        if name_column is None and len(table.frame) > row_count:
            raise InputError(f"{path}: {used[0]} holds several vectors per row, and has no names")
        vectors = _read_vectors(table, table.frame[used[0]])
    else:
        vectors = torch.stack([read_numbers(table, name).float() for name in used], 1)
    table.refuse(
        pl.Series(~(vectors.isfinite().all(1) | vectors.isnan().all(1)).numpy()),
        lambda _: "some of the embedding's numbers are missing or infinite",
    )
    return vectors, None if name_column is None else _read_names(table, name_column.name)


def _read_names(table: Table, header: str) -> list[str]:
    text = table.frame[header].cast(pl.String).str.strip_chars().fill_null("")
    table.refuse(text == "", lambda _: f"{header} is empty")
    table.refuse(
        text.str.contains("(?i)^(totals?|sum|mean|average):?$"),
        lambda row: f"{text[row]!r} is a summary, not a photo. Delete that row.",
    )
    is_repeat = ~text.is_first_distinct()
    if not is_repeat.any():
        return text.to_list()
    table.refuse(
        is_repeat & text.str.contains(f"{PHOTO_EXTENSION}$"),
        lambda row: (
            f"the image {text[row]!r} has several vectors, which may show several people. "
            "Keep one per image, or give each a name of its own."
        ),
    )
    if "name" not in table.roles:
        names_people = any(matching_columns([header], role) for role in NAME_ROLES)
        table.refuse(
            is_repeat & (not names_people),
            lambda row: (
                f"{header} {text[row]!r} has several vectors. If that column names people, give "
                f"--column name={header}. Otherwise give each vector a name of its own."
            ),
        )
        table.warn(
            f"took {header} as the person, since it repeats. Rows are named like {text[0]}/1."
        )
    name = pl.col("name")
    numbered_names = pl.format("{}/{}", name, name.cum_count().over(name))
    return text.to_frame("name").select(numbered_names).to_series().to_list()


def _count_numbers(cell: str) -> int:
    parts = [part for part in re.sub(WRAPPING, " ", cell).split(" ") if part]
    return len(parts) if all(map(NUMBER.fullmatch, parts)) else 0


def _read_text(path: Path, text: bytes) -> Table:
    layout = layout_by_content(text, lambda cells: [_count_numbers(cell) for cell in cells])
    if layout is None:
        raise InputError(f"{path} holds no embeddings: its first lines have no numbers")
    return read_delimited(path, text, layout, None)


def _most_numbers(column: pl.Series) -> int:
    """The most numbers in any of a column's first cells."""
    if isinstance(column.dtype, pl.List | pl.Array):
        return 3
    if column.dtype.is_nested():
        return 0
    return max(map(_count_numbers, column.drop_nulls().head(20).cast(pl.String)), default=0)


def _vector_columns(table: Table) -> list[str]:
    """The one column of vectors, or the numbered columns of their dimensions."""
    chosen = table.roles.get("embedding")
    if len(named := matching_columns(table.frame.columns, chosen or "embedding")) == 1:
        return named
    numbered: defaultdict[str, dict[int, str]] = defaultdict(dict)
    candidates = []
    for column in table.frame:
        count, match = _most_numbers(column), re.fullmatch(r"(.*?)(\d+)\]?", column.name)
        if count > 2 and not chosen:  # a decimal comma makes two
            candidates.append([column.name])
        elif not match or (chosen and match[1].rstrip("_-. [") != chosen.rstrip("_-. [")):
            continue
        elif count or (match[1] in numbered and column.is_null().all()):
            numbered[match[1]][int(match[2])] = column.name
    widest = max(map(len, numbered.values()), default=0)
    for family in numbered.values():
        if len(family) > max(1, widest / 2) and max(family) - min(family) == len(family) - 1:
            candidates.append([family[number] for number in sorted(family)])
    if len(candidates) != 1:
        raise InputError(
            f"{table.path} must have one column of vectors, or one run of numbered columns such as "
            f"e0, e1, but has {len(candidates)} among {table.headers}. "
            "Choose with --column embedding=NAME, or the start of the numbered names."
        )
    used = candidates[0]
    if re.fullmatch(r"column\d+", used[0]):
        whole = [table.distinct(name).str.contains(r"^\s*\d+\s*$").all() for name in used]
        if (whole[0] or whole[-1]) and 2 * sum(whole) < len(whole):
            raise InputError(
                f"{table.path} has no header, and a column of whole numbers that may be no part "
                "of the embeddings. Add a header such as name,e0,e1."
            )
    return used


def _explode_vectors(table: Table, header: str) -> Table:
    """The table with one row for each vector, where a cell of `header` holds a list of them."""
    column = table.frame[header]
    if not column.dtype.is_nested():
        pieces = column.cast(pl.String).str.replace_all(r"\][^\[]*\[", "]\0[").str.split("\0")
    elif isinstance(inner := getattr(column.dtype, "inner", None), pl.List | pl.Array):
        pieces = column.cast(pl.List(inner))
    else:
        return table
    counts = pieces.list.len().fill_null(1).clip(1).to_numpy()
    rows = np.repeat(np.arange(len(counts)), counts)
    vectors = pieces.explode(empty_as_null=True, keep_nulls=True)
    frame = pl.DataFrame(vectors if other.name == header else other[rows] for other in table.frame)
    exploded = replace(table, frame=frame, lines=table.lines[rows])
    return _explode_vectors(exploded, header) if column.dtype.is_nested() else exploded


def _read_vectors(table: Table, column: pl.Series) -> Tensor:
    """`[N, D]` from lists or their text, with NaN for an empty cell."""
    name, cells = column.name, column
    if not column.dtype.is_nested():
        text = column.cast(pl.String).str.strip_chars()
        table.refuse(
            text.str.contains("...", literal=True).fill_null(False),
            lambda _: f"{name} holds a vector that was cut short with '...'",
        )
        text = text.set(text.str.to_lowercase().str.contains(NO_NUMBER).fill_null(True), None)
        column = text.str.replace_all(WRAPPING, " ").str.extract_all(r"\S+")
    elif not isinstance(column.dtype, pl.List | pl.Array) or column.dtype.inner.is_nested():
        raise InputError(f"{table.path}: {name} must hold lists of numbers, not {column.dtype}")
    lists = column.cast(pl.List(pl.Float64), strict=False)
    table.refuse(
        (lists.list.drop_nulls().list.len() < lists.list.len()).fill_null(False),
        lambda row: f"{name} must be a list of numbers, not {cells.to_list()[row]!s:.60}",
    )
    lengths = lists.list.len().fill_null(0)
    present = lengths > 0
    if not present.any():
        raise InputError(f"{table.path}: the column {name} is empty")
    width = lengths.filter(present).mode().max()
    table.refuse(
        present & (lengths != width),
        lambda row: f"{name} must hold {width!s} numbers like the other rows, not {lengths[row]}",
    )
    values = lists.filter(present).cast(pl.Array(pl.Float32, width)).to_torch()  # type: ignore[arg-type]
    return values.new_full((len(lists), values.shape[1]), torch.nan).index_put_(
        (present.to_torch(),), values
    )


def _name_column(table: Table, used: list[str]) -> pl.Series | None:
    if "name" in table.roles:
        return table.column("name")
    others = [c for c in table.frame.drop(used) if not c.dtype.is_nested()]
    distinct = [column for column in others if column.n_unique() == len(column)]
    headed = [table.column(role) for role in ("image", "name") if role in table]
    texts = [column for column in distinct if not _most_numbers(column)]
    numbers = [column for column in distinct if not re.match(r"column\d|Unnamed|__", column.name)]
    if unique := [column for column in headed if column.n_unique() == len(column)]:
        return unique[0]
    repeated = [column for column in others if not _most_numbers(column)]
    candidates = texts or headed[:1] or repeated or numbers
    if len(candidates) > 1:
        raise InputError(
            f"{table.path}: any of {', '.join(column.name for column in candidates)} could name "
            "the photos. Choose with --column name=NAME."
        )
    if candidates and len(others) > 1:
        table.with_roles(name=candidates[0].name).warn_inferred_columns(["name"], None)
    return next(iter(candidates), None)
