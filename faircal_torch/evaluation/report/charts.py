"""The report's charts. Each is one panel, so that it can be read on a phone."""

import math
from collections.abc import Iterator, Sequence
from itertools import cycle, product
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..methods import BASELINE, Method
from ..metrics import percent
from ..results import Results
from . import curves
from .curves import GUIDE, INK, Series
from .wording import file_name, listing

# Okabe and Ito's colours, which stay apart for colour-blind readers, and two more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000", "#825", "#993")
GREY = "#8a9099"
WIDTH, PLOT_HEIGHT, LINE, LETTER = 4.6, 2.5, 0.2, 0.08  # in inches; a line and a letter of text
LONGEST_LABEL = 26
CURVES = {
    "threshold": curves.fpr_by_threshold,
    "scores": curves.distributions,
    "reliability": curves.reliability,
    "det": curves.det,
}


class Chart(NamedTuple):
    """A figure with the name of its file, its section of the page, and what it leaves out."""

    name: str
    section: str
    description: str
    figure: Figure
    left_out: str = ""


def every_chart(result: Results) -> list[Chart]:
    """All that the results allow, each with a name of its own."""
    charts: dict[str, Chart] = {}
    for chart in _charts(result):
        name = file_name([chart.section, *chart.name.split()], charts)
        charts[name] = chart._replace(name=name)
    return list(charts.values())


def errors_by_group(result: Results, metric: str) -> Figure:
    """Each group's "fpr" or "fnr_at_fpr" at the operating point, before and after."""
    names = [name for attribute in result.grouping.given for name in result.grouping.of(attribute)]
    methods, column = _stages(result), result.at_rate(metric)
    found = [[result[method, column, name] for name in names] for method in methods]
    labels = [
        _short(n) + " (too few)" * bool(e.withheld) for n, e in zip(names, found[0], strict=True)
    ]
    left = 0.45 + LETTER * max(map(len, labels), default=0)
    height = max(len(names), 3) * (0.1 + 0.11 * len(methods))
    colours = [*zip(methods, cycle([GREY, *COLOURS]), strict=False)]
    axes = _panel([(_stage(result, m), colour, "-") for m, colour in colours], height, left)
    for index, (estimates, (_, colour)) in enumerate(zip(found, colours, strict=True)):
        value, low, high = np.array([(e.value, e.low, e.high) for e in estimates]).reshape(-1, 3).T
        places = np.arange(len(names)) + 0.8 * ((index + 0.5) / len(methods) - 0.5)
        axes.barh(places, value, 0.75 / len(methods), color=colour)
        axes.hlines(places, low, high, INK, linewidth=0.8)
    axes.set_yticks(range(len(names)), labels, parse_math=False)
    axes.set(xlim=(0, None), ylim=(max(len(names), 1) - 0.5, -0.5))
    axes.set_title(f"Threshold for {percent(result.fpr)} FPR overall", fontsize=10)
    axes.set_xlabel("False matches (%)" if metric == "fpr" else "False rejects (%)")
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.grid(False, axis="y")
    if metric == "fpr":
        axes.axvline(100 * result.fpr, **GUIDE)
    return _figure_of(axes)


def _charts(result: Results) -> Iterator[Chart]:
    if len(result.group_names) > 1:
        for metric, errors in (("fpr", "false matches"), ("fnr_at_fpr", "false rejects")):
            yield Chart(
                errors, "groups", f"The {errors} of each group", errors_by_group(result, metric)
            )
    for (section, draw), attribute in product(CURVES.items(), result.grouping.given or [""]):
        shown, left_out = _shown_groups(result, attribute)
        for method in _stages(result):
            overall = _series(result, method, 0, "All pairs", COLOURS[0])
            if section == "reliability" and math.isnan(result[method, "brier"].value):
                continue
            groups = [
                _series(result, method, at, str(result.grouping.names[at]), colour)
                for at, colour in zip(shown, COLOURS, strict=False)
            ]
            if groups and section == "reliability":
                groups.append(overall._replace(colour=GREY))
            title = _stage(result, method) + f", by {attribute}" * bool(result.grouping.given[1:])
            axes = _panel([series[:3] for series in groups], title=title)
            draw(axes, overall, groups or [overall], result.fpr)
            if section in ("threshold", "scores"):
                axes.set_xlabel(_score_name(result, method))
            name = f"{attribute} {result.label(method)}"
            yield Chart(name, section, title, _figure_of(axes), left_out)
    yield _det_of_methods(result)
    yield from _sweep(result)


def _det_of_methods(result: Results) -> Chart:
    styles = cycle(product(("-", "--", ":", "-."), (GREY, *COLOURS)))
    each = [
        _series(result, method, 0, result.label(method), colour)._replace(style=style)
        for method, (style, colour) in zip(result.methods, styles, strict=False)
    ]
    axes = _panel([series[:3] for series in each], title="All pairs, by method")
    curves.det(axes, each[0], each, result.fpr)
    return Chart("methods", "det", "All pairs, by method", _figure_of(axes))


