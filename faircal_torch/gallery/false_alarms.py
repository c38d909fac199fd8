"""How often a search for a stranger finds someone, judged from a gallery's own faces.

Each of them is searched for among the others. What it finds of another person is a false alarm.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..calibrators import Calibrator
from ..calibrators.inner_folds import logit
from ..calibrators.kinds import find_kinds
from ..calibrators.thresholds import CLEARANCE
from ..core.errors import InputError

NEIGHBOURS = 32  # of each face, enough to see past a person's unlabelled photos
FEWEST_ALARMS = 10  # that a threshold must rest on
STEADY_ALARMS = 40  # under this, a kind's rate is carried on from the slope of its tail
PHOTOS = 3  # of one person that serve as searches
GENUINE_DENSITY = 0.05  # the most of the genuine pairs to expect in one unit of log-odds


class Neighbours(NamedTuple):
    """What M of a gallery's faces find, leaving out the faces that labels give to their person.

    Attributes:
        vectors: `[M, D]` their embeddings.
        photos: `[M]` the number of faces that labels give to each one's person.
        log_odds: `[M, NEIGHBOURS]`, falling, and minus infinity where there is no face.
        earlier: `[M, NEIGHBOURS]`, true for a neighbour that was enrolled first.
        highest: The highest log-odds of all, which is of a face with itself.
    """

    vectors: Tensor
    photos: Tensor
    log_odds: Tensor
    earlier: Tensor
    highest: float


class Trials(NamedTuple):
    """Searches for strangers. A person's photos share one search between them.

    Attributes:
        log_odds: `[M, NEIGHBOURS]` of each search's best faces.
        alarms: `[M, NEIGHBOURS]` the share of a search for which that face is the best stranger.
        kinds: `[M]` the kind of each search's face.
        crowded: The share of the faces that were left out because all their neighbours match.
        highest: As in `Neighbours`.
    """

    log_odds: Tensor
    alarms: Tensor
    kinds: Tensor
    crowded: float
    highest: float


def as_trials(found: Neighbours, cal: Calibrator, n_faces: int) -> Trials:
    """The searches for some of a gallery's `n_faces` faces, with their own people taken out."""
    evidence = found.log_odds.double() - logit(cal.genuine_share)
    same, crowded = _same_person(evidence, n_faces), evidence[:, -1] > math.log(n_faces)
    serving = (
        (((same > 0.5) & found.earlier).sum(1) < PHOTOS) & evidence[:, 0].isfinite() & ~crowded
    )
    same, log_odds = same[serving], found.log_odds[serving]
    no_stranger_before = torch.cat([torch.ones_like(same[:, :1]), same[:, :-1]], 1).cumprod(1)
    photos = (found.photos[serving, None] + same.sum(1, keepdim=True) - same).clamp(max=PHOTOS)
    alarms = no_stranger_before * (1 - same) / photos * log_odds.isfinite()
    kinds = find_kinds(normalize(found.vectors[serving]), cal.seed)
    return Trials(log_odds, alarms, kinds, float(crowded.double().mean()), found.highest)


def _same_person(evidence: Tensor, n_faces: int) -> Tensor:
    """The chance that each neighbour is the face's own person, from log likelihood ratios.

    How often people are enrolled again with no label to say so is found by EM. A calibrator that
    overrates some kind of stranger would have their alarms taken for that. So where a face's last
    neighbour scores more than a true calibration allows, the excess is taken off them all.
    """
    allowed = math.log(GENUINE_DENSITY * n_faces / NEIGHBOURS)
    evidence = evidence - (evidence[:, -1:] - allowed).relu()
    repeats = evidence.new_ones(())  # for each face
    for _ in range(50):
        chances = (evidence + (repeats / n_faces).log()).sigmoid()
        repeats = chances.sum(1).clamp(max=PHOTOS).mean()
    return chances


def threshold(trials: Trials, fpir: float, cal: Calibrator, n_faces: int) -> float:
    """The least log-odds at which no kind of stranger sets off alarms at more than `fpir`."""
    if trials.crowded > fpir:
        raise InputError(
            f"no threshold can be set: {trials.crowded:.1%} of the gallery's faces each match "
            f"{NEIGHBOURS} others or more. If people have that many photos, say who is who with "
            "--folder-per-person (in Python, identities=). If not, the calibrator does not suit "
            "these faces: adapt it to them, or fit one."
        )
    lowest = FEWEST_ALARMS / max(float(trials.alarms.sum()), 1)
    if fpir >= lowest * 0.999:
        value = _worst_kind(trials, fpir)
    else:  # too few faces to tell, but a search's rate is at most the sum of those of its pairs
        try:
            value = cal.threshold(fpir / n_faces, log_odds=True)
        except InputError as error:
            least = 1.05 * min([lowest, *(cal.thresholds[0, :1] * n_faces).tolist()])
            raise InputError(
                f"fpir={fpir:g} cannot be supported. "
                + (f"The lowest rate that can is about {least:.2g}. " if least < 0.95 else "")
                + f"This one needs {FEWEST_ALARMS / fpir:,.0f} people in the gallery, or a "
                f"calibrator fitted on more people: over {n_faces:,} faces, {error}"
            ) from None
        value = max(value, _worst_kind(trials, lowest)) if lowest < 0.9 else value
    if value > trials.highest > -math.inf:
        raise InputError(
            f"fpir={fpir:g} cannot be supported: it takes a higher score than this calibrator "
            "gives to any pair. A binning or isotonic map may be too coarse; use CohortCal."
        )
    return value


def _worst_kind(trials: Trials, fpir: float) -> float:
    tails = [_tail(trials, trials.kinds == kind, fpir) for kind in trials.kinds.unique()]
    usual = sum(tail.excess for tail in tails) / sum(tail.alarms for tail in tails)
    # The best of many scores follows Gumbel's law: its hazard falls exponentially.
    return CLEARANCE + max(
        tail.start
        + (tail.excess + STEADY_ALARMS * usual)
        / (tail.alarms + STEADY_ALARMS)
        * math.log(math.log1p(-tail.rate) / math.log1p(-fpir))
        for tail in tails
    )


class _Tail(NamedTuple):
    start: float  # log-odds
    rate: float  # of the searches that go beyond it
    alarms: float  # their number
    excess: float  # the sum of how far they do


def _tail(trials: Trials, chosen: Tensor, fpir: float) -> _Tail:
    scores, order = trials.log_odds[chosen].double().flatten().sort(descending=True)
    weights = trials.alarms[chosen].flatten()[order]
    total = float(weights.sum())
    rate = max(fpir, min(STEADY_ALARMS / total, 0.5))
    place = min(int((weights.cumsum(0) <= rate * total).sum()), len(scores) - 1)
    excess = (weights[:place] * (scores[:place] - scores[place])).sum()
    return _Tail(float(scores[place]), rate, rate * total, float(excess))
