"""The table of metrics: each one's name, formula, unit, direction and rule of support."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from .counts import Array, Counts, average, ratio

PAPER_RATES = (1e-3, 1e-2)
USUAL_RATE = 1e-4  # the operating point, where the pairs support it
IMPOSTOR, GENUINE = 0, 1
FEW_IMPOSTORS, FEW_GENUINE = "too few impostor pairs", "too few genuine pairs"


class Evidence(NamedTuple):
    """What the metrics of one group, or of all pairs, are computed from.

    Attributes:
        counts: The group's scores.
        whole: The scores of all pairs, which set the thresholds.
        thresholds: By "fpr" and "fnr", the `[S, A]` thresholds for those overall rates.
        rates: The `A` false positive rates.
        deployed: `[S, 2, A]`, the two error rates at the thresholds that were fixed in advance.
        as_paper: Whether rates are interpolated between scores, or counted at a threshold.
        has_ties: Whether scores are tied at a threshold, so that no rate may be interpolated.
    """

    counts: Counts
    whole: Counts
    thresholds: dict[str, Array]
    rates: tuple[float, ...]
    deployed: Array
    n_bins: int
    as_paper: bool
    has_ties: bool

    def accepted(self, label: int, at: str = "fpr") -> Array:
        """`[S, A]`, the share of this class that is accepted at each overall rate."""
        if self.as_paper and self.counts is self.whole and (label, at) == (GENUINE, "fpr"):
            return self.counts.tpr_at_fpr(self.rates)
        share = self.counts.interpolated_at if self.as_paper else self.counts.accepted_at
        return share(label, self.thresholds[at], self.whole)

    def compute_own_tpr(self) -> Array:
        """`[S, A]`, the TPR at the thresholds that give each FPR within the group."""
        rates = self.counts.find_attainable_fprs(self.rates) if self.has_ties else self.rates
        return self.counts.tpr_at_fpr(rates)


class Need(NamedTuple):
    """A figure is given only where `amount(pairs [G, 2], rate)` reaches `min_errors`.

    With `or_observed`, that many errors of the figure itself will do as well.
    """

    lack: str
    amount: Callable[[Array, float], Array]
    or_observed: bool = False


FALSE_MATCHES = Need(FEW_IMPOSTORS, lambda pairs, rate: pairs[:, IMPOSTOR] * rate, True)
MISSES = Need(FEW_GENUINE, lambda pairs, rate: pairs[:, GENUINE] * rate, True)
THRESHOLD = Need(FEW_IMPOSTORS, lambda pairs, rate: np.full(len(pairs), pairs[0, IMPOSTOR] * rate))
IMPOSTORS = Need(FEW_IMPOSTORS, lambda pairs, _: pairs[:, IMPOSTOR])
GENUINES = Need(FEW_GENUINE, lambda pairs, _: pairs[:, GENUINE])
# A calibration error is an average, not a count of rare events, but needs some pairs too.
PAIRS = Need("too few pairs", lambda pairs, _: pairs.sum(1) / 10)


@dataclass(frozen=True, eq=False)
class Metric:
    """One row of the table.

    Attributes:
        name: As in the CSV files, before any `@` and rate.
        title: For people; `{}` stands for the rate.
        compute: From `Evidence` to `[S]`, or `[S, A]` with rates. A metric that compares groups
            takes instead the groups' values `[G, S]` of each metric in `compares`.
        needs: Its rule of support. One that compares groups needs two that support `compares`.
        at: The kind of rate that sets its threshold, if it has one: "fpr" or "fnr".
        scale: 100 for percent, or 1.
        bounds: The values that it can take, before scaling.
        share_of: For a rate, its class of pairs. Folds are then pooled, not averaged.
        scope: "groups" if it says nothing of all pairs, "deployed" if its threshold is fixed.
    """

    name: str
    title: str
    compute: Callable[..., Array]
    needs: Sequence[Need] = (PAIRS,)
    at: str = ""
    scale: float = 100
    bounds: tuple[float, float] = (0, 1)
    higher_is_better: bool = False
    share_of: int | None = None
    scope: str = ""
    compares: Sequence[str] = ()

    def columns(self, rates: Sequence[float]) -> list["Column"]:
        """One for each rate that it is given at."""
        return [Column(self, r) for r in {"": [0.0], "fpr": rates, "fnr": PAPER_RATES}[self.at]]


class Column(NamedTuple):
    """A metric at one rate, or at 0 if it takes none. It prints as, say, `tpr@0.1%`."""

    metric: Metric
    rate: float

    def __str__(self) -> str:
        return f"{self.metric.name}@{percent(self.rate)}" if self.rate else self.metric.name

    @property
    def title(self) -> str:
        return self.metric.title.format(percent(self.rate))

    def compared(self) -> list["Column"]:
        """The figures of the groups that this one compares."""
        return [Column(METRICS[name], self.rate) for name in self.metric.compares]


@cache
def percent(rate: float) -> str:
    """0.001 as `0.1%`."""
    return np.format_float_positional(100 * rate, precision=10, trim="-") + "%"


def spread(values: Array) -> dict[str, Array]:
    """The paper's mean, AAD, MAD (the largest deviation) and STD over the first axis, the groups.

    A group that is NaN is left out. With fewer than two groups, every result is NaN.
    """
    values = np.where(np.isfinite(values).sum(0) >= 2, values, np.nan)
    mean = average(values)
    deviation = np.abs(values - mean)
    return {
        "mean": mean,
        "aad": average(deviation),
        "mad": np.fmax.reduce(deviation, initial=np.nan),
        "std": np.sqrt(average(deviation**2)),
    }


def max_over_geomean(rates: Array) -> Array:
    """The highest group's rate over the groups' geometric mean. 1 is parity; NaN if one is 0."""
    rates = np.where(rates > 0, rates, np.nan)
    return rates.max(0) / np.exp(np.log(rates).mean(0))


def max_over_min(rates: Array) -> Array:
    """The highest group's rate over the lowest. 1 is parity; NaN if one is 0."""
    return ratio(rates.max(0), rates.min(0))


