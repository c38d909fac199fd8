"""Every figure of one method on one test fold."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
import torch

from ..core.pairs import LabelledPairs
from .bootstrap import Draws, count_in_samples
from .counts import Array, Counts, Indices, pair_terms, ratio
from .groups import Groups
from .metrics import METRICS, PAPER_RATES, Column, Evidence
from .thresholds import find_score_gaps

EXACT_PAIRS = 2**20  # with more pairs, or a sample, figures are interpolated within bins
CHUNK = 2**19  # pairs that one thread counts at a time
MOST_THREADS = 4
RESAMPLED_BULK = 2**19  # of more impostors that are far from any threshold, a sample is resampled

# Each array is `[rows, S]`: the figure, then its bootstrap samples. It has a row for each position
# in `Groups`, or for each attribute if it compares groups.
Figures = dict[Column, Array]


class CountedPairs:
    """`P` test pairs, with what counting needs of them whatever the method.

    Attributes:
        weights: `[P]`, how many pairs each stands for; None if each is just itself.
        as_paper: Whether rates are interpolated between untied scores, as in the paper's protocol,
            or counted at a threshold.
        members: `[G, K]`, which strata of pairs each position in `Groups` holds.
        classes: `[P]`, twice the stratum, plus one for a genuine pair.
    """

    def __init__(
        self,
        data: LabelledPairs,
        groups: Groups,
        weights: Array | None = None,
        as_paper: bool = False,
    ) -> None:
        self.data, self.groups, self.weights, self.as_paper = data, groups, weights, as_paper
        self.same = data.same.numpy()
        self.people = data.people.int().numpy()[data.pairs.numpy()]
        stratum, self.members = groups.strata(data)
        self.classes = 2 * stratum + self.same

    @cached_property
    def genuine_share(self) -> float:
        return float(np.average(self.same, weights=self.weights))

    @cached_property
    def couples(self) -> dict[str, tuple[Indices, Array]]:
        """By attribute: `[P]` numbers for each pair's two groups, and the impostors with each."""
        found = {}
        for name in self.groups.given:
            first, second = self.data.groups_of_pairs(name).numpy().T.astype(np.int16) + 1
            size = len(self.groups.positions[name]) + 1
            couple = np.minimum(first, second) * size + np.maximum(first, second)
            impostors = np.where(self.same, 0, 1 if self.weights is None else self.weights)
            found[name] = couple, np.bincount(couple, impostors, size * size).reshape(size, size)
        return found

    def by_group(self, totals: Array, *shape: int) -> Array:
        """From totals by class to `[G, 2, *shape]`."""
        members = self.members.astype(totals.dtype)
        return (members @ totals.reshape(members.shape[1], -1)).reshape(len(members), 2, *shape)


class Scored(NamedTuple):
    """One method's view of `P` test pairs.

    Attributes:
        scores: `[P]`, which rank the pairs.
        log_odds: `[P]`; NaN if the method gives no probabilities.
        prior: The share of genuine pairs that `log_odds` assume.
        accepted: `[A, P]`, the decisions at the thresholds that were fixed in advance.
        has_threshold: `[A]`, whether the calibration data supported each of those.
        fixed_thresholds: `[A]`, those thresholds in log-odds, if they are one calibrator's.
    """

    scores: Array
    log_odds: Array
    prior: float
    accepted: np.ndarray
    has_threshold: np.ndarray
    fixed_thresholds: Array | None = None


@dataclass(eq=False)
class Measurement:
    """One method on one test fold.

    Attributes:
        counts: The binned scores at each position in `Groups`, without bootstrap samples.
        thresholds: `[A]`, the scores at which the rates were counted; NaN if they are interpolated.
        fixed_thresholds: `[A]`, the log-odds at which the deployed rates were counted, or NaN.
        has_ties: Whether scores are tied at the threshold of any overall rate.
        between: By attribute, `[1 + A, G, G]`: the impostor pairs between every two groups, then
            those that are accepted at each overall rate. Only the upper triangle is filled.
    """

    figures: Figures
    counts: list[Counts]
    thresholds: Array
    fixed_thresholds: Array
    has_ties: bool
    between: dict[str, Array]

    @cached_property
    def pairs(self) -> Array:
        """`[G, 2]`, the impostor and genuine pairs at each position."""
        return np.rint([counts.totals[0] for counts in self.counts])


