"""From users' faces and labels to a calibration set that gives no wrong threshold in silence."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..core.errors import InputError
from ..core.faces import DegradedCopies, Faces
from ..core.labels import encode_labels, require_consistent_labels
from ..core.pairs import LabelledPairs
from ..core.people import photos_to_use, thin
from ..kernels.cosines import pair_cosines
from ..kernels.formula import Formula
from ..kernels.scoring import as_default, full_precision
from .duplicates import find_duplicates, guess_identities, merge
from .groups import with_kinds

STANDARD_ERRORS = 3.0
MOST_UNLABELLED, FEWEST_UNLABELLED_PEOPLE = 10_000, 12


@contextmanager
def plain_torch(device: torch.device) -> Iterator[None]:
    """Undo the program's own settings of torch: gradients, autocast and the default device."""
    host = torch.device("cpu")
    with torch.no_grad(), as_default(host), full_precision(device), full_precision(host):
        yield


def without_unclear(given: Any) -> Any:
    """`given`, where a photo whose main face is unclear counts as failed: it may show anyone."""
    if not isinstance(given, Faces) or given.unclear is None or not given.unclear.any():
        return given
    names = (given.names[row] for row in given.unclear.nonzero()[:, 0].tolist())
    return replace(given, failed=dict.fromkeys(names, "its main face is unclear") | given.failed)


def prepare(data: LabelledPairs, device: torch.device) -> tuple[LabelledPairs, Tensor, Tensor]:
    """The usable data on the CPU with its kinds, `[P]` cosines, and `[S, 2]` people who may be one.

    Those are numbered as in the `data` given. In the result they are one, with no joint pair.
    """
    numbers = data.people[data.found].unique()
    duplicates = numbers.new_empty(0, 2)
    if data.prepared:
        return data, cosines_of(data, device), duplicates
    data = data.usable()
    if data.sampled:
        used = photos_to_use(data.people, data.seed, data.reference)
        duplicates = find_duplicates(data.embeddings[used].to(device), data.people[used])
    if len(duplicates):
        people = merge(data.people, duplicates)
        kept = data.same | (people[data.pairs[:, 0]] != people[data.pairs[:, 1]])
        data = replace(data, people=people, pairs=data.pairs[kept], same=data.same[kept])
    cosine = cosines_of(data, device)
    if not data.sampled:
        _require_sound_labels(data, cosine)
    data = replace(data, embeddings=data.embeddings.cpu(), prepared=True)
    return with_kinds(data), cosine, numbers[duplicates]


def cosines_of(data: LabelledPairs, device: torch.device) -> Tensor:
    """`[P]` float64 on the CPU, worked out on `device`."""
    return pair_cosines(data.embeddings.to(device), data.pairs).cpu().double()


def name_duplicates(duplicates: Tensor, identities: Any) -> list[tuple[str, str]]:
    """The names in `identities` of `[S, 2]` people; without it, their numbers."""
    names = encode_labels(identities).names if len(duplicates) and identities is not None else []
    return [(names[a], names[b]) if names else (str(a), str(b)) for a, b in duplicates.tolist()]


def unlabelled(
    table: Tensor,
    degraded: DegradedCopies | None,
    formula: Formula,
    even_odds: float,
    seed: int,
    device: torch.device,
) -> LabelledPairs:
    """Faces `[N, D]` and their copies on the CPU, with the identities that `formula` suggests."""
    rows = thin(len(table), MOST_UNLABELLED)
    unit = normalize(table.detach()[rows].float(), eps=0)
    people = (
        guess_identities(formula, unit.to(device), even_odds) if len(unit) else unit[:, 0].cpu()
    )
    unit, rows, people = unit.cpu()[people >= 0], rows[people >= 0], people[people >= 0]
    if (count := len(people.unique())) < FEWEST_UNLABELLED_PEOPLE:
        raise InputError(
            f"adapting needs faces of {FEWEST_UNLABELLED_PEOPLE} people or more, and these "
            f"{len(table):,} look like {count}. Bring more, or fit on faces with identities."
        )
    data = LabelledPairs.check(unit, identities=people, seed=seed)
    return replace(data, named=False, degraded=degraded and degraded.select_sources(rows))


def _require_sound_labels(data: LabelledPairs, cosine: Tensor) -> None:
    """Raise `InputError` if `same` is reversed, or contradicts the identities."""
    genuine, impostor = cosine[data.same], cosine[~data.same]
    noise = float(cosine.std()) * math.sqrt(1 / len(genuine) + 1 / len(impostor))
    if genuine.mean() + STANDARD_ERRORS * noise < impostor.mean():
        raise InputError(
            f"the pairs marked genuine are less alike (mean cosine {genuine.mean():.2f}) than "
            f"the others ({impostor.mean():.2f}), so the labels look reversed. `same` must be 1 or "
            "true for a genuine pair."
        )
    if data.named:
        require_consistent_labels(data.same, data.people[data.pairs])
