"""Isotonic regression: non-decreasing least squares, linear between the fitted points."""

import numpy as np

from .piecewise import CLUSTER_STRIDE, Knots


def find_knots(scores: np.ndarray, labels: np.ndarray, cluster: np.ndarray) -> Knots:
    """The two ends of every flat stretch of every cluster."""
    starts = np.flatnonzero(np.diff(scores + CLUSTER_STRIDE * cluster, prepend=-np.inf))
    weights = np.diff(starts, append=len(scores))
    cluster = cluster[starts]
    values = make_monotone(np.add.reduceat(labels, starts) / weights, weights, cluster)
    changes = np.diff(values + 2.0 * cluster, prepend=-np.inf, append=np.inf) != 0
    ends = changes[:-1] | changes[1:]
    return cluster[ends], scores[starts][ends], values[ends]


def make_monotone(values: np.ndarray, weights: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """Pool adjacent violators within each cluster.

    Lifting each cluster above the one before lets one regression serve all of them.
    """
    from scipy.optimize import isotonic_regression

    lift = 2.0 * cluster
    return (isotonic_regression(values + lift, weights=weights).x - lift).clip(0, 1)
