"""Equal-mass binning, with the ranks and right-closed edges of the FairCal paper."""

import numpy as np

from .isotonic import make_monotone
from .piecewise import CLUSTER_STRIDE, Knots


def find_knots(scores: np.ndarray, labels: np.ndarray, cluster: np.ndarray, n_bins: int) -> Knots:
    """The two ends of every bin of every cluster.

    Tied scores share a bin, and bins whose values fall are pooled, so the map is monotone.
    """
    counts = np.bincount(cluster)
    sizes = counts[counts > 0, None]
    ranks = np.arange(1, n_bins + 1) * (sizes - 1) // n_bins + 1
    last_of_bin = (sizes.cumsum(0) - sizes + ranks - 1).ravel()
    axis = scores + CLUSTER_STRIDE * cluster
    stops = np.unique(np.searchsorted(axis, axis[last_of_bin], side="right"))
    starts = np.concatenate([[0], stops[:-1]])

    cluster, weights = cluster[starts], stops - starts
    values = make_monotone(np.add.reduceat(labels, starts) / weights, weights, cluster)
    lowest, highest = scores[starts], scores[stops - 1]
    inner = np.flatnonzero(cluster[:-1] == cluster[1:])
    edges = (highest[inner] + lowest[inner + 1]) / 2
    highest[inner] = np.minimum(edges, np.nextafter(lowest[inner + 1], np.float32(-2)))
    # The small step keeps the two knots apart on the shared axis even where the edge is near 0.
    lowest[inner + 1] = np.nextafter(highest[inner] + np.float32(1e-10), np.float32(2))
    return cluster.repeat(2), np.stack([lowest, highest], axis=1).ravel(), values.repeat(2)
