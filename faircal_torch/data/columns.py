"""What the columns of a table mean: `same`, folds, groups and people."""

from collections.abc import Collection, Sequence
from functools import partial

import polars as pl
import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.labels import Labels, encode_labels
from .tables import Table

TRUE = "true|t|yes|y"
FALSE = "false|f|no|n"
GENUINE = f"{TRUE}|same|sameperson|genuine|match|matched|mated|target|positive"
IMPOSTOR = f"{FALSE}|diff|different|impost[eo]r|(mis|no|non)match(ed)?|non(mated|target)|negative"
NOT_TRUTH = "must be 1 or 0, true or false, yes or no, not {!r}"


def truth(text: pl.Series, true: str = GENUINE, false: str = IMPOSTOR) -> pl.Series:
    """Booleans from 1, 0, -1 and the words for them; null for any other text."""
    number, word = _whole_numbers(text), normalize_cells(text).str.replace_all(r"(\w)[ _-]", "$1")
    # Beside 0, a -1 means "unknown" to some programs and "true" to others.
    zero = 0 if (number == 0).any() else -1
    is_true = word.str.contains(f"^({true})$") | (number == 1).fill_null(False)
    is_false = word.str.contains(f"^({false})$") | (number == zero).fill_null(False)
    return is_true.set(~(is_true | is_false), None)


def read_same(table: Table) -> Tensor:
    """`[P]` bool, true for the genuine pairs."""
    return table.parse("same", truth, NOT_TRUTH.format).to_torch()


def derive_same(table: Table, identities: Labels) -> Tensor:
    """`[P]` bool from the `[P, 2]` labels of id1 and id2, for a table with no column `same`.

    A row whose two labels may be spellings of one is refused, since it would count as an impostor.
    """
    codes, names = identities
    keys = normalize_cells(pl.Series(names, dtype=pl.String))
    as_integers = _whole_numbers(keys).cast(pl.String)
    is_exponential = keys.str.contains(r"^[\d.]+e[+-]\d+$") & as_integers.is_not_null()
    key_codes = as_integers.zip_with(is_exponential, keys).rank("dense").cast(pl.Int64).to_torch()
    same = codes[:, 0] == codes[:, 1]
    table.refuse(
        pl.Series((~same & (key_codes[codes[:, 0]] == key_codes[codes[:, 1]])).numpy()),
        lambda row: (
            f"id1 {names[codes[row, 0]]!r} and id2 {names[codes[row, 1]]!r} may be one person. "
            "Spell them alike, or add the column same."
        ),
    )
    return same


def read_flags(table: Table, name: str) -> Tensor:
    """A column that marks some rows with 1, true, yes or x. An empty cell is false."""
    convert = partial(truth, true=f"{TRUE}|x", false=f"{FALSE}|")
    return table.parse(name, convert, NOT_TRUTH.format).to_torch()


def read_whole_numbers(table: Table, name: str) -> pl.Series:
    """An int64 column; 3.0 is 3."""
    return table.parse(name, _whole_numbers, "must be a whole number, not {!r}".format)


def read_folds(table: Table) -> Tensor | None:
    """The column `fold`, if there is one."""
    return read_whole_numbers(table, "fold").to_torch() if "fold" in table else None


def read_labels(table: Table, *columns: str, as_groups: bool = False) -> Labels:
    """`encode_labels` for some columns together: codes `[rows, len(columns)]`, or `[rows]` for one.

    Only a group may be missing.
    """
    spellings = pl.concat(map(table.distinct, columns)).unique(maintain_order=True)
    codes, names = encode_labels(spellings.to_list(), as_groups=as_groups)
    known = pl.Series(codes.numpy()).replace({} if as_groups else {-1: None})
    parsed = [
        table.parse(name, lambda text: text.replace_strict(spellings, known), "is empty".format)
        for name in columns
    ]
    return Labels(torch.stack([column.to_torch() for column in parsed], 1).squeeze(1), names)


def read_attributes(
    table: Table, group: str | Sequence[str] | None, *, per_pair: bool = False
) -> dict[str, Labels]:
    """The groups in each chosen column; by default in `group`, or BFW's `att`, if there is one.

    `per_pair` gives codes `[rows, 2]`, and lets "age" stand for the two columns age1 and age2.
    """
    default = "att" if per_pair and "att1" in table and "att2" in table else "group"
    attributes = {}
    for name in [group] if isinstance(group, str) else group or [default]:
        sides = f"{name}1", f"{name}2"
        if per_pair and any(side in table for side in sides):
            attributes[name] = read_labels(table, *sides, as_groups=True)
        elif group or name in table:
            codes, names = read_labels(table, name, as_groups=True)
            attributes[name] = Labels(codes[:, None].expand(-1, 2) if per_pair else codes, names)
    return attributes


def keep_folds(table: Table, wanted: Collection[int] | None) -> Table:
    """The rows of these folds, or all for None."""
    if wanted is None:
        return table
    if "fold" not in table:
        raise InputError(f"folds were chosen, but {table.path} has no folds")
    folds = read_whole_numbers(table, "fold")
    present = folds.unique().sort().to_list()
    if not wanted or not set(wanted) <= set(present):
        raise InputError(f"folds {sorted(wanted)} were chosen, but {table.path} has {present}")
    return table.filter(folds.is_in(list(wanted)))


def unlabelled(source: object, columns: Sequence[str]) -> InputError:
    """The error for a list that does not say which pairs are genuine."""
    return InputError(
        f"{source} does not say which pairs are genuine: it needs the column same, or id1 and id2. "
        f"If it is one of {', '.join(columns[:30])}, name it with --column same=NAME."
    )


def normalize_cells(text: pl.Series) -> pl.Series:
    """Lowercase NFKC text, with an ASCII minus and no surrounding spaces or final period."""
    text = text.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
    return text.str.strip_chars().str.strip_chars_end(".").str.to_lowercase()


def _whole_numbers(text: pl.Series) -> pl.Series:
    # A spreadsheet in a decimal-comma locale writes 1.0 as 1,0.
    numbers = normalize_cells(text).str.replace(r",(0{1,2})$", "").cast(pl.Float64, strict=False)
    whole = numbers.cast(pl.Int64, strict=False)
    return whole.set((whole != numbers).fill_null(False), None)
