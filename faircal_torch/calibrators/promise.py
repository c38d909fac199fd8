"""What a fitted calibrator promises: thresholds that hold for every group, and what they cost."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.pairs import LabelledPairs
from ..kernels import scan
from ..kernels.formula import Formula
from ..kernels.scoring import log_odds_of_cosines
from . import thresholds
from .groups import found_kinds, given_groups, list_intersections, look_alike_groups
from .impostors import Impostors, Tail, all_impostors, listed_impostors
from .inner_folds import Scored
from .kinds import FEWEST_IN_KIND

# A group with fewer people than the first is promised nothing. One with fewer than the second is
# promised only the rates at which it has errors to count: its tail is that of a few look-alikes.
FEWEST_PEOPLE, PEOPLE_TO_EXTRAPOLATE = 20, 100
# A region that k-means draws round its own people is tighter than any that new people fill, the
# more so the smaller it is and the further down the tail. So under this rate it may have more than
# is asked: up to 1.4 times for a quarter of face space, and 3 times for a twelfth.
LOOK_ALIKE_RATE, LOOK_ALIKE_POWER, ALLOWANCE_PER_REGION = 1e-2, 0.1, 0.2
FEWEST_IN_REGION = 50
ERRORS_PER_LOOK_ALIKE = 4  # two people's photos fail together
SPOILED_PER_MATCH = 0.4  # about four times the share of matches that a guess misses
MARGIN, MARGIN_RATE = "log-odds added for groups", 1e-2  # a fact, and where it is measured
TOO_SMALL = "Groups too small to be promised every rate"
COSTLY = 0.2  # false rejects beyond those at a threshold for random strangers
SUMMARY_RATES = tuple(10.0**-power for power in range(2, 8))
Z = 1.96  # of a 95% interval


def make_promise(
    data: LabelledPairs,
    formula: Formula,
    fitted: Tensor,
    held_out: Scored,
    states: Tensor | None,
    device: torch.device,
    margin: float,
    merge_source: Callable[[Tensor], Tensor],
) -> tuple[Tensor, dict[str, Any], list[str]]:
    """`[2, R]` rates and their thresholds, facts for `summary`, and the groups that are too small.

    The facts are saved, so they name no group.

    Args:
        fitted: `[P]` the log-odds of the pairs by `formula`.
        held_out: Some of the pairs, scored by fits on other people.
        states: `[N, S]` the faces' states by such fits, if they suit the final pair formula.
        margin: The least log-odds to add to the thresholds for random strangers.
        merge_source: Combines a table with that of the calibrator that the fit began from.
    """
    everyone = torch.ones_like(data.found)
    impostors = listed_impostors(data, *held_out)
    tested = impostors(everyone)
    own = listed_impostors(data, torch.arange(len(data)), fitted)(everyone)

    optimism, population = 0.0, tested
    if data.sampled and tested.count > thresholds.MIN_ERRORS:
        faces = scan.describe(formula, data.embeddings.to(device))
        if states is None:
            optimism = _optimism(tested, own)
        else:
            faces.states[:, : states.shape[1]] = states.to(device)
        impostors = all_impostors(data, formula, faces)
        impostors = impostors if data.named else _without_missed_matches(impostors, data)
        population = impostors(everyone)
    others = [tested, own] if data.named or not data.sampled else []
    table = thresholds.tabulate(population, *others)
    # A threshold that no pair reaches would reject everyone.
    highest = float(fitted.max())
    if data.sampled and not data.named:  # there may be no genuine pair, so take identical faces
        some = data.pairs[:1000]
        perfect = log_odds_of_cosines(formula, data.embeddings, some, torch.ones(len(some)), device)
        highest = max(highest, float(perfect.max()))
    rates, plain = table[:, table[1] <= highest]

    needs, too_small = _needs(data, impostors, rates, device)
    needed = plain + margin
    if data.sampled:
        needs.append((population, rates / _compute_error_factor(rates, population)))
    for tail, allowed in needs:
        if tail.count and len(rates):
            own_need = tail.extrapolated(allowed, data.people, population) + optimism
            needed = needed.maximum(own_need + thresholds.CLEARANCE)
    needed = needed.flip(0).cummax(0).values.flip(0)
    table = torch.stack([rates, needed.clamp(max=highest - 1e-4).maximum(plain)])

    genuine = data.same[held_out.numbers]
    matches = held_out.log_odds[genuine], data.people[data.pairs[held_out.numbers[genuine], 0]]
    merged = merge_source(table)
    rejects = _false_rejects(merged, *matches)
    notes = [f"{TOO_SMALL}: {len(too_small):,}."] if too_small else []
    if (unkept := needed > table[1] + 2 * thresholds.CLEARANCE).any():
        notes.append(
            f"At rates up to {rates[unkept].max():.2g}, some impostors score as high as any pair, "
            "so their group may be accepted more often than asked."
        )
    if data.named:
        notes += _costs(rejects, _false_rejects(torch.stack([rates, plain]), *matches))
    facts = {
        "impostor pairs": max(population.count, own.count),
        "held-out impostor pairs": population.count,
        "false rejects": rejects,
        "notes": notes,
    }
    if len(rates):
        place = (rates / MARGIN_RATE).log().abs().argmin()
        facts[MARGIN] = round(float(table[1, place] - plain[place]), 3)
    return merged, facts, too_small


def _costs(promised: dict[str, list[float]], plain: dict[str, list[float]]) -> list[str]:
    """A note, if holding every group to 1% or 0.1% rejects many more genuine pairs."""
    for rate in list(plain)[:2]:
        if promised[rate][0] > plain[rate][0] + COSTLY:
            return [
                f"One group's impostors score far above the others'. Holding it to {rate} raises "
                f"false rejects from {plain[rate][0]:.0%} to {promised[rate][0]:.0%}. CohortCal "
                "lowers that cost, given enough people of that group."
            ]
    return []


def _needs(
    data: LabelledPairs, impostors: Impostors, rates: Tensor, device: torch.device
) -> tuple[list[tuple[Tail, Tensor]], list[str]]:
    """Each group's impostors with the rate they may have at each of `rates`; and who is too few."""
    needs, too_small = [], []
    for regions in look_alike_groups(data, device):
        limit = 1 + ALLOWANCE_PER_REGION * max(len(regions) - 2, 0)
        allowed = (LOOK_ALIKE_RATE / rates).pow(LOOK_ALIKE_POWER).clamp(1, limit) * rates
        needs += [(impostors(r.faces), allowed) for r in regions if r.size >= FEWEST_IN_REGION]
    # The highest of many noisy estimates is too high. So the primary groups, which are the given
    # ones or else the latent ones, get a margin, and the others an allowance of the same size.
    kinds = [kind for kind in found_kinds(data) if kind.size >= FEWEST_IN_KIND]
    given = list(given_groups(data))
    primary, secondary = (given, [*kinds, *list_intersections(data)]) if given else (kinds, [])
    for index, (name, faces, size) in enumerate(primary + secondary):
        tail, people = impostors(faces), f"{size:,} {'person' if size == 1 else 'people'}"
        lowest = thresholds.MIN_ERRORS / max(tail.count, 1)
        if size < FEWEST_PEOPLE or lowest > 0.1:
            too_small.append(f"{name} ({people}, no rate)")
            continue
        if size < PEOPLE_TO_EXTRAPOLATE:
            too_small.append(f"{name} ({people}, no rate under {lowest:.1g})")
        is_primary = index < len(primary)
        is_extrapolated = is_primary and size >= PEOPLE_TO_EXTRAPOLATE
        supported = rates if is_extrapolated else rates.clamp(min=lowest)
        factor = _compute_error_factor(supported, tail)
        needs.append((tail, supported / factor if is_primary else supported * factor))
    return needs, too_small


