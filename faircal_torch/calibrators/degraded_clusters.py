"""FairCal's additional clusters, with stricter maps, for the regions where degraded images embed.

docs/methods.md describes the method.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..core.pairs import LabelledPairs
from ..core.people import person_means, thin
from ..kernels.formula import MAX_COSINE
from . import clustering
from .maps import Maps
from .maps.cells import blend_log_odds, build_cells

DIRECTION_COUNT = 16
WHITENING_RIDGE = 1.0  # in units of the mean eigenvalue
MAX_COPY_COUNT = 5000  # bounds the matrix of a cluster's cosines
# Distances of centroids from the mean face, in standard deviations of the faces' projections.
UNSHIFTED_DISTANCE, DISTANCES = 2.0, (3.0, 5.0, 9.0)
DISTANCE_SCALES = tuple(0.8 * 1.1**step for step in range(20))  # tried in this order
MARGINS = (0.08, 0.25, 0.3)  # in atanh(cosine), for each of DISTANCES
MAX_EXCESS = 2.0  # of a cluster's tail, in atanh(cosine), so that identical images still match
TAIL_FPR, TAIL_Z_SCORE = 1e-3, 3.09  # the same quantile of a normal distribution
MIN_COPIES_PER_CLUSTER = 3
MAX_TPR_LOSS, TPR_LOSS_FPRS = 0.004, (1e-3, 1e-4)
LOG10_WEIGHT_RANGE = -18, -9  # an ordinary cluster's weight is its pair count, at least 1


class ClusterModel(NamedTuple):
    """`[K, D]` centroids and their maps."""

    centroids: Tensor
    maps: Maps

    def assign_clusters(self, embeddings: Tensor) -> Tensor:
        """Return `[N]`, the index of each unit-length embedding's nearest centroid."""
        return clustering.nearest_centroid(embeddings, self.centroids)

    def count_degraded_clusters(self) -> int:
        """Return the number of clusters with a shifted map, whose weights are between 0 and 1."""
        return int(((self.maps.sizes > 0) & (self.maps.sizes < 1)).sum())

    def score_pairs(
        self, data: LabelledPairs, cosine: Tensor, selection: Tensor | slice = slice(None)
    ) -> Tensor:
        """Return the log-odds of a `selection` of the pairs of `data`, from all their cosines."""
        cells, tables = build_cells(self.maps)
        states = cells[self.assign_clusters(data.embeddings)][data.pairs[selection].T]
        return blend_log_odds(tables, cosine[selection].float(), *states)


def add_degraded_clusters(
    model: ClusterModel, global_map: Maps, data: LabelledPairs, cosine: Tensor, seed: int
) -> ClusterModel:
    """Return `model` with clusters of `data.degraded` after its own, or as it is if none qualify.

    The centroids lie as near to the mean face as `MAX_TPR_LOSS` on the pairs of `data` allows.

    Args:
        model: The ordinary fit on `data`.
        global_map: The one map of all pairs, with the knot count of `model.maps`.
        data: On the CPU, with unit-length embeddings and degraded copies.
        cosine: `[P]` float64, of the pairs of `data`.
        seed: For k-means and the privacy noise.
    """
    assert data.degraded is not None
    rows = thin(len(data.degraded.embeddings), MAX_COPY_COUNT)
    copies = data.degraded.embeddings.cpu()[rows]
    identity_ids = data.people[data.degraded.source_rows.cpu()[rows]]
    same_person = clustering.same_person_cosine(data, cosine)
    mean_face, directions = _find_directions(data, copies, identity_ids, same_person, seed)
    if not len(directions):
        return model

    scores = model.score_pairs(data, cosine)
    thresholds = torch.from_numpy(np.quantile(scores[~data.same], 1 - np.array(TPR_LOSS_FPRS)))
    is_accepted = scores[data.same, None] > thresholds
    clean_tail = torch.tensor(np.quantile(cosine[~data.same], 1 - TAIL_FPR)).clamp(max=MAX_COSINE)
    margins = torch.tensor(MARGINS).repeat_interleave(len(directions))
    for scale in DISTANCE_SCALES:
        base = model
        if len(model.centroids) == 1:
            # A boundary lies halfway between two centroids, so it needs one on its inner side.
            inner_centroids = mean_face + scale * UNSHIFTED_DISTANCE * directions
            base = ClusterModel(inner_centroids, global_map.select_clusters([0] * len(directions)))
        centroids = torch.cat([mean_face + scale * distance * directions for distance in DISTANCES])
        is_populated = _assign_copies(copies, base, centroids).sum(1) >= MIN_COPIES_PER_CLUSTER
        if not is_populated.any():
            break
        centroids = centroids[is_populated]
        tails = torch.stack(
            [
                _estimate_impostor_tail(copies[is_member], identity_ids[is_member])
                for is_member in _assign_copies(copies, base, centroids)
            ]
        )
        offsets = (tails - clean_tail.atanh()).clamp(0, MAX_EXCESS) + margins[is_populated]
        maps = global_map.select_clusters([0] * len(centroids)).shift_scores(clean_tail, offsets)
        # In a pair, an ordinary cluster outweighs a degraded one, and a stricter degraded cluster
        # outweighs a milder one.
        weights = torch.logspace(*LOG10_WEIGHT_RANGE, len(offsets))[offsets.argsort().argsort()]
        extended = ClusterModel(
            torch.cat([base.centroids, centroids]),
            base.maps.append_clusters(replace(maps, sizes=weights)),
        )
        is_rejected = extended.score_pairs(data, cosine, data.same)[:, None] <= thresholds
        if (is_accepted & is_rejected).double().mean(0).max() <= MAX_TPR_LOSS:
            return extended
    return model


