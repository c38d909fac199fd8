"""The scores of the impostors among some of the calibration faces, down to the rarest."""

import math
from collections.abc import Callable
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..core.pairs import LabelledPairs
from ..core.people import photos_to_use
from ..kernels import scan
from ..kernels.formula import Described, Formula

ALL_KEPT = 100_000  # up to this many pairs, every score is kept
TAIL_KEPT = 40_000  # of more pairs; a third of their faces stand for the rest
MOST_FACES = 30_000  # in one scan: 450 million pairs
TRUSTED_ERRORS = 20  # between different people; a tail is extrapolated from there


class Tail(NamedTuple):
    """Impostor pairs from the highest score down. Where they are many, a sample stands for them.

    Attributes:
        pairs: `[T, 2]` rows of the calibration faces.
        log_odds: `[T]`, falling.
        rates: `[T]` float64: the share of all the pairs that score as high as each.
        count: The number of all the pairs.
    """

    pairs: Tensor
    log_odds: Tensor
    rates: Tensor
    count: int  # type: ignore[assignment]

    @classmethod
    def of(cls, pairs: Tensor, log_odds: Tensor, count: int | None = None) -> Self:
        """From the highest scores, in any order, of `count` pairs; by default they are all."""
        count = len(pairs) if count is None else count
        log_odds, order = log_odds.sort(descending=True, stable=True)
        ranks = torch.arange(1, len(pairs) + 1, dtype=torch.float64)
        return cls(pairs[order], log_odds, ranks / max(count, 1), count)

    def at(self, rates: Tensor) -> Tensor:
        """The highest score that must be rejected for each false positive rate."""
        accepted = torch.searchsorted(self.rates, rates * (1 + 1e-9), right=True)
        return self.log_odds[accepted.clamp(max=len(self.rates) - 1)].double()

    def extrapolated(self, rates: Tensor, people: Tensor, everyone: "Tail") -> Tensor:
        """`at`, but along straight lines in the log of the rate where errors grow too few.

        The line keeps this tail's own slope for a decade, and then takes that of `everyone`, whose
        many pairs show how scores thin out far down.
        """
        trusted, score, slope = self._last_trusted(people)
        decades = (trusted / rates).log10()
        further = everyone._last_trusted(people)[2] * (decades - 1).clamp(min=0)
        return (score + slope * decades.clamp(max=1) + further).where(decades > 0, self.at(rates))

    def straightened(self, errors: float) -> "Tail":
        """With a straight line in the log of the rate in place of so many of the highest scores."""
        if not errors or not self.count:
            return self
        trusted = self.rates.new_tensor([min(errors / self.count, 0.05)])
        high, low = self.at(trusted), self.at(10 * trusted)
        line = high + (high - low) * (trusted / self.rates).log10()
        return self._replace(log_odds=self.log_odds.where(self.rates >= trusted, line.float()))

    def _last_trusted(self, people: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The lowest rate that rests on enough errors, its score, and the rise in the last decade.

        The photos of two look-alikes give many errors, which are one piece of evidence.
        """
        two = people[self.pairs[: 50 * TRUSTED_ERRORS]].sort(1).values
        _, number = (two[:, 0] * len(people) + two[:, 1]).unique(return_inverse=True)
        places = torch.arange(len(number))
        firsts = places[: int(number.max()) + 1].scatter_reduce(
            0, number, places, "amin", include_self=False
        )
        trusted = self.rates[firsts.sort().values[:TRUSTED_ERRORS][-1]].clamp(max=0.05)
        high, low = self.at(torch.stack([trusted, 10 * trusted]))
        return trusted, high, high - low

    def thinned(self, size: int) -> tuple[Tensor, Tensor]:
        """At most `size` places, densest at the top, and the share that each stands for."""
        wanted = torch.logspace(math.log10(self.rates[0]), 0, size, dtype=torch.float64)
        ends = torch.searchsorted(self.rates, wanted).clamp(max=len(self.rates) - 1).unique()
        starts = torch.cat([ends.new_zeros(1), ends[:-1] + 1])
        return (starts + ends) // 2, self.rates[ends].diff(prepend=self.rates.new_zeros(1))


# Gives the tail of the impostor pairs whose faces are both under an `[N]` mask.
Impostors = Callable[[Tensor], Tail]


def listed_impostors(data: LabelledPairs, numbers: Tensor, log_odds: Tensor) -> Impostors:
    """The impostors among these pairs of a list. A repeated pair, or photo, counts once."""
    pairs, log_odds = data.pairs[numbers[~data.same[numbers]]], log_odds[~data.same[numbers]]
    probe = torch.rand(data.embeddings.shape[1], generator=torch.Generator().manual_seed(0))
    marks = torch.cat([(rows * probe).double().sum(1) for rows in data.embeddings.split(4096)])
    low, high = marks.unique(return_inverse=True)[1][pairs].aminmax(dim=1)
    keys, order = (low * len(marks) + high).sort(stable=True)
    distinct = order[keys.diff(prepend=keys.new_full((1,), -1)) != 0]
    whole = Tail.of(pairs[distinct], log_odds[distinct])

    def among(faces: Tensor) -> Tail:
        inside = faces[whole.pairs].all(1)
        return whole if inside.all() else Tail.of(whole.pairs[inside], whole.log_odds[inside])

    return among


def all_impostors(
    data: LabelledPairs, formula: Formula, faces: Described, most_faces: int = MOST_FACES
) -> Impostors:
    """Every pair of two people's faces, or of a reference photo and another, by the scan."""
    shuffled = torch.randperm(len(data.people), generator=torch.Generator().manual_seed(data.seed))
    shuffled = shuffled[photos_to_use(data.people, data.seed, data.reference)[shuffled]]

    def tail(rows: Tensor) -> Tail:
        left, right = rows, rows
        if data.reference is not None:
            left, right = rows[data.reference[rows]], rows[~data.reference[rows]]
        photos = [data.people[side].bincount(minlength=data.n_people) for side in (left, right)]
        count = len(left) * len(right) - int(photos[0] @ photos[1])
        count //= 2 if data.reference is None else 1
        sample = tail(rows[: len(rows) // 3]) if count > ALL_KEPT else None
        floor = -math.inf
        if sample is not None and sample.count:
            floor = float(sample.at(torch.tensor([TAIL_KEPT / count], dtype=torch.float64)))
            floor += 1e-4  # a map of few steps could tie millions of pairs there

        first = scan.take(faces, left.to(faces.scales.device))
        others = None if left is right else scan.take(faces, right.to(faces.scales.device))
        places, log_odds = scan.above(formula, first, floor, others)
        pairs = torch.stack([left[places[:, 0]], right[places[:, 1]]], dim=1)
        strangers = data.people[pairs[:, 0]] != data.people[pairs[:, 1]]
        top = Tail.of(pairs[strangers], log_odds[strangers].float(), count)
        if sample is None or floor == -math.inf:
            return top
        rest, above = sample.log_odds < floor, len(top.pairs) / count
        rates = sample.rates[rest] - (sample.rates[~rest][-1] if not rest.all() else 0)
        rates = above + rates * (1 - above) / rates[-1]
        pairs = torch.cat([top.pairs, sample.pairs[rest]])
        log_odds = torch.cat([top.log_odds, sample.log_odds[rest]])
        return Tail(pairs, log_odds, torch.cat([top.rates, rates]), count)

    return lambda mask: tail(shuffled[mask[shuffled]][:most_faces])
