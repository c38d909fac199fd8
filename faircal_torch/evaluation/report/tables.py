"""The tables that people read, for the terminal, the page and LaTeX."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import batched, starmap

import polars as pl

from ..estimates import Estimate
from ..frames import THRESHOLDS, Frames
from ..methods import Method
from ..metrics import percent
from .claims import gain
from .formats import Entry, Table
from .wording import difference, few_errors, file_name, format_threshold, interval, number

HEADLINE = ("auroc", "tpr@0.1%", "tpr@1%", "fpr_aad@1%", "ks_mean", "log_loss")
RATIOS = (
    "fpr_max_min",
    "fpr_max_geomean",
    "fpr_gini",
    "fnr_max_min",
    "fnr_max_geomean",
    "fnr_gini",
)
WIDE_MATRIX = 7  # with more groups, a cell has no room for its counts


def main(result: Frames) -> dict[str, Table]:
    """The tables for the terminal and LaTeX, by the name of their file."""
    found: dict[str, Table] = {}
    for method, source, table in operating_point(result):
        fixed = "" if source == "test pairs" else "fixed"
        found[file_name(["operating point", result.label(method), fixed], found)] = table
    for model, table in zip(result.models[1:], model_changes(result), strict=True):
        found[file_name(["change", model], found)] = table
    for table in searches(result):
        found[file_name(["searches", table.title.partition(":")[0]], found)] = table
    found["main-figures"] = overview(result)
    return found | dict(zip(["inequality"], inequality(result), strict=False))


def operating_point(result: Frames) -> Iterator[tuple[Method, str, Table]]:
    """Each group's two error rates at one threshold: before, after, and after as deployed."""
    rate, (tested, fixed) = percent(result.fpr), THRESHOLDS
    headers = ["Group", "False matches, %", "False rejects, %", f"Within {rate}?"]

    def cells(method: Method, source: str, group: str | None) -> list[Entry]:
        metrics = [result.at_rate(metric) for metric in THRESHOLDS[source]]
        matches, misses = (_entry(result, method, metric, group) for metric in metrics)
        if group is None and source == tested:  # within the rate by construction
            return [matches._replace(detail=""), misses, Entry("")]
        return [matches, misses, _within(result, method, metrics[0], group)]

    for model in result.models:
        views = [(method, tested, f"set for {rate} overall") for method in result.stages(model)]
        if not math.isnan(result[views[-1][0], result.at_rate("deployed_fpr")].value):
            views.append((views[-1][0], fixed, f"for {rate} fixed beforehand"))
        for method, source, how in views:
            rows = _group_rows(result, partial(cells, method, source), overall=True)
            rule = _format_decision_rule(result, method, deployed=source == fixed)
            title = f"{result.label(method)}: threshold {how}{rule}"
            yield method, source, Table(title, headers, rows)


def _format_decision_rule(result: Frames, method: Method, deployed: bool) -> str:
    """Such as ` (score >= 8)`; "" unless one threshold gives the rates."""
    if math.isnan(threshold := result.threshold(method, deployed=deployed)):
        return ""
    rule = "distance <=" if result.is_distance(method) else "score >="
    return f" ({'log-odds >=' if deployed else rule} {format_threshold(threshold)})"


def model_changes(result: Frames) -> Iterator[Table]:
    """Each later model's errors minus the first's, on the same pairs."""
    errors = {"False matches": result.at_rate("fpr"), "False rejects": result.at_rate("fnr_at_fpr")}

    def cells(methods: list[Method], group: str | None) -> list[Entry]:
        return [_change(result, m, x, group, models=True) for m in methods for x in errors.values()]

    for model in result.models[1:]:
        methods = result.stages(model)
        title = f"{model} minus {result.models[0]}, in points, at {percent(result.fpr)} overall"
        headers = ["Group", *(f"{kind}, {method.title}" for method in methods for kind in errors)]
        yield Table(title, headers, _group_rows(result, partial(cells, methods), overall=True))


def searches(result: Frames) -> Iterator[Table]:
    """Each group's false alarms and misses per search, before and after, if they were asked for."""

    def cells(frame: pl.DataFrame, group: str | None) -> list[Entry]:
        rows = frame.filter(pl.col("group").eq_missing(group))["value", "low", "high"].to_numpy()
        return [
            Entry("too few searches", tone="faint")
            if math.isnan(e.value)
            else Entry(number(e.value), interval(e))
            for e in starmap(Estimate, rows)
        ]

    for method in (method for model in result.models for method in result.stages(model)):
        if (frame := result.searched.get(method)) is not None:
            title = f"{result.label(method)}: searches among {frame['enrolled'][0]:,} people"
            rows = _group_rows(result, partial(cells, frame), overall=True)
            rows[0][0] = Entry("Everyone")
            yield Table(title, ["Group", "False alarms, %", "Misses, %"], rows)


