"""An audit of scores alone, from any matcher, in which every distinct pair counts."""

import math
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..calibrators import Baseline
from ..calibrators.inner_folds import logit
from ..comparators.base import ScoreComparator
from ..core.checks import as_booleans, as_tensor
from ..core.errors import InputError
from ..core.labels import Labels, encode_labels, require_consistent_labels
from ..core.pairs import LabelledPairs, shared_group
from ..core.people import people_from_pairs
from ..data import ScoreList
from .failures import count_failures
from .groups import Groups
from .measure import CHUNK, CountedPairs, Scored
from .methods import Fitted, Method, threshold_of
from .repeats import describe_repeats, find_first_occurrences, find_original_rows

FITTED_PAIRS = 250_000  # of each class; a fit on more takes a random sample
FOLDS, LONG_LIST_FOLDS = 5, 3  # three is the fewest that leave a fold out of every pair
REACH = 0.99  # scores are scaled to within this of 0, clear of the maps' poles at -1 and 1


class OneMap(ScoreComparator):
    """The baseline for scores alone: the given score, with one map to probabilities."""

    def adjust(self, scores: Tensor, groups: Tensor) -> Tensor:
        return scores

    def _fit_adjustment(self, scores: Tensor, same: Tensor, groups: Tensor) -> None:
        """There is none."""


class ScoreFolds:
    """Each row is scored by a fit that saw neither of its people. Then all rows are tested as one.

    Args:
        labels: Arguments of `evaluate`, which replace the list's own.
        n_folds: The folds to make if none are given; None to choose.

    Attributes:
        data: The rows that every model scored. A face stands for a person, and has no embedding.
        scores: By model, those rows' scores.
        rounds: The numbers of the rows to fit on, and the run of rows that this fit scores.
    """

    def __init__(self, listed: ScoreList, labels: dict[str, Any], n_folds: int | None) -> None:
        given, image_ids = _labelled(listed, **labels)
        scores = {name: _checked(x, name, len(given)) for name, x in listed.scores.items()}
        if image_ids is None:
            is_first, self.notes = find_original_rows(given, scores)
        else:
            is_first, self.notes = find_first_occurrences(image_ids, given, scores), []
        if not is_first.all():
            given = given.take_pairs(is_first)
            scores = {name: values[is_first] for name, values in scores.items()}
        self.notes += describe_repeats(len(is_first), len(given))
        self.groups, self.names = Groups(given), ["all"]
        codes = {name: shared_group(given.groups_of_pairs(name)) for name in self.groups.given}
        self.failures = {
            name: count_failures(self.groups, codes, "pairs", values.isnan())
            for name, values in scores.items()
        }
        kept = torch.stack([values.isfinite() for values in scores.values()]).all(0)
        order, self.rounds = _rounds(given, kept.numpy(), n_folds)
        self.data = given.take_pairs(order)
        self.scores = {name: values[order] for name, values in scores.items()}
        if len(order) < len(given):
            missing = f"{len(given) - len(order):,} of {len(given):,}"
            self.notes.append(f"{missing} pairs have no score. They are left out of every figure.")
        self.data.require_both_classes()
        for name, values in self.scores.items():
            _require_direction(values, self.data.same, name, name in listed.distances)
        self.n_impostors = int((~self.data.same).sum())
        self.n_people = self.data.n_people if self.data.named else None
        if not self.data.named:
            self.notes.append(
                "No people were named (the columns id1 and id2), so pairs count as independent. "
                "If people recur in them, the intervals are too narrow."
            )
        self.can_fit = all(0 < self.data.same[fit].sum() < len(fit) for fit, _ in self.rounds)
        self.notes.append(
            "Every scored pair counts, all at one threshold. A row's probability comes from a fit "
            "on other folds."
            if self.can_fit
            else "The pairs are too few to fit on, so only the given scores are tested."
        )

    def run(
        self, methods: Sequence[Method], rates: Sequence[float]
    ) -> Iterator[tuple[Method, Fitted | None, CountedPairs, Scored]]:
        """Each method on all rows."""
        tested = CountedPairs(self.data, self.groups)
        for method in methods:
            yield method, None, tested, self._score(method, rates, tested.genuine_share)

    def _score(self, method: Method, rates: Sequence[float], prior: float) -> Scored:
        given, same = self.scores[method.model], self.data.same
        low, high = given.aminmax()
        scale = 2 * REACH / (high - low).clamp(min=1e-300)
        ungrouped = Labels(torch.tensor(-1).expand(len(given), 2), [])
        codes, names = self.data.groups[self.groups.given[0]] if self.groups.given else ungrouped
        estimator: Any = method.estimator
        if is_baseline := isinstance(estimator, Baseline):
            estimator = OneMap(map=estimator.map, n_bins=estimator.n_bins)

        log_odds = torch.full_like(given, math.nan)
        adjusted = given if is_baseline else torch.empty_like(given)
        accepted = torch.zeros(len(rates), len(given), dtype=torch.bool)
        has_threshold = torch.full((len(rates),), self.can_fit)
        for fit, scored in self.rounds if self.can_fit else ():
            seen = (given[fit] - low) * scale - REACH, same[fit], Labels(codes[fit], names)
            fitted = deepcopy(estimator).cpu().fit_scores(*seen)
            thresholds = given.new_tensor([*map(threshold_of(fitted.impostor_log_odds), rates)])
            has_threshold &= ~thresholds.isnan()
            shift = logit(prior) - logit(fitted.genuine_share)
            for start in scored[::CHUNK]:
                rows = slice(start, min(start + CHUNK, scored.stop))
                own = fitted.adjust((given[rows] - low) * scale - REACH, codes[rows])
                calibrated = fitted.calibrate(own)
                accepted[:, rows] = calibrated >= thresholds[:, None]
                log_odds[rows] = calibrated + shift
                if not is_baseline:
                    # Scores that are log-odds already must all assume one share of genuine pairs.
                    adjusted[rows] = own + shift if calibrated is own else own
        arrays = adjusted.numpy(), log_odds.numpy()
        return Scored(*arrays, prior, accepted.numpy(), has_threshold.numpy())


