"""Monotone maps from a score in [-1, 1] to a probability, fitted for many clusters at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...core.errors import InputError
from . import beta, binning, isotonic, piecewise
from .members import Members

KINDS = ("beta", "isotonic", "binning")


@dataclass(frozen=True)
class Maps:
    """One fitted map per cluster.

    Attributes:
        kind: One of `KINDS`.
        parameters: `[K, 3]` beta coefficients, or `[2, K, M]` knots.
        sizes: `[K]` each map's weight in a blend; after a fit, its cluster's number of pairs.
    """

    kind: str
    parameters: Tensor
    sizes: Tensor

    def log_odds(self, scores: Tensor, cluster: Tensor | None = None) -> Tensor:
        """Each score's log-odds under the map of its cluster (by default, cluster 0)."""
        cluster = scores.new_zeros((), dtype=torch.int64) if cluster is None else cluster
        parameters = self.parameters.to(scores)
        if self.kind == "beta":
            return beta.log_odds(beta.features(scores), *parameters[cluster].unbind(-1))
        return piecewise.probability(scores, parameters, cluster).logit()

    def select_clusters(self, indices: Sequence[int]) -> "Maps":
        """Return the maps of the clusters `indices`, which may repeat."""
        rows = torch.tensor(indices, dtype=torch.int64)
        parameters = self.parameters.index_select(self._cluster_dim, rows)
        return Maps(self.kind, parameters, self.sizes[rows])

    def append_clusters(self, other: "Maps") -> "Maps":
        """Return these maps followed by `other`, which has the same type and knot count."""
        parameters = torch.cat([self.parameters, other.parameters], self._cluster_dim)
        return Maps(self.kind, parameters, torch.cat([self.sizes, other.sizes]))

    def shift_scores(self, reference: Tensor, offsets: Tensor) -> "Maps":
        """Return maps whose value at the score `reference` has moved up the score axis.

        `offsets` `[K]` gives the distances in atanh(score), so a score of 1 stays a match.
        """
        parameters = self.parameters.clone()
        if self.kind == "beta":
            clusters = torch.arange(len(offsets))
            a, b, d = parameters.unbind(1)
            # `a ln x` is flat near 1, so `b` must provide its slope at `reference`.
            b.clamp_(min=a * (1 - reference) / (1 + reference))
            shifted = beta.log_odds(beta.features((reference.atanh() + offsets).tanh()), a, b, d)
            d -= shifted - self.log_odds(reference, clusters)
        else:
            parameters[0] = (parameters[0].atanh() + offsets[:, None]).tanh()
        return Maps(self.kind, parameters, self.sizes)

    @property
    def _cluster_dim(self) -> int:
        return 0 if self.kind == "beta" else 1


def check_settings(kind: str, n_bins: int) -> None:
    """Raise `InputError` unless these describe a map."""
    if kind not in KINDS:
        raise InputError(f"map must be one of {', '.join(KINDS)}, not {kind!r}")
    if n_bins < 1:
        raise InputError(f"n_bins must be at least 1, not {n_bins}")


def fit_maps(
    kind: str,
    scores: Tensor,
    same: Tensor,
    clusters: Tensor | None = None,
    n_clusters: int = 1,
    n_bins: int = 25,
) -> Maps:
    """Fit each cluster on its own pairs, in float64.

    Args:
        kind: One of `KINDS`.
        scores: `[P]` in [-1, 1].
        same: `[P]` booleans.
        clusters: `[P, 2]`. A pair joins each distinct cluster of its two; -1 is none. By default
            all pairs are in cluster 0. An empty or one-class cluster gets the map of all pairs.
        n_clusters: The number of clusters.
        n_bins: The number of bins of a binning map.
    """
    clusters = torch.zeros(len(scores), 2, dtype=torch.int64) if clusters is None else clusters
    return fit_shrunk_maps(kind, scores, same, clusters, n_clusters, n_bins, [0.0])[0]


def fit_shrunk_maps(
    kind: str,
    scores: Tensor,
    same: Tensor,
    clusters: Tensor,
    n_clusters: int,
    n_bins: int,
    shrinkages: Sequence[float],
) -> list[Maps]:
    """`fit_maps`, once for each shrinkage toward the map of all pairs, from 0 (none) to 1 (all)."""
    check_settings(kind, n_bins)
    scores, same = scores.detach().cpu().double().clamp(-1, 1), same.cpu().bool()
    members = Members.of(clusters.cpu(), same, n_clusters)
    amounts = torch.tensor(shrinkages, dtype=torch.float64)
    if kind == "beta":
        fitted = beta.fit(scores, same, members, amounts)
    else:
        bins = partial(binning.find_knots, n_bins=n_bins)
        find_knots = isotonic.find_knots if kind == "isotonic" else bins
        fitted = piecewise.fit(find_knots, scores, same, members, amounts)
    return [Maps(kind, parameters, members.counts.sum(1)) for parameters in fitted]
