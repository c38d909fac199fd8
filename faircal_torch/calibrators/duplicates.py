"""Who is likely the same person: under two names, or in photos with no names at all."""

import math

import torch
from torch import Tensor

from ..core.people import people_from_pairs, person_means
from ..kernels import scan
from ..kernels.formula import COSINES, Formula

NEIGHBOURS = 10
USUAL_NEIGHBOURS = slice(3, None)  # these are strangers even for someone with a few accounts
FEWEST_WITH_TWO_PHOTOS = 5
MOST_ROUNDS = 10
DOUBT = 4.0  # joining two strangers hides an error, which is worse than leaving one person in two
STRAY = 6.0  # log-odds short of joining
CERTAINTY = 0.9  # that two names are one person, before they are treated so


def find_duplicates(unit: Tensor, people: Tensor) -> Tensor:
    """`[S, 2]` numbers of people who are likely one, from faces `[N, D]` and their people `[N]`.

    Two people's margin is the mean cosine between their photos, less that to their other close
    neighbours. Strangers' margins thin out exponentially, and one person's are known from those
    with several photos. Only what strangers cannot explain is a duplicate, so look-alikes stay.

    Example:
        >>> embeddings, people, _ = synthetic_faces(n_people=100, photos=6, width=128)
        >>> people[:3] = 100  # half of the first person's photos, under another name
        >>> find_duplicates(embeddings, people)
        tensor([[  0, 100]])
    """
    numbers, people = people.unique(return_inverse=True)
    photos = people.bincount()
    several = photos > 1
    if len(numbers) <= NEIGHBOURS + 1 or several.sum() < FEWEST_WITH_TWO_PHOTOS:
        return numbers.new_empty(0, 2)
    means = person_means(unit, people.to(unit.device))
    faces, lengths = scan.describe(COSINES, means), means.norm(dim=1).cpu()
    cosines, rows = (found.cpu() for found in scan.top(COSINES, faces, faces, NEIGHBOURS + 1))
    own = torch.arange(len(rows))[:, None].expand_as(rows)
    cross = (cosines * lengths[:, None] * lengths[rows]).masked_fill(rows == own, -math.inf)
    usual = cross.topk(NEIGHBOURS).values[:, USUAL_NEIGHBOURS].mean(1)
    genuine = ((photos * lengths.square() - 1) / (photos - 1) - usual)[several]

    keys, first = (own.minimum(rows) * len(rows) + own.maximum(rows)).flatten().sort(stable=True)
    first = first[keys.diff(prepend=keys.new_full((1,), -1)) != 0]
    margins = (cross - (usual[:, None] + usual[rows]) / 2).flatten()[first]
    margins, order = margins.topk(len(rows))
    suspects = first[order[_beyond_strangers(margins, genuine)]]
    pairs = torch.stack([own.flatten()[suspects], rows.flatten()[suspects]], dim=1)
    return numbers[pairs.sort(1).values]


def guess_identities(formula: Formula, unit: Tensor, even_odds: float) -> Tensor:
    """`[N]` person numbers for faces with no names, by a calibrator's formula.

    Each face starts as a person. In each round every person joins the neighbour whom their photos
    most resemble on average, if Bayes' rule favours it: someone with n of the N photos is n / N
    likely to be in any other. Photos that may be strays of someone with many more get -1.

    Args:
        even_odds: The log-odds of a pair that is evidence for neither answer.
    """
    people = torch.arange(len(unit))
    for turn in range(MOST_ROUNDS):
        means, photos = person_means(unit, people.to(unit.device)), people.bincount()
        faces, lengths = scan.describe(formula, means), means.norm(dim=1)
        directions = scan.describe(COSINES, means)
        cosines, rows = scan.top(COSINES, directions, directions, min(NEIGHBOURS, len(means)))
        cross = cosines * lengths[:, None] * lengths[rows]
        log_odds = formula.log_odds(cross, faces.states[:, None], faces.states[rows]).cpu()
        own, rows = torch.arange(len(means)), rows.cpu()
        log_odds += (photos[rows] / (DOUBT * len(unit))).log() - even_odds
        best, place = log_odds.masked_fill(rows == own[:, None], -math.inf).max(1)
        if not (best > 0).any() or turn == MOST_ROUNDS - 1:
            break
        people = merge(people, torch.stack([own, rows[own, place]], dim=1)[best > 0])
    stray = ((log_odds > -STRAY) & (photos[rows] >= 3 * photos[:, None])).any(1)
    return people.masked_fill(stray[people], -1)


def merge(people: Tensor, duplicates: Tensor) -> Tensor:
    """`people` `[N]`, numbered afresh with each two `duplicates` `[S, 2]` as one."""
    return people_from_pairs(int(people.max()) + 1, duplicates)[people].unique(return_inverse=True)[
        1
    ]


def _beyond_strangers(margins: Tensor, genuine: Tensor) -> Tensor:
    """Which of the highest margins, falling, belong to one person: a mixture of two, by EM."""
    excess = (margins - margins[-1]).double()
    middle = genuine.median()
    spread = (1.4826 * (genuine - middle).abs().median()).clamp(min=0.03)
    # A copy of a folder is closer to it than other photos are, so the upper side does not fall.
    shortfall = ((middle - margins) / spread).clamp(min=0).double()
    one_person = -shortfall.square() / 2 - (spread * math.sqrt(2 * math.pi)).log()
    belief = (margins > middle - spread).double()
    if middle - spread < margins[len(margins) // 2]:  # this model cannot tell, and nor can we
        return torch.zeros_like(margins, dtype=torch.bool)
    for _ in range(30):
        share = (belief.sum() + 0.1) / (len(belief) + 1)
        scale = (((1 - belief) * excess).sum() / (1 - belief).sum()).clamp(min=1e-6)
        belief = (share.logit() + one_person + excess / scale + scale.log()).sigmoid()
    return belief > CERTAINTY
