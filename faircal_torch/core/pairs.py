"""Labelled pairs: the one form in which data reaches a calibrator, a comparator or a fold."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from .checks import ArrayLike, as_booleans, as_embeddings, as_pairs, require_usable
from .errors import InputError
from .faces import DegradedCopies, Faces
from .labels import Labels, encode_labels, require_labels
from .origin import Origin
from .people import people_from_pairs, sample_pairs


@dataclass(frozen=True, eq=False)
class LabelledPairs:
    """Pairs of faces with all that is known about them. `check` makes one from users' arguments.

    The pairs are either a given list or, with `sampled`, a sample that stands for all pairs of the
    faces. Groups and folds then belong to the faces. Everything but `embeddings` is on the CPU.

    Attributes:
        embeddings: `[N, D]`; after `usable`, float32 and of unit length.
        found: `[N]`, false for a photo that has no embedding.
        people: `[N]` person numbers.
        pairs: `[P, 2]` int64 rows of `embeddings`.
        same: `[P]`, true for a genuine pair.
        named: Whether `people` were given, and not worked out from the genuine pairs.
        sampled: Whether `pairs` were drawn here, for want of a list.
        groups: By attribute, codes `[P, 2]`, or `[N]` if `sampled`; -1 where unknown.
        folds: Codes `[P]`, or `[N]` if `sampled`.
        reference: `[N]`, true for a reference photo. Every pair then has exactly one.
        origin: The backbone that made the embeddings, where known.
        degraded: Degraded copies of some of the faces, as in `Faces`, where there are any.
        seed: For drawing pairs.
        prepared: Whether the work that all calibrators share, such as finding kinds, is done.

    Example:
        >>> data = LabelledPairs.check(torch.eye(3), [[0, 1], [1, 2]], identities=["a", "a", "b"])
        >>> data.same, data.n_people
        (tensor([ True, False]), 2)
    """

    embeddings: Tensor
    found: Tensor
    people: Tensor
    pairs: Tensor
    same: Tensor
    named: bool = True
    sampled: bool = False
    groups: dict[str, Labels] = field(default_factory=dict)
    folds: Labels | None = None
    reference: Tensor | None = None
    origin: Origin | None = None
    degraded: DegradedCopies | None = None
    seed: int = 0
    prepared: bool = False

    @classmethod
    def check(
        cls,
        embeddings: ArrayLike | Faces,
        pairs: ArrayLike | None = None,
        same: ArrayLike | None = None,
        *,
        identities: Any = None,
        groups: Any = None,
        folds: Any = None,
        reference: ArrayLike | None = None,
        seed: int = 0,
    ) -> Self:
        """Check the arguments of `fit` or `evaluate`, which describe them. Failed photos stay.

        `groups` (or each of its values, if it maps attributes to labels) and `folds` may be
        `Labels` already. `LabelledPairs` in place of `embeddings` are returned as they are.
        """
        if isinstance(embeddings, cls):
            if any(x is not None for x in (pairs, same, identities, groups, folds, reference)):
                raise InputError("LabelledPairs hold their own pairs and labels; pass no others")
            return embeddings
        faces = embeddings if isinstance(embeddings, Faces) else None
        table = as_embeddings(embeddings if faces is None else faces.embeddings, "embeddings")
        count = len(table)
        found = torch.ones(count, dtype=torch.bool) if faces is None else faces.found
        people = None
        if identities is not None:
            people = require_labels(encode_labels(identities), "identities", count, "face").codes
        if reference is not None:
            reference = as_booleans(reference, "reference", count, "face").cpu()

        sampled = pairs is None
        if pairs is not None:
            pairs = as_pairs(pairs, count).cpu().long()
            same = _same(pairs, same, people)
        elif people is not None and same is None:
            pairs, same = _sample(people, found, reference, seed)
        else:
            raise InputError("give either `pairs` and `same`, or `identities`")

        if folds is not None:
            items = (count, "face") if sampled else (len(pairs), "pair")
            folds = require_labels(_as_groups(folds), "folds", *items)
        attributes = groups if isinstance(groups, Mapping) else {"group": groups}
        data = cls(
            table.detach(),
            found,
            people_from_pairs(count, pairs, same) if people is None else people,
            pairs,
            same,
            named=people is not None,
            sampled=sampled,
            groups={
                str(attribute): encode_groups(labels, count, None if sampled else pairs)
                for attribute, labels in attributes.items()
                if labels is not None
            },
            folds=folds,
            reference=reference,
            origin=None if faces is None else faces.origin,
            degraded=None if faces is None else faces.degraded,
            seed=seed,
        )
        if reference is None or sampled:
            return data
        return data.take_pairs(reference[pairs[:, 0]] != reference[pairs[:, 1]])

    def __len__(self) -> int:
        return len(self.pairs)

    @property
    def n_people(self) -> int:
        """The number of people, who after `usable` are numbered with no gaps."""
        return int(self.people.max()) + 1

    @property
    def genuine_share(self) -> float:
        """The share of the pairs that are genuine."""
        return int(self.same.sum()) / len(self.same)

    def to(self, device: torch.device) -> Self:
        """With the embeddings, people, pairs and `same` on this device, to train there."""
        names = "embeddings", "people", "pairs", "same"
        return replace(self, **{name: getattr(self, name).to(device) for name in names})

    def groups_of_pairs(self, attribute: str) -> Tensor:
        """`[P, 2]`: the group of each face of each pair."""
        codes = self.groups[attribute].codes
        return codes[self.pairs] if self.sampled else codes

    def groups_of_faces(self, attribute: str) -> Tensor:
        """`[N]`: the group of each face. One that a list puts in several takes the last."""
        codes = self.groups[attribute].codes
        if self.sampled:
            return codes
        unknown = torch.full_like(self.people, -1)
        return unknown.scatter_reduce(0, self.pairs.flatten(), codes.flatten(), "amax")

    def with_pairs(self, pairs: Tensor) -> Self:
        """Another sample, `[P, 2]`, of the pairs of the same faces. Only if `sampled`."""
        return replace(self, pairs=pairs, same=_same(pairs, None, self.people))

    def take_pairs(self, which: Tensor | slice) -> Self:
        """A list of the pairs under this mask, or with these numbers. The faces all stay."""
        groups = {
            attribute: Labels(self.groups_of_pairs(attribute)[which], labels.names)
            for attribute, labels in self.groups.items()
        }
        folds = None if self.sampled else _take(self.folds, which)
        pairs, same = self.pairs[which], self.same[which]
        return replace(self, pairs=pairs, same=same, sampled=False, groups=groups, folds=folds)

    def take_faces(self, kept: Tensor) -> Self:
        """The faces under the mask `kept` and the pairs among them, all numbered afresh."""
        people = self.people[kept].unique(return_inverse=True)[1]
        found = self.found[kept]
        reference = None if self.reference is None else self.reference[kept]
        if self.sampled:
            pairs, same = _sample(people, found, reference, self.seed)
            groups = {name: Labels(g.codes[kept], g.names) for name, g in self.groups.items()}
            data = replace(
                self, pairs=pairs, same=same, groups=groups, folds=_take(self.folds, kept)
            )
        else:
            complete = kept[self.pairs[:, 0]] & kept[self.pairs[:, 1]]
            data = self if complete.all() else self.take_pairs(complete)
            data = replace(data, pairs=(kept.cumsum(0) - 1)[data.pairs])
        rows = kept.nonzero()[:, 0]
        return replace(
            data,
            embeddings=self.embeddings.index_select(0, rows.to(self.embeddings.device)),
            found=found,
            people=people,
            reference=reference,
            degraded=self.degraded and self.degraded.select_sources(rows),
        )

    def usable(self) -> Self:
        """`complete`, with float32 embeddings of unit length."""
        data = self.complete()
        table = data.embeddings.float()
        return replace(data, embeddings=table / torch.linalg.vector_norm(table, dim=1)[:, None])

    def complete(self) -> Self:
        """Without failed photos and faces in no pair. Raises unless both classes remain."""
        data, kept = self, self.found
        if not self.sampled:
            data = self if kept.all() else self.take_pairs(kept[self.pairs].all(1))
            kept = data.pairs.flatten().bincount(minlength=len(kept)) > 0
        require_usable(self.embeddings, "embeddings", None if kept.all() else kept.nonzero()[:, 0])
        if not kept.all() or not self.people.bincount().all():
            data = data.take_faces(kept)
        data.require_both_classes()
        return data

    def require_both_classes(self) -> None:
        """Raise `InputError` unless there are genuine pairs and impostor pairs."""
        genuine = int(self.same.sum())
        if 0 < genuine < len(self):
            return
        cure = "Both are needed"
        if self.sampled:
            cure = "identities must name at least two people, and one of them at least twice"
        if self.reference is not None:
            cure += ". Only pairs of one reference photo and one other photo count"
        raise InputError(
            f"the pairs are of one class only ({genuine:,} genuine, "
            f"{len(self) - genuine:,} impostor). {cure}."
        )


def encode_groups(
    values: Any, n_faces: int, pairs: Tensor | None, known: list[str] | None = None
) -> Labels:
    """Codes `[N]`; or with `pairs`, `[P, 2]` from one label a face, one a pair or two a pair."""
    codes, names = _as_groups(values, known)
    if pairs is None:
        if codes.shape != (n_faces,):
            shape = list(codes.shape)
            raise InputError(f"groups must have one label per face, [{n_faces}], not {shape}")
    elif codes.shape == (n_faces,) != (len(pairs),):
        codes = codes[pairs]
    elif codes.shape == (len(pairs),) != (n_faces,):
        codes = codes[:, None].expand(-1, 2)
    elif codes.shape != pairs.shape:
        raise InputError(
            f"groups has shape {list(codes.shape)}, for {n_faces} faces and {len(pairs)} pairs. "
            "Give one label per face, one per pair, or two per pair; with as many faces as pairs, "
            "only the last is unambiguous."
        )
    return Labels(codes, names)


def shared_group(groups: Tensor) -> Tensor:
    """`[P]` from `[P, 2]` codes: the group that both faces of a pair are in, else -1."""
    return groups[:, 0].where(groups[:, 0] == groups[:, 1], -1)


def _as_groups(values: Any, known: list[str] | None = None) -> Labels:
    if not isinstance(values, Labels):
        return encode_labels(values, as_groups=True, known=known)
    if known is None:
        return values
    recoded = encode_labels([*values.names, None], as_groups=True, known=known).codes
    return Labels(recoded[values.codes], known)


def _same(pairs: Tensor, same: ArrayLike | None, people: Tensor | None) -> Tensor:
    if same is not None:
        return as_booleans(same, "same", len(pairs), "pair").cpu()
    if people is None:
        raise InputError(
            "nothing tells which pairs are genuine: the pair list needs the column same, or id1 "
            "and id2 (in Python, `same` or `identities`)"
        )
    return people[pairs[:, 0]] == people[pairs[:, 1]]


def _sample(
    people: Tensor, found: Tensor, reference: Tensor | None, seed: int
) -> tuple[Tensor, Tensor]:
    rows = found.nonzero()[:, 0]
    pairs, same = sample_pairs(people[rows], seed, None if reference is None else reference[rows])
    return rows[pairs], same


def _take(labels: Labels | None, which: Tensor | slice) -> Labels | None:
    return None if labels is None else Labels(labels.codes[which], labels.names)
