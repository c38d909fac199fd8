"""What a skilled user would write with ordinary libraries, given the same fitted parameters."""

import warnings
from functools import partial

import numpy as np
import torch
from scipy.special import expit
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn.functional import normalize

from faircal_torch import CohortCal, FairCal
from faircal_torch.calibrators import Calibrator
from faircal_torch.kernels.formula import MAX_COSINE


class Eager:
    """A calibrator in eager torch. Each face is described once; probabilities are blended as is."""

    def __init__(self, cal: Calibrator) -> None:
        self.cal = cal
        if isinstance(cal, FairCal):
            self.offsets = -cal.centroids.square().sum(1) / 2
            if cal.tables.numel():  # all clusters' knots on one axis, for one searchsorted
                knots, self.values = cal.tables.double().unbind()
                self.ends = knots[:, 0], knots[:, -1]
                self.axis = (knots + 4 * torch.arange(len(knots)).to(knots)[:, None]).flatten()

    def states(self, unit: Tensor) -> Tensor:
        if isinstance(self.cal, CohortCal):
            return self.cal.face_states(unit)
        return self.cal.cells[torch.addmm(self.offsets, unit, self.cal.centroids.T).argmax(1)]

    def blend(self, cosine: Tensor, first: Tensor, second: Tensor) -> Tensor:
        if isinstance(self.cal, CohortCal):
            return self.cal.pair_log_odds(cosine, first, second).sigmoid_()
        if self.cal.tables.numel():
            p1, p2 = (self._look_up(cosine, state[..., 1].long()) for state in (first, second))
        else:
            cosine = cosine.clamp(-MAX_COSINE, MAX_COSINE)
            plus, minus = ((1 + cosine) / 2).log_(), ((1 - cosine) / 2).log_()
            p1, p2 = (
                torch.addcmul(s[..., 3], s[..., 1], plus).addcmul_(-s[..., 2], minus).sigmoid_()
                for s in (first, second)
            )
        return torch.lerp(p1, p2, second[..., 0] / (first[..., 0] + second[..., 0]))

    def _look_up(self, cosine: Tensor, cell: Tensor) -> Tensor:
        where = cosine.double().clamp(self.ends[0][cell], self.ends[1][cell]) + 4 * cell
        right = torch.searchsorted(self.axis, where).clamp_(1, len(self.axis) - 1)
        start, values = self.axis[right - 1], self.values.flatten()
        part = ((where - start) / (self.axis[right] - start)).nan_to_num_(0)
        return torch.lerp(values[right - 1], values[right], part).float()

    def rows(self, z1: Tensor, z2: Tensor) -> Tensor:
        a, b = normalize(z1), normalize(z2)
        return self.blend(torch.linalg.vecdot(a, b), self.states(a), self.states(b))

    def pairs(self, table: Tensor, pairs: Tensor, chunk: int) -> Tensor:
        """The gathers go in chunks that stay in cache, and the maps in larger ones."""
        unit = normalize(table)
        states = self.states(unit)

        def cosines(some: Tensor) -> Tensor:
            return torch.linalg.vecdot(*(unit.index_select(0, rows) for rows in some.unbind(1)))

        scores = unit.new_empty(len(pairs))
        for part, out in zip(pairs.split(64 * chunk), scores.split(64 * chunk), strict=True):
            for some, into in zip(part.split(chunk), out.split(chunk), strict=True):
                into.copy_(cosines(some))
            out.copy_(self.blend(out, *(states.index_select(0, rows) for rows in part.unbind(1))))
        return scores

    def matrix(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = normalize(a), normalize(b)
        return self.blend(a @ b.T, self.states(a)[:, None], self.states(b)[None])


class Compiled:
    """`torch.compile` of `Eager`'s formulas, for fixed shapes.

    Gathers are fused, so only `score_rows` has temporaries that make chunks faster.
    """

    def __init__(self, eager: Eager) -> None:
        self.eager = eager
        torch.compiler.reset()  # past its limit on recompilations, torch would run eagerly
        compile_step = partial(torch.compile, dynamic=False, fullgraph=True)
        self._score_chunk = compile_step(eager.rows)
        self.score_pairs = compile_step(self._score_pairs)
        self.score_matrix = compile_step(eager.matrix)

    def score_rows(self, z1: Tensor, z2: Tensor, chunk: int) -> Tensor:
        return torch.cat([*map(self._score_chunk, z1.split(chunk), z2.split(chunk))])

    def _score_pairs(self, table: Tensor, pairs: Tensor) -> Tensor:
        unit, (i, j) = normalize(table), pairs.unbind(1)
        states = self.eager.states(unit)
        return self.eager.blend((unit[i] * unit[j]).sum(1), states[i], states[j])


class Scikit:
    """FairCal by scikit-learn's `KMeans` and betacal, with vectorised numpy between them."""

    def __init__(self, n_clusters: int, seed: int = 0) -> None:
        self.kmeans = KMeans(n_clusters, random_state=seed)

    def fit(self, table: np.ndarray, pairs: np.ndarray, same: np.ndarray) -> "Scikit":
        from betacal import BetaCalibration  # the GPU benchmarks run without it

        unit = table / np.sqrt(np.einsum("nd,nd->n", table, table))[:, None]
        used = np.flatnonzero(np.bincount(pairs.ravel()))
        cluster = np.zeros(len(unit), int)
        cluster[used] = self.kmeans.fit_predict(unit[used])
        chunks = np.array_split(pairs, max(1, len(pairs) // 256))
        cosine = np.concatenate([np.einsum("nd,nd->n", *unit[chunk.T]) for chunk in chunks])
        x, (first, second) = (1 + cosine.astype(float)) / 2, cluster[pairs.T]
        self.maps, self.sizes, overall = [], [], None
        with warnings.catch_warnings():  # betacal mutes warnings for the whole process
            for k in range(self.kmeans.n_clusters):
                member = (first == k) | (second == k)
                self.sizes.append(max(member.sum(), 1))
                if 0 < same[member].sum() < member.sum():
                    self.maps.append(BetaCalibration("abm").fit(x[member], same[member]))
                else:
                    self.maps.append(overall := overall or BetaCalibration("abm").fit(x, same))
        return self

    def as_faircal(self, like: FairCal) -> FairCal:
        """`like`, a fitted beta FairCal, with its centroids and maps replaced by ours."""
        cells = []
        for size, fitted in zip(self.sizes, self.maps, strict=True):
            a, b, _ = fitted.calibrator_.map_
            cells.append([size, a, b, fitted.calibrator_.lr_.intercept_[0]])
        centroids = torch.from_numpy(self.kmeans.cluster_centers_)
        like.load_state_dict(
            like.state_dict() | {"centroids": centroids, "cells": torch.tensor(cells)}
        )
        return like

    def one_pair(self, z1: np.ndarray, z2: np.ndarray) -> float:
        both = np.concatenate([z1, z2])
        both /= np.linalg.norm(both, axis=1, keepdims=True)
        x = np.array([(1 + float(both[0] @ both[1])) / 2])
        clusters = self.kmeans.predict(both)
        total = sum(self.sizes[k] * self.maps[k].predict(x)[0] for k in clusters)
        return total / sum(self.sizes[k] for k in clusters)


class ScikitRows:
    """`cal(z1, z2)` of a beta FairCal by `KMeans.predict` and vectorised numpy."""

    def __init__(self, cal: FairCal) -> None:
        centroids, self.cells = cal.centroids.cpu().numpy(), cal.cells.cpu().numpy()
        self.kmeans = KMeans(len(centroids), init=centroids, max_iter=1).fit(centroids)
        self.kmeans.cluster_centers_ = centroids

    def __call__(self, z1: np.ndarray, z2: np.ndarray) -> np.ndarray:
        """In chunks, whose temporaries need no fresh pages: that is about twice as fast."""
        parts = (np.array_split(z, len(z) // 4096 + 1) for z in (z1, z2))
        return np.concatenate([*map(self._chunk, *parts)])

    def _chunk(self, z1: np.ndarray, z2: np.ndarray) -> np.ndarray:
        a, b = (z / np.sqrt(np.einsum("nd,nd->n", z, z))[:, None] for z in (z1, z2))
        cosine = np.einsum("nd,nd->n", a, b).clip(-MAX_COSINE, MAX_COSINE)
        plus, minus = np.log((1 + cosine) / 2), np.log((1 - cosine) / 2)
        (n1, *map1), (n2, *map2) = (self.cells[self.kmeans.predict(z)].T for z in (a, b))
        p1, p2 = (expit(m[0] * plus - m[1] * minus + m[2]) for m in (map1, map2))
        return (n1 * p1 + n2 * p2) / (n1 + n2)
