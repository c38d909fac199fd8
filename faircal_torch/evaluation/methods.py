"""Calibrators, comparators and users' own methods behind one interface: fit, then score pairs."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from inspect import signature
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from ..calibrators import METHODS, Baseline, Calibrator
from ..comparators import COMPARATORS, Comparator
from ..core.checks import as_tensor
from ..core.errors import InputError
from ..core.labels import Labels
from ..core.pairs import LabelledPairs
from ..kernels import dispatch
from ..kernels.cosines import pair_cosines
from .splits import Fold

BASELINE = "baseline"
SAVED = "saved"
PAPER_METHODS = (BASELINE, "faircal", "oracle", "gst", "fsn", "ftc", "agenda", "pass")
THRESHOLD_ERRORS = 10  # false matches that a threshold must rest on


@runtime_checkable
class Estimator(Protocol):
    """All that `evaluate` needs of a method. It passes tensors."""

    def fit(self, embeddings: Any, pairs: Any, same: Any) -> Any:
        """Learn from `pairs` `[P, 2]` of the rows of `embeddings` `[N, D]`, and `same` `[P]`."""

    def score_pairs(self, embeddings: Any, pairs: Any) -> Any:
        """`[P]` probabilities of "same person", or any scores that are higher for one person."""


MethodChoice = str | Estimator | Iterable[str | Estimator] | Mapping[str, str | Estimator]


class Fitted(NamedTuple):
    """A method that is ready to be tested.

    Attributes:
        score: Gives the pairs' scores, which rank them, and their log-odds.
        threshold: Gives the log-odds threshold that the calibration data sets for a false positive
            rate, or NaN if they cannot support one.
        prior: The share of genuine pairs that the log-odds assume; NaN if they are mere scores.
        calibrator: The fitted calibrator, if the method is one.
    """

    score: Callable[[LabelledPairs], tuple[Tensor, Tensor]]
    threshold: Callable[[float], float]
    prior: float
    calibrator: Calibrator | None = None

    def on_cpu(self, test: LabelledPairs) -> Tensor:
        """`[2, P]` float64: the pairs' scores and their log-odds."""
        return torch.stack([part.detach().cpu().double() for part in self.score(test)])


@dataclass(frozen=True, eq=False)
class Method:
    """One row of the results.

    Attributes:
        name: As on the command line, with the number of clusters in a sweep: `faircal-k10`.
        title: For people: `FairCal (K=10)`.
        estimator: Copied and fitted for each fold; the saved calibrator is used as it is.
        family: The name without the number of clusters.
        clusters: The number of clusters asked for, if any.
        model: The face model, or the column of scores, that it is applied to.
    """

    name: str
    title: str
    estimator: Estimator
    family: str
    clusters: int | None = None
    model: str = ""

    def fit(self, fold: Fold, device: torch.device) -> Fitted:
        """Fit a copy on the other folds. With none, the baseline is the bare cosine."""
        if self.family == SAVED and isinstance(self.estimator, Calibrator):
            return _of_calibrator(self.estimator)
        if (data := fold.calibration) is None:
            return Fitted(lambda test: (_cosines(test),) * 2, lambda _: math.nan, math.nan)
        copy = deepcopy(self.estimator)
        if isinstance(copy, Calibrator):
            return _of_calibrator(copy.to(device).fit(fold.ungrouped))
        if isinstance(copy, Comparator):
            return _of_comparator(copy.to(device).fit(data))
        return _fit_own(copy, data.complete())


def choose_methods(
    methods: MethodChoice, clusters: Sequence[int], shared: dict[str, Any], special: dict[str, Any]
) -> list[Method]:
    """The baseline, then the methods asked for. Those given by name take the settings they know.

    Args:
        shared: Settings that always have a value.
        special: Settings that are None unless given, and must then be of use to some method.
    """
    classes: dict[str, Any] = {**METHODS, **COMPARATORS}
    chosen: dict[str, Method] = {}
    special = {key: value for key, value in special.items() if value is not None}
    unused = {*special, *["n_clusters"] * bool(clusters)}
    for label, method in [(None, BASELINE), *_labelled(methods)]:
        if not isinstance(method, str):
            title = label or type(method).__name__
            name = label or title.lower()
            if name in chosen and not label:
                number = 1 + sum(type(m.estimator) is type(method) for m in chosen.values())
                name, title = f"{name}-{number}", f"{title} {number}"
            chosen[name] = Method(name, title, method, name)
            continue
        if method not in classes:
            raise InputError(f"unknown method {method!r}; choose from {', '.join(classes)}, paper")
        accepted = signature(classes[method]).parameters
        settings = {key: value for key, value in (shared | special).items() if key in accepted}
        unused -= set(accepted)
        counts = dict.fromkeys(clusters) if clusters and "n_clusters" in accepted else [None]
        for count in counts:
            settings |= {} if count is None else {"n_clusters": count}
            estimator = classes[method](**settings)
            name, title = label or method, label or type(estimator).__name__
            if len(counts) > 1:
                name, title = f"{name}-k{count}", f"{title} (K={count})"
            chosen[name] = Method(name, title, estimator, label or method, count)
    for setting in sorted(unused):
        users = [name for name, kind in classes.items() if setting in signature(kind).parameters]
        raise InputError(
            f"{setting} was given, but none of the methods has any use for it. It is for "
            f"{', '.join(users)}, when chosen by name."
        )
    return list(chosen.values())


