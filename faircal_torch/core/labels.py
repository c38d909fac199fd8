"""One rule for numbering labels, whether they come from a file or from Python."""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .errors import InputError

# How programs and people write that a group is not known.
NO_GROUP = re.compile(r"|#?n/?a|<na>|nan|null|unknown|\?+")
# These mean the same, except among signed numbers, or for "-" beside "+".
NEGATIVE_PLACEHOLDER = re.compile(r"-+|-[\d.]+")
NUMBER = re.compile(r"[+-]?\d*\.?\d+")


class Labels(NamedTuple):
    """Labels as numbers.

    Attributes:
        codes: int64 positions in `names`, in the shape of the labels; -1 where there is none.
        names: Each distinct label, as it was first spelled; of groups, a tidy spelling.
    """

    codes: Tensor
    names: list[str]


def encode_labels(
    values: Any, *, as_groups: bool = False, known: Sequence[str] | None = None
) -> Labels:
    """Number the labels in an array, a tensor or an iterable.

    Extra spaces and the form of accents never count, and 1, 1.0 and "1" are one label. None, NaN
    and "" get -1. Names, such as people's, are numbered in order of first appearance.

    Args:
        values: The labels, in any shape.
        as_groups: Groups are sorted, their case does not count, and a space, `_` and `-` between
            words are alike; "A-" is not "A". "N/A", "null", "unknown" and "?" get -1 too. So does
            "NA", except among codes such as "EU" and "AS", and so does a negative number, except
            among signed codes such as -1 and 1.
        known: Use these names, and give any other label -1.

    Example:
        >>> encode_labels(["Male", "N/A", "female", "male"], as_groups=True)
        Labels(codes=tensor([ 1, -1,  0,  1]), names=['female', 'Male'])
    """
    distinct, positions = _distinct(values)
    spellings = [_spelling(value) for value in distinct]
    has_codes = any(re.fullmatch("(?!NA)[A-Z]{2}", name) for name in known or spellings[:1000])
    is_signed = as_groups and _has_signed_groups(known or spellings)
    has_plus = "+" in (known or spellings)
    group_key = partial(_group_key, na_is_code=has_codes, is_signed=is_signed, has_plus=has_plus)
    to_key = group_key if as_groups else str
    names: dict[str, str] = {}
    offered = sorted(spellings, key=_is_untidy) if as_groups else spellings
    for spelling in offered if known is None else known:
        names.setdefault(to_key(spelling), spelling)
    names.pop("", None)
    keys = sorted(names, key=_natural_order) if as_groups and known is None else list(names)
    if is_signed and known is None and all(map(NUMBER.fullmatch, keys)):
        keys.sort(key=float)
    code_of = {key: code for code, key in enumerate(keys)}
    codes = np.array([code_of.get(to_key(spelling), -1) for spelling in spellings], np.int64)
    return Labels(torch.from_numpy(codes[positions]), [names[key] for key in keys])


def require_labels(labels: Labels, name: str, count: int, item: str) -> Labels:
    """`labels`, provided that each of `count` items has one."""
    if labels.codes.shape != (count,):
        shape = list(labels.codes.shape)
        raise InputError(f"{name} must have one label per {item}, [{count}], not {shape}")
    if len(missing := (labels.codes < 0).nonzero()):
        raise InputError(f"{name}: the label of {item} {int(missing[0])} is missing")
    return labels


def require_consistent_labels(same: Tensor, identity_ids: Tensor) -> None:
    """Raise `InputError` if `same` `[P]` contradicts the identities `[P, 2]` of any pair.

    Example:
        >>> require_consistent_labels(torch.tensor([True, False]), torch.tensor([[0, 0], [0, 1]]))
    """
    is_wrong = same != (identity_ids[:, 0] == identity_ids[:, 1])
    if is_wrong.any():
        raise InputError(
            f"`same` contradicts the identities in {int(is_wrong.sum()):,} of {len(same):,} pairs: "
            f"{int((is_wrong & same).sum()):,} of two people are marked genuine, and "
            f"{int((is_wrong & ~same).sum()):,} of one person are marked impostor. The first has "
            f"index {int(is_wrong.nonzero()[0])}. Correct the labels, or give only one of the two."
        )


def _distinct(values: Any) -> tuple[list[Any], np.ndarray]:
    """The distinct values in order of first appearance, and each value's position among them."""
    if isinstance(values, Tensor):
        values = values.numpy(force=True)
    if isinstance(values, str) or not np.iterable(values):
        raise InputError(f"labels must be a list of names or numbers, not {values!r}")
    array = np.asarray(values) if hasattr(values, "__array__") else np.array([*values], object)
    if array.dtype != object:
        distinct, first, positions = np.unique(array, return_index=True, return_inverse=True)
        order = first.argsort()
        return distinct[order].tolist(), order.argsort()[positions]
    found: dict[str, int] = {}
    numbers = [found.setdefault(_spelling(value), len(found)) for value in array.flat]
    return list(found), np.array(numbers, np.int64).reshape(array.shape)


def _spelling(label: Any) -> str:
    if isinstance(label, Tensor | np.generic):
        label = label.tolist()
    if isinstance(label, list | np.ndarray):
        raise InputError(f"labels must be names or numbers, not lists such as {label}")
    # pandas' missing value cannot be compared, so it is known by its text.
    if label is None or str(label) == "<NA>" or label != label:
        return ""
    text = unicodedata.normalize("NFC", label.decode() if isinstance(label, bytes) else str(label))
    text = re.sub("[\0\u200b\ufeff]", "", text)  # what exports leave and no one can see
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", " ".join(text.split()))


def _is_untidy(spelling: str) -> bool:
    return spelling.endswith(".") or not unicodedata.is_normalized("NFKC", spelling)


def _has_signed_groups(spellings: Sequence[str]) -> bool:
    """Whether negative labels are groups, as opposed to placeholders for a missing group.

    They are if a label has a plus sign, or if the labels are numbers that are symmetric about 0.
    The exception is -1, 0 and 1, which is how two zero-based codes and "missing" are written.
    """
    labels = [label for label in spellings if not NO_GROUP.fullmatch(label.casefold())]
    labels = [label for label in labels if label.strip("-")]
    if not all(map(NUMBER.fullmatch, labels)):
        return False
    if any(label.startswith("+") for label in labels):
        return True
    numbers = set(map(float, labels))
    is_symmetric = numbers == {-number for number in numbers}
    return is_symmetric and len(numbers) > 1 and numbers != {-1, 0, 1}


def _group_key(spelling: str, na_is_code: bool, is_signed: bool, has_plus: bool) -> str:
    word = unicodedata.normalize("NFKC", spelling).casefold().rstrip(".")
    if NO_GROUP.fullmatch(word) and not (na_is_code and word == "na"):
        return ""
    if is_signed and NUMBER.fullmatch(word):
        return repr(float(word))
    if NEGATIVE_PLACEHOLDER.fullmatch(word) and not (has_plus and word == "-"):
        return ""
    # A hyphen that does not join two words is a sign, as in "A-".
    return re.sub(r"(?<=[^ -])(-| - )(?=[^ ])", " ", re.sub(r"[\s_]+", " ", word).strip())


def _natural_order(key: str) -> list[str]:
    """Puts 2 before 10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", key)]
