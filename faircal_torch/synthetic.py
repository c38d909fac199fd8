"""Made-up embeddings on which one global threshold is unfair, for the demo and for tests."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

GROUP_NAMES = ("A", "B", "C", "D")
# The cosine between two people of one group: the higher, the more the group's people look alike.
CROWDING = (0.05, 0.15, 0.3, 0.45)
# Real embeddings use far fewer directions than they have, which is why strangers can collide.
MAIN_DIRECTIONS = 16


class SyntheticFaces(NamedTuple):
    """One row per photo. A person's photos are consecutive.

    Attributes:
        embeddings: `[N, D]` float32, unit length.
        identities: `[N]` int64, the person, from 0.
        groups: `[N]` int64, the person's group, as an index into `GROUP_NAMES`.
    """

    embeddings: Tensor
    identities: Tensor
    groups: Tensor


def synthetic_faces(
    n_people: int = 600, photos: int = 5, width: int = 64, seed: int = 0
) -> SyntheticFaces:
    """Embeddings of `n_people` people with `photos` photos each, in four groups of equal size.

    Group A is spread widely and group D is crowded, so at one cosine threshold D has far more
    false matches. Photos vary in quality, so every group has errors of both kinds.

    Example:
        >>> embeddings, identities, groups = synthetic_faces(n_people=100, photos=4, width=32)
        >>> tuple(embeddings.shape)
        (400, 32)
    """
    generator = torch.Generator().manual_seed(seed)
    spectrum = (1 + (torch.arange(width) / MAIN_DIRECTIONS) ** 2).rsqrt()

    def directions(count: int) -> Tensor:
        return normalize(torch.randn(count, width, generator=generator) * spectrum)

    identities = torch.arange(n_people).repeat_interleave(photos)
    groups = identities % len(GROUP_NAMES)
    shared = directions(len(GROUP_NAMES))[groups]
    person = directions(n_people)[identities]
    blur = 0.5 + 0.7 * torch.rand(len(identities), 1, generator=generator)
    own = normalize(person + blur * directions(len(identities)))
    crowding = torch.tensor(CROWDING)[groups, None]
    embeddings = normalize(crowding.sqrt() * shared + (1 - crowding).sqrt() * own)
    return SyntheticFaces(embeddings, identities, groups)


def synthetic_pairs(
    faces: SyntheticFaces, impostors: int = 50_000, n_folds: int = 5, seed: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """A pair list like RFW's: `pairs` `[P, 2]`, `same` `[P]` and `folds` `[P]`, from 1.

    It has every genuine pair and up to `impostors` others. Both faces of a pair are in one group,
    and the folds share no person.
    """
    generator = torch.Generator().manual_seed(seed)
    folds = faces.identities // len(GROUP_NAMES) % n_folds + 1
    cells = faces.groups * n_folds + folds
    pairs = torch.cat([torch.combinations((cells == c).nonzero()[:, 0]) for c in cells.unique()])
    pairs = pairs[torch.randperm(len(pairs), generator=generator)]
    same = faces.identities[pairs[:, 0]] == faces.identities[pairs[:, 1]]
    kept = same | ((~same).cumsum(0) <= impostors)
    return pairs[kept], same[kept], folds[pairs[kept, 0]]
