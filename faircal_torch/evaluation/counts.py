"""The figures of one set of scored pairs, computed from counts of pairs by score.

Every figure has a leading axis of samples. Exact counts have one sample; a bootstrap has many, so
a figure and its interval come from the same code. Rates are fractions here, not percent.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.optimize import isotonic_regression
from scipy.special import xlogy
from torch.nn.functional import softplus

Array = NDArray[np.float64]
Indices = NDArray[np.int64]
RATE_TOLERANCE = 1 + 1e-9  # a factor, so that 3 errors in 300 pairs are within 0.01


@dataclass(eq=False)
class Counts:
    """Pairs in bins of score. A pair is accepted when its score is at or above the threshold.

    Attributes:
        thresholds: `[T]`, rising: the lowest score of each bin.
        counts: `[S, 2, T]`, the impostor (0) and genuine (1) pairs of each bin, in each sample.
        sums: `[4, 2, T]`, the totals of `pair_terms` over the pairs of sample 0.

    Example:
        >>> counts = Counts.exact([0.1, 0.4, 0.35, 0.8], [0, 0, 1, 1], [-2.0, 0.0, 0.0, 2.0])
        >>> float(counts.auroc()[0])
        0.75
    """

    thresholds: Array
    counts: Array
    sums: Array

    @classmethod
    def exact(
        cls, scores: ArrayLike, same: ArrayLike, log_odds: ArrayLike, prior: float = 0.5
    ) -> "Counts":
        """One bin for each distinct score, which loses nothing.

        The arrays are `[P]`, and `prior` is the share of genuine pairs that `log_odds` assume.
        """
        thresholds, bins = np.unique(np.asarray(scores, dtype=float), return_inverse=True)
        labels = np.asarray(same, dtype=bool)
        slots, size = labels * len(thresholds) + bins, 2 * len(thresholds)
        counts = np.bincount(slots, minlength=size).astype(float)
        terms = pair_terms(np.array(log_odds, dtype=float), labels, prior)
        sums = np.stack([np.bincount(slots, term, size) for term in terms], dtype=float)
        return cls(thresholds, counts.reshape(1, 2, size // 2), sums.reshape(4, 2, size // 2))

    @classmethod
    def binned(cls, edges: Array, samples: Array, sums: Array) -> "Counts":
        """From `samples` `[2, T, S]` and `sums` `[2, T, 4]`, without the bins that are empty."""
        used = samples[..., 0].any(0)
        return cls(edges[used], *(x[:, used].transpose(2, 0, 1).copy() for x in (samples, sums)))

    @cached_property
    def totals(self) -> Array:
        """`[S, 2]`, the numbers of impostor and genuine pairs."""
        return self.counts.sum(-1)

    @cached_property
    def knots(self) -> Array:
        """`[T + 1]`, the thresholds and one above them all, at which nothing is accepted."""
        return np.append(self.thresholds, self.thresholds[-1] + 1 if len(self.thresholds) else 0)

    @cached_property
    def _accepted(self) -> Array:
        above = _cumulative(self.counts[..., ::-1])[..., ::-1]
        return ratio(above, self.totals[..., None])

    @property
    def fpr(self) -> Array:
        """`[S, T + 1]`, the false positive rate at each knot; NaN with no impostor pairs."""
        return self._accepted[:, 0]

    @property
    def tpr(self) -> Array:
        """`[S, T + 1]`, the true positive rate at each knot; NaN with no genuine pairs."""
        return self._accepted[:, 1]

    def auroc(self) -> Array:
        """`[S]`, the area under the full ROC curve."""
        area = -np.trapezoid(self.tpr, self.fpr)
        return np.where(self.totals.all(-1), area, np.nan)

    def eer(self) -> Array:
        """`[S]`, the rate at which false positives and false negatives are equally common."""
        return _interpolate([0.0], 1 - self.tpr - self.fpr, self.fpr)[:, 0]

    def tpr_at_fpr(self, targets: ArrayLike) -> Array:
        """`[S, A]`, the ROC curve at each target, by linear interpolation."""
        return _interpolate(targets, self.fpr[:, ::-1], self.tpr[:, ::-1])

    def threshold_at_fpr(self, targets: ArrayLike) -> Array:
        """`[S, A]`, the thresholds that give these false positive rates."""
        return _interpolate(targets, self.fpr[:, ::-1], self.knots[::-1])

    def threshold_at_fnr(self, targets: ArrayLike) -> Array:
        """`[S, A]`, the thresholds that give these false negative rates."""
        return _interpolate(targets, 1 - self.tpr, self.knots)

    def find_attainable_fprs(self, targets: ArrayLike) -> Array:
        """`[A]`: for each target, the highest FPR within it that a knot gives in sample 0."""
        return _round_down(targets, self.fpr[0, ::-1])

    def find_attainable_fnrs(self, targets: ArrayLike) -> Array:
        """`[A]`: for each target, the highest FNR within it that a knot gives in sample 0."""
        return _round_down(targets, 1 - self.tpr[0])

    def accepted_at(self, label: int, thresholds: ArrayLike, whole: "Counts") -> Array:
        """`[S, A]`, the share of this class at or above the thresholds that `whole` pairs set.

        A threshold inside a block of tied scores accepts the same share of it in every group.
        """
        *ends, share = _locate(thresholds, whole.knots)
        places = (self.thresholds.searchsorted(whole.knots[end]) for end in ends)
        low, high = (_pick(self._accepted[:, label], place) for place in places)
        return low + share * (high - low)

    def interpolated_at(self, label: int, thresholds: ArrayLike, whole: "Counts") -> Array:
        """`accepted_at`, but interpolated between the group's own scores, as in the paper.

        It stays within one pair: the group's next score may be far above a block of tied scores.
        """
        counted = self.accepted_at(label, thresholds, whole)
        pair = ratio(np.ones(1), self.totals[:, label, None])
        between = _interpolate(thresholds, self.knots, self._accepted[:, label])
        return between.clip(counted - pair, counted + pair)

    @cached_property
    def _calibration(self) -> tuple[Array, Array]:
        """Cumulative pairs and cumulative (probability - label), by rising probability.

        Pairs of one probability form one step, so their order cannot change a figure.
        """
        probability = ratio(self.sums[0].sum(0), self.counts[0].sum(0))
        order = probability.argsort()
        probability, counts = probability[order], self.counts[..., order]
        steps = np.ones(len(order) + 1, dtype=bool)
        steps[1:-1] = ~np.isclose(probability[1:], probability[:-1], rtol=1e-12, atol=0)
        pairs = counts.sum(1)
        gaps = pairs * probability - counts[:, 1]
        return _cumulative(pairs)[:, steps], _cumulative(gaps)[:, steps]

    def ks(self) -> Array:
        """`[S]`, the Kolmogorov-Smirnov calibration error."""
        pairs, gaps = self._calibration
        return ratio(np.abs(gaps).max(-1), pairs[:, -1])

    def ece(self, n_bins: int) -> Array:
        """`[S]`, the expected calibration error over bins of equal mass."""
        pairs, gaps = self._calibration
        total = pairs[:, -1]
        ranks = np.arange(n_bins + 1) * (total[:, None] - 1) // n_bins + 1
        ranks[:, 0] = 0
        return ratio(np.abs(np.diff(_interpolate(ranks, pairs, gaps))).sum(-1), total)

    def brier(self) -> Array:
        """`[S]`, the mean squared error of the probabilities."""
        return self._mean(self.sums[1])

    def log_loss(self) -> Array:
        """`[S]`, the mean negative log-likelihood, in nats."""
        return self._mean(self.sums[2])

    def cllr(self) -> Array:
        """`[S]`, the cost of the log-likelihood ratios in bits; both classes weigh alike."""
        return ratio(self._by_class(self.sums[3]), self.totals).mean(-1) / math.log(2)

    def min_cllr(self) -> Array:
        """`[S]`, the Cllr after the best monotone map of the scores: pool adjacent violators."""
        pairs = self.counts.sum(1)
        sample, place = pairs.nonzero()
        impostors, genuine = self.counts[sample, 0, place], self.counts[sample, 1, place]
        weights = pairs[sample, place]
        # Lifting each sample above the one before lets one regression serve all of them.
        starts = isotonic_regression(genuine / weights + 2 * sample, weights=weights).blocks[:-1]
        pooled = (
            np.add.reduceat([impostors, genuine], starts, 1) if len(starts) else np.empty((2, 0))
        )
        shares = ratio(pooled, self.totals[sample[starts]].T)
        costs = -xlogy(shares, shares / shares.sum(0)).sum(0) / (2 * math.log(2))
        return np.where(self.totals.all(-1), np.bincount(sample[starts], costs, len(pairs)), np.nan)

    def _mean(self, sums: Array) -> Array:
        return ratio(self._by_class(sums).sum(-1), self.totals.sum(-1))

    def _by_class(self, sums: Array) -> Array:
        return np.vecdot(self.counts, sums / np.maximum(self.counts[0], 1))


def pair_terms(log_odds: Array, same: NDArray[np.bool_], prior: float) -> list[Array]:
    """Each pair's probability, squared error, log loss, and log loss at even odds."""
    odds, against = torch.from_numpy(log_odds), torch.from_numpy(1.0 - 2 * same)
    probability, evens = odds.sigmoid().numpy(), math.log(prior / (1 - prior))
    losses = (softplus(against * x, threshold=36).numpy() for x in (odds, odds - evens))
    return [probability, (probability - same) ** 2, *losses]