def overview(result: Frames) -> Table:
    """The paper's headline figures of each method, and Cllr."""
    return by_method(result, "Main figures, in percent (Cllr in bits)", _headline(result))


def inequality(result: Frames) -> Iterator[Table]:
    """The ratios between groups at the operating point, if there are groups."""
    rows: list[list[Entry]] = []
    metrics = [result.at_rate(metric) for metric in RATIOS]
    for attribute in result.grouping.positions:
        rows += [[Entry(attribute)]] if result.grouping.given[1:] else []
        rows += [
            [Entry(result.label(m)), *(_entry(result, m, x, attribute) for x in metrics)]
            for m in result.methods
        ]
    if rows:
        headers = [header.partition(" at ")[0] for header in _headers(result, metrics)]
        yield Table(f"Inequality between groups at {percent(result.fpr)} overall", headers, rows)


def differences(result: Frames) -> Iterator[Table]:
    """Each method's change from the baseline in the headline figures, if any method ran."""
    metrics = _headline(result)
    rows = [
        [Entry(result.label(method)), *(_change(result, method, metric) for metric in metrics)]
        for model in result.models
        for method in result.methods_of(model)[1:]
    ]
    if rows:
        yield Table("Change from the baseline", _headers(result, metrics), rows)


def by_method(result: Frames, title: str, metrics: Sequence[str]) -> Table:
    """These figures of all pairs."""
    rows = [
        [Entry(result.label(m)), *(_entry(result, m, x) for x in metrics)] for m in result.methods
    ]
    return Table(title, _headers(result, metrics), rows)


def by_group(result: Frames, metric: str) -> Table:
    """One figure of each group."""
    rows = _group_rows(
        result, lambda group: [_entry(result, m, metric, group) for m in result.methods]
    )
    headers = ["Group", *map(result.label, result.methods)]
    return Table(f"{result.columns[metric].title}, by group", headers, rows)


def all_figures(result: Frames) -> Iterator[Table]:
    """Every figure that the pairs support: of all pairs, a few at a time, then of the groups."""
    for metrics in batched(filter(result.columns.get, result.metrics.columns), 6):
        yield by_method(result, "All pairs", metrics)
    for metric in filter(result.columns.get, result.groups.columns):
        yield by_group(result, metric)


def false_match_matrices(result: Frames) -> Iterator[Table]:
    """Group by group at the operating point, if any impostor pairs cross groups."""
    rate = percent(result.fpr)
    for attribute in result.grouping.given:
        frame = result.false_matches.filter(
            pl.col("impostor_pairs") > 0, attribute=attribute, global_fpr=rate
        )
        if (frame["group1"] == frame["group2"]).all():
            continue
        names, empty = result.grouping.of(attribute), Entry("\N{EN DASH}")
        is_wide = len(names) > WIDE_MATRIX
        labels = [f"{n}. {name}" for n, name in enumerate(names, 1)] if is_wide else names
        headers = [str(n + 1) for n in range(len(names))] if is_wide else names
        for method in (method for model in result.models for method in result.stages(model)):
            entries, of_model = {}, pl.col("model").fill_null("") == method.model
            for row in frame.filter(of_model, method=method.name).iter_rows(named=True):
                cell = Entry(
                    "", "" if is_wide else f"{row['errors']:,} of {row['impostor_pairs']:,}"
                )
                if row["withheld"] or row["errors"] < result.support.min_errors:
                    cell = cell._replace(text="few", tone="faint")
                else:
                    heat = min(round(math.log2(max(row["fpr"] / (100 * result.fpr), 1))), 4)
                    cell = cell._replace(text=number(row["fpr"]), tone=f"heat{heat}")
                entries[row["group1"], row["group2"]] = entries[row["group2"], row["group1"]] = cell
            rows = [
                [Entry(label), *(entries.get((one, other), empty) for other in names)]
                for label, one in zip(labels, names, strict=True)
            ]
            yield Table(f"{result.label(method)}, at {rate} overall", [attribute, *headers], rows)