def _rounds(
    data: LabelledPairs, kept: np.ndarray, n_folds: int | None
) -> tuple[Tensor, list[tuple[Tensor, range]]]:
    """The `kept` rows in order of their people's two folds, and then `ScoreFolds.rounds`."""
    generator = np.random.default_rng(data.seed)
    if data.folds is not None and len(data.folds.names) > 1:
        count, couple = (
            len(data.folds.names),
            data.folds.codes.numpy() * (len(data.folds.names) + 1),
        )
    else:
        count = n_folds or (FOLDS if len(data) <= FITTED_PAIRS else LONG_LIST_FOLDS)
        if count < LONG_LIST_FOLDS and data.named:
            raise InputError(f"scores with people need n_folds of {LONG_LIST_FOLDS} or more")
        fold = (generator.permutation(data.n_people) % count).astype(np.min_scalar_type(count**2))
        first, second = fold[data.people.numpy()][data.pairs.numpy()].T
        couple = np.minimum(first, second) * count + np.maximum(first, second)
    # Within a couple of folds the impostors come first, so that each class is a run of rows too.
    key = (2 * couple.astype(np.min_scalar_type(2 * count**2)) + data.same.numpy())[kept]
    sizes = np.bincount(key, minlength=2 * count**2).reshape(-1, 2)
    ends, present = sizes.cumsum().reshape(-1, 2), np.flatnonzero(sizes.any(1))
    folds, rounds = np.stack(np.divmod(present, count), 1), []
    for own, two in zip(present, folds, strict=True):
        others, fit = present[~np.isin(folds, two).any(1)], []
        for lengths, stops in zip(sizes[others].T, ends[others].T, strict=True):
            places = generator.choice(
                lengths.sum(), min(lengths.sum(), FITTED_PAIRS), replace=False
            )
            places.sort()
            fit.append(
                places + (stops - lengths.cumsum())[lengths.cumsum().searchsorted(places, "right")]
            )
        scored = range(ends[own, 1] - sizes[own].sum(), ends[own, 1])
        rounds.append((torch.from_numpy(np.concatenate(fit)), scored))
    return torch.from_numpy(np.flatnonzero(kept)[key.argsort(kind="stable")]), rounds


def _labelled(
    listed: ScoreList,
    same: Any,
    groups: Any,
    folds: Any,
    identities: Any,
    reference: Any,
    seed: int,
) -> tuple[LabelledPairs, Tensor | None]:
    """The checked rows, and the `[P, 2]` images that they compare, if the list names those."""
    if reference is not None:
        raise InputError("reference marks photos, which scores alone do not name")
    same = as_booleans(listed.same if same is None else same, "same", len(listed), "pair").cpu()
    sides = listed.people if identities is None else encode_labels(identities).codes
    image_ids = listed.images
    if named := sides is not None:
        if sides.shape != (len(same), 2) or sides.min() < 0:
            raise InputError(f"identities must name both people of each pair, [{len(same)}, 2]")
        sides = as_tensor(sides, "identities").cpu().long()
        people = torch.arange(int(sides.max()) + 1)
        # If no pair has equal names, they are names of images, which genuine pairs then link.
        if (sides[:, 0] != sides[:, 1]).all():
            people = people_from_pairs(len(people), sides, same)
            image_ids = sides if image_ids is None else image_ids
        require_consistent_labels(same, people[sides])
    else:
        people = torch.arange(min(len(same), FITTED_PAIRS))
        sides = (torch.arange(len(same)) % len(people))[:, None].expand(-1, 2)
    # There are never as many faces as pairs, so one label each means one for each pair.
    n_faces = len(people) + (len(people) == len(same))
    data = LabelledPairs.check(
        torch.ones(n_faces, 1),
        sides,
        same,
        identities=torch.cat([people, people[:1]])[:n_faces],
        groups=listed.attributes if groups is None else groups,
        folds=listed.folds if folds is None else folds,
        seed=seed,
    )
    return replace(data, named=named), image_ids


def _checked(scores: Any, name: str, count: int) -> Tensor:
    values = as_tensor(scores, name).detach().cpu().double()
    if values.shape != (count,) or values.isinf().any():
        raise InputError(f"{name} must be one finite number, or NaN, for each of {count:,} pairs")
    return values


def _require_direction(scores: Tensor, same: Tensor, name: str, is_distance: bool) -> None:
    step = max(len(scores) // FITTED_PAIRS, 1)
    genuine, impostors = scores[same], scores[~same][::step]
    if (genuine < impostors.median()).double().mean() > 0.75:
        kind, other = ("distance", "similarity") if is_distance else ("similarity", "distance")
        raise InputError(
            f"{name} was given as a {kind}, but by it genuine pairs are less alike than impostors. "
            f"Give it as --{other} {name}, or check that `same` is 1 for one person."
        )
