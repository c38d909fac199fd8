"""The results as data frames, one for each CSV file."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import combinations_with_replacement, product
from typing import Any

import numpy as np
import polars as pl

from .estimates import Estimate
from .methods import Method
from .metrics import FEW_IMPOSTORS, percent
from .published import PAPER_COLUMNS
from .results import Results

# Each frame, and the header by which its CSV file is told from a user's file of the same name.
FRAMES = {
    "operating_point": "method,threshold_from,target_fpr,.*",
    "metrics": "method,auroc,tpr@.*",
    "groups": "method,group(,impostor_pairs,.*)?",
    "attributes": "method,attribute,.*",
    "folds": "method,fold,group,impostor_pairs,.*",
    "intervals": "method,group,metric,value,low,high,.*",
    "model_changes": "method,group,metric,value,low,high,.*",
    "false_matches": "method,global_fpr,.*",
    "searches": "method,group,metric,value,low,high.*",
    "detections": "group,(photos|pairs),failed,failed_percent.*",
}
# The two kinds of threshold, with the metrics of false matches and false rejects at each.
THRESHOLDS = {
    "test pairs": ("fpr", "fnr_at_fpr"),
    "calibration data": ("deployed_fpr", "deployed_fnr"),
}


class Frames(Results):
    """`Results` with polars frames. Each ends with the columns `attribute` or `model`, or both."""

    @property
    def operating_point(self) -> pl.DataFrame:
        """One row per method, kind of threshold and group: both error rates at the rate `fpr`."""
        rows = []
        for method, (source, metrics) in product(self.methods, THRESHOLDS.items()):
            errors = [self.estimates(method, self.at_rate(metric)) for metric in metrics]
            threshold = self.threshold(method, deployed=source != "test pairs")
            for at, (false_matches, misses) in enumerate(zip(*errors, strict=True)):
                row = {
                    "method": method.name,
                    "threshold_from": source,
                    "target_fpr": 100 * self.fpr,
                }
                row |= {"group": self.grouping.names[at], **_sizes(self.support.pairs[at])}
                for kind, found in (("fpr", false_matches), ("fnr", misses)):
                    row |= {kind: found.value, f"{kind}_low": found.low, f"{kind}_high": found.high}
                is_aim = not at and source == "test pairs"
                row["within_rate"] = "" if is_aim else false_matches.within(100 * self.fpr)
                row |= {
                    "threshold": threshold,
                    "withheld": false_matches.withheld or misses.withheld,
                }
                rows.append(
                    row | {"attribute": self.grouping.attribute_at(at), "model": method.model}
                )
        return _frame(rows)

    @property
    def metrics(self) -> pl.DataFrame:
        """One row per method: the paper's columns first. It compares the first attribute."""
        first = pl.col("attribute").is_null() | pl.col("attribute").is_in(self.grouping.given[:1])
        frame = _wide(self.intervals.filter(pl.col("group").is_null(), first), ["model"])
        absent = [pl.lit(None, pl.Float64).alias(c) for c in PAPER_COLUMNS if c not in frame]
        clusters = pl.Series("clusters", [method.clusters for method in self.methods], pl.Int64)
        return _arrange(frame.with_columns(*absent, clusters), "method", *PAPER_COLUMNS)

    @property
    def groups(self) -> pl.DataFrame:
        """One row per method and group."""
        frame = _wide(self.intervals.drop_nulls("group"), ["group", "attribute", "model"])
        pairs = zip(self.grouping.names, self.support.pairs, strict=True)
        sizes = _frame({"group": name, **_sizes(totals)} for name, totals in pairs)
        frame = frame.join(sizes, on="group", maintain_order="left")
        return _arrange(frame, "method", *sizes.columns)

    @property
    def attributes(self) -> pl.DataFrame:
        """One row per method and attribute, with the figures that compare its groups."""
        compared = self.intervals.filter(pl.col("group").is_null()).drop_nulls("attribute")
        return _arrange(_wide(compared, ["attribute", "model"]), "method", "attribute")

    @property
    def folds(self) -> pl.DataFrame:
        """One row per method, fold and group. The row of all pairs has no group."""
        rows: dict[tuple[Method, str, str | None], dict[str, Any]] = {}
        for method, at, keys, found in self._each_estimate(self.methods):
            column = self.columns[keys["metric"]]
            if column.metric.compares and at:
                continue
            for index, (name, fold) in enumerate(
                zip(self.fold_names, self.measured[method], strict=True)
            ):
                if (key := (method, name, keys["group"])) not in rows:
                    rows[key] = {"method": method.name, "fold": name, "group": keys["group"]}
                    rows[key] |= _sizes(fold.pairs[at]) | {"model": method.model}
                    rows[key]["threshold"] = self.get_fold_thresholds(method)[index]
                    rows[key]["attribute"] = self.grouping.attribute_at(at)
                value = column.metric.scale * fold.figures[column][at, 0]
                rows[key][keys["metric"]] = np.nan if found.withheld else value
        return _arrange(_frame(rows.values()).select(pl.exclude("threshold"), "threshold"))

    @cached_property
    def intervals(self) -> pl.DataFrame:
        """One row per method, group and figure, with the fields of `Estimate`."""
        estimates = self._each_estimate(self.methods)
        return _arrange(_frame(keys | vars(found) for *_, keys, found in estimates))

    @property
    def model_changes(self) -> pl.DataFrame:
        """`intervals` of the later models, with differences from the first; empty for one."""
        later = [method for method in self.methods if method.model != self.models[0]]
        rows = [keys | vars(found) for *_, keys, found in self._each_estimate(later, models=True)]
        return _arrange(_frame(rows)) if rows else self.intervals.clear()

    @cached_property
    def false_matches(self) -> pl.DataFrame:
        """The false matches between every two groups of an attribute, at each overall FPR."""
        rows = []
        for method, attribute in product(self.methods, self.grouping.given):
            impostors, *accepted = np.nansum(
                [f.between[attribute] for f in self.measured[method]], 0
            )
            couples = combinations_with_replacement(enumerate(self.grouping.of(attribute)), 2)
            by_rate = sorted(zip(self.rates, accepted, strict=True), reverse=True)
            for (rate, matrix), ((first, name1), (second, name2)) in product(by_rate, couples):
                pairs, errors = round(impostors[first, second]), matrix[first, second]
                enough = pairs and max(pairs * rate, round(errors)) >= self.support.min_errors
                result = (100 * errors / pairs, None) if enough else (None, FEW_IMPOSTORS)
                counted = (method.name, percent(rate), name1, name2, pairs, round(errors))
                rows.append((*counted, *result, attribute, method.model or None))
        schema: dict[str, Any] = dict.fromkeys(
            ["method", "global_fpr", "group1", "group2"], pl.String
        )
        schema |= {"impostor_pairs": pl.Int64, "errors": pl.Int64, "fpr": pl.Float64}
        schema |= dict.fromkeys(["withheld", "attribute", "model"], pl.String)
        return pl.DataFrame(rows, schema, orient="row")

    @property
    def searches(self) -> pl.DataFrame:
        """With `fpir`, a row per method, group and rate per search; else empty."""
        rows = [
            {"method": method.name, **row, "model": method.model}
            for method, frame in self.searched.items()
            for row in frame.to_dicts()
        ]
        leading = "method", "group", "metric", "value", "low", "high"
        return _arrange(_frame(rows), *leading) if rows else self.intervals.clear().select(leading)

    def _each_estimate(
        self, methods: Sequence[Method], models: bool = False
    ) -> Iterator[tuple[Method, int, dict[str, Any], Estimate]]:
        """With the method, the row of the figure, and the columns that name it."""
        for method, (name, column) in product(methods, self.columns.items()):
            estimates = zip(self.rows_of(name), self.estimates(method, name, models), strict=True)
            for at, (row, found) in enumerate(estimates):
                group, attribute = row, self.grouping.attribute_at(at)
                if column.metric.compares:
                    group, attribute = None, row
                elif not at and column.metric.scope == "groups":
                    continue
                keys = {"method": method.name, "group": group, "metric": name}
                yield method, at, keys | {"attribute": attribute, "model": method.model}, found


