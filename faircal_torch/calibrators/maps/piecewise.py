"""Piecewise-linear maps: the one form in which isotonic and binning maps are stored and read.

The maps are `[2, K, M]`: each cluster's scores in rising order, then its probabilities at them.
M is a power of two; short rows repeat their last knot. A step is a segment one float32 wide.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...kernels.formula import MIN_PROBABILITY
from .members import Members

# From scores, labels and clusters, sorted by cluster and then score, to knots in that order: their
# clusters, float32 scores and probabilities.
Knots = tuple[np.ndarray, np.ndarray, np.ndarray]
KnotFinder = Callable[[np.ndarray, np.ndarray, np.ndarray], Knots]

CLUSTER_STRIDE = (
    4.0  # `score + CLUSTER_STRIDE * cluster` lays the clusters side by side on one axis
)


def probability(scores: Tensor, maps: Tensor, cluster: Tensor) -> Tensor:
    """Each score's probability under the map of its cluster; the two broadcast."""
    knots, values = maps.to(scores.dtype).flatten(1).unbind()
    length = maps.shape[2]
    left = cluster.long() * length
    # A binary search by hand: torch.searchsorted takes no row per element, and has no ONNX form.
    for power in range(1, length.bit_length()):
        ahead = left + (length >> power)
        left = torch.where(knots[ahead] < scores, ahead, left)
    right = left + (left % length < length - 1)
    part = (scores - knots[left]) / (knots[right] - knots[left]).clamp(min=1e-30)
    blended = values[left] + (values[right] - values[left]) * part.clamp(0, 1)
    return blended.clamp(MIN_PROBABILITY, 1 - MIN_PROBABILITY)


def fit(
    find_knots: KnotFinder, scores: Tensor, same: Tensor, members: Members, shrinkages: Tensor
) -> Tensor:
    """`[S, 2, K, M]` maps, one for each shrinkage.

    A cluster is shrunk by averaging its map with the map of all pairs.
    """
    n_clusters = len(members.counts)
    score, label = scores.float().numpy(), same.double().numpy()
    # The map of all pairs is fitted with the others, as one more cluster.
    pair = np.concatenate([members.pair.numpy(), np.arange(len(score))])
    cluster = np.concatenate([members.cluster.numpy(), np.full(len(score), n_clusters)])
    order = np.argsort(score[pair] + CLUSTER_STRIDE * cluster)
    knot_cluster, x, y = find_knots(score[pair[order]], label[pair[order]], cluster[order])

    share = members.own_share(shrinkages).numpy()[:, :, None]
    own = knot_cluster < n_clusters
    borrowers = np.flatnonzero((share < 1).any((0, 2)))
    clusters = np.concatenate([knot_cluster[own], borrowers.repeat((~own).sum())])
    knots = _padded_rows(clusters, np.concatenate([x[own], np.tile(x[~own], len(borrowers))]))

    # Each score is held inside its cluster's knots, or the shared axis would mix clusters.
    rows = np.arange(n_clusters)
    first = np.searchsorted(knot_cluster, rows)
    last = np.searchsorted(knot_cluster, rows, side="right") - 1
    inside = knots.clip(x[first, None], x[last, None]) + CLUSTER_STRIDE * rows[:, None]
    own_values = np.interp(inside, x + CLUSTER_STRIDE * knot_cluster, y)
    values = share * own_values + (1 - share) * np.interp(knots, x[~own], y[~own])
    return torch.from_numpy(np.stack(np.broadcast_arrays(knots, values), axis=1))


def _padded_rows(cluster: np.ndarray, x: np.ndarray) -> np.ndarray:
    """`[K, M]`: each cluster's distinct knots in rising order."""
    _, kept = np.unique(x + CLUSTER_STRIDE * cluster, return_index=True)
    counts = np.bincount(cluster[kept])
    columns = np.arange(1 << int(counts.max() - 1).bit_length())
    return x[kept][(counts.cumsum() - counts)[:, None] + np.minimum(columns, counts[:, None] - 1)]
