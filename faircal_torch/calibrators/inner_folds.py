"""Scoring calibration pairs with fits that never saw either of their two people."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

from ..core.pairs import LabelledPairs
from ..core.people import thin

ENOUGH_IMPOSTORS = 50_000  # held out; further rounds of folds stop here

# Each person gets a point (x, y) of a 3 x 3 grid. A round splits the grid into three parallel
# lines. Any two points share a line in one of the four rounds, so every pair can be held out.
DIRECTIONS = ((1, 0), (0, 1), (1, 1), (1, 2))


class Scored(NamedTuple):
    """`[H]` numbers of some of the calibration pairs, and their `[H]` log-odds."""

    numbers: Tensor
    log_odds: Tensor


NONE_SCORED = Scored(torch.empty(0, dtype=torch.int64, device="cpu"), torch.empty(0, device="cpu"))


@dataclass(frozen=True)
class HeldOut:
    """Out-of-fold log-odds of some of the calibration pairs, by each of C candidate settings.

    Attributes:
        data: All the calibration pairs.
        numbers: `[H]` those that were scored.
        log_odds: `[C, H]`.
    """

    data: LabelledPairs
    numbers: Tensor
    log_odds: Tensor

    def log_loss(self) -> tuple[Tensor, Tensor]:
        """`[C]` log losses, and the `[C]` standard errors of their differences from the first.

        The pairs are weighted to the calibration set's share of genuine pairs.
        """
        same, share = self.data.same[self.numbers], self.data.genuine_share
        weights = torch.where(same, share / same.sum(), (1 - share) / (~same).sum()).double()
        losses = softplus(self.log_odds * (1 - 2 * same.float())) * weights
        return losses.sum(1), (losses - losses[0]).norm(dim=1)

    def of(self, candidate: int) -> Scored:
        """One candidate's log-odds."""
        return Scored(self.numbers, self.log_odds[candidate])


def cross_fit(
    data: LabelledPairs, fit_and_score: Callable[[Tensor, Tensor], Tensor], seed: int
) -> HeldOut | None:
    """Run `fit_and_score(train, test) -> [C, len(test)]` on inner folds of pair numbers.

    Returns None if the set is too small to hold out pairs of both classes.
    """
    scores, tests = [], []
    for train, test in inner_folds(data, seed):
        # A split by person keeps more of the genuine pairs than of the impostors; undo that.
        surplus = logit(float(data.same[train].double().mean())) - logit(data.genuine_share)
        scores.append(fit_and_score(train, test) - surplus)
        tests.append(test)
    if not tests or len(data.same[torch.cat(tests)].unique()) < 2:
        return None
    return HeldOut(data, torch.cat(tests), torch.cat(scores, dim=1))


def deal_people(data: LabelledPairs) -> Tensor:
    """`[N]`: each face's fold, of three that share no person."""
    generator = torch.Generator().manual_seed(data.seed)
    return (torch.randperm(data.n_people, generator=generator) % 3)[data.people]


def inner_folds(data: LabelledPairs, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Pair numbers to fit on and to score, which share no person. No pair is scored twice."""
    point = torch.randperm(data.n_people, generator=torch.Generator().manual_seed(seed))
    waiting = torch.ones_like(data.same)
    for along_x, along_y in DIRECTIONS:
        line = (along_x * point + along_y * (point // 3)) % 3
        first, second = line.to(torch.int8)[data.people][data.pairs.T]
        for fold in range(3):
            train = ((first != fold) & (second != fold)).nonzero()[:, 0]
            test = ((first == fold) & (second == fold) & waiting).nonzero()[:, 0]
            if len(test) and 0 < data.same[train].sum() < len(train):
                waiting[test] = False
                yield train, test
        if (~waiting & ~data.same).sum() >= ENOUGH_IMPOSTORS:
            return


def rebalance(data: LabelledPairs, train: Tensor) -> Tensor:
    """`train` without the surplus of genuine pairs that a split by person leaves."""
    genuine, impostors = train[data.same[train]], train[~data.same[train]]
    wanted = math.ceil(len(impostors) * data.genuine_share / (1 - data.genuine_share))
    return torch.cat([genuine[thin(len(genuine), wanted)], impostors])


def logit(share: float) -> float:
    """The log-odds of a probability."""
    return math.log(share / (1 - share))
