"""The curves of the charts. Each is the mean of the folds' curves, weighted by their pairs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullLocator
from scipy.special import ndtri

from ..counts import Array, Counts, average

INK = "#333333"
GUIDE: dict[str, Any] = {"color": INK, "linestyle": "--", "linewidth": 0.8}
FEWEST_IN_BIN = 20
DET_TICKS = (0.5, 0.1, *(10.0**-power for power in range(2, 10)))


class Series(NamedTuple):
    """The binned scores behind one curve, by fold."""

    label: str
    colour: str
    style: str
    folds: list[Counts]

    def mean(self, curve: Callable[[Counts], Array], label: int = 0) -> Array:
        """The folds' curves, weighted by their impostor (0) or genuine (1) pairs."""
        weights = np.array([[fold.totals[0, label]] for fold in self.folds])
        return average(np.array([curve(fold)[0] for fold in self.folds]), weights)

    def accepted(self, label: int, thresholds: Array) -> Array:
        return self.mean(lambda fold: fold.accepted_at(label, thresholds, fold), label)

    def locate_threshold(self, fpr: float) -> float:
        """The mean of the folds' lowest thresholds within `fpr`."""
        return self.mean(
            lambda fold: fold.threshold_at_fpr(fold.find_attainable_fprs([fpr]))
        ).item()

    def pairs(self, label: int = 0) -> float:
        return max(sum(fold.totals[0, label] for fold in self.folds), 1)


def fpr_by_threshold(axes: Axes, overall: Series, groups: Sequence[Series], fpr: float) -> None:
    floor = min(max(3 / overall.pairs(), fpr / 30), fpr / 3)
    rates = [max(0.1, (1 + fpr) * fpr**0.5 / 2), floor]
    start, end = overall.mean(lambda fold: fold.threshold_at_fpr(rates))
    marked = overall.locate_threshold(fpr)
    grid = np.linspace(start, max(end, marked), 100)
    for group in groups:
        shares = group.accepted(0, grid)
        axes.plot(grid, np.where(shares * group.pairs() >= 1, shares, np.nan), color=group.colour)
    axes.axvline(marked, **GUIDE)
    axes.axhline(fpr, **GUIDE)
    axes.set(ylim=(floor, 1), yscale="log", ylabel="False match rate")
    axes.yaxis.set(major_formatter=FuncFormatter(_percent), minor_locator=NullLocator())
    axes.xaxis.set_major_locator(MaxNLocator(5))


def distributions(axes: Axes, overall: Series, groups: Sequence[Series], fpr: float) -> None:
    start = overall.mean(lambda fold: fold.threshold_at_fpr([0.998]))[0]
    marked = overall.locate_threshold(fpr)
    end = overall.mean(lambda fold: fold.threshold_at_fnr([0.99]), 1)[0]
    grid = np.linspace(start, end, 45)
    for group in groups:
        for label, style in enumerate(("-", "--")):
            shares = -np.diff(group.accepted(label, grid))
            axes.plot((grid[1:] + grid[:-1]) / 2, shares, style, color=group.colour, linewidth=1.2)
    axes.axvline(marked, **GUIDE)
    axes.set(ylim=(0, None), ylabel="Share of pairs")
    axes.yaxis.set(major_formatter=FuncFormatter(_percent), major_locator=MaxNLocator(4))
    axes.xaxis.set_major_locator(MaxNLocator(5))


def reliability(axes: Axes, overall: Series, groups: Sequence[Series], fpr: float) -> None:
    axes.plot([0, 1], [0, 1], **GUIDE)
    for group in groups:
        counts = np.concatenate([fold.counts[0] for fold in group.folds], axis=1)
        predicted = np.concatenate([fold.sums[0].sum(0) for fold in group.folds])
        bins = np.digitize(predicted / counts.sum(0), [0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98])
        pairs, genuine, expected = (
            np.bincount(bins, w) for w in (counts.sum(0), counts[1], predicted)
        )
        kept = pairs >= FEWEST_IN_BIN
        points = expected[kept] / pairs[kept], genuine[kept] / pairs[kept]
        axes.plot(*points, "o-", color=group.colour, markersize=3, linewidth=1.2)
    axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1])
    axes.set(xlabel="Predicted probability", ylabel="Share that are genuine")


def det(axes: Axes, overall: Series, groups: Sequence[Series], fpr: float) -> None:
    for group in groups:
        grid = np.geomspace(min(10 / group.pairs(), 0.5), 0.5, 80)
        missed = 1 - group.mean(partial(Counts.tpr_at_fpr, targets=grid), 1)
        points = ndtri(grid), ndtri(missed.clip(1e-9, 1 - 1e-9))
        axes.plot(*points, color=group.colour, linestyle=group.style)
    axes.axvline(ndtri(fpr), **GUIDE)
    across = min(10 / overall.pairs(), 1e-3, fpr / 2), 0.5
    upward = min(3 / overall.pairs(1), 1e-2), 0.8
    _normal_ticks(axes.xaxis, *across, most=5)
    _normal_ticks(axes.yaxis, *upward, most=10)
    axes.set(xlim=ndtri(across), ylim=ndtri(upward))
    axes.set(xlabel="False match rate", ylabel="False reject rate")


def _normal_ticks(axis: Axis, low: float, high: float, most: int) -> None:
    """Round rates on the scale of normal deviates, far enough apart for their labels."""
    ticks, gap = [DET_TICKS[0]], (ndtri(high) - ndtri(low)) / most
    for tick in DET_TICKS:
        if tick >= low and ndtri(ticks[-1]) - ndtri(tick) >= gap:
            ticks.append(tick)
    axis.set_ticks(ndtri(ticks), [_percent(tick) for tick in ticks])


def _percent(rate: float, position: int | None = None) -> str:
    return np.format_float_positional(100 * rate, precision=3, fractional=False, trim="-") + "%"
