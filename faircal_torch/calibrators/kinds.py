"""The natural kinds of face in a set of people, found with no labels.

People of one kind collide with each other, and seldom with anyone else. A good face model hides
that from its principal directions, so kinds are sought in the table of who is close to whom.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..core.people import thin
from .memberships import fit_memberships, whitening

FEWEST_PEOPLE = 150  # among fewer, no kinds are sought
FEWEST_IN_KIND = 20  # people, for its scores to be moved
FEWEST_DISTINCT = 5  # even so few can hide the split of the others, so they are set apart
MOST_PEOPLE = 3072  # who are compared with each other; the rest are placed by their faces
MOST_KINDS = 7
LARGE_SHARE = 1 / 7  # of the people; a kind with fewer is small

N_COORDINATES = 6
DISTINCT = 6.0  # standard deviations between the means of a distinct kind and of the others
SPLIT_SHARE = 0.1  # the least of the smaller side of a split
SPLIT_GAIN, SPLIT_EVIDENCE = 0.03, 15.0  # in log-likelihood: a person, and in all
RARE_SHARE, PEOPLE_FOR_RARE = 0.14, 1000


def find_kinds(means: Tensor, seed: int = 0) -> Tensor:
    """`[people]`: the kind of each person, from their mean embeddings. Kind 0 is the largest.

    Example:
        >>> embeddings, _, groups = synthetic_faces(n_people=1000, photos=1)
        >>> kinds = find_kinds(embeddings)
        >>> len(kinds[groups == 3].unique()) < len(kinds.unique())
        True
    """
    if len(means) < FEWEST_PEOPLE:
        return torch.zeros(len(means), dtype=torch.int64)
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.randperm(len(means), generator=generator)[thin(len(means), MOST_PEOPLE)]
    people = normalize(means[chosen])
    kind = _distinct_kinds(people, generator)
    none_distinct = (kind.bincount() >= FEWEST_IN_KIND).sum() == 1

    main = kind == kind.bincount().argmax()
    if (side := _split(people[main], generator)) is not None:
        kind[main.nonzero()[side, 0]] = kind.max() + 1
    main = kind == kind.bincount().argmax()
    if none_distinct and main.sum() >= PEOPLE_FOR_RARE:
        kind[main.nonzero()[_rare(people[main]), 0]] = kind.max() + 1

    kind = kind.bincount().argsort(descending=True, stable=True).argsort()[kind]
    kinds = torch.zeros(len(means), dtype=torch.int64)
    if len(chosen) < len(means) and kind.any():
        kinds = (
            fit_memberships(people, torch.arange(len(kind)), kind).of(normalize(means)).argmax(1)
        )
    return kinds.index_copy_(0, chosen, kind)


def _distinct_kinds(people: Tensor, generator: torch.Generator) -> Tensor:
    """`[N]`: 1, 2, ... for each crowd that stands well apart from the others, who are 0."""
    kind = torch.zeros(len(people), dtype=torch.int64)
    places = _coordinates(_either_way(_closeness(people)), N_COORDINATES, generator)
    places = places @ whitening(places, floor=1e-9)
    # A small crowd skews the direction in which it lies. Power iteration finds those directions.
    directions = normalize(torch.randn(24, places.shape[1], generator=generator).float())
    for _ in range(50):
        directions = normalize((directions @ places.T).square() @ places / len(places) + directions)
    along = directions @ places.T
    along = along[along.pow(3).mean(1).argsort(descending=True, stable=True)]
    repeated = (along @ along.T / len(places) > 0.9).triu(1).any(0)
    for values in along[~repeated][: MOST_KINDS - 2]:
        smaller, separation, _ = _two_gaussians(values)
        new, left = smaller & (kind == 0), ~smaller & (kind == 0)
        if separation > DISTINCT and new.sum() >= FEWEST_DISTINCT and left.sum() >= FEWEST_IN_KIND:
            kind[new] = kind.max() + 1
    return kind


def _split(people: Tensor, generator: torch.Generator) -> Tensor | None:
    """The smaller side, if these people clearly fall into two. In most sets it is a gender."""
    closeness = _closeness(people)
    best, best_gain = None, max(SPLIT_GAIN, SPLIT_EVIDENCE / len(people))
    # Squares cannot see a kind that lies opposite another, so plain closeness is tried too.
    for affinity in (_either_way(closeness), (closeness - 1).clamp_(0, 3).square_()):
        smaller, _, gain = _two_gaussians(_coordinates(affinity, 1, generator)[:, 0])
        if gain > best_gain and smaller.sum() >= max(SPLIT_SHARE * len(people), FEWEST_IN_KIND):
            best, best_gain = smaller, gain
    return best


def _rare(people: Tensor) -> Tensor:
    """The people of the small kinds that are too faint to be found one by one.

    They collide with fewer people than most do. That alone says little, but the few that they do
    collide with are rare as well, so passing the suspicion along collisions sharpens it.
    """
    rarity = -_closeness(people).square_().mean(1)
    centred = people - people.mean(0)
    closeness = _closeness(centred @ whitening(centred))
    affinity = _either_way(closeness).add_(closeness, alpha=0.5).fill_diagonal_(1)
    for _ in range(4):
        rarity = ((rarity - rarity.mean()) / rarity.std().clamp(min=1e-12)).clamp(0, 3)
        rarity = affinity @ (rarity - rarity.mean())
    return rarity > rarity.quantile(1 - RARE_SHARE)


def _closeness(people: Tensor) -> Tensor:
    """`[N, N]` cosines as seen from the mean person, in standard deviations; 0 on the diagonal."""
    unit = normalize(people - people.mean(0))
    cosines = (unit @ unit.T).fill_diagonal_(0)
    return cosines.div_((cosines.norm() / len(people)).clamp(min=1e-12))


def _either_way(closeness: Tensor) -> Tensor:
    """High for two people who vary in the same directions, whether alike or opposite."""
    return closeness.square().clamp_(max=16)


def _coordinates(affinity: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`[N, count]`: the leading eigenvectors of a random walk on `affinity`, after the constant."""
    scale = affinity.mean(1, keepdim=True).clamp(min=1e-6).rsqrt()
    vectors = torch.randn(len(affinity), count + 10, generator=generator).float()
    for _ in range(14):
        basis = torch.linalg.qr(vectors).Q
        vectors = scale * (affinity @ (scale * basis))
    rotation = torch.linalg.eigh(basis.T @ vectors).eigenvectors.flip(1)
    places = scale * (basis @ rotation[:, 1 : 1 + count])
    return places - places.mean(0)


