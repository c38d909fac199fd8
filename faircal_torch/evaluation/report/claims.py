"""When a difference may be put into words: it must be beyond chance, and large enough to matter."""

import math
from typing import NamedTuple

from ..estimates import Estimate
from ..methods import Method
from ..metrics import GENUINE, IMPOSTOR
from ..results import Results

LEAST_CHANGE = 0.05  # of the error that changes
LEAST_MISSES = 1.0  # in percent: with fewer false rejects, a change is measured against this
LEAST_RATIO = 1.25  # between two groups' error rates
NO_CHANGE = 0.01  # of each group's errors, or one error

BETTER, WORSE = 1, -1


def gain(
    result: Results, method: Method, metric: str, row: str | None = None, *, models: bool = False
) -> int:
    """`BETTER`, `WORSE` or 0, against the baseline; with `models`, against the first model."""
    found, column = result.compare(method, metric, row, models=models), result.columns[metric]
    errors = [found.value, found.value - found.difference]
    if column.metric.higher_is_better:
        errors = [100 - value for value in errors]
    if column.metric.at == "fpr" and column.metric.scale == 100:
        # Next to no errors, or next to no spread, can halve without anyone being better off.
        counts_matches = column.metric.name.removeprefix("deployed_").startswith("fpr")
        errors.append(100 * column.rate if counts_matches else LEAST_MISSES)
    if not abs(found.difference) >= LEAST_CHANGE * max(errors):
        return 0
    return found.change if column.metric.higher_is_better else -found.change


def spread_gain(result: Results, method: Method, attribute: str, *, models: bool = False) -> int:
    """The `gain` in FPR AAD, unless the groups' rates moved the other way as a ratio."""
    claim = gain(result, method, result.at_rate("fpr_aad"), attribute, models=models)
    gini = result.compare(method, result.at_rate("fpr_gini"), attribute, models=models)
    return claim if claim * gini.difference < 0 else 0


def changes_nothing(result: Results, method: Method) -> bool:
    """Whether both kinds of error are the baseline's, overall and in every group."""
    unchanged = [
        abs(found.difference) <= max(NO_CHANGE * found.value, 100 / pairs)
        for label, metric in ((IMPOSTOR, "fpr"), (GENUINE, "fnr_at_fpr"))
        for found, pairs in zip(
            result.estimates(method, result.at_rate(metric)),
            result.support.pairs[:, label],
            strict=True,
        )
        if not math.isnan(found.value)
    ]
    return bool(unchanged) and all(unchanged)


class Gap(NamedTuple):
    """The groups of one attribute with the lowest and the highest rate of one kind of error."""

    lowest_name: str
    lowest: Estimate
    highest_name: str
    highest: Estimate

    @property
    def beyond_chance(self) -> bool:
        return self.highest.low > self.lowest.high

    @property
    def matters(self) -> bool:
        return self.beyond_chance and self.highest.value >= LEAST_RATIO * self.lowest.value


def gap(result: Results, method: Method, metric: str, attribute: str) -> Gap | None:
    """At the operating point; None unless two groups have the figure."""
    found = [(n, result[method, result.at_rate(metric), n]) for n in result.grouping.of(attribute)]
    ranked = sorted((f for f in found if not math.isnan(f[1].value)), key=lambda f: f[1].value)
    return Gap(*ranked[0], *ranked[-1]) if ranked[1:] else None
