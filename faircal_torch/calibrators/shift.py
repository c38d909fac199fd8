"""A cheap check of whether new faces are like those of the calibration set.

It compares three averages, and allows for the chance differences between two samples of people.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..core.pairs import LabelledPairs
from ..core.people import guess_people
from .clustering import shared_directions

MAX_PEOPLE = 2048  # of the calibration set
MAX_FACES = 1024  # of the new ones
MIN_PEOPLE = 10  # among the new faces
MIN_CALIBRATION_PEOPLE = 20
N_DIRECTIONS = 8
PEOPLE_PER_DIRECTION = 200  # with fewer, the directions would give away who they came from
POWER_STEPS = 3

# Differences smaller than these are not worth a warning, however certain they are.
MEAN_TOLERANCE = 0.01  # the squared distance between the means, over the variance
TOLERANCE = 1.0  # of the other averages, in standard deviations between people
STANDARD_ERRORS = 4.0  # how far beyond chance a difference must be
LEAST_SPREAD = 0.02  # where the mean face is near zero, all radii are nearly the same

# Faces count as one person's if they are this many standard deviations closer than strangers.
SAME_PERSON = 4.0
MAX_SAME_PERSON_COSINE = 0.6
OVERCOUNT = 1.2
FOLDERS_PER_PERSON = 5  # with more than this, the model takes strangers for one person


@dataclass(frozen=True)
class Shift:
    """The result of `Calibrator.check_shift`. `str()` gives it as a sentence.

    Attributes:
        differences: What differs from the calibration set, in words.
        too_few: Why there was too little to go on, if that is so.
        score: The largest difference over its limit, so that above 1 is unlike. Chance widens the
            limits for few people. NaN if nothing could be measured.
        distance: Between the two mean faces, in standard deviations between people, less what
            chance explains. It does not grow with the number of faces.
    """

    differences: tuple[str, ...] = ()
    too_few: str | None = None
    score: float = field(default=math.nan, compare=False)
    distance: float = field(default=math.nan, compare=False)

    @property
    def unlike(self) -> bool:
        """Whether the faces are clearly unlike those of the calibration set."""
        return bool(self.differences)

    def __str__(self) -> str:
        if self.unlike:
            return (
                f"These faces are unlike the calibration set (shift score {self.score:.1f}): "
                f"{', and '.join(self.differences)}. "
                "Another model, poorer photos or another population can cause this. Probabilities "
                "and thresholds may mislead; fit on faces like these."
            )
        if self.too_few:
            return f"Too few to tell if these faces are like the calibration set: {self.too_few}."
        return f"These faces look like those of the calibration set (shift score {self.score:.1f})."


class _Figures(NamedTuple):
    """The numbers at the head of a profile. The mean face and the main directions follow."""

    people: float
    stranger_spread: float  # of the cosine between two people, seen from the mean face
    variance: float
    radius: float  # these two are the averages of `_measure`
    alignment: float
    radius_spread: float  # between people
    alignment_spread: float


def profile(data: LabelledPairs) -> Tensor:
    """The aggregates that `check` needs, as one flat tensor; empty for too few people."""
    if data.n_people < MIN_CALIBRATION_PEOPLE:
        return torch.empty(0)
    # A random photo of each person, since the first or last is often of a kind of its own.
    rows = _shuffled(len(data.people))
    turn = torch.arange(len(rows))
    last = turn[: data.n_people].scatter_reduce(0, data.people[rows], turn, "amax")
    faces = data.embeddings[rows[last[_shuffled(len(last))[:MAX_PEOPLE]]]]
    mean = faces.mean(0)
    faces -= mean

    # Directions fit the people that they came from too well, so others are measured along them.
    count = min(N_DIRECTIONS, faces.shape[1] // 2, len(faces) * 3 // 4 // PEOPLE_PER_DIRECTION)
    first, second = faces.tensor_split([len(faces) * 3 // 4 if count else 0])
    directions = _main_directions(first, count) if count else first
    # A new face has no part in the mean, so it lies a little further from it than these do.
    second = second * math.sqrt((len(faces) + 1) / (len(faces) - 1))
    spreads, means = torch.std_mean(_measure(second, directions), dim=0)
    some = normalize(second[:256])
    strangers = (some @ some.T).fill_diagonal_(0).square().sum() / (len(some) * (len(some) - 1))
    variance = second.square().sum(1).mean()
    figures = _Figures(len(faces), *map(float, (strangers.sqrt(), variance, *means, *spreads)))
    return torch.cat([mean.new_tensor(figures), mean, directions.flatten()])


def is_profile(tensor: Tensor, width: int) -> bool:
    """Whether `profile` could have given this for embeddings of this width."""
    vectors, rest = divmod(tensor.numel() - len(_Figures._fields), width)
    whole = tensor.ndim == 1 and vectors > 0 and not rest and tensor[0] > 0 and tensor[1] >= 0
    return tensor.shape == (0,) or bool(whole)


def check(
    profile: Tensor, embeddings: Tensor, names: Sequence[str] = (), is_poor: Tensor | None = None
) -> Shift:
    """Compare usable embeddings `[N, D]`, of any length, with a calibration set's `profile`.

    Degraded images all look like one identity, whose deviation would pass for chance. The
    directories in `names`, and the `[N]` mask `is_poor`, each distinguish the two cases.
    """
    if len(embeddings) < MIN_PEOPLE:
        return Shift(too_few=f"there are fewer than {MIN_PEOPLE} of them")
    if not len(profile):
        return Shift(too_few=f"it had fewer than {MIN_CALIBRATION_PEOPLE} people")
    head, vectors = profile.cpu().tensor_split([len(_Figures._fields)])
    usual, vectors = _Figures(*head.tolist()), vectors.view(-1, embeddings.shape[1])
    rows = _shuffled(len(embeddings))[:MAX_FACES]
    faces = normalize(embeddings[rows.to(embeddings.device)].cpu().double(), eps=0).float()
    poor = rows < 0 if is_poor is None else is_poor[rows]
    faces -= vectors[0]

    least_cosine = min(SAME_PERSON * usual.stranger_spread, MAX_SAME_PERSON_COSINE)
    person = guess_people(faces, least_cosine)
    # A few poor photos of one person must not pass for more people.
    if (poor_share := float(poor.float().mean())) > 0.5:
        person = torch.where(poor, -1 - rows, person).unique(return_inverse=True)[1]
    n_people = int(person.max()) + 1
    folders = [names[row].replace("\\", "/").rpartition("/")[0] for row in rows.tolist() if names]
    folder = torch.from_numpy(np.unique(folders or [""] * len(rows), return_inverse=True)[1])
    # Counted by photo, one much-photographed person can make a difference. Counted by person, so
    # can a kind of photo that misleads the guess. So it must show however the faces are counted.
    weights = torch.stack([_equal_shares(unit) for unit in (person, folder, rows)])
    # The variance of a difference, over one person's. Some people may still be counted twice.
    chance = OVERCOUNT / n_people + 1 / usual.people

    # By chance the squared distance is chi-squared, with 1 / stranger_spread^2 degrees of freedom.
    squared = float((weights @ faces).square().sum(1).min()) / max(usual.variance, 1e-12)
    allowed = chance * (1 + math.sqrt(2) * STANDARD_ERRORS * usual.stranger_spread) ** 1.5
    distance = math.sqrt(max(squared - chance, 0))
    gaps = weights @ _measure(faces, vectors[1:]) - faces.new_tensor(
        [usual.radius, usual.alignment]
    )
    radius, alignment = (min(gap, key=abs) for gap in gaps.T.tolist())
    margin = TOLERANCE + STANDARD_ERRORS * math.sqrt(chance + 1 / usual.people)
    average = f"their average is {distance:.2f} standard deviations away"
    if poor_share >= 0.1:
        average += f" ({poor_share:.0%} are poor photos)"
    side = f"they are {'further from' if radius > 0 else 'nearer to'} its average"
    scores = {
        average: math.sqrt(squared / max(chance + MEAN_TOLERANCE, allowed)),
        side: abs(radius) / (margin * max(usual.radius_spread, LEAST_SPREAD)),
        "they vary in other directions": (
            abs(alignment) / (margin * max(usual.alignment_spread, LEAST_SPREAD))
        ),
    }
    if (n_folders := len(set(folders))) >= MIN_PEOPLE > n_people:
        merged = f"the model sees only {n_people} people in {n_folders} folders"
        scores[merged] = n_folders / (FOLDERS_PER_PERSON * n_people)

    differences = tuple(words for words, score in scores.items() if score > 1)
    too_few = None
    if not differences and n_people < MIN_PEOPLE:
        too_few = f"to this model they look like fewer than {MIN_PEOPLE} different people"
    return Shift(differences, too_few, max(scores.values()), distance)


def _equal_shares(unit: Tensor) -> Tensor:
    """Weights of the faces that sum to 1, and to the same for each unit."""
    return normalize(1 / unit.bincount()[unit], p=1, dim=0)


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _main_directions(faces: Tensor, count: int) -> Tensor:
    """A few orthonormal directions of high variance, by power iteration."""
    axes = torch.randn(faces.shape[1], count, generator=torch.Generator().manual_seed(0))
    axes = axes.to(faces)
    for _ in range(POWER_STEPS):
        axes = torch.linalg.qr(faces.T @ (faces @ axes)).Q
    return shared_directions(faces, axes.T)


def _measure(faces: Tensor, directions: Tensor) -> Tensor:
    """`[N, 2]` logs: of each centred face's squared length, and of its share along `directions`."""
    squares = torch.linalg.vecdot(faces, faces).clamp(min=1e-12)
    shares = (faces @ directions.T).square().sum(1) / squares
    return torch.stack([squares, shares.clamp(min=1e-12)], dim=1).log()