def sizes(result: Frames) -> Iterator[Table]:
    """For each model: each group's photos, those failed, ambiguous or poor, and its pairs."""
    unit, has_poor = result.detections.columns[1], result.detections["poor"].is_not_null().any()
    kinds = {"failed": "No face found" if unit == "photos" else "No score"}
    kinds |= {"ambiguous": "Ambiguous main face"} if result.detections["ambiguous"].sum() else {}
    kinds |= {"poor": "Poor"} if has_poor else {}
    for (model,), frame in result.detections.group_by("model", maintain_order=True):
        rows = []
        for row in frame.iter_rows(named=True):
            name, attribute = row["group"], row["attribute"]
            tested = [f"{n:,.0f}" for n in result.support.pairs[result.grouping.names.index(name)]]
            counts = [
                "" if row[k] is None else f"{row[k]:,} ({number(row[f'{k}_percent'])}%)"
                for k in kinds
            ]
            label = name or (f"In no one {attribute}" if attribute else "All")
            tested = ["", ""] if attribute and not name else tested
            rows.append([Entry(text) for text in (label, f"{row[unit]:,}", *counts, *tested)])
        headers = ["Group", unit.capitalize(), *kinds.values(), "Impostor pairs", "Genuine pairs"]
        yield Table(
            f"Failures and tested pairs{f' of {model}' * bool(result.models[1:])}", headers, rows
        )


def published(result: Frames) -> Iterator[Table]:
    """The paper's figures, with this run's under them."""
    if result.published.is_empty():
        return
    metrics = [
        metric
        for metric in (*HEADLINE, "fpr_aad@0.1%")
        if metric in result.published and metric in result.columns
    ]
    ours, rows = {method.name: method for method in result.methods_of(result.models[0])}, []
    for row in result.published.filter(result.published["method"].is_in(list(ours))).to_dicts():
        method = ours[row["method"]]
        rows.append(
            [Entry(f"{method.title}, published"), *(Entry(number(row[m])) for m in metrics)]
        )
        rows.append([Entry(f"{method.title}, here"), *(_entry(result, method, m) for m in metrics)])
    dataset, backbone = result.published.row(0)[:2]
    yield Table(f"{dataset.upper()} with {backbone}", _headers(result, metrics), rows)


def _headline(result: Frames) -> Sequence[str]:
    ungrouped = "auroc", "tpr@0.1%", "tpr@1%", "eer", "ks", "log_loss"
    return (*(HEADLINE if len(result.group_names) > 1 else ungrouped), "cllr", "min_cllr")


def _group_rows(
    result: Frames, cells: Callable[[str | None], list[Entry]], overall: bool = False
) -> list[list[Entry]]:
    """A row for each group, under its attribute's name if there are several."""
    rows = [[Entry("All pairs"), *cells(None)]] if overall else []
    for attribute in result.grouping.positions:
        rows += [[Entry(attribute)]] if result.grouping.given[1:] else []
        rows += [[Entry(name), *cells(name)] for name in result.grouping.of(attribute)]
    return rows


def _entry(result: Frames, method: Method, metric: str, row: str | None = None) -> Entry:
    found, digits = result[method, metric, row], 3 if "cllr" in metric else 2
    if math.isnan(found.value):
        return Entry(found.withheld or "n/a", tone="faint")
    if handful := few_errors(found, result.support.min_errors):
        limit = "" if math.isnan(found.high) else f", up to {number(found.high)}"
        return Entry(number(found.value), handful + limit, "few")
    return Entry(number(found.value, digits), interval(found, digits))


def _within(result: Frames, method: Method, metric: str, group: str | None) -> Entry:
    found, limit = result[method, metric, group], 100 * result.fpr
    answer = found.within(limit)
    times = f"{found.value / limit:,.1f} times" if found.value > 1.05 * limit else ""
    return Entry(answer or "unknown", times, {"yes": "kept", "no": "over"}.get(answer, ""))


def _change(
    result: Frames, method: Method, metric: str, row: str | None = None, *, models: bool = False
) -> Entry:
    found = result.compare(method, metric, row, models=models)
    if found.withheld:
        return Entry(found.withheld, tone="faint")
    tone = ("", "better", "worse")[gain(result, method, metric, row, models=models)]
    return Entry(*difference(found), tone)


def _headers(result: Frames, metrics: Sequence[str]) -> list[str]:
    return ["Method", *(result.columns[metric].title for metric in metrics)]
