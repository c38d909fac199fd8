"""GST and FSN: shift each cosine so that every group's or cluster's threshold is the global one."""

import numpy as np
import torch
from torch import Tensor

from ..calibrators.clustering import kmeans, nearest_centroid
from ..calibrators.faircal import PAIRS_PER_CLUSTER, PAPER_CLUSTERS
from ..core.checks import ArrayLike, as_embeddings
from ..core.errors import InputError
from ..core.pairs import LabelledPairs, shared_group
from ..core.seeds import as_seed
from ..kernels.cosines import pair_cosines
from .base import Comparator, ScoreComparator


class Offsets(Comparator):
    """Subtracts from the cosine the mean offset of a pair's two groups or clusters."""

    offsets: Tensor  # the last, for -1, is 0

    def __init__(self, *, fpr: float = 1e-3, map: str = "beta", n_bins: int = 25) -> None:
        super().__init__(map=map, n_bins=n_bins)
        if not 0 < fpr < 1:
            raise InputError(f"fpr must be a rate between 0 and 1, such as 0.001, not {fpr}")
        self.fpr = fpr

    def _fit_offsets(self, scores: Tensor, labels: Tensor, sides: Tensor, count: int) -> None:
        cosines = scores.double().cpu().numpy()
        same, (first, second) = labels.cpu().numpy(), sides.T.contiguous().cpu().numpy()
        overall = threshold_near_fpr(cosines, same, self.fpr)
        offsets = np.zeros(count + 1)
        for code in range(count):
            members = np.flatnonzero((first == code) | (second == code))
            if 0 < same[members].sum() < len(members):
                own = threshold_near_fpr(cosines[members], same[members], self.fpr)
                offsets[code] = own - overall
        self._store(offsets=torch.from_numpy(offsets))
        self.score_range = (-1 - float(offsets[:-1].max()), 1 - float(offsets[:-1].min()))


class GST(Offsets, ScoreComparator):
    """Group-specific thresholds. Needs groups to fit and to score.

    Args:
        fpr: The false positive rate at which the groups' thresholds are matched.
    """

    def adjust(self, scores: Tensor, groups: Tensor) -> Tensor:
        return scores - self.offsets[shared_group(groups)]

    def _fit_adjustment(self, scores: Tensor, same: Tensor, groups: Tensor) -> None:
        sides = shared_group(groups)[:, None].expand(-1, 2)
        self._fit_offsets(scores, same, sides, len(self.group_names))


class FSN(Offsets):
    """Fair score normalisation: GST over clusters. Needs no groups.

    Args:
        n_clusters: By default 100, or fewer for a small set.
        fpr: The false positive rate at which the clusters' thresholds are matched.
        centroids: `[K, D]` cluster centres for unit-length embeddings, in place of k-means.
        seed: For k-means.
    """

    centroids: Tensor

    def __init__(
        self,
        n_clusters: int | None = None,
        *,
        fpr: float = 1e-3,
        centroids: ArrayLike | None = None,
        map: str = "beta",
        n_bins: int = 25,
        seed: int = 0,
    ) -> None:
        super().__init__(fpr=fpr, map=map, n_bins=n_bins)
        self.n_clusters, self.seed, self._given_centroids = n_clusters, as_seed(seed), centroids

    def _fit(self, data: LabelledPairs, groups: Tensor) -> Tensor:
        faces, n_clusters = data.embeddings, self.n_clusters
        if n_clusters is None:
            affordable = int(data.same.long().bincount().min()) // PAIRS_PER_CLUSTER
            n_clusters = max(1, min(PAPER_CLUSTERS, affordable, len(faces)))
        if self._given_centroids is None:
            centroids = kmeans(faces, n_clusters, self.seed)
        else:
            centroids = as_embeddings(self._given_centroids, "centroids", faces.shape[1])
        self._store(centroids=centroids.to(faces))
        cosines, sides = pair_cosines(faces, data.pairs), self._clusters(faces, data.pairs)
        self._fit_offsets(cosines, data.same, sides, len(centroids))
        return cosines - self.offsets[sides].mean(1)

    def _scores(self, unit: Tensor, pairs: Tensor, groups: Tensor) -> Tensor:
        return pair_cosines(unit, pairs) - self.offsets[self._clusters(unit, pairs)].mean(1)

    def _clusters(self, unit: Tensor, pairs: Tensor) -> Tensor:
        return nearest_centroid(unit, self.centroids).to(pairs.device)[pairs]


def threshold_near_fpr(scores: np.ndarray, same: np.ndarray, fpr: float) -> float:
    """The lowest threshold among the ROC curve's corners whose FPR is nearest to `fpr`.

    Where that corner accepts nothing, the threshold is just above the highest score.
    """
    thresholds, rank = np.unique(-scores, return_inverse=True)
    steps = np.stack([np.bincount(rank, weights) for weights in (~same, same)])
    is_corner = np.ones(len(thresholds), dtype=bool)
    is_corner[1:-1] = (steps[:, 1:-1] != steps[:, 2:]).any(0)
    rates = np.append(0, steps[0].cumsum()[is_corner] / steps[0].sum())
    candidates = np.append(np.nextafter(scores.max(), np.inf), -thresholds[is_corner])
    distance = np.abs(rates - fpr)
    return float(candidates[distance == distance.min()].min())