def _wide(intervals: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    """A column for each figure, less those below the paper's rates that no row supports."""
    keys, is_low = ["method", *keys], pl.col("metric").str.contains("@0.0", literal=True)
    shown = intervals.filter(~is_low | pl.col("withheld").is_null().any().over("metric"))
    reasons = (
        shown.drop_nulls("withheld")
        .group_by(*keys, "withheld", maintain_order=True)
        .agg(pl.col("metric").str.join(" "))
        .group_by(keys)
        .agg(withheld=pl.format("{}: {}", "withheld", "metric").str.join("; "))
    )
    values = shown.pivot("metric", index=keys, values="value")
    return values.join(reasons, on=keys, how="left", nulls_equal=True, maintain_order="left")


def _arrange(frame: pl.DataFrame, *leading: str) -> pl.DataFrame:
    last = [name for name in ("attribute", "model") if name in frame and name not in leading]
    return frame.select(*leading, pl.exclude(*leading, *last), *last)


def _sizes(totals: np.ndarray) -> dict[str, int]:
    return {"impostor_pairs": int(totals[0]), "genuine_pairs": int(totals[1])}


def _frame(rows: Iterable[dict[str, Any]]) -> pl.DataFrame:
    frame = pl.DataFrame(list(rows), infer_schema_length=None).fill_nan(None)
    return frame.with_columns(pl.col(pl.String).replace("", None), pl.col(pl.Null).cast(pl.String))
