"""Thresholds that can be applied as printed: a pair is accepted if its score is at least that."""

import math
from collections.abc import Sequence
from decimal import ROUND_FLOOR, Context
from typing import NamedTuple

import numpy as np

from .counts import RATE_TOLERANCE, Array

FLOAT64_DIGITS = 17


class ScoreGaps(NamedTuple):
    """For each of `A` target FPRs, the scores on both sides of the lowest threshold within it.

    Attributes:
        highest_rejected: `[A]`, an impostor's score; NaN if there are no impostor pairs.
        lowest_accepted: `[A]`, the next higher score of any pair; NaN if there is none.
        has_ties: Whether several pairs share one of the `highest_rejected` scores.
    """

    highest_rejected: Array
    lowest_accepted: Array
    has_ties: bool

    def choose_thresholds(self) -> Array:
        """`[A]`: in each gap, the number with the fewest decimal digits."""
        upper = np.where(
            np.isnan(self.lowest_accepted), self.highest_rejected + 1, self.lowest_accepted
        )
        return np.array([*map(find_shortest_decimal, self.highest_rejected, upper)])


def find_score_gaps(
    scores: Array, same: np.ndarray, weights: Array | None, rates: Sequence[float]
) -> ScoreGaps:
    """The gaps of `[P]` scored pairs at the target FPRs `rates`.

    Example:
        >>> gaps = find_score_gaps(np.array([1.0, 4, 4, 7, 9]), np.arange(5) == 4, None, [0.5])
        >>> gaps.choose_thresholds().tolist(), gaps.has_ties
        ([7.0], True)
    """
    if same.all():
        return ScoreGaps(np.full(len(rates), np.nan), np.full(len(rates), np.nan), False)
    rejected = -np.quantile(
        -scores[~same],
        np.minimum(np.multiply(rates, RATE_TOLERANCE), 1),
        weights=None if weights is None else weights[~same],
        method="inverted_cdf",
    )
    tail = np.sort(scores[scores >= rejected.min()])
    starts, stops = tail.searchsorted(rejected), tail.searchsorted(rejected, "right")
    return ScoreGaps(rejected, np.append(tail, np.nan)[stops], bool((stops - starts > 1).any()))


def find_shortest_decimal(lower: float, upper: float) -> float:
    """The number in `(lower, upper]` with the fewest significant digits; NaN if `upper` is."""
    for digit_count in range(1, FLOAT64_DIGITS + 1):
        candidate = float(Context(digit_count, ROUND_FLOOR).create_decimal(repr(float(upper))))
        if candidate > lower:
            return candidate
    return math.nextafter(lower, math.inf)
