"""Score normalisation: a pair's score in standard deviations above its two faces' impostors."""

import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.pairs import LabelledPairs, shared_group
from ..core.people import thin
from ..kernels.cosines import pair_cosines
from ..kernels.formula import exact_product
from .base import Comparator, ScoreComparator

FEWEST_IMPOSTORS = 30  # a group with fewer uses the mean and deviation of all
LARGEST_COHORT = 10_000
LEAST_DEVIATION = 1e-6


class GroupNorm(ScoreComparator):
    """Standardises by the impostor pairs within a face's group. Needs groups to fit and to score.

    This is method M3 of Linghu, de Freitas Pereira, Ecabert, Marcel and Günther (2024). A pair from
    two groups gets the mean of its two scores, and a face with no group uses all impostor pairs.
    """

    moments: Tensor  # [groups + 1, 2]; the last, for -1, is of all impostor pairs

    def adjust(self, scores: Tensor, groups: Tensor) -> Tensor:
        return standardise(scores, self.moments, groups)

    def _fit_adjustment(self, scores: Tensor, same: Tensor, groups: Tensor) -> None:
        impostors, group = scores[~same], shared_group(groups)[~same]
        parts = [impostors[group == code] for code in range(len(self.group_names))]
        parts = [part if len(part) >= FEWEST_IMPOSTORS else impostors for part in parts]
        self._store(moments=torch.stack([_moments(part) for part in (*parts, impostors)]))
        self.score_range = _range(self.moments)


class ASNorm(Comparator):
    """Adaptive S-norm, from speaker verification. Needs no groups.

    Each face is standardised by its highest cosines to a cohort, which is one photo of each
    calibration person. Its `state_dict` therefore holds those people's embeddings.

    Args:
        n_nearest: How many of the highest cosines to use; at most half of the cohort.

    Example:
        >>> embeddings, people, _ = synthetic_faces(n_people=200)
        >>> method = ASNorm().fit(embeddings[:900], identities=people[:900])
        >>> genuine, impostor = method.raw_scores(embeddings, [[900, 901], [900, 905]])
        >>> bool(genuine > 0 > impostor)
        True
    """

    FITTED = (*Comparator.FITTED, "n_nearest")
    cohort: Tensor

    def __init__(self, n_nearest: int = 200, *, map: str = "beta", n_bins: int = 25) -> None:
        super().__init__(map=map, n_bins=n_bins)
        if n_nearest < 2:
            raise InputError(f"n_nearest must be at least 2, not {n_nearest}")
        self.n_nearest = n_nearest

    def _fit(self, data: LabelledPairs, groups: Tensor) -> Tensor:
        people, rows = data.people.sort(stable=True)
        rows = rows[people.diff(prepend=people[:1] - 1) != 0]
        if len(rows) < 4:
            raise InputError(f"ASNorm needs a cohort of at least 4 people, not {len(rows)}")
        rows = rows[thin(len(rows), LARGEST_COHORT).to(rows.device)]
        self._store(cohort=data.embeddings[rows])
        moments = self._face_moments(data.embeddings, data.people, data.people[rows])
        self.score_range = _range(moments)
        return standardise(pair_cosines(data.embeddings, data.pairs), moments, data.pairs)

    def _scores(self, unit: Tensor, pairs: Tensor, groups: Tensor) -> Tensor:
        return standardise(pair_cosines(unit, pairs), self._face_moments(unit), pairs)

    def _face_moments(
        self, unit: Tensor, people: Tensor | None = None, members: Tensor | None = None
    ) -> Tensor:
        """`[N, 2]`. With the people of the faces and of the cohort, a face's own is left out."""
        count, moments = min(self.n_nearest, len(self.cohort) // 2), []
        for rows in torch.arange(len(unit), device=unit.device).split(1024):
            cosines = exact_product(unit[rows], self.cohort)
            if people is not None and members is not None:
                cosines.masked_fill_(people[rows, None] == members, -1)
            moments.append(_moments(cosines.topk(count, sorted=False).values))
        return torch.cat(moments)


def standardise(scores: Tensor, moments: Tensor, sides: Tensor) -> Tensor:
    """The mean of each pair's two standard scores. `sides` `[P, 2]` are rows of `moments`."""
    mean, deviation = moments.T
    first, second = ((scores - mean[side]) / deviation[side] for side in sides.T)
    return (first + second) / 2


def _moments(scores: Tensor) -> Tensor:
    """The mean and the standard deviation along the last axis, which they replace."""
    deviation, mean = torch.std_mean(scores.double(), -1, correction=0)
    return torch.stack([mean, deviation.clamp(min=LEAST_DEVIATION)], -1)


def _range(moments: Tensor) -> tuple[float, float]:
    mean, deviation = moments.T
    return float(((-1 - mean) / deviation).min()), float(((1 - mean) / deviation).max())
