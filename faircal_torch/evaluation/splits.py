"""Splitting people into folds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..calibrators.preparing import plain_torch, prepare
from ..core.errors import InputError
from ..core.pairs import LabelledPairs
from ..core.people import people_from_pairs, rank_within
from .counts import Indices

FOLDS = 5
MANY_PEOPLE, LARGE_SET_FOLDS = 1000, 2  # for all pairs, where two folds test the most of them
LARGEST_SHARE = 0.01  # of the genuine pairs for one person, or three equal shares if that is more


@dataclass(eq=False)
class Fold:
    """One round of cross-validation. `calibration` is None if there is nothing to fit on."""

    name: str
    calibration: LabelledPairs | None
    test: LabelledPairs

    @cached_property
    def ungrouped(self) -> LabelledPairs:
        """What calibrators are fitted on: the groups are for the audit alone."""
        assert self.calibration is not None
        with plain_torch(device := self.calibration.embeddings.device):
            return prepare(replace(self.calibration, groups={}), device)[0]


@dataclass(frozen=True)
class Split:
    """Which fold each face is in.

    Attributes:
        names: The folds' labels.
        sides: The folds of each pair's two faces, `[P, 2]`; to test all pairs, `[N, 1]` by face.
        notes: What a reader of the results must know about the folds.
        given: Whether the folds came with the data.
        counted: `[N]`, to test all pairs: false for the surplus photos of much-photographed people.
    """

    names: list[str]
    sides: Tensor
    notes: list[str]
    given: bool = False
    counted: Tensor | None = None

    @classmethod
    def of(cls, data: LabelledPairs, n_folds: int | None = None, fits: bool = True) -> "Split":
        """The given folds, or new ones. If nothing `fits`, no pair is lost to folds."""
        people = data.people[:, None] if data.sampled else data.people[data.pairs]
        counted, notes = _limit_photos(data) if data.sampled else (None, [])
        # A list's own folds partition its pairs. Folds of faces exclude the pairs that join two.
        if data.folds is not None and len(data.folds.names) > 1 and (fits or not data.sampled):
            sides = data.folds.codes[:, None].expand_as(people)
            return cls(data.folds.names, sides, _sharing_note(people, sides) + notes, True, counted)
        if not fits:
            note = (
                "Nothing is fitted, so the pairs are tested as one fold. The baseline is the "
                "cosine and has no probabilities."
            )
            return cls(["all"], torch.zeros_like(people), [note, *notes], False, counted)
        if n_folds is None:
            n_folds = LARGE_SET_FOLDS if data.sampled and data.n_people >= MANY_PEOPLE else FOLDS
        groups = next((g.codes for g in data.groups.values()), torch.full_like(people, -1))
        units = people if data.sampled else _units(people, n_folds)
        dealt = deal(units.numpy().ravel(), groups.numpy().ravel(), n_folds, data.seed, counted)
        sides = torch.from_numpy(dealt).view(people.shape)
        note = f"With no folds given to hold out, the people were split at random into {n_folds}."
        if lost := int((sides[:, 0] != sides[:, -1]).sum()):
            note += (
                f" {lost:,} of {len(data):,} pairs join two folds, so they serve for fitting the "
                "other folds but are not tested."
            )
        names = [str(fold + 1) for fold in range(n_folds)]
        return cls(names, sides, [note, *notes], False, counted)

    @property
    def tested(self) -> list[int]:
        """The folds that have a pair to test."""
        inside = self.sides[self.sides[:, 0] == self.sides[:, -1], 0]
        return (inside.bincount() * self.sides.shape[1] >= 2).nonzero()[:, 0].tolist()

    def n_impostors(self, data: LabelledPairs) -> int:
        """The impostor pairs that the folds test together."""
        fold = self.sides[:, 0]
        if self.counted is None:
            return int(((fold == self.sides[:, 1]) & ~data.same).sum())
        marks = (True, True) if data.reference is None else (data.reference, ~data.reference)
        first, second = ((self.counted & mark).double() for mark in marks)
        everyone, genuine = (
            sets.bincount(first) @ sets.bincount(second)
            for sets in (fold, data.people * len(self.names) + fold)
        )
        return int(everyone - genuine) // (2 if data.reference is None else 1)

    def folds(self, data: LabelledPairs) -> Iterator[Fold]:
        """Each fold in turn, with the others to fit on."""
        take = data.take_faces if data.sampled else data.take_pairs
        for fold in self.tested:
            inside = self.sides == fold
            calibration = take(~inside.any(1)) if len(self.names) > 1 else None
            test = take(inside.all(1) if self.counted is None else inside[:, 0] & self.counted)
            if test.reference is not None and not len(test):
                raise InputError(f"fold {self.names[fold]} needs reference photos and other photos")
            yield Fold(self.names[fold], calibration, test)


def deal(
    units: Indices, groups: Indices, n_folds: int, seed: int, counted: Tensor | None = None
) -> Indices:
    """A fold for each item, such that a unit stays whole and each group is spread evenly.

    Args:
        units: `[M]`, the unit of each item, usually the person of each face.
        groups: `[M]`, the group of each item. A unit counts as being in its first item's group.
        counted: `[M]`, the items that count towards a fold's size; by default all.
    """
    _, first, unit_of = np.unique(units, return_index=True, return_inverse=True)
    sizes = np.bincount(unit_of, counted).astype(np.int64)
    if len(sizes) < 2 * n_folds:
        raise InputError(
            f"{n_folds} folds that share no person need at least {2 * n_folds} people, but there "
            f"are {len(sizes)}. Add people, or ask for fewer folds."
        )
    shuffled = np.random.default_rng(seed).permutation(len(sizes))
    loads = np.zeros((groups.max() + 2, n_folds), dtype=np.int64)
    fold_of = np.empty(len(sizes), dtype=np.int64)
    for unit in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        load = loads[groups[first[unit]]]
        fold_of[unit] = np.lexsort((loads.sum(0), load))[0]
        load[fold_of[unit]] += sizes[unit]
    return fold_of[unit_of]


def _limit_photos(data: LabelledPairs) -> tuple[Tensor, list[str]]:
    """`[N]`, true for as many of each person's photos as leave no one dominant; and notes on it."""
    notes = ["Every pair of two photos in one fold is tested, pairs across groups included."]
    people, photos = data.people, data.people.bincount().numpy()
    most, share = photos.max(), max(LARGEST_SHARE, 3 / (photos > 1).sum())
    while most * (most - 1) > share * np.sum((kept := photos.clip(max=most)) * (kept - 1)):
        most -= 1
    turn = torch.from_numpy(np.random.default_rng(data.seed).random(len(people)))
    if data.reference is not None:  # the two conditions take turns, so that both are kept
        turn = rank_within(2 * people + data.reference, turn)
    counted = rank_within(people, turn) < most
    if not counted.all():
        notes.append(
            f"So that no one person dominates, at most {most:,} photos of each are tested. That "
            f"leaves out {int((~counted).sum()):,} of {len(people):,} photos."
        )
    return counted, notes


def _units(people: Tensor, n_folds: int) -> Tensor:
    """Where a list falls into many separate sets of people, keeping them whole loses no pair."""
    everything = torch.ones(len(people), dtype=torch.bool)
    sets = people_from_pairs(int(people.max()) + 1, people, everything)[people]
    return sets if sets[:, 0].bincount().max() <= len(people) / (2 * n_folds) else people


def _sharing_note(people: Tensor, folds: Tensor) -> list[str]:
    present = torch.zeros(int(people.max()) + 1, int(folds.max()) + 1, dtype=torch.bool)
    present[people, folds] = True
    shared, total = int((present.sum(1) > 1).sum()), int(present.any(1).sum())
    note = (
        f"The given folds share people: {shared:,} of {total:,} are in more than one. A method can "
        "then learn the people it is tested on, so its figures may be too good. Leave out the "
        "folds to get ones that share no person."
    )
    return [note] if shared else []