def _without_missed_matches(impostors: Impostors, data: LabelledPairs) -> Impostors:
    """Where identities were guessed, the highest "impostors" are matches that the guess missed."""
    matched = data.pairs[data.same, 0]
    return lambda faces: impostors(faces).straightened(
        SPOILED_PER_MATCH * int(faces[matched].sum())
    )


def _compute_error_factor(rates: Tensor, tail: Tail) -> Tensor:
    """1 plus two relative standard errors of each of these rates in `tail`, and at most 2."""
    evidence = rates * tail.count / ERRORS_PER_LOOK_ALIKE
    return 1 + (Z / evidence.sqrt()).clamp(max=1)


def _optimism(tested: Tail, own: Tail) -> float:
    """How much lower a fit scores its own impostors than others, as far down as that is known."""
    rate = torch.tensor([min(100 / tested.count, 0.1)], dtype=torch.float64)
    return max(0.0, float(tested.at(rate) - own.at(rate)))


def _false_rejects(table: Tensor, log_odds: Tensor, people: Tensor) -> dict[str, list[float]]:
    """By rate, the share of genuine pairs rejected and the two ends of its interval.

    It is Wilson's interval, for as many pairs as would be worth these: one person's fail together.
    """
    found = {}
    for rate in SUMMARY_RATES if len(log_odds) else ():
        if (threshold := thresholds.find(table, rate)) is None:
            break
        rejected = (log_odds < threshold).double()
        share = float(rejected.mean())
        variance = float(people.bincount(rejected - share).square().sum()) / len(rejected) ** 2
        count = len(people.unique())
        if variance:
            count = min(len(rejected), max(count, round(share * (1 - share) / variance)))
        middle = (share + Z**2 / (2 * count)) / (1 + Z**2 / count)
        half = (
            Z * math.sqrt(share * (1 - share) / count + (Z / (2 * count)) ** 2) / (1 + Z**2 / count)
        )
        found[f"{rate:g}"] = [round(x, 5) for x in (share, max(middle - half, 0), middle + half)]
    return found
