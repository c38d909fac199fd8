"""The names and identities of a gallery's rows."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import compress
from numbers import Integral
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.labels import encode_labels


class LabelTypeError(InputError, TypeError):
    """A name or an identity has a type that cannot be one."""


class EnrollmentLabels:
    """The labels of a gallery's rows. Names are stored as given, and compared in Unicode NFC.

    Attributes:
        names: One for each row.
        identities: One for each row; "" where unknown.
        name_counter: Exceeds every generated name, so that none is generated twice.
    """

    def __init__(self, names: list[str], identities: list[str], name_counter: int) -> None:
        self.names, self.identities, self.name_counter = names, identities, name_counter
        self._name_keys = set(map(_normalize_name, names))
        self._keys_without_identity = {
            _normalize_name(name)
            for name, identity in zip(names, identities, strict=True)
            if not identity
        }

    def prepare_rows(
        self, row_count: int, names: Any, identities: Any, image_names: Sequence[str] | None = None
    ) -> "EnrollmentLabels":
        """Return the validated labels of `row_count` new rows, for `extend`.

        Args:
            row_count: The number of new rows.
            names: The caller's names, or None to take `image_names` or to generate them.
            identities: The caller's identities, or None.
            image_names: `Faces.names`, if the rows come from a `Faces`.
        """
        identities = [""] * row_count if identities is None else _parse_identities(identities)
        names = None if names is None else _parse_names(names)
        for parameter, values in (("names", names), ("identities", identities)):
            if values is not None and len(values) != row_count:
                raise InputError(f"there are {len(values):,} {parameter} for {row_count:,} faces")
        if names is not None:
            return EnrollmentLabels(names, identities, self.name_counter)

        if image_names is None:
            names, name_counter = [""] * row_count, max(self.name_counter, len(self.names))
        else:  # `embed` and `read_faces` name an unnamed image by its row, which is not unique
            parsed = _parse_names(image_names)
            names = ["" if name == str(row) else name for row, name in enumerate(parsed)]
            name_counter = self.name_counter
            self._reject_ambiguous_names(names, identities)
        batch_names = set(names)
        for row in [row for row, name in enumerate(names) if not name]:
            name_counter = max(name_counter, row)
            while (name := str(name_counter)) in self._name_keys or name in batch_names:
                name_counter += 1
            names[row], name_counter = name, name_counter + 1
        return EnrollmentLabels(names, identities, name_counter)

    def _reject_ambiguous_names(self, image_names: list[str], identities: list[str]) -> None:
        """Raise if an image name alone would make a new and an enrolled row one person."""
        for name, identity in zip(image_names, identities, strict=True):
            conflicting_keys = self._keys_without_identity if identity else self._name_keys
            if _normalize_name(name) in conflicting_keys:
                raise InputError(
                    f"the image name {name!r} is already enrolled, and the two images may show "
                    "different people, so nothing was added. Pass identities= for both, or pass "
                    "names=: the same name for the same person, or else a new name."
                )

    def extend(self, new_labels: "EnrollmentLabels") -> None:
        """Append the result of `prepare_rows`."""
        self.names += new_labels.names
        self.identities += new_labels.identities
        self.name_counter = new_labels.name_counter
        self._name_keys |= new_labels._name_keys
        self._keys_without_identity |= new_labels._keys_without_identity

    def select_rows(self, is_selected: list[bool]) -> "EnrollmentLabels":
        """Return the labels of the rows where `is_selected` is true."""
        names, identities = (list(compress(x, is_selected)) for x in (self.names, self.identities))
        return EnrollmentLabels(names, identities, self.name_counter)

    def match_rows(self, names: Any, identities: Any) -> list[bool]:
        """Return, for each row, whether it has one of the labels given to `Gallery.remove`."""
        keys = set(map(_normalize_name, self._parse_names_to_remove(names)))
        identities = set(_parse_identities(identities))
        if unknown := keys - self._name_keys or identities - set(filter(None, self.identities)):
            raise InputError(f"the gallery has no {min(unknown)!r}, so nothing was removed")
        row_keys = list(map(_normalize_name, self.names))
        for key, owners in self._group_identities(row_keys, keys).items():
            if len(owners) > 1 and not owners <= identities:
                first, second, *_ = sorted(owners)
                raise InputError(
                    f"the name {key!r} belongs to {len(owners):,} identities, such as {first!r} "
                    f"and {second!r}, so nothing was removed. Pass identities= in place of it."
                )
        rows = zip(row_keys, self.identities, strict=True)
        return [key in keys or identity in identities for key, identity in rows]

    def _parse_names_to_remove(self, values: Any) -> list[str]:
        """Like `_parse_names`, but refuse what may be row indices, such as `hits.rows`."""
        if isinstance(values, Tensor) or (
            isinstance(values, np.ndarray) and values.dtype.kind in "iub"
        ):
            raise LabelTypeError(
                f"remove() takes names, such as those of hits.names, not a {type(values).__name__} "
                "of row indices. If the numbers are names, pass them as str."
            )
        values = _to_list(values, "names")
        names = _parse_names(values)
        for value, name in zip(values, names, strict=True):
            is_row_index = isinstance(value, Integral) and 0 <= int(value) < len(self.names)
            if is_row_index and self.names[value] != name:
                raise LabelTypeError(
                    f"the integer {value} could be the name {name!r} or row {value}, which is "
                    f"named {self.names[value]!r}, so nothing was removed. Pass the name as str."
                )
        return names

    def compute_identity_ids(self) -> Tensor:
        """Return `[N]` integers from 0, equal for the rows of one person.

        A row's identity decides. A row with none takes the identity of the rows of its name, if
        they have exactly one. Otherwise it is one person with the other such rows of its name.
        """
        row_keys = list(map(_normalize_name, self.names))
        owners = self._group_identities(row_keys, self._keys_without_identity)
        inherited = {key: min(group) for key, group in owners.items() if len(group) == 1}
        ids: dict[str | tuple[str], int] = {}  # a name is in a tuple, unlike an identity
        row_ids = [
            ids.setdefault(identity or inherited.get(key) or (key,), len(ids))
            for key, identity in zip(row_keys, self.identities, strict=True)
        ]
        return torch.tensor(row_ids, dtype=torch.int64, device="cpu")

    def _group_identities(self, row_keys: Iterable[str], keys: set[str]) -> dict[str, set[str]]:
        """Return the known identities of the rows of each of `keys`."""
        groups = defaultdict(set)
        for key, identity in zip(row_keys, self.identities, strict=True):
            if identity and key in keys:
                groups[key].add(identity)
        return groups


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name)


def _to_list(values: Any, parameter: str) -> list[Any]:
    values = values.tolist() if isinstance(values, Tensor | np.ndarray | np.generic) else values
    if isinstance(values, bytes | bytearray | memoryview):  # iterating would give integers
        raise LabelTypeError(f"{parameter} must be str, not {type(values).__name__}: decode it")
    return list(values) if np.iterable(values) and not isinstance(values, str) else [values]


def _parse_names(values: Any) -> list[str]:
    names = _to_list(values, "names")
    for row, name in enumerate(names):
        if not isinstance(name, str | Integral | PurePath) or isinstance(name, bool):
            raise LabelTypeError(f"a name must be str or an integer, and name {row} is {name!r}")
        if name == "":
            raise InputError(f"a name must not be empty, and name {row} is ''")
    return list(map(str, names))


def _parse_identities(values: Any) -> list[str]:
    codes, spellings = encode_labels(_to_list(values, "identities"))
    return [spellings[code] if code >= 0 else "" for code in codes.tolist()]
