"""Which calibration pairs each cluster's map is fitted on."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Members:
    """One entry for each pair in each of its clusters.

    Attributes:
        pair: `[M]` the pair's number.
        cluster: `[M]` the cluster's number.
        counts: `[K, 2]` the impostor and genuine pairs of each cluster.
    """

    pair: Tensor
    cluster: Tensor
    counts: Tensor

    @classmethod
    def of(cls, clusters: Tensor, same: Tensor, n_clusters: int) -> "Members":
        """From the `[P, 2]` clusters of each pair's faces. A pair within one counts once."""
        first, second = clusters.unbind(1)
        in_first = (first >= 0).nonzero()[:, 0]
        in_second = ((second >= 0) & (second != first)).nonzero()[:, 0]
        pair = torch.cat([in_first, in_second])
        cluster = torch.cat([first[in_first], second[in_second]]).long()
        counts = (2 * cluster + same[pair]).bincount(minlength=2 * n_clusters).view(n_clusters, 2)
        return cls(pair, cluster, counts)

    def own_share(self, shrinkages: Tensor) -> Tensor:
        """`[S, K]`: the share of each cluster's map that rests on its own pairs.

        A cluster of average size keeps `1 - shrinkage`, a smaller one less. An empty or one-class
        cluster says nothing about where the classes meet, and keeps none.
        """
        sizes = self.counts.sum(1).double()
        own = (1 - shrinkages[:, None]) * sizes
        share = own / (own + shrinkages[:, None] * sizes.mean())
        return share.where((self.counts > 0).all(1), 0.0)
