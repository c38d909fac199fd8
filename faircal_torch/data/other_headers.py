"""Lists with headers that are not ours, or with none: their columns are told by what they hold."""

import re
from collections.abc import Sequence
from pathlib import Path

import polars as pl

from ..core.errors import InputError
from ..core.faces import Faces
from .columns import truth
from .delimited import layout_by_content, no_header, read_delimited
from .names import NameIndex
from .tables import Table, header_key, matching_columns

SAMPLE_ROWS = 1000
# A column of yes and no under any other header may be about something else, mean the opposite, or
# be a matcher's own output, as `decision` and `match` often are.
GROUND_TRUTH_HEADER = re.compile(
    r"(is|true)?(target|(ground)?truth|gt|y|ytrue|class|labels?|same(id|identity|subject)|"
    r"(pair)?type)\??|truematch|same\?|(column|v)?\d+"
)


def read_by_names(faces: Faces, required: Sequence[str], path: Path, text: bytes) -> Table:
    """Read text whose rows start at the first line that names one of `faces`."""
    index = NameIndex(faces)
    layout = layout_by_content(text, lambda cells: index.knows(pl.Series(cells, dtype=pl.String)))
    if layout is None:
        raise InputError(
            f"{no_header(path, text, required)} Nor do those lines name any of the embeddings, "
            f"which are named like {faces.names[0]!r}."
        )
    return read_delimited(path, text, layout, ())


def find_name_columns(table: Table, roles: Sequence[str], faces: Faces) -> Table:
    """Fill the `roles` that no header claims with the columns that name `faces`, in order."""
    if not (missing := [role for role in roles if role not in table]):
        return table
    index, found = NameIndex(faces), []
    for column in _unclaimed(table, [*roles, "same", "fold", "id1", "id2", "identity", "group"]):
        if 2 * index.knows(column).sum() > len(column) and truth(column).has_nulls():
            found.append(column.name)
    if len(found) != len(missing):
        options = " ".join(f"--column {role}=NAME" for role in missing)
        raise InputError(
            f"{table.path} has no column {' or '.join(missing)}, and {len(found)} of its columns "
            f"({table.headers}) hold names like {faces.names[0]!r}. Choose with {options}."
        )
    if len({name[:-1] for name in found}) == 1:  # such as file_x and file_y
        found.sort()
    return table.with_roles(**dict(zip(missing, found, strict=True)))


def find_same_column(table: Table) -> Table:
    """Let a pair list's one column of ground truth stand for `same`, if nothing else tells."""
    if "same" in table or ("id1" in table and "id2" in table):
        return table
    found = [
        column.name
        for column in _unclaimed(table, ["image1", "image2"])
        # Most, not all, so that a faulty value is reported with its line.
        if GROUND_TRUTH_HEADER.fullmatch(header_key(column.name))
        and 4 * truth(column).null_count() < len(column)
        and column.to_list() != [str(row) for row in range(len(column))]
    ]
    return table.with_roles(same=found[0]) if len(found) == 1 else table


def is_row_id(table: Table) -> bool:
    """Whether the column for `identity` is only headed `id`, and no value in it repeats."""
    if "identity" in table.roles or "identity" not in table:
        return False
    column = table.column("identity")
    return header_key(column.name) == "id" and not column.drop_nulls().is_duplicated().any()


def _unclaimed(table: Table, roles: Sequence[str]) -> list[pl.Series]:
    """The first rows, as text, of each column that has none of these roles."""
    names = table.frame.columns
    claimed = [n for role in roles for n in matching_columns(names, table.roles.get(role, role))]
    return [
        column.cast(pl.String).fill_null("")
        for column in table.frame.head(SAMPLE_ROWS)
        if column.name not in claimed and not column.dtype.is_nested()
    ]
