"""Notes on what limits the results: small groups, tied scores and data that a method has seen."""

from collections.abc import Iterator

from ..counts import RATE_TOLERANCE
from ..metrics import IMPOSTOR, METRICS, Column, percent
from ..results import Results
from .wording import listing, number


def collect_notes(result: Results) -> list[str]:
    """Every note that follows from the results."""
    return [*_describe_ties(result), *_describe_public_data(result), *_list_small_groups(result)]


def _describe_ties(result: Results) -> Iterator[str]:
    """For each method whose ties keep its FPR over one pair below the target in some fold."""
    for method, folds in result.measured.items():
        next_rates = []
        for fold in (fold for fold in folds if fold.has_ties):
            curve = fold.counts[0].fpr[0]
            is_within = curve <= result.fpr * RATE_TOLERANCE
            if (result.fpr - curve[is_within].max()) * fold.pairs[0, IMPOSTOR] > 1:
                next_rates.append(curve[~is_within].min())
        if next_rates:
            reached, next_rate = result[method, result.at_rate("fpr")].value, max(next_rates)
            yield (
                f"{result.label(method)} has tied scores, so no threshold gives an FPR of "
                f"{percent(result.fpr)}. Its rates are those at {number(reached)}%. The next "
                f"threshold gives {'up to ' * bool(folds[1:])}{number(100 * next_rate)}%; set "
                "--fpr (in Python, fpr=) above that to audit it."
            )


def _describe_public_data(result: Results) -> Iterator[str]:
    for method, data_sets in result.public_data.items():
        yield (
            f"{result.label(method)} has seen public data: {data_sets}. Its figures are optimistic "
            "if the evaluated faces come from that data."
        )


def _list_small_groups(result: Results) -> list[str]:
    """Notes on groups that the comparisons leave out."""
    notes: list[str] = []
    for rate in sorted({1e-2, 1e-3, result.fpr}, reverse=True):
        lacks = result.support.lacks(Column(METRICS["fpr"], rate))[1:]
        if rate != result.fpr and result.grouping.given:  # the paper's tables have one attribute
            lacks = lacks[: len(result.grouping.of(result.grouping.given[0]))]
        left_out = [name for name, why in zip(result.group_names, lacks, strict=False) if why]
        if left_out and lacks.count("") >= 2:
            notes.append(
                f"At an FPR of {percent(rate)}, the figures that compare groups leave out those "
                f"with too few impostor pairs: {listing(left_out, 20)}."
            )
    return notes
