"""From the figures of each fold to one estimate of each, with its interval and its support."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import gammaincinv

from .bootstrap import LEVELS, intervals
from .counts import Array, average
from .measure import Figures, Measurement
from .metrics import FEW_IMPOSTORS, METRICS, Column


@dataclass(frozen=True)
class Estimate:
    """A figure with its 95% interval, in its metric's unit. NaN where there is none.

    Attributes:
        difference: The figure minus the baseline's, on the same people.
        errors: For an error rate, the number of errors that it rests on.
        withheld: Why the figure is not given, if the pairs are too few for it.
    """

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    difference: float = math.nan
    difference_low: float = math.nan
    difference_high: float = math.nan
    errors: float = math.nan
    withheld: str = ""

    @property
    def change(self) -> int:
        """1 or -1 if the figure is above or below the baseline's beyond the interval, else 0."""
        rounding = 1e-5 * self.value  # of float32 scores, which no resampling averages out
        return int(self.difference_low > rounding) - int(self.difference_high < -rounding)

    def within(self, limit: float) -> str:
        """Whether the whole interval is at most `limit`: yes, no or unclear; "" with no figure."""
        if math.isnan(self.value):
            return ""
        if math.isnan(self.low):  # nothing was resampled
            return "unclear"
        return "yes" if self.high <= limit else "no" if self.low > limit else "unclear"


@dataclass(eq=False)
class Support:
    """Which figures the test pairs can carry.

    Attributes:
        pairs: `[G, 2]`, the impostor and genuine pairs over all folds, by position in `Groups`.
        spans: The positions of each attribute's groups.
        min_errors: A rate needs this many errors, expected at its target or observed.
    """

    pairs: Array
    spans: Sequence[range]
    min_errors: int

    def lacks(self, column: Column, errors: Array | float = 0) -> list[str]:
        """For each row of this figure, why it cannot be given, or "" if it can."""
        if column.metric.compares:
            lacks = self._group_lacks(column)
            return ["" if sum(lacks[span] == "") >= 2 else max(lacks[span]) for span in self.spans]
        lacks = np.full(len(self.pairs), "", object)
        for need in reversed(column.metric.needs):
            amount = np.fmax(need.amount(self.pairs, column.rate), need.or_observed * errors)
            lacks[(amount == 0) | (amount < self.min_errors)] = need.lack
        return lacks.tolist()

    def compared(self, column: Column) -> list[list[int]]:
        """The groups of each attribute that a comparison covers, whatever the method."""
        lacks = self._group_lacks(column)
        return [[position for position in span if not lacks[position]] for span in self.spans]

    def _group_lacks(self, column: Column) -> np.ndarray:
        return np.array([self.lacks(each) for each in column.compared()], object).max(0)


def over_folds(folds: Sequence[Measurement], support: Support, rates: Sequence[float]) -> Figures:
    """Each figure's mean over folds, as in the paper. Rates of errors are pooled instead.

    The figures that compare groups are first added to those of each fold.
    """
    compared = [
        c for m in METRICS.values() if m.compares and support.spans for c in m.columns(rates)
    ]
    for fold in folds:
        fold.figures |= {column: _compare(column, fold.figures, support) for column in compared}
    combined, pairs = {}, np.array([fold.pairs for fold in folds])
    for column in folds[0].figures:
        values = np.array([fold.figures[column] for fold in folds])
        weights = np.ones((*values.shape[:2], 1))
        if column.metric.share_of is not None:
            first = 0 if column.metric.scope == "deployed" else 1
            weights[:, first:, 0] = pairs[:, first:, column.metric.share_of]
        combined[column] = average(values, weights)
    # One fold often has a group with no errors, which leaves a ratio undefined.
    return combined | {c: _compare(c, combined, support) for c in compared if c.metric.scale == 1}


def estimate(
    column: Column, values: Array, baseline: Array | float, support: Support
) -> list[Estimate]:
    """One figure as it is reported, for each row of `values`."""
    metric, errors = column.metric, np.full(len(values), np.nan)
    value, low, high = intervals(values).T
    if metric.share_of is not None and not metric.higher_is_better:
        pairs = support.pairs[:, metric.share_of]
        errors = np.rint(value * pairs)
        # Resampling cannot show errors that did not occur; a Poisson bound can.
        high = np.maximum(high, gammaincinv(errors + 1, LEVELS[1]) / pairs.clip(min=1))
    lacks = support.lacks(column, errors)
    if metric.scope == "deployed":
        lacks = [why or FEW_IMPOSTORS * math.isnan(v) for why, v in zip(lacks, value, strict=True)]
    ends = np.clip([low, high], *metric.bounds)
    rows = metric.scale * np.column_stack([value, *ends, intervals(values - baseline)])
    return [
        Estimate(withheld=why) if why else Estimate(*row)
        for row, why in zip(np.column_stack([rows, errors]).tolist(), lacks, strict=True)
    ]


def _compare(column: Column, figures: Figures, support: Support) -> Array:
    values = np.array([figures[each] for each in column.compared()])
    parts = (
        values[:, kept] if kept[1:] else values[:, :1] * np.nan for kept in support.compared(column)
    )
    return np.array([column.metric.compute(*part) for part in parts])
