"""FairCal (Salvador et al., ICLR 2022): a calibration map per cluster of face space."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.checks import ArrayLike, as_embeddings
from ..core.errors import InputError
from ..core.faces import Faces
from ..core.pairs import LabelledPairs
from ..core.people import person_means
from ..kernels.formula import ClusterTensors, exact_product, planes
from ..kernels.reference import inverse_lengths
from . import clustering
from .base import Calibrator, Fit
from .degraded_clusters import ClusterModel, add_degraded_clusters
from .fitted_module import require
from .inner_folds import NONE_SCORED, HeldOut, Scored, cross_fit
from .maps import Maps, check_settings, fit_shrunk_maps
from .maps.cells import blend_log_odds, build_cells
from .scorer import explain_nan

PAPER_CLUSTERS = 100
PEOPLE_PER_CLUSTER = 10  # these two limit the default number of clusters
PAIRS_PER_CLUSTER = 20  # of the rarer class
SHRINKAGES = (1.0, 0.9, 0.7, 0.45, 0.25, 0.1, 0.03)  # the first is the baseline


class FairCal(Calibrator):
    """Clusters the embeddings, fits a map per cluster, and blends the maps of a pair's two faces.

    The degraded copies of a `Faces` add clusters with stricter maps, unless `n_clusters` is 1,
    `shrinkage` is 0 or 1, or `centroids` are given.

    Args:
        n_clusters: By default 100, or fewer for a small set. Unless `shrinkage` is 0, clusters of
            under five people are dropped, so that no saved centre stands for one person.
        map: `"beta"`, `"isotonic"` or `"binning"`.
        n_bins: The number of bins of a binning map.
        shrinkage: How far each cluster's map is drawn toward the global map, from 0 (the paper)
            to 1 (the baseline). By default it is chosen on held-out people.
        centroids: `[K, D]` cluster centres for unit-length embeddings, in place of k-means.
        seed: For k-means, pair sampling and the inner folds.

    Example:
        >>> embeddings, people, _ = synthetic_faces(n_people=100, photos=3, width=64)
        >>> cal = FairCal().fit(embeddings, identities=people)
        >>> scores = cal.score_pairs(embeddings, [[0, 1], [0, 3]], log_odds=True)
        >>> scores >= cal.threshold(fpr=0.01, log_odds=True)
        tensor([ True, False])
    """

    centroids: Tensor  # [K, D]
    cells: Tensor  # each cluster's state: [K, 4] of (weight, a, b, d) or (weight, row, 0, 0)
    tables: Tensor  # [2, K, M] for isotonic and binning maps, else empty

    def __init__(
        self,
        n_clusters: int | None = None,
        *,
        map: str = "beta",
        n_bins: int = 25,
        shrinkage: float | None = None,
        centroids: ArrayLike | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__(seed=seed)
        check_settings(map, n_bins)
        if n_clusters is not None and (n_clusters < 1 or n_clusters != int(n_clusters)):
            raise InputError(f"n_clusters must be a whole number from 1 up, not {n_clusters}")
        if shrinkage is not None and not 0 <= shrinkage <= 1:
            raise InputError(f"shrinkage must be from 0 to 1, not {shrinkage}")
        if centroids is not None:
            centroids = as_embeddings(centroids, "centroids").detach().float().cpu()
            if not len(centroids) or not centroids.isfinite().all():
                raise InputError("centroids must have at least one row, and no NaN or infinity")
            if n_clusters not in (None, len(centroids)):
                raise InputError(f"n_clusters is {n_clusters}, with {len(centroids)} centroids")
        self.n_clusters = None if n_clusters is None else int(n_clusters)
        self.map = map
        self.n_bins = int(n_bins)
        self.shrinkage = None if shrinkage is None else float(shrinkage)
        self._given_centroids = centroids
        self._store({"centroids": torch.empty(0)})

    def assign(self, embeddings: ArrayLike | Faces) -> Tensor:
        """`[N]`: the cluster of each face; -1 for a failed photo."""
        vectors = self._table(embeddings, "embeddings").detach().float()
        explain_nan(embeddings, vectors, "embeddings")
        scales = inverse_lengths(vectors)
        unit = (vectors * scales[:, None]).nan_to_num()
        nearest = clustering.nearest_centroid(unit, self.centroids, self.device)
        return nearest.masked_fill(scales.isnan(), -1).to(self.device)

    def fit_formula(self, data: LabelledPairs, cosine: Tensor) -> Fit:
        centroids = self._cluster(data, cosine)
        clusters = clustering.nearest_centroid(data.embeddings, centroids, self.device)[data.pairs]

        def fit_maps(pairs: Tensor | slice, shrinkages: Sequence[float]) -> list[Maps]:
            subset = cosine[pairs], data.same[pairs], clusters[pairs]
            return fit_shrunk_maps(self.map, *subset, len(centroids), self.n_bins, shrinkages)

        candidates = SHRINKAGES if self.shrinkage is None else (self.shrinkage,)
        candidates = candidates if len(centroids) > 1 else (1.0,)

        def fit_and_score(train: Tensor, test: Tensor) -> Tensor:
            tested, sides = cosine[test].float(), clusters[test].T
            fitted = (build_cells(maps) for maps in fit_maps(train, candidates))
            return torch.stack(
                [blend_log_odds(tables, tested, *own[sides]) for own, tables in fitted]
            )

        held_out = cross_fit(data, fit_and_score, self.seed)
        best = _choose(held_out)
        shrinkage = candidates[best]
        model = ClusterModel(centroids, fit_maps(slice(None), [shrinkage])[0])
        if shrinkage == 1 and self.shrinkage is None and self._given_centroids is None:
            # Every cluster has the one global map, and centres would only point at people.
            model = ClusterModel(torch.zeros_like(centroids[:1]), model.maps.select_clusters([0]))
        facts = {
            "map": self.map,
            "clusters": len(model.centroids),
            "shrinkage": shrinkage,
            "faiss ran on": str(clustering.faiss_device(self.device) or "nothing"),
        }
        scored = NONE_SCORED if held_out is None else held_out.of(best)
        # One smooth map ranks its own pairs as it would any others.
        is_smooth = len(model.centroids) == 1 and self.map == "beta"
        needs_no_folds = is_smooth and data.sampled and held_out is not None
        if needs_no_folds:
            scored = Scored(torch.arange(len(data)), model.score_pairs(data, cosine))

        is_baseline = self.n_clusters == 1 or self.shrinkage == 1
        is_exact = is_baseline or self.shrinkage == 0 or self._given_centroids is not None
        if data.degraded is not None and not is_exact:
            global_map = fit_maps(slice(None), [1.0])[0].select_clusters([0])
            extended = add_degraded_clusters(model, global_map, data, cosine, self.seed)
            change = extended.score_pairs(data, cosine) - model.score_pairs(data, cosine)
            scored = Scored(scored.numbers, scored.log_odds + change[scored.numbers])
            facts["degraded clusters"] = extended.count_degraded_clusters()
            model = extended

        cells, tables = build_cells(model.maps)
        return Fit(
            {"centroids": model.centroids, "cells": cells, "tables": tables},
            facts,
            scored,
            cells[model.assign_clusters(data.embeddings)] if needs_no_folds else None,
            corrects=shrinkage < 1 or is_baseline,
        )

    def _cluster(self, data: LabelledPairs, cosine: Tensor) -> Tensor:
        width = data.embeddings.shape[1]
        if (given := self._given_centroids) is not None:
            if given.shape[1] != width:
                raise InputError(f"centroids have width {given.shape[1]}, embeddings {width}")
            return given
        rarer = int(data.same.long().bincount().min())
        affordable = min(data.n_people // PEOPLE_PER_CLUSTER, rarer // PAIRS_PER_CLUSTER)
        n_clusters = self.n_clusters or max(1, min(PAPER_CLUSTERS, affordable))
        if n_clusters > len(data.embeddings):
            raise InputError(
                f"n_clusters is {n_clusters}, but the pairs use {len(data.embeddings)} faces"
            )
        if n_clusters == 1:
            return torch.zeros(1, width)
        if self.shrinkage == 0:
            return clustering.kmeans(data.embeddings, n_clusters, self.seed, self.device)
        means = person_means(data.embeddings, data.people)
        same_person = clustering.same_person_cosine(data, cosine)
        return clustering.anonymous_centres(means, n_clusters, same_person, self.seed, self.device)

    def face_states(self, unit: Tensor) -> Tensor:
        """`[N, 4]`: the row of `cells` of each face's nearest centroid."""
        nearest = exact_product(unit, *planes(self.centroids.to(unit.dtype))).argmax(1)
        return self.cells.index_select(0, nearest).to(unit.dtype)

    def pair_log_odds(self, cosine: Tensor, first: Tensor, second: Tensor) -> Tensor:
        """The log-odds of the two maps' probabilities, averaged by the sizes of their clusters."""
        return blend_log_odds(self.tables, cosine, first, second)

    _FUSED_STEPS = face_states, pair_log_odds

    def _fused(self) -> ClusterTensors:
        return ClusterTensors(self.centroids, self.cells, self.tables)

    def _check(self) -> None:
        super()._check()
        require((self.cells[:, 0] > 0).all(), "the clusters' sizes in cells must be positive")
        require((self.map == "beta") != bool(self.tables.numel()), "tables does not suit the map")
        if self.map != "beta":
            known = torch.isin(self.cells[:, 1], torch.arange(len(self.cells)))
            require(known.all(), "cells names a row that tables does not have")
            require((self.tables[0].diff() >= 0).all(), "the cosines in tables must not fall")


class Baseline(FairCal):
    """One map for all pairs: probabilities that rank exactly as the cosine does.

    The arguments are those of `FairCal`.
    """

    def __init__(self, *, map: str = "beta", n_bins: int = 25, seed: int = 0) -> None:
        super().__init__(1, map=map, n_bins=n_bins, seed=seed)

    def _is_inner_product(self) -> bool:
        return self._has_fused_steps()

    def _map_raw_scores(self, raw_scores: Tensor) -> Tensor:
        state = self.cells[0].to(raw_scores.dtype)
        return self.pair_log_odds(raw_scores, state, state)


def _choose(held_out: HeldOut | None) -> int:
    """The candidate of least log loss, if its lead over the baseline is beyond chance; else 0."""
    if held_out is None:
        return 0
    loss, standard_error = held_out.log_loss()
    best = int(loss.argmin())
    return best if loss[best] + 2 * standard_error[best] < loss[0] else 0