def average(values: Array, weights: Array | float = 1.0) -> Array:
    """The weighted mean over the first axis, leaving out NaN."""
    weights = np.isfinite(values) * weights
    return ratio(np.nansum(values * weights, axis=0), weights.sum(0))


def ratio(numerator: Array, denominator: Array) -> Array:
    """A quotient that is NaN, with no warning, where the denominator is 0."""
    return numerator / np.where(denominator == 0, np.nan, denominator)


def _round_down(targets: ArrayLike, rates: Array) -> Array:
    """The highest of the ascending `rates` within each target; the target if they are NaN."""
    limits = np.asarray(targets, float)
    indices = rates.searchsorted(limits * RATE_TOLERANCE, "right") - 1
    return np.where(np.isnan(rates[indices]), limits, rates[indices])


def _cumulative(values: Array) -> Array:
    """Running totals along the last axis, starting with 0."""
    totals = np.zeros((*values.shape[:-1], values.shape[-1] + 1))
    np.cumsum(values, axis=-1, out=totals[..., 1:])
    return totals


def _interpolate(x: ArrayLike, knots: Array, values: Array) -> Array:
    """`np.interp` for each sample. An argument with one axis is shared by all samples."""
    *ends, share = _locate(x, knots)
    low, high = (_pick(values, end) for end in ends)
    return low + share * (high - low)


def _locate(x: ArrayLike, knots: Array) -> tuple[Indices, Indices, Array]:
    """The knots below and above each `x`, and how far it is from the one to the other."""
    points = np.atleast_2d(np.asarray(x, float))
    if knots.ndim == 1:
        after = knots.searchsorted(points, "right")
    else:
        points = np.broadcast_to(points, (len(knots), points.shape[1]))
        after = torch.searchsorted(
            *(torch.from_numpy(a.copy()) for a in (knots, points)), right=True
        ).numpy()
    below, above = (after - 1).clip(min=0), after.clip(max=knots.shape[-1] - 1)
    low, high = _pick(knots, below), _pick(knots, above)
    return below, above, (points - low) / np.where(high > low, high - low, np.inf)


def _pick(values: Array, places: Indices) -> Array:
    return values[places] if values.ndim == 1 else np.take_along_axis(values, places, 1)