def threshold_of(impostors: Tensor) -> Callable[[float], float]:
    """From a false positive rate to the lowest threshold that keeps these scores within it."""
    falling = np.sort(impostors.cpu().double().numpy())[::-1]

    def threshold(fpr: float) -> float:
        errors = int(fpr * len(falling))
        return math.nextafter(falling[errors], math.inf) if errors >= THRESHOLD_ERRORS else math.nan

    return threshold


def _labelled(methods: MethodChoice) -> list[tuple[str | None, Any]]:
    """Each method, a name or an object, after the label that a mapping gives it."""
    if isinstance(methods, str | Estimator):
        methods = methods.split(",") if isinstance(methods, str) else [methods]
    items = methods.items() if isinstance(methods, Mapping) else ((None, m) for m in methods)
    found: list[tuple[str | None, Any]] = []
    for label, method in items:
        if label in (BASELINE, SAVED) and method != label:
            raise InputError(f"the name {label!r} is taken; give that method another")
        if isinstance(method, str):
            name = method.strip().lower()
            found += [(None, m) for m in PAPER_METHODS] if name == "paper" else [(label, name)]
        elif isinstance(method, Estimator) and not isinstance(method, type):
            found.append((label and str(label), method))
        else:
            raise InputError(
                "a method must be a name, or an object (not a class) with fit(embeddings, pairs, "
                f"same) and score_pairs(embeddings, pairs); got {method!r}"
            )
    return found


def _of_calibrator(calibrator: Calibrator) -> Fitted:
    def score(test: LabelledPairs) -> tuple[Tensor, Tensor]:
        with dispatch.compiling_from(dispatch.HUGE):  # the same bits, whatever is compiled yet
            log_odds = calibrator.score_pairs(test.embeddings, test.pairs, log_odds=True)
        # The cosine keeps apart the pairs that a binning or isotonic map ties.
        return _cosines(test) if isinstance(calibrator, Baseline) else log_odds, log_odds

    def threshold(fpr: float) -> float:
        try:
            return calibrator.threshold(fpr, log_odds=True)
        except InputError:
            return math.nan

    return Fitted(score, threshold, calibrator.genuine_share, calibrator)


def _of_comparator(comparator: Comparator) -> Fitted:
    def score(test: LabelledPairs) -> tuple[Tensor, Tensor]:
        labels = (Labels(test.groups_of_pairs(name), g.names) for name, g in test.groups.items())
        groups = next(labels, None)
        scores = comparator.raw_scores(test.embeddings, test.pairs, groups=groups)
        return scores, comparator.calibrate(scores)

    return Fitted(score, threshold_of(comparator.impostor_log_odds), comparator.genuine_share)


def _fit_own(method: Estimator, data: LabelledPairs) -> Fitted:
    device, name = data.embeddings.device, type(method).__name__

    @torch.no_grad()
    def raw_scores(test: LabelledPairs) -> Tensor:
        scores = as_tensor(method.score_pairs(test.embeddings, test.pairs.to(device)), "scores")
        if scores.shape != (len(test),) or not scores.isfinite().all():
            raise InputError(
                f"{name}.score_pairs must give one finite number for each pair, [{len(test)}], and "
                f"gave {list(scores.shape)} of which {int(scores.isfinite().sum())} are finite"
            )
        return scores.detach().cpu().double()

    def log_odds(scores: Tensor) -> Tensor:
        return scores.logit(1e-15) if are_probabilities else scores

    method.fit(data.embeddings, data.pairs.to(device), data.same.to(device))
    seen = raw_scores(data)
    are_probabilities = bool(seen.min() >= 0 and seen.max() <= 1)
    return Fitted(
        lambda test: (scores := raw_scores(test), log_odds(scores)),
        threshold_of(log_odds(seen[~data.same])),
        data.genuine_share if are_probabilities else math.nan,
    )


def _cosines(test: LabelledPairs) -> Tensor:
    return pair_cosines(test.embeddings, test.pairs)