def measure(
    tested: CountedPairs, scored: Scored, draws: Draws, rates: tuple[float, ...], n_bins: int
) -> Measurement:
    """The figures of all pairs and of each group, in every sample of people."""
    scores, same = scored.scores, tested.same
    edges, bulk = bin_edges(scores, same, tested.weights, rates)
    gaps = find_score_gaps(scores, same, tested.weights, rates)
    # With a bin edge at each threshold, binned counts give its rates exactly.
    edges = np.unique(np.concatenate([edges, gaps.highest_rejected, gaps.lowest_accepted]))
    edges, as_paper = edges[~np.isnan(edges)], tested.as_paper and not gaps.has_ties
    n_classes = 2 * tested.members.shape[1]
    bins, n_slots = np.empty(len(scores), np.int16), n_classes * len(edges)
    step = max(int((~same).sum()) // RESAMPLED_BULK, 1) if tested.weights is None else 1

    def count(start: int) -> list[Array]:
        part = slice(start, start + CHUNK)
        classes, people, genuine = tested.classes[part], tested.people[part], same[part]
        weights = np.ones(len(classes)) if tested.weights is None else tested.weights[part]
        bins[part] = torch.bucketize(*map(torch.from_numpy, (scores[part], edges[1:])), right=True)
        slots = classes * len(edges) + bins[part]
        terms = pair_terms(scored.log_odds[part], genuine, scored.prior)
        wrong = (np.flatnonzero(accepted[part] != genuine) for accepted in scored.accepted)
        errors = [
            count_in_samples(classes[w], n_classes, people[w], weights[w], draws) for w in wrong
        ]
        drawn = genuine | (scores[part] >= bulk)
        drawn[::step] = True
        return [
            count_in_samples(slots[drawn], n_slots, people[drawn], weights[drawn], draws),
            np.bincount(slots, weights, n_slots)[:, None],
            np.stack([np.bincount(slots, term * weights, n_slots) for term in terms], 1),
            np.stack(errors, 1),
        ]

    with ThreadPoolExecutor(min(torch.get_num_threads(), MOST_THREADS)) as pool:
        parts = pool.map(count, range(0, len(scores), CHUNK))
        samples, sizes, sums, errors = reduce(lambda a, b: [*map(np.add, a, b, a)], parts)
    if step > 1:  # each slot is scaled to its true size
        samples = np.where(samples[:, :1] > 0, ratio(samples, samples[:, :1]), 1) * sizes
    samples, sums = (tested.by_group(totals, len(edges), -1) for totals in (samples, sums))
    counts = [Counts.binned(edges, *each) for each in zip(samples, sums, strict=True)]
    errors = tested.by_group(errors, len(rates), -1)
    errors[:, :, ~scored.has_threshold] = math.nan
    deployed = ratio(errors, samples.sum(2, keepdims=True)).transpose(0, 3, 1, 2)
    figures = figures_of(counts, deployed, rates, n_bins, as_paper, gaps.has_ties)

    if tested.weights is None and len(scores) <= EXACT_PAIRS:
        # The figures themselves are exact. Bins then only decide the width of their intervals.
        masks = tested.members.astype(bool)[:, tested.classes // 2]
        exact = [Counts.exact(scores[m], same[m], scored.log_odds[m], scored.prior) for m in masks]
        for column, values in figures_of(
            exact, deployed[:, :1], rates, n_bins, as_paper, gaps.has_ties
        ).items():
            figures[column][:, :1] = values

    # Each bin's share that lies above each threshold.
    binned = _locate_thresholds(counts[0], rates, as_paper)["fpr"][0]
    above = np.clip(1 - (binned[:, None] - edges) / np.diff(edges, append=edges[-1] + 1), 0, 1)
    kept = [replace(each, counts=each.counts[:1].copy()) for each in counts]
    undefined = np.full(len(rates), math.nan)
    thresholds = undefined if as_paper else gaps.choose_thresholds()
    fixed = undefined if scored.fixed_thresholds is None else scored.fixed_thresholds
    between = _between(tested, bins, above)
    return Measurement(figures, kept, thresholds, fixed, gaps.has_ties, between)


def figures_of(
    counts: Sequence[Counts],
    deployed: Array,
    rates: tuple[float, ...],
    n_bins: int,
    as_paper: bool = True,
    has_ties: bool = False,
) -> Figures:
    """Every metric that does not compare groups. `counts[0]` is all pairs."""
    metrics = [metric for metric in METRICS.values() if not metric.compares]
    whole = counts[0]
    thresholds = _locate_thresholds(whole, rates, as_paper)

    def of_group(group: Counts, its_deployed: Array) -> list[Array]:
        # A copy, so that what it caches is freed before the next group.
        own = group if group is whole else replace(group)
        evidence = Evidence(own, whole, thresholds, rates, its_deployed, n_bins, as_paper, has_ties)
        return [metric.compute(evidence) for metric in metrics]

    figures: Figures = {}
    for metric, *values in zip(metrics, *map(of_group, counts, deployed), strict=True):
        by_rate = np.atleast_3d(np.array(values)).transpose(2, 0, 1)
        figures |= zip(metric.columns(rates), by_rate, strict=True)
    return figures


def _locate_thresholds(whole: Counts, rates: Sequence[float], as_paper: bool) -> dict[str, Array]:
    """`Evidence.thresholds`. Each bootstrap sample sets its own, for the rates of sample 0."""
    fprs = rates if as_paper else whole.find_attainable_fprs(rates)
    fnrs = PAPER_RATES if as_paper else whole.find_attainable_fnrs(PAPER_RATES)
    return {"fpr": whole.threshold_at_fpr(fprs), "fnr": whole.threshold_at_fnr(fnrs)}


def bin_edges(
    scores: Array, same: np.ndarray, weights: Array | None, rates: Sequence[float]
) -> tuple[Array, float]:
    """About 600 edges, finest where errors are decided: in the tails of the two classes.

    The second result is a score below which impostors are far from the thresholds of `rates`.
    """
    accepted = np.concatenate([[min(3 * max(rates), 1)], np.geomspace(1e-7, 1, 300), rates])
    levels = (
        (~same, np.append(1 - accepted, np.geomspace(1e-4, 0.03, 10))),
        (same, np.concatenate([np.linspace(0, 1, 200), np.geomspace(1e-4, 0.1, 80), PAPER_RATES])),
    )
    edges = [scores.min(keepdims=True)]
    for members, shares in levels:
        if not members.any():
            continue
        values = scores[members]
        if weights is None:
            values.sort()
            edges.append(values[np.ceil(shares * len(values) - 1).astype(int).clip(min=0)])
        else:
            edges.append(
                np.quantile(values, shares, weights=weights[members], method="inverted_cdf")
            )
    return np.unique(np.concatenate(edges)), -math.inf if same.all() else float(edges[1][0])


def _between(tested: CountedPairs, bins: np.ndarray, above: Array) -> dict[str, Array]:
    top = np.flatnonzero(above.any(0)[bins] & ~tested.same)
    weights = 1 if tested.weights is None else tested.weights[top]
    found = {}
    for name, (couple, totals) in tested.couples.items():
        accepted = [np.bincount(couple[top], a[bins[top]] * weights, totals.size) for a in above]
        found[name] = np.reshape([totals.ravel(), *accepted], (-1, *totals.shape))[:, 1:, 1:]
    return found
