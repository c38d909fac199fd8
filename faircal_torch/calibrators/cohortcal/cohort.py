"""The training set of the offset network: each face's hardest impostors within its groups."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.pairs import LabelledPairs
from ...core.people import people_from_pairs, person_means, photos_to_use, rank_within
from ...kernels.formula import exact_product
from .. import clustering
from ..groups import list_partitions
from ..memberships import whitening

MAX_FACE_COUNT = 40_000  # the optimizer visits about fifteen times as many in all
NEIGHBOR_COUNT = 24  # hardest impostors per face and partition; easier ones add no gradient
MAX_BLOCK_SIZE = 1024  # faces of one group that are compared with each other
MIN_GROUP_SIZE = 25  # faces
# k-means runs in this many whitened principal components, which is where demographic attributes
# lie. These three values were set on FairFace and LFW.
CLUSTER_DIM, CLUSTER_COUNTS, IDENTITIES_PER_CLUSTER = 24, (8, 16, 48), 30
MIN_STRATUM_SIZE = 100  # faces
STRATUM_TOLERANCE = 0.01  # in standard deviations of the impostor cosines, beyond chance
NO_IMPOSTOR = -3.0  # a cosine that no offsets lift into the loss


class Neighbors(NamedTuple):
    """The K hardest impostors of each of N faces.

    Attributes:
        rows: `[N, K]` rows of the cohort.
        cosines: `[N, K]`, or `NO_IMPOSTOR` where a face has fewer.
        weights: `[N, K]`, the weight of each pair in the loss.
        total_weights: `[N]`, the weight of all the face's impostor pairs, easy ones included.
    """

    rows: Tensor
    cosines: Tensor
    weights: Tensor
    total_weights: Tensor


class Cohort(NamedTuple):
    """`[N]` rows of the calibration set, their `[N, D]` embeddings and their impostors."""

    rows: Tensor
    embeddings: Tensor
    neighbors: Neighbors
    identity_count: int
    strata: Tensor | None = None  # of all calibration faces; see `_find_strata`


def build_cohort(data: LabelledPairs, cosine: Tensor, fpr: float, device: torch.device) -> Cohort:
    """Find the hardest impostors within each given group, latent group and cluster, on `device`."""
    rows = torch.randperm(len(data.people), generator=torch.Generator().manual_seed(data.seed))
    is_used = photos_to_use(data.people, data.seed, data.reference)
    rows = (rows[is_used[rows]] if data.sampled else rows)[:MAX_FACE_COUNT]
    strata = None if data.sampled else _find_strata(data, cosine)
    inferred = _cluster_faces(data, device) if strata is None else [strata]
    partitions = [codes.where(is_used, -1) for codes in (*list_partitions(data), *inferred)]
    embeddings = data.embeddings[rows].to(device)
    neighbors = find_neighbors(
        embeddings,
        data.people[rows].to(device),
        [codes[rows] for codes in partitions],
        fpr,
        None if data.reference is None else data.reference[rows].to(device),
        # In a pair list with no identities, two images of one person may never be linked.
        None if data.sampled else clustering.same_person_cosine(data, cosine),
        None if data.sampled else _collect_listed_neighbors(data, cosine, rows),
    )
    return Cohort(rows.to(device), embeddings, neighbors, data.n_people, strata)


def find_neighbors(
    embeddings: Tensor,
    identity_ids: Tensor,
    partitions: list[Tensor],
    fpr: float,
    sides: Tensor | None = None,
    max_cosine: float | None = None,
    listed: Neighbors | None = None,
) -> Neighbors:
    """The neighbors of shuffled faces in every partition, with a mean total weight of 1.

    Args:
        partitions: `[N]` group codes each; -1 for no group.
        sides: `[N]` booleans. Only faces of opposite sides are impostors.
        max_cosine: Pairs above it are taken as genuine.
        listed: More neighbors to include.
    """
    # A face's neighbors must include its impostors above the quantile at `fpr`.
    block_size = max(MIN_GROUP_SIZE, min(MAX_BLOCK_SIZE, int(NEIGHBOR_COUNT / (2 * fpr))))
    parts = [
        _search_partition(embeddings, identity_ids, sides, codes, block_size, max_cosine)
        for codes in partitions
    ]
    if listed is not None:
        parts.append(Neighbors(*(tensor.to(embeddings.device) for tensor in listed)))
    *columns, total_weights = zip(*parts, strict=True)
    rows, cosines, weights = (torch.cat(column, dim=1) for column in columns)
    total = torch.stack(total_weights).sum(0)
    mean = total.mean().clamp(min=1e-12)
    return Neighbors(rows, cosines, weights / mean, total / mean)


def _find_strata(data: LabelledPairs, cosine: Tensor) -> Tensor | None:
    """`[N]`: the groups within which a pair list was drawn, as RFW's was, or None.

    They are the connected components of its pairs, if those explain why its impostors are more
    alike than random pairs.
    """
    components = people_from_pairs(len(data.people), data.pairs)
    impostors = data.pairs[~data.same]
    counts = impostors.flatten().bincount(minlength=len(components)).to(data.embeddings)
    totals = components.bincount(counts).to(counts)
    sums = counts.new_zeros(len(totals), data.embeddings.shape[1])
    sums.index_add_(0, components, data.embeddings * counts[:, None])
    # The mean cosine of random pairs of these faces: overall, and within the large components.
    overall = (sums.sum(0) / totals.sum()).square().sum()
    is_large = components.bincount() >= MIN_STRATUM_SIZE
    within = (sums[is_large].square().sum(1) / totals[is_large].clamp(min=1)).sum() / totals.sum()
    listed = cosine[~data.same]
    excess = listed.mean() - overall
    tolerance = (STRATUM_TOLERANCE + 3 / len(listed) ** 0.5) * listed.std(correction=0)
    return components if excess > tolerance and within - overall > excess / 2 else None


def _cluster_faces(data: LabelledPairs, device: torch.device) -> Iterator[Tensor]:
    """`[N]` k-means clusters of the identities, at each scale."""
    means = person_means(data.embeddings, data.people)
    means -= means.mean(0)
    points = means @ whitening(means)[:, :CLUSTER_DIM]
    for count in CLUSTER_COUNTS:
        count = max(1, min(count, data.n_people // IDENTITIES_PER_CLUSTER))
        centroids = clustering.kmeans(points, count, data.seed + count, device)
        yield clustering.nearest_centroid(points, centroids, device)[data.people]


def _allocate_neighbors(face_count: int, device: torch.device | str) -> Neighbors:
    zeros = torch.zeros(face_count, NEIGHBOR_COUNT, device=device, dtype=torch.float32)
    return Neighbors(zeros.long(), zeros + NO_IMPOSTOR, zeros, zeros[:, 0].clone())


def _search_partition(
    embeddings: Tensor,
    identity_ids: Tensor,
    sides: Tensor | None,
    codes: Tensor,
    block_size: int,
    max_cosine: float | None,
) -> Neighbors:
    """The neighbors within random blocks of each group of `codes`.

    A group's weight grows with the square root of its size, so that small groups count.
    """
    neighbors = _allocate_neighbors(len(codes), embeddings.device)
    sizes = codes[codes >= 0].bincount()
    is_large = sizes >= MIN_GROUP_SIZE
    for code in is_large.nonzero()[:, 0].tolist():
        members = (codes == code).nonzero()[:, 0].to(embeddings.device)
        weight = float(sizes[is_large].sum() / sizes[is_large].sqrt().sum() / sizes[code].sqrt())
        for block in members.tensor_split(max(1, round(len(members) / block_size))):
            cosines = exact_product(embeddings[block], embeddings[block])
            is_excluded = identity_ids[block, None] == identity_ids[block]
            if sides is not None:
                is_excluded |= sides[block, None] == sides[block]
            if max_cosine is not None:
                is_excluded |= cosines > max_cosine
            counts = len(block) - is_excluded.sum(1)
            top = cosines.masked_fill_(is_excluded, NO_IMPOSTOR).topk(
                min(NEIGHBOR_COUNT, len(block))
            )
            neighbors.cosines[block, : top.values.shape[1]] = top.values
            neighbors.rows[block, : top.values.shape[1]] = block[top.indices]
            neighbors.weights[block] = weight / counts.clamp(min=1).to(cosines)[:, None]
            neighbors.total_weights[block] = weight * (counts > 0).to(cosines)
    return neighbors


def _collect_listed_neighbors(data: LabelledPairs, cosine: Tensor, rows: Tensor) -> Neighbors:
    """The neighbors among the listed impostor pairs of the faces at `rows`."""
    cohort_rows = torch.full_like(data.people, -1).index_copy_(0, rows, torch.arange(len(rows)))
    pairs = cohort_rows[data.pairs]
    is_used = ~data.same & (pairs >= 0).all(1)
    first, second = torch.cat([pairs[is_used], pairs[is_used].flip(1)]).unbind(1)
    cosines = cosine[is_used].float().repeat(2)
    ranks = rank_within(first, -cosines)
    is_hard = ranks < NEIGHBOR_COUNT
    neighbors = _allocate_neighbors(len(rows), "cpu")
    neighbors.rows[first[is_hard], ranks[is_hard]] = second[is_hard]
    neighbors.cosines[first[is_hard], ranks[is_hard]] = cosines[is_hard]
    weight = len(rows) / max(len(first), 1)
    neighbors.weights.fill_(weight)
    neighbors.total_weights.copy_(weight * first.bincount(minlength=len(rows)))
    return neighbors
