"""Lists of pairs that some matcher has scored already."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import polars as pl
from torch import Tensor

from ..core.errors import InputError
from ..core.files import StrPath
from .columns import (
    derive_same,
    keep_folds,
    read_attributes,
    read_folds,
    read_labels,
    read_same,
    unlabelled,
)
from .delimited import find_headerless_layout, no_header, read_delimited
from .grouped import Grouped
from .numbers import DECIMAL_SEPARATORS, check_decimal_separator, read_numbers
from .table_reading import read_table
from .tables import Table


@dataclass(eq=False)
class ScoreList(Grouped):
    """P scored pairs, in the file's order. What the file does not give is None.

    Attributes:
        scores: By column, `[P]` float64, higher for faces more alike. NaN where there is no score.
        same: `[P]` bool, true for genuine pairs.
        people: `[P, 2]` int64, equal for one person.
        folds: `[P]` int64, numbered as in the file.
        distances: The columns of `scores` that held distances, and so were negated.
        sources: The files that were read.
        images: `[P, 2]` int64, equal for one image. A pair of images that recurs counts once.
        attributes: By column, `[P, 2]` positions in its sorted groups; -1 for no group.
    """

    scores: dict[str, Tensor]
    same: Tensor
    people: Tensor | None = None
    folds: Tensor | None = None
    distances: list[str] = field(default_factory=list)
    sources: list[Path] = field(default_factory=list)
    images: Tensor | None = None

    def __len__(self) -> int:
        return len(self.same)


def read_scores(
    path: StrPath,
    *,
    similarity: str | Sequence[str] | None = None,
    distance: str | Sequence[str] | None = None,
    group: str | Sequence[str] | None = None,
    folds: Collection[int] | None = None,
    columns: Mapping[str, str] | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
) -> ScoreList:
    """Read a table of scores with `same`, or `id1` and `id2`, and optionally `fold` and groups.

    Args:
        path: The file.
        similarity: The column, or columns, in which faces that are more alike score higher.
        distance: Those in which they score lower. In a file with no header, both take column
            numbers from "1".
        group, folds, columns, sheet: As for `read_pairs`.
        decimal: The scores' decimal separator, "." or ","; the other may then separate thousands.

    Example:
        >>> _ = Path("two.csv").write_text("same,l2\\nyes,0.5\\nno,1.25")
        >>> read_scores("two.csv", distance="l2").scores
        {'l2': tensor([-0.5000, -1.2500], dtype=torch.float64)}
    """
    higher, lower = ([c] if isinstance(c, str) else list(c or []) for c in (similarity, distance))
    names = higher + lower
    if not names or len(set(names)) < len(names):
        raise InputError("name each column of scores once, with --similarity or --distance")
    if decimal not in (None, *DECIMAL_SEPARATORS):
        raise InputError(f"decimal must be '.' or ',', not {decimal!r}")

    def read_headerless(path: Path, text: bytes) -> Table:
        if not all(name.isdecimal() and int(name) > 0 for name in names):
            raise InputError(
                f"{no_header(path, text, names)} If it has no header, give column numbers from 1, "
                "as in --similarity 3 --column id1=1 --column id2=2."
            )
        layout = find_headerless_layout(path, text, [int(name) for name in names])
        return read_delimited(path, text, layout, names)

    table = read_table(path, names, read_headerless, columns=columns, sheet=sheet, plain=names)
    table.warn_inferred_columns(("same", "id1", "id2"), columns)
    if decimal is None:
        for name in names:  # before folds are dropped, since any row can settle the separator
            check_decimal_separator(table, name)
    table = keep_folds(table, folds)
    labels = read_labels(table, "id1", "id2") if "id1" in table and "id2" in table else None
    people = None if labels is None else labels.codes
    if "same" in table:
        same = read_same(table)
    elif labels is not None:
        same = derive_same(table, labels)
    else:
        raise unlabelled(path, table.frame.columns)
    scores = {name: _read_column(table, name, decimal, negate=name in lower) for name in names}
    attributes = read_attributes(table, group, per_pair=True)
    return ScoreList(
        scores,
        same,
        people,
        read_folds(table),
        lower,
        [table.path],
        _read_image_ids(table, people),
        attributes=attributes,
    )


def _read_image_ids(table: Table, people: Tensor | None) -> Tensor | None:
    """`ScoreList.images`; None unless every row has image1 and image2."""
    if not all(name in table and "" not in table.distinct(name) for name in ("image1", "image2")):
        return None
    codes, names = read_labels(table, "image1", "image2")
    # A name such as 1.jpg may be unique only within one identity.
    return codes if people is None else (people * len(names) + codes).unique(return_inverse=True)[1]


def _read_column(table: Table, name: str, decimal: str | None, *, negate: bool) -> Tensor:
    scores = read_numbers(table, name, decimal)
    table.refuse(
        pl.Series(scores.isinf().numpy()),
        lambda _: f"{name} is infinite. Leave the cell empty if the pair has no score.",
    )
    if scores.isnan().all():
        raise InputError(f"{table.path}: the column {name} is empty")
    return scores.neg_() if negate else scores
