"""Who is who: person numbers, and pairs sampled from them."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

PHOTOS_PER_PERSON = (6, 25)  # the cap is the median person's count, kept within this range
IMPOSTOR_DRAWS = 300_000  # or ten per face, if that is more


def people_from_pairs(n_faces: int, pairs: Tensor, same: Tensor | slice = slice(None)) -> Tensor:
    """`[N]` person numbers: the connected components of the genuine pairs, by default all."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    first, second = pairs[same].cpu().numpy().T
    graph = coo_array((np.ones(len(first), bool), (first, second)), shape=(n_faces, n_faces))
    return torch.from_numpy(connected_components(graph, directed=False)[1]).long()


def sample_pairs(
    people: Tensor, seed: int = 0, reference: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Distinct pairs `[P, 2]` and their labels `[P]`, in which no person dominates.

    Each person keeps a capped number of photos, and all pairs among those are the genuine pairs.
    Impostor pairs draw their two people uniformly, however many photos each has. With the `[N]`
    booleans `reference`, only pairs of a reference photo and another are kept.
    """
    rng = np.random.default_rng(seed)
    _, person, counts = np.unique(people.cpu().numpy(), return_inverse=True, return_counts=True)
    if not len(counts):
        return torch.empty(0, 2, dtype=torch.int64), torch.empty(0, dtype=torch.bool)
    used = np.flatnonzero(photos_to_use(people, seed, reference).numpy())
    by_person, kept = used[person[used].argsort(kind="stable")], np.bincount(person[used])
    starts = kept.cumsum() - kept

    slots = np.stack(np.triu_indices(kept.max(), 1), axis=1)
    owner, slot = np.nonzero(slots[:, 1] < kept[:, None])
    genuine = starts[owner, None] + slots[slot]

    n_kept = int(kept.sum())
    draws = min(max(IMPOSTOR_DRAWS, 10 * n_kept), n_kept**2)
    two = rng.integers(len(counts), size=(draws, 2))
    two = np.sort(two[two[:, 0] != two[:, 1]], axis=1)
    drawn = starts[two] + rng.integers(kept[two])
    keys = torch.from_numpy(drawn[:, 0] * len(person) + drawn[:, 1]).unique().numpy()
    impostor = np.stack(np.divmod(keys, len(person)), axis=1)

    pairs = torch.from_numpy(by_person[np.concatenate([genuine, impostor])])
    same = torch.arange(len(pairs)) < len(genuine)
    if reference is None:
        return pairs, same
    across = reference[pairs[:, 0]] != reference[pairs[:, 1]]
    return pairs[across], same[across]


def photos_to_use(people: Tensor, seed: int = 0, reference: Tensor | None = None) -> Tensor:
    """`[N]` booleans: a capped number of each person's photos, drawn at random."""
    counts = people.unique(return_counts=True)[1]
    turn = torch.from_numpy(np.random.default_rng(seed).random(len(people)))
    if reference is not None:  # the two conditions take turns, so that the cap keeps both
        turn = rank_within(2 * people + reference, turn)
    return rank_within(people, turn) < int(np.clip(np.median(counts), *PHOTOS_PER_PERSON))


def rank_within(owners: Tensor, keys: Tensor) -> Tensor:
    """`[N]`: each item's place, from 0 and by its key, among the items of its owner."""
    order = keys.argsort(stable=True)
    ordered, further = owners[order].sort(stable=True)
    ranks = torch.arange(len(order)) - torch.searchsorted(ordered, ordered)
    return torch.empty_like(ranks).index_copy_(0, order[further], ranks)


def thin(count: int, most: int) -> Tensor:
    """At most `most` of the numbers below `count`, evenly spaced."""
    kept = min(count, most)
    return torch.arange(kept) * count // max(kept, 1)


def person_means(embeddings: Tensor, people: Tensor) -> Tensor:
    """`[people, D]`: each person's mean embedding, for people numbered 0, 1, ... with no gaps."""
    counts = people.bincount()
    sums = embeddings.new_zeros(len(counts), embeddings.shape[1]).index_add_(0, people, embeddings)
    return sums.div_(counts[:, None])


def guess_people(vectors: Tensor, least_cosine: float) -> Tensor:
    """`[N]` person numbers, where vectors at least this alike count as one person's."""
    person = _gather_close(vectors, least_cosine)
    # An odd photo is closer to its person's average than to their other photos.
    return _gather_close(person_means(vectors, person), least_cosine)[person]


def _gather_close(vectors: Tensor, least_cosine: float) -> Tensor:
    """Each vector that is still free gathers the free ones close to it, so no chain forms."""
    unit = normalize(vectors)
    close = (unit @ unit.T > least_cosine).fill_diagonal_(True).numpy()
    leader, counts = np.full(len(vectors), -1), close.sum(1)
    # Typical photos go first, as an odd one would gather only a part of its person.
    for row in np.argsort(-counts, kind="stable")[: (counts > 1).sum()]:
        if leader[row] < 0:
            leader[close[row] & (leader < 0)] = row
    leader = np.where(leader < 0, np.arange(len(leader)), leader)
    return torch.from_numpy(np.unique(leader, return_inverse=True)[1])
