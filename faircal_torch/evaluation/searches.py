"""False alarms and misses per search, by the group of the person who is searched for.

In each test fold, one photo of each person is enrolled. Another of their photos is searched for
twice: as it is, which may miss them, and with them taken out, which may find a stranger.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.labels import Labels
from ..core.pairs import LabelledPairs
from ..core.people import rank_within
from .bootstrap import Draws, intervals
from .counts import Array, Indices, ratio
from .groups import Groups
from .methods import Fitted

MOST_ENROLLED = 2000


class Searches(NamedTuple):
    """One method's `Q` searches in one fold.

    Attributes:
        people: `[Q]` who was searched for.
        members: `[G, Q]`, true where that person is in the group at each position of `Groups`.
        stranger: `[Q]` the best score of anyone else.
        own: `[Q]` the score of their own enrolled photo; NaN if they have no second photo.
        enrolled: The size of the gallery.
    """

    people: Indices
    members: np.ndarray
    stranger: Array
    own: Array
    enrolled: int


def search_fold(method: Fitted, test: LabelledPairs, groups: Groups) -> Searches:
    """Enrol the people of a test fold, and search for each."""
    if not test.named:
        raise InputError(
            "rates per search need to know who is who: give the columns id1 and id2, or a folder "
            "for each person (in Python, identities=)"
        )
    enrolled, probes = _choose_photos(test)
    labels = {name: Labels(test.groups_of_faces(name), g.names) for name, g in test.groups.items()}
    faces = replace(test, sampled=True, groups=labels, folds=None)
    scores = torch.cat(
        [
            method.score(faces.with_pairs(torch.cartesian_prod(some, enrolled)))[0].detach().cpu()
            for some in probes.split(MOST_ENROLLED // 2)
        ]
    ).view(len(probes), len(enrolled))
    own = scores.diagonal().where(probes != enrolled, torch.nan)
    stranger = scores.fill_diagonal_(-torch.inf).amax(1)
    members = groups.of_faces(test)[:, probes.numpy()]
    others, theirs = (values.double().numpy() for values in (stranger, own))
    return Searches(test.people[probes].numpy(), members, others, theirs, len(enrolled))


def _choose_photos(test: LabelledPairs) -> tuple[Tensor, Tensor]:
    """`[Q]` twice: each person's enrolled photo, if possible a reference one, and their probe."""
    rows = torch.arange(len(test.people)) if test.sampled else test.pairs.unique()
    people, generator = test.people[rows], torch.Generator().manual_seed(test.seed)
    keys = torch.randperm(len(rows), generator=generator)
    if test.reference is not None:
        keys -= test.reference[rows] * len(rows)
    first, last = (rank_within(people, sign * keys) == 0 for sign in (1, -1))
    chosen = torch.randperm(int(first.sum()), generator=generator)[:MOST_ENROLLED]
    enrolled, probes = (rows[end][people[end].argsort()][chosen] for end in (first, last))
    return enrolled, probes


def search_table(
    folds: Sequence[Searches], groups: Groups, draws: Draws, fpir: float, min_errors: int
) -> pl.DataFrame:
    """Each group's rates, in percent, at the threshold that gives `fpir` over all searches.

    A row has `attribute`, `group`, `metric` ("fpir" for false alarms, "fnir" for misses), `value`,
    `low`, `high`, `searches` and `enrolled`, the mean size of a gallery. A rate that cannot rest on
    `min_errors` errors is null.
    """
    people, members, stranger, own = (
        np.concatenate(parts, axis=-1) for parts in zip(*(fold[:4] for fold in folds), strict=True)
    )
    weights, order = draws[people % len(draws)].astype(float), np.argsort(-stranger)
    allowed = (weights[order].cumsum(0) <= fpir * weights.sum(0)).sum(0)
    rejected = stranger[order[allowed]]  # `[S]`, the highest score that sets off no alarm
    enrolled, frames = round(np.mean([fold.enrolled for fold in folds])), []
    for metric, counted, wrong in (
        ("fpir", members, stranger[:, None] > rejected),
        ("fnir", members & ~np.isnan(own), own[:, None] <= rejected),
    ):
        errors, searches = counted @ (weights * wrong), counted @ weights
        figures = 100 * intervals(ratio(errors, searches)).clip(0, 1)
        evidence = searches[:, 0] * (fpir if metric == "fpir" else 1)
        figures[np.maximum(evidence, errors[:, 0]).clip(max=fpir * len(people)) < min_errors] = (
            np.nan
        )
        columns = {
            "attribute": pl.Series(
                [*map(groups.attribute_at, range(len(members)))], dtype=pl.String
            ),
            "group": pl.Series(groups.names, dtype=pl.String),
            "metric": metric,
            **dict(zip(("value", "low", "high"), figures.T, strict=True)),
            "searches": counted.sum(1),
            "enrolled": enrolled,
        }
        frames.append(pl.DataFrame(columns, nan_to_null=True))
    return pl.concat(frames)
