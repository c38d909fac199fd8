"""The groups that an evaluation compares: those of each attribute, and their intersections."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import combinations

import numpy as np

from ..core.errors import InputError
from ..core.pairs import LabelledPairs, shared_group
from .counts import Array, Indices

MAX_GROUPS = 100


class Groups:
    """Every attribute's groups in one order. Position 0 stands for all pairs.

    Every two attributes, and all of them together, make a further one: `sex & age`.

    Attributes:
        given: The attributes of the data, without the intersections.
        names: The name at each position; None at 0. Where attributes share one, it is `sex=1`.
        positions: The positions of each attribute's groups.
        notes: On intersections that have too many groups, and are left out.
    """

    def __init__(self, data: LabelledPairs) -> None:
        labels = {attribute: names for attribute, (_, names) in data.groups.items() if names}
        self.given = list(labels)
        self.names: list[str | None] = [None]
        self.positions: dict[str, range] = {}
        self.notes: list[str] = []
        # For each position, the code that a pair needs in each given attribute; -1 for any.
        self._patterns = np.full((1, len(labels)), -1)
        uses = Counter(name for names in labels.values() for name in names)
        for column, (attribute, names) in enumerate(labels.items()):
            if len(names) > MAX_GROUPS:
                raise InputError(
                    f"{attribute} has {len(names):,} different groups, and at most {MAX_GROUPS} "
                    "can be compared. Check that it holds groups, not people, or merge its values "
                    "into ranges."
                )
            if any(uses[name] > 1 for name in names):
                names = [f"{attribute}={name}" for name in names]
            self._add(attribute, names, [column], np.arange(len(names))[:, None])
        if len(labels) > 1:
            self._add_intersections(data)

    def of(self, attribute: str) -> list[str]:
        """The names of one attribute's groups."""
        return [str(self.names[position]) for position in self.positions[attribute]]

    def attribute_at(self, position: int) -> str | None:
        """The attribute of the group at this position."""
        return next((name for name, span in self.positions.items() if position in span), None)

    def strata(self, data: LabelledPairs) -> tuple[Indices, Array]:
        """`[P]`, equal for pairs in the same groups, and `[G, K]`, which of those each holds."""
        stratum, codes = self._shared(data)
        return stratum, self._members(codes).astype(float)

    def of_faces(self, data: LabelledPairs) -> np.ndarray:
        """`[G, N]`, true where a face is in the group at a position."""
        stratum, codes = self._of_faces(data)
        return self._members(codes)[:, stratum]

    def _members(self, codes: Indices) -> np.ndarray:
        patterns = self._patterns[:, None]
        return ((patterns == codes) | (patterns < 0)).all(-1)

    def _of_faces(self, data: LabelledPairs) -> tuple[Indices, Indices]:
        return combine(len(data.people), (data.groups_of_faces(a).numpy() for a in self.given))

    def _shared(self, data: LabelledPairs) -> tuple[Indices, Indices]:
        shared = (shared_group(data.groups_of_pairs(name)).numpy() for name in self.given)
        return combine(len(data), shared)

    def _add_intersections(self, data: LabelledPairs) -> None:
        _, present = self._of_faces(data) if data.sampled else self._shared(data)
        every = range(len(self.given))
        for columns in dict.fromkeys([*combinations(every, 2), tuple(every)]):
            codes = np.unique(present[:, columns], axis=0)
            codes, attributes = codes[(codes >= 0).all(1)], [self.given[c] for c in columns]
            attribute, parts = " & ".join(attributes), [self.of(name) for name in attributes]
            if len(codes) > MAX_GROUPS:
                self.notes.append(f"{attribute} is left out: it has over {MAX_GROUPS} groups.")
            elif len(codes):
                names = [" & ".join(map(list.__getitem__, parts, row)) for row in codes]
                self._add(attribute, names, columns, codes)

    def _add(self, name: str, groups: list[str], columns: Sequence[int], codes: Indices) -> None:
        patterns = np.full((len(groups), len(self.given)), -1)
        patterns[:, columns] = codes
        self._patterns = np.concatenate([self._patterns, patterns])
        self.positions[name] = range(len(self.names), len(self._patterns))
        self.names += groups


def combine(count: int, columns: Iterable[Indices]) -> tuple[Indices, Indices]:
    """Number the distinct rows of `A` columns of codes: `[count]`, and those rows, `[K, A]`."""
    numbers, rows = np.zeros(count, np.int64), np.empty((1, 0), np.int64)
    for column in columns:
        radix = int(column.max(initial=0)) + 2
        numbers = numbers * radix + (column + 1)
        present = np.bincount(numbers) > 0
        earlier, code = np.divmod(np.flatnonzero(present), radix)
        numbers, rows = (present.cumsum() - 1)[numbers], np.column_stack([rows[earlier], code - 1])
    return numbers, rows