def gini(rates: Array) -> Array:
    """The Gini coefficient of the groups' rates: 0 is parity, even with no errors at all."""
    differences = np.abs(rates[:, None] - rates).sum((0, 1))
    return differences / np.maximum(2 * (len(rates) - 1) * rates.sum(0), 1e-300)


def _spreads(of: Metric) -> list[Metric]:
    first, _, rest = of.title.partition(" ")
    return [
        replace(
            of,
            name=f"{of.name}_{word.lower()}",
            title=f"{first} {word} {rest}".strip().replace("overall ", ""),
            compute=lambda values, word=word: spread(values)[word.lower()],
            share_of=None,
            compares=[of.name],
        )
        for word in ("mean", "AAD", "MAD", "STD")
    ]


def _ratios(kind: str, of: str) -> list[Metric]:
    """How unequal the groups' false positive, or false negative, rates are at one threshold."""
    return [
        Metric(
            f"{kind.lower()}_{name}",
            f"{kind} {title} at {{}} FPR",
            compute,
            at="fpr",
            scale=1,
            bounds=bounds,
            compares=[of],
        )
        for name, title, compute, bounds in (
            ("max_min", "max/min", max_over_min, (1, math.inf)),
            ("max_geomean", "max/geomean", max_over_geomean, (1, math.inf)),
            ("gini", "Gini", gini, (0, 1)),
        )
    ]


_false_matches = partial(Metric, needs=[FALSE_MATCHES], at="fpr", share_of=IMPOSTOR)
_of_genuine = partial(Metric, needs=[THRESHOLD, GENUINES], at="fpr", share_of=GENUINE)
_ranking = partial(Metric, needs=[IMPOSTORS, GENUINES])
_bits = partial(_ranking, scale=1, bounds=(0, math.inf))
_OWN_THRESHOLD = FALSE_MATCHES._replace(or_observed=False), GENUINES

# fmt: off
_TABLE = [
    _ranking("auroc", "AUROC", lambda e: e.counts.auroc(), higher_is_better=True),
    _ranking("eer", "EER", lambda e: e.counts.eer()),
    Metric("own_tpr", "TPR at {} FPR within the group", Evidence.compute_own_tpr,
           _OWN_THRESHOLD, "fpr", higher_is_better=True, scope="groups"),
    _false_matches("fpr", "FPR at {} overall FPR", lambda e: e.accepted(IMPOSTOR), scope="groups"),
    _of_genuine("tpr", "TPR at {} FPR", lambda e: e.accepted(GENUINE), higher_is_better=True),
    _of_genuine("fnr_at_fpr", "FNR at {} overall FPR", lambda e: 1 - e.accepted(GENUINE)),
    Metric("fnr", "FNR at {} overall FNR", lambda e: 1 - e.accepted(GENUINE, "fnr"),
           [MISSES], "fnr", share_of=GENUINE, scope="groups"),
    Metric("ks", "KS", lambda e: e.counts.ks()),
    Metric("ece", "ECE", lambda e: e.counts.ece(e.n_bins)),
    Metric("brier", "Brier", lambda e: e.counts.brier()),
    Metric("log_loss", "Log loss", lambda e: e.counts.log_loss(), bounds=(0, math.inf)),
    _bits("cllr", "Cllr", lambda e: e.counts.cllr()),
    _bits("min_cllr", "minCllr", lambda e: e.counts.min_cllr()),
    _false_matches("deployed_fpr", "FPR aiming at {} FPR", lambda e: e.deployed[:, IMPOSTOR],
                   scope="deployed"),
    _of_genuine("deployed_fnr", "FNR aiming at {} FPR", lambda e: e.deployed[:, GENUINE],
                scope="deployed"),
    *_ratios("FPR", "fpr"),
    *_ratios("FNR", "fnr_at_fpr"),
    Metric("garbe", "GARBE at {} FPR", lambda fpr, fnr: (gini(fpr) + gini(fnr)) / 2, at="fpr",
           scale=1, compares=["fpr", "fnr_at_fpr"]),
]
# fmt: on
_SPREAD = ("fpr", "fnr", "ks", "ece", "brier", "deployed_fpr")
_TABLE += [each for metric in _TABLE if metric.name in _SPREAD for each in _spreads(metric)]
METRICS = {metric.name: metric for metric in _TABLE}
