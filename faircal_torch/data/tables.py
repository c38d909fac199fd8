"""A table from a file, whose columns are found by name and whose errors name their line."""

import re
import unicodedata
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import polars as pl

from ..core.errors import InputError

# The headers that stand for ours where ours are absent, such as those of BFW.
ALIASES = {
    "image1": ("path1", "p1"),
    "image2": ("path2", "p2"),
    "same": ("label", "issame", "sameperson", "genuine", "isgenuine", "mated"),
    "id1": ("identity1", "person1", "subject1"),
    "id2": ("identity2", "person2", "subject2"),
    "image": ("path", "file", "filename", "filepath", "imagepath", "photo"),
    "identity": ("person", "personid", "subject", "subjectid", "id"),
    "name": ("names",),
    "embedding": ("embeddings", "vector", "vectors", "feature", "features", "emb"),
}
# The headers of a column that may name people in a table of embeddings.
NAME_ROLES = ("name", "label", "identity")


@dataclass(frozen=True)
class Table:
    """A file's rows as they were written, and where each came from.

    Attributes:
        path: The file.
        frame: The rows, without blank ones.
        lines: The line of each row, or its number in a file that has no lines.
        unit: What `lines` counts.
        dataset: The published set whose list this is, if it is one.
        roles: The column that stands for `image1`, `same` and so on, where it has another name.
        separator: The field separator, if the file is delimited text.
    """

    path: Path
    frame: pl.DataFrame
    lines: pl.Series
    unit: str = "line"
    dataset: str | None = None
    roles: Mapping[str, str] = field(default_factory=dict)
    separator: str | None = None

    def __contains__(self, name: str) -> bool:
        return name in self.roles or bool(matching_columns(self.frame.columns, name))

    @property
    def headers(self) -> str:
        """The columns' names, for a message."""
        return ", ".join(self.frame.columns[:30]) + " and more" * (self.frame.width > 30)

    def with_roles(self, **roles: str) -> "Table":
        """This table, with these columns standing for those of ours."""
        return replace(self, roles={**self.roles, **roles})

    def warn(self, message: str) -> None:
        """Issue a `UserWarning` about this file, attributed to the caller of the package."""
        package_directory = str(Path(__file__).parents[1])
        warnings.warn(f"{self.path}: {message}", skip_file_prefixes=(package_directory,))

    def warn_inferred_columns(self, roles: Sequence[str], given: Mapping[str, str] | None) -> None:
        """Report each of `roles` whose column has another header and is not among `given`."""
        inferred = [
            f"{header} as {role}"
            for role in roles
            if role not in (given or {})
            for header in matching_columns(self.frame.columns, self.roles.get(role, role))
            if header_key(header) != role
        ]
        if inferred:
            self.warn(f"took {', '.join(inferred)}. --column (in Python, columns=) changes that.")

    def distinct(self, name: str) -> pl.Series:
        """A column's values as text, in the order of first appearance; an empty cell is ""."""
        return self.column(name).unique(maintain_order=True).cast(pl.String).fill_null("")

    def column(self, name: str) -> pl.Series:
        """The column with this name, in any case and spacing."""
        found = matching_columns(self.frame.columns, wanted := self.roles.get(name, name))
        if len(found) != 1:
            raise InputError(
                f"{self.path} must have one column named {wanted!r}, but has {len(found)}. "
                f"Its columns are {self.headers}."
            )
        column = self.frame[found[0]]
        if column.dtype.is_nested():
            raise InputError(f"{self.path}: column {name!r} holds {column.dtype}, not plain values")
        return column

    def parse(
        self, name: str, convert: Callable[[pl.Series], pl.Series], explain: Callable[[str], str]
    ) -> pl.Series:
        """Convert a column to numbers or booleans, each distinct value once. Null is refused."""
        coded = self.column(name)
        if not isinstance(coded.dtype, pl.Categorical):
            coded = coded.cast(pl.String).cast(new_categorical())
        coded = coded.fill_null("")
        distinct = coded.unique(maintain_order=True)
        converted = convert(distinct.cast(pl.String))
        codes, rows = distinct.to_physical().to_numpy(), coded.to_physical().to_numpy()
        if converted.has_nulls():
            wrong = pl.Series(np.isin(rows, codes[converted.is_null().to_numpy()]))
            self.refuse(wrong, lambda row: f"{coded.name} {explain(coded[row])}")
        by_code = np.empty_like(values := converted.to_numpy(), shape=codes.max() + 1)
        by_code[codes] = values
        return pl.Series(by_code[rows])

    def refuse(self, wrong: pl.Series, explain: Callable[[int], str]) -> None:
        """Raise `InputError` for the first row where `wrong` is true, if there is one."""
        rows = wrong.arg_true()
        if len(rows):
            others = f" ({len(rows) - 1:,} more like it)" if len(rows) > 1 else ""
            where = f"{self.path}, {self.unit} {self.lines[rows[0]]}{others}"
            raise InputError(f"{where}: {explain(rows[0])[:1000]}")

    def filter(self, keep: pl.Series) -> "Table":
        """The rows where `keep` is true."""
        return replace(self, frame=self.frame.filter(keep), lines=self.lines.filter(keep))


def matching_columns(columns: Sequence[str], name: str) -> list[str]:
    """The headers that mean `name`. A number also means the unnamed column at that position."""
    for key in (header_key(name), *ALIASES.get(name, ()), *[f"column{name}"] * name.isdecimal()):
        if found := [column for column in columns if header_key(column) == key]:
            return found
    return []


@lru_cache(10_000)
def header_key(name: str) -> str:
    """A header without what does not count in it: case, spaces, `_`, `-` and a leading `#`."""
    return re.sub(r"^#|[\s_-]", "", unicodedata.normalize("NFKC", name).casefold())


def unused_name(name: str, taken: Collection[str]) -> str:
    """`name`, with underscores added until it is not taken."""
    while name in taken:
        name += "_"
    return name


def new_categorical() -> pl.Categorical:
    """A type whose codes start from 0, whatever other columns have been read."""
    return pl.Categorical(pl.Categories.random())