def _sweep(result: Results) -> Iterator[Chart]:
    """Accuracy and spread against the number of clusters, if several were tried."""
    for model, metric in product(result.models, ("tpr@1%", "log_loss", "fpr_aad@1%")):
        baseline, *others = result.methods_of(model)
        swept = sorted((m for m in others if m.name != m.family), key=lambda m: m.clusters or 0)
        if not swept or metric not in result.columns:
            continue
        titles, before = {m.family: m.title.split()[0] for m in swept}, result[baseline, metric]
        lines = [*zip(titles.values(), COLOURS, cycle("-"), strict=False)]
        axes = _panel([*lines, ("Baseline", GREY, "-")], title=model)
        axes.axhspan(before.low, before.high, color=GREY, alpha=0.15, linewidth=0)
        axes.axhline(before.value, color=GREY)
        for family, colour in zip(titles, COLOURS, strict=False):
            points = {str(m.clusters): result[m, metric].value for m in swept if m.family == family}
            axes.plot([*points], [*points.values()], "o-", color=colour)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.set(xlabel="Clusters", ylabel=(title := result.columns[metric].title))
        yield Chart(f"{model} {metric}", "clusters", title, _figure_of(axes))


def _shown_groups(result: Results, attribute: str) -> tuple[list[int], str]:
    """As many groups as there are colours, from the fewest false matches to the most."""
    positions = list(result.grouping.positions.get(attribute, ()))
    if len(positions) <= len(COLOURS):
        return positions, ""
    rates = np.array([found.value for found in result.estimates(result.methods[0], "fpr@1%")])
    ranked = (
        sorted((at for at in positions if not math.isnan(rates[at])), key=rates.item) or positions
    )
    shown = sorted({ranked[round(x)] for x in np.linspace(0, len(ranked) - 1, len(COLOURS))})
    rest = [str(result.grouping.names[at]) for at in positions if at not in shown]
    return shown, f"Groups not drawn: {listing(rest, len(rest))}."


def _series(result: Results, method: Method, position: int, label: str, colour: str) -> Series:
    return Series(label, colour, "-", [fold.counts[position] for fold in result.measured[method]])


def _stages(result: Results) -> list[Method]:
    return [method for model in result.models for method in result.stages(model)]


def _stage(result: Results, method: Method) -> str:
    stage = "Before" if method.name == BASELINE else f"After {method.title}"
    return f"{method.model}, {stage[0].lower()}{stage[1:]}" if result.models[1:] else stage


def _score_name(result: Results, method: Method) -> str:
    if method.name != BASELINE:
        return "The method's score"
    return "Minus the distance" if method.model in result.distances else "The model's score"


def _panel(
    legend: Sequence[tuple[str, str, str]],
    height: float = PLOT_HEIGHT,
    left: float = 0.9,
    title: str = "",
) -> Axes:
    """Axes over a legend of labels, colours and line styles. Sizes are in inches.

    The margins are fixed, as a layout engine would double the time to draw.
    """
    labels, width = [_short(label) for label, *_ in legend], max(WIDTH, left + 2.6)
    n_columns = min(int(width // (0.65 + LETTER * max(map(len, labels), default=0))), 6)
    below = 0.6 + LINE * math.ceil(len(labels) / n_columns)
    figure = Figure(figsize=(width, total := below + height + 0.35))
    box = left / width, below / total, (width - left - 0.25) / width, height / total
    axes = figure.add_axes(box, axisbelow=True)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e6e8eb", linewidth=0.6)
    axes.tick_params(labelsize=9)
    axes.set_title(_short(title, 48), fontsize=10, y=1, parse_math=False)
    if legend:
        handles = [
            axes.plot([], [], color=c, linestyle=style, linewidth=2)[0] for _, c, style in legend
        ]
        # Labels are set afterwards, so that a user's "_" or "$" is plain text.
        shown = figure.legend(
            handles,
            ["-"] * len(labels),
            loc="lower center",
            ncols=n_columns,
            frameon=False,
            fontsize=9,
            borderaxespad=0,
            columnspacing=1.2,
        )
        for text, label in zip(shown.get_texts(), labels, strict=True):
            text.set(text=label, parse_math=False)
    return axes


def _figure_of(axes: Axes) -> Figure:
    assert isinstance(axes.figure, Figure)
    return axes.figure


def _short(label: str, most: int = LONGEST_LABEL) -> str:
    """Without its middle, if it is long: names often differ only at one end."""
    return label if len(label) <= most else f"{label[: most // 2]}…{label[1 - most // 2 :]}"