def _find_directions(
    data: LabelledPairs, copies: Tensor, identity_ids: Tensor, same_person: float | None, seed: int
) -> tuple[Tensor, Tensor]:
    """Return the `[1, D]` mean face, and `[R, D]` discriminants of clusters of `copies` from it.

    Both have privacy noise. The length of a direction is the standard deviation of the faces'
    projections, averaged over the directions.
    """
    identity_means = person_means(data.embeddings, data.people)
    mean_face = identity_means.mean(0, keepdim=True)
    centered = identity_means - mean_face
    variances, axes = torch.linalg.eigh(centered.T.double() @ centered.double())
    gains = (variances / variances.mean().clamp(min=1e-30) + WHITENING_RIDGE).rsqrt()
    whitening = (axes * gains @ axes.T).float()
    whitened = normalize((copies - mean_face) @ whitening)

    cluster_count = min(DIRECTION_COUNT, len(copies))
    clusters = clustering.nearest_centroid(
        whitened, clustering.kmeans(whitened, cluster_count, seed)
    )
    # An identity counts once in a cluster, however many of its copies are there.
    members, member_ids = torch.stack([clusters, identity_ids]).unique(dim=1, return_inverse=True)
    merged_ids, _, clusters = clustering.merge_duplicates(
        identity_means[members[1]], members[0], same_person
    )
    member_means = person_means(whitened, merged_ids[member_ids])
    directions = normalize(
        clustering.compute_private_centers(member_means, clusters, seed) @ whitening
    )
    projection_std = (data.embeddings @ directions.T).std(0).mean() if len(directions) else 0
    noise = clustering.blur(centered, torch.tensor([len(centered)]), seed)
    return mean_face + noise, directions * projection_std


def _assign_copies(copies: Tensor, base: ClusterModel, centroids: Tensor) -> Tensor:
    """Return `[K, M]`: whether each of `centroids` is a copy's nearest, `base`'s included."""
    nearest = clustering.nearest_centroid(copies, torch.cat([base.centroids, centroids]))
    return nearest - len(base.centroids) == torch.arange(len(centroids))[:, None]


def _estimate_impostor_tail(copies: Tensor, identity_ids: Tensor) -> Tensor:
    """Return the `TAIL_FPR` quantile of a normal fit to atanh(cosine); -inf with no impostors."""
    cosines = (copies @ copies.T)[identity_ids[:, None] != identity_ids]
    if not len(cosines):
        return torch.tensor(-torch.inf)
    std, mean = torch.std_mean(cosines.clamp(-MAX_COSINE, MAX_COSINE).atanh())
    return mean + TAIL_Z_SCORE * std