def _two_gaussians(values: Tensor) -> tuple[Tensor, float, float]:
    """Two Gaussians of one variance, by EM from four starts.

    Returns:
        Who belongs to the smaller; the standard deviations between the means; and the gain in
        log-likelihood over one Gaussian, per value.
    """
    x = (values - values.mean()).double()
    x = x / x.square().mean().sqrt().clamp(min=1e-30) * x.pow(3).mean().sign()
    belief = (x > x.quantile(x.new_tensor([0.5, 0.75, 0.9, 0.97]))[:, None]).double()
    for _ in range(60):
        share = belief.mean(1, keepdim=True).clamp(1e-9, 1 - 1e-9)
        upper = (belief * x).mean(1, keepdim=True) / share
        lower = -upper * share / (1 - share)
        variance = (1 - share * upper**2 - (1 - share) * lower**2).clamp(min=1e-6)
        above = share.log() - (x - upper).square() / (2 * variance)
        below = (1 - share).log() - (x - lower).square() / (2 * variance)
        belief = (above - below).sigmoid()
    gain, best = (torch.logaddexp(above, below).mean(1) - variance[:, 0].log() / 2 + 0.5).max(0)
    smaller = (belief[best] > 0.5) ^ (share[best] > 0.5)
    return smaller, float((upper - lower)[best] / variance[best].sqrt()), float(gain)
