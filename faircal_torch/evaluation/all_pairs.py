"""All pairs of a set of faces, as a list of bounded length.

Errors happen among the genuine pairs and the highest impostors, so those are all listed. A weighted
sample stands for the other impostors.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ..calibrators import Baseline
from ..core.pairs import LabelledPairs
from ..kernels import scan
from ..kernels.formula import COSINES
from .counts import Indices
from .groups import Groups, combine
from .measure import CountedPairs
from .methods import Fitted

LISTED_FACES = 1024  # every pair of this many faces is listed
TAIL_MARGIN = 1.5  # the tail reaches this many times the highest rate that figures are given at
LONGEST_TAIL, SAMPLE = 1_000_000, 150_000  # pairs
CLEARANCE = 1e-5  # above the tail's cut, as a map of few steps could tie millions of pairs there
BLOCK = 2**20


def score_all_pairs(
    faces: LabelledPairs, method: Fitted, groups: Groups, rate: float
) -> tuple[CountedPairs, Tensor]:
    """Pairs that include every false match at the overall `rate`, and their `Fitted.on_cpu`."""
    if len(faces.people) <= LISTED_FACES:
        every = faces.with_pairs(torch.cat(list(_every_pair(faces))))
        return CountedPairs(every, groups), method.on_cpu(every)
    # Faces in the same groups form a set. Each two sets are sampled apart, so that small groups
    # are seen and every group's number of pairs is exact.
    columns = [labels.codes.numpy() for labels in faces.groups.values()]
    columns += [] if faces.reference is None else [faces.reference.long().numpy()]
    set_of, codes = combine(len(faces.people), columns)
    sizes = np.bincount(set_of)
    totals = np.triu(np.outer(sizes, sizes), 1) + np.diag(sizes * (sizes - 1) // 2)
    if faces.reference is not None:
        totals *= codes[:, -1, None] != codes[:, -1]

    def strata(pairs: Tensor) -> Indices:
        first, second = set_of[pairs.numpy().T]
        return np.minimum(first, second) * len(sizes) + np.maximum(first, second)

    def counts(pairs: Tensor) -> Indices:
        return np.bincount(strata(pairs), minlength=totals.size)

    genuine = _genuine_pairs(faces)
    impostors = totals.ravel() - counts(genuine)
    quotas = np.ceil(SAMPLE * impostors**0.5 / np.sum(impostors**0.5))
    sets = np.divmod(np.repeat(np.arange(totals.size), quotas.astype(int)), len(sizes))
    drawn = np.random.default_rng(faces.seed).integers(sizes[np.stack(sets, 1)])
    drawn += (sizes.cumsum() - sizes)[np.stack(sets, 1)]
    sample = _impostors(faces, torch.from_numpy(set_of.argsort(kind="stable")[drawn]))

    of_sample = method.on_cpu(faces.with_pairs(sample))
    scores = of_sample[0].numpy()
    weights = (impostors / counts(sample).clip(min=1))[strata(sample)]
    # On these faces, the method's own threshold for `rate` may accept more than `rate`.
    deployed_rate = np.average(of_sample[1].numpy() >= method.threshold(rate), weights=weights)
    tail_share = min(TAIL_MARGIN * max(rate, deployed_rate), LONGEST_TAIL / impostors.sum(), 0.5)
    cut = np.quantile(scores, 1 - tail_share, weights=weights, method="inverted_cdf") + CLEARANCE
    tail, of_tail = _above(faces, method, float(cut))
    strangers = ~faces.with_pairs(tail).same
    tail, rest = tail[strangers], sample[scores < cut]
    weights = ((impostors - counts(tail)) / counts(rest).clip(min=1))[strata(rest)]
    pairs = torch.cat([genuine, tail, rest])
    weights = np.concatenate([np.ones(len(pairs) - len(rest)), weights])
    of_genuine = method.on_cpu(faces.with_pairs(genuine)) if len(genuine) else of_tail[:, :0]
    found = torch.cat([of_genuine, of_tail[:, strangers], of_sample[:, scores < cut]], 1)
    return CountedPairs(faces.with_pairs(pairs), groups, weights), found


def _above(faces: LabelledPairs, method: Fitted, cut: float) -> tuple[Tensor, Tensor]:
    """The pairs that score `cut` or more, and their `Fitted.on_cpu`. Calibrators use the scan."""
    if (calibrator := method.calibrator) is None:
        blocks = ((p, method.on_cpu(faces.with_pairs(p))) for p in _every_pair(faces) if len(p))
        kept = [(pairs[both[0] >= cut], both[:, both[0] >= cut]) for pairs, both in blocks]
        return torch.cat([pairs for pairs, _ in kept]), torch.cat([both for _, both in kept], 1)
    device, own = calibrator.device, calibrator.formula()
    formula, table = (
        COSINES if isinstance(calibrator, Baseline) else own,
        faces.embeddings.to(device),
    )
    described = scan.describe(formula, table)
    if faces.reference is None:
        pairs, scores = scan.above(formula, described, cut)
    else:
        sides = [mask.nonzero()[:, 0] for mask in (faces.reference, ~faces.reference)]
        first, second = (scan.take(described, rows.to(device)) for rows in sides)
        places, scores = scan.above(formula, first, cut, second)
        pairs = torch.stack([rows[place] for rows, place in zip(sides, places.T, strict=True)], 1)
    log_odds = scores
    if formula is not own:
        states = scan.describe(own, table).states[pairs.T.to(device)]
        log_odds = own.log_odds(scores.to(device), *states).detach().cpu()
    return pairs, torch.stack([scores, log_odds]).double()


def _every_pair(faces: LabelledPairs) -> Iterator[Tensor]:
    count = len(faces.people)
    for start in range(0, count, step := max(BLOCK // count, 1)):
        pairs = torch.triu_indices(min(step, count - start), count, start + 1).T
        yield _across(faces, pairs + torch.tensor([start, 0]))


def _genuine_pairs(faces: LabelledPairs) -> Tensor:
    people, rows = faces.people.sort(stable=True)
    steps = range(1, max(int(people.bincount().max()), 2))
    pairs = [torch.stack([rows[:-n], rows[n:]], 1)[people[:-n] == people[n:]] for n in steps]
    return _across(faces, torch.cat(pairs))


def _impostors(faces: LabelledPairs, pairs: Tensor) -> Tensor:
    return _across(faces, pairs[faces.people[pairs[:, 0]] != faces.people[pairs[:, 1]]])


def _across(faces: LabelledPairs, pairs: Tensor) -> Tensor:
    if (reference := faces.reference) is None:
        return pairs
    return pairs[reference[pairs[:, 0]] != reference[pairs[:, 1]]]
