"""The results of an evaluation, as estimates with intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
import polars as pl

from ..calibrators.faircal import PAPER_CLUSTERS
from .estimates import Estimate, Support, estimate, over_folds
from .groups import Groups
from .measure import Measurement
from .methods import SAVED, THRESHOLD_ERRORS, Method
from .metrics import IMPOSTOR, PAPER_RATES, USUAL_RATE, percent
from .provenance import record

# When several methods ran, the finding is about the first of these, never about the best result.
LEAD_ORDER = (SAVED, "cohortcal", "faircal")


@dataclass(eq=False, repr=False, kw_only=True)
class Results:
    """Every figure of an evaluation.

    `result[method, metric]` and `result[method, metric, group]` give an `Estimate`, where `metric`
    is a column name such as `"tpr@0.1%"`. For a metric that compares groups, the third key is an
    attribute. With several models, `"model/method"` names a method on one but the first.

    Attributes:
        measured: Each method's figures in each fold, model by model. A model's baseline is first.
        rates: The false positive rates that figures are given at.
        fpr: The one of those that the finding and the charts are about.
        n_people: None if the data does not say who is who.
        detections: The photos of each group, and those that failed or are poor.
        notes: What a reader must know about the data, such as folds that share people.
        published: The paper's figures for this data set and backbone, if it has any.
        searched: By method, the rates per search of a gallery, if they were asked for.
        inputs: The SHA-256 of each input, by name.
        distances: The models whose scores were distances, and so are negated here.
        public_data: By method, the public data sets that it had seen before this evaluation.
        provenance: The date, versions, settings and `inputs`, as plain data.
        title: Heads the report.
    """

    measured: dict[Method, list[Measurement]]
    grouping: Groups
    fold_names: list[str]
    rates: Sequence[float]
    n_people: int | None
    detections: pl.DataFrame
    notes: list[str]
    settings: dict[str, Any]
    published: pl.DataFrame
    searched: dict[Method, pl.DataFrame] = field(default_factory=dict)
    inputs: dict[str, str] = field(default_factory=dict)
    distances: Sequence[str] = ()
    public_data: dict[Method, str] = field(default_factory=dict)
    title: str = "Face verification audit"

    def __post_init__(self) -> None:
        self.methods = list(self.measured)
        self.models = list(dict.fromkeys(method.model for method in self.methods))
        self.group_names = [str(name) for name in self.grouping.names[1:]]
        pairs = np.sum([fold.pairs for fold in self.measured[self.methods[0]]], 0)
        spans = list(self.grouping.positions.values())
        self.support = Support(pairs, spans, self.settings["min_errors"])
        self.fpr = self.settings["fpr"] = self.settings["fpr"] or self._lowest_supported()
        self.provenance = record(self.settings, self.methods, self.inputs)
        self.provenance["public_data"] = {
            f"{method.model}/{method.name}" if self.models[1:] else method.name: data_sets
            for method, data_sets in self.public_data.items()
        }
        self._figures = {
            m: over_folds(self.measured[m], self.support, self.rates) for m in self.methods
        }
        self.columns = {str(column): column for column in self._figures[self.methods[0]]}
        self.estimates = cache(self._estimates)

    def __getitem__(self, key: tuple[Any, ...]) -> Estimate:
        return self.compare(*key)

    def compare(
        self, method: str | Method, metric: str, name: str | None = None, *, models: bool = False
    ) -> Estimate:
        """`result[method, metric, name]`; with `models`, its difference is from the first model."""
        rows = self.rows_of(metric)
        if name is not None and name not in rows:
            raise KeyError(f"{metric} is not given for {name!r}, but for {rows}")
        found = self.estimates(self._method(method), metric, models)
        return found[0 if name is None else rows.index(name)]

    def rows_of(self, metric: str) -> Sequence[str | None]:
        """What a metric is given for: each attribute, or all pairs (None) and each group."""
        compares = self.columns[metric].metric.compares
        return list(self.grouping.positions) if compares else self.grouping.names

    def at_rate(self, metric: str) -> str:
        """The name of a metric's column at the operating point: `tpr` gives `tpr@0.01%`."""
        return f"{metric}@{percent(self.fpr)}"

    def methods_of(self, model: str) -> list[Method]:
        """The methods on one model, the baseline first."""
        return [method for method in self.methods if method.model == model]

    def stages(self, model: str) -> list[Method]:
        """Before and after: a model's baseline, and any method that the finding is about."""

        def rank(method: Method) -> tuple[int, int]:
            order = (*LEAD_ORDER, method.family).index(method.family)
            return order, abs((method.clusters or PAPER_CLUSTERS) - PAPER_CLUSTERS)

        baseline, *others = self.methods_of(model)
        return [baseline, *sorted(others, key=rank)[:1]]

    def label(self, method: Method) -> str:
        """A method's title, with its model's name if there are several."""
        return f"{method.model}, {method.title}" if self.models[1:] else method.title

    def threshold(self, method: Method, *, deployed: bool = False) -> float:
        """The threshold that gives a method's rates at the operating point; NaN if no one does.

        It is in the method's own score. With `deployed` it is the threshold that was fixed on
        calibration data, in log-odds.
        """
        first, *others = self.get_fold_thresholds(method, deployed=deployed)
        return first if all(other == first for other in others) else math.nan

    def get_fold_thresholds(self, method: Method, *, deployed: bool = False) -> list[float]:
        """`threshold` for each fold."""
        index, folds = self.rates.index(self.fpr), self.measured[method]
        if deployed:
            return [float(fold.fixed_thresholds[index]) for fold in folds]
        sign = -1 if self.is_distance(method) else 1
        return [sign * float(fold.thresholds[index]) + 0.0 for fold in folds]  # never -0.0

    def is_distance(self, method: Method) -> bool:
        """Whether the method's own score is a distance, accepted at or below the threshold."""
        return method.model in self.distances and method is self.stages(method.model)[0]

    def _method(self, method: str | Method) -> Method:
        for known in self.methods:
            if method in (known, known.name, f"{known.model}/{known.name}"):
                return known
        raise KeyError(f"no method {method!r} ran, but {[m.name for m in self.methods]}")

    def _estimates(self, method: Method, metric: str, models: bool = False) -> list[Estimate]:
        column = self.columns[metric]
        against = self._method(method.name) if models else self.methods_of(method.model)[0]
        other = math.nan if against is method else self._figures[against][column]
        return estimate(column, self._figures[method][column], other, self.support)

    def _lowest_supported(self) -> float:
        """The usual rate, or the next at which every group that supports any has enough errors."""
        given = [at for name in self.grouping.given for at in self.grouping.positions[name]]
        impostors = self.support.pairs[[0, *given], IMPOSTOR]
        errors, highest = self.support.min_errors or THRESHOLD_ERRORS, max(PAPER_RATES)
        fewest = min(impostors[impostors * highest >= errors], default=0)
        rates = (rate for rate in self.rates if rate >= USUAL_RATE and rate * fewest >= errors)
        return min(rates, default=highest)
