"""Finding the embedding that a table's image name refers to."""

from collections.abc import Sequence
from difflib import get_close_matches
from functools import cached_property
from os.path import commonprefix

import polars as pl
import torch
from torch import Tensor

from ..core.faces import Faces
from .delimited import PHOTO_EXTENSION
from .table_writing import FORMULA_START
from .tables import Table
from .text import escape_surrogates


def is_unnamed(faces: Faces) -> bool:
    """Whether the rows go by their numbers, as those of a bare array do."""
    return all(name == str(row) for row, name in enumerate(faces.names))


class NameIndex:
    """Finds rows by name. The kind of slash and the Unicode form do not count.

    Neither does the place of the photos' folder: a list or the embeddings may name it, or folders
    above it. Users keep a published set in any layout and image format, so for its `listed` names
    only as many folders count as both sides have, and no extension does.
    """

    def __init__(self, faces: Faces, listed: pl.Series | None = None) -> None:
        self._faces = faces
        self._names = pl.Series([escape_surrogates(name) for name in faces.names])
        self._depth = None if listed is None else min(_depth(listed), _depth(self._names))
        self._roots: set[str] = set()

    def knows(self, cells: pl.Series) -> pl.Series:
        """Which cells could name a photo."""
        return self._below_any_folder(_keys(cells, self._depth))[0].is_not_null()

    def find(self, wanted: pl.Series) -> pl.Series:
        """The row for each of one column's names, or null."""
        found = _look_up(wanted, self._names)
        if not found.has_nulls():
            return found
        keys = _keys(wanted, self._depth)
        found = found.fill_null(_look_up(keys, self._keys))
        if self._depth or found.null_count() < len(found):
            return found
        # Namesakes in other folders must not pass. So a column has one path to the photos' folder,
        # and all who name that folder call it the same.
        found, folders = self._below_any_folder(keys)
        folder = next(iter(folders.drop_nulls().mode().sort()), "")
        self._roots |= {path.rpartition("/")[2] for path in (folder, self._folder) if path}
        return found.set((folders != folder).fill_null(True) | (len(self._roots) > 1), None)

    def explain(self, name: str) -> str:
        """Why `name` was not found."""
        key, count = _keys(pl.Series([name]), self._depth)[0], len(self._faces)
        if not key:
            return "is empty"
        if len(rivals := self._names.filter(self._keys == key)) > 1:
            return f"{name!r} could be {rivals[0]!r} or {rivals[1]!r}. Embed only one of them."
        if is_unnamed(self._faces):
            return (
                f"{name!r} is not a row number from 0 to {count - 1}, and the embeddings have "
                "no names. List them, one a line, in a file named like EMBEDDINGS.names.txt."
            )
        hint = _hint(key, self._names)
        return (
            f"{name!r} is not among the {count:,} names of the embeddings. {hint} Correct the "
            "name, embed that image too, or remove the row. To count it as a failure, add it to "
            "the embeddings file with no vector (in .npz, a NaN row listed in failed_names)."
        )

    @cached_property
    def _keys(self) -> pl.Series:
        return _keys(self._names, self._depth)

    @cached_property
    def _folder(self) -> str:
        """The folder that all the embeddings' names start with, or ""."""
        return str(commonprefix(self._keys.to_list())).rpartition("/")[0]  # noqa: RUF071

    def _below_any_folder(self, keys: pl.Series) -> tuple[pl.Series, pl.Series]:
        """The row of the longest name that each key ends in, and the folders before that name."""
        known, parts = self._keys.str.strip_prefix(f"{self._folder}/"), keys.str.split("/")
        found, folders = keys.clear(len(keys)).cast(pl.Int64), keys.clear(len(keys))
        for slashes in known.str.count_matches("/").unique().sort(descending=True):
            tails = parts.list.tail(slashes + 1).list.join("/")
            rows = _look_up(tails, known)
            above = keys.str.strip_suffix(tails).str.strip_suffix("/").set(rows.is_null(), None)
            found, folders = found.fill_null(rows), folders.fill_null(above)
        return found, folders


def find_rows(table: Table, columns: Sequence[str], faces: Faces) -> Tensor:
    """The row of `faces` for each name in some columns, `[rows, len(columns)]` int64.

    A name whose embedding is NaN or zero is refused, unless its photo is known to have failed.
    """
    index = NameIndex(faces, table.distinct(columns[0]) if table.dataset else None)
    found = torch.stack([table.parse(c, index.find, index.explain).to_torch() for c in columns], 1)
    _refuse_unusable(table, faces, found)
    return found


def _look_up(wanted: pl.Series, known: pl.Series) -> pl.Series:
    """The position of each wanted text, or null unless it is known exactly once."""
    rows = known.is_unique().arg_true()
    return wanted.replace_strict(known[rows], rows, default=None, return_dtype=pl.Int64)


def _hint(key: str, names: pl.Series) -> str:
    namesakes = names.filter(_keys(names, 1) == _keys(pl.Series([key]), 1)[0])
    close = get_close_matches(key, (namesakes if len(namesakes) else names).head(20_000), n=1)
    return f"The closest is {close[0]!r}." if close else f"They are like {names[0]!r}."


def _refuse_unusable(table: Table, faces: Faces, rows: Tensor) -> None:
    lengths = torch.cat([chunk.float().norm(dim=1) for chunk in faces.embeddings.split(4096)]).cpu()
    unusable = ~(lengths.isfinite() & (lengths > 0)) & faces.found

    def explain(line: int) -> str:
        row = next(row for row in rows[line].tolist() if unusable[row])
        return (
            f"the embedding of {faces.names[row]!r} is "
            f"{'a zero vector' if lengths[row] == 0 else 'NaN or infinite'}. "
            "If that photo has no face, list it in the embeddings file's failed_names."
        )

    if unusable.any():
        table.refuse(pl.Series(unusable[rows].any(dim=1).numpy()), explain)


def _depth(names: pl.Series) -> int:
    return int(_keys(names, None).str.count_matches("/").to_numpy().max()) + 1


def _keys(names: pl.Series, depth: int | None) -> pl.Series:
    keys = (
        names.str.strip_chars()
        .str.normalize("NFC")
        .str.replace(f"^'({FORMULA_START})", "$1")  # as write_table guards it
        .str.replace_all(r"[\\/]+", "/")
        .str.strip_prefix("./")
    )
    if depth is None:
        return keys
    stems = keys.str.replace(f"{PHOTO_EXTENSION}$", "")
    return stems.str.split("/").list.tail(depth).list.join("/")
