"""The groups for which a threshold must hold: users' own, the kinds of face, and look-alikes."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..core.labels import Labels
from ..core.pairs import LabelledPairs
from ..core.people import person_means
from . import clustering
from .kinds import FEWEST_IN_KIND, LARGE_SHARE, find_kinds

KINDS = "kind of face"  # the attribute of `LabelledPairs.groups` that holds the kinds found
MIN_INTERSECTION_SIZE = 100  # identities, for its tail to be equalized
MAX_EQUALIZED_COUNT = 256  # groups; each costs a scan of its impostor pairs
REGIONS, PEOPLE_PER_REGION = (4, 12), 100


class Group(NamedTuple):
    """A name for messages, which of the `[N]` faces belong, and how many people they are."""

    name: str
    faces: Tensor
    size: int


class EqualizedGroup(NamedTuple):
    """`[N]` members, whose FPR should equal that of the other groups of their partition."""

    faces: Tensor
    partition_id: int


def with_kinds(data: LabelledPairs) -> LabelledPairs:
    """`data`, with the kinds of face among its groups. Only sampled pairs can stand for them."""
    if not data.sampled or not (kinds := find_kinds(_means(data), data.seed)).any():
        return data
    labels = Labels(kinds[data.people], [str(kind + 1) for kind in range(int(kinds.max()) + 1)])
    return replace(data, groups={**data.groups, KINDS: labels})


def given_groups(data: LabelledPairs) -> Iterator[Group]:
    """The groups of each of the user's attributes."""
    for labels in _list_attributes(data):
        yield from _groups(labels, data)


def list_intersections(data: LabelledPairs) -> Iterator[Group]:
    """The intersections of every two of the user's attributes, and of all of them."""
    attributes = _list_attributes(data)
    every = [reduce(_intersect, attributes)] if len(attributes) > 2 else []
    for labels in (*_intersect_pairwise(attributes), *every):
        yield from _groups(labels, data)


def found_kinds(data: LabelledPairs) -> Iterator[Group]:
    """The kinds of face that `with_kinds` found."""
    return _groups(_named(data, KINDS), data) if KINDS in data.groups else iter(())


def look_alike_groups(data: LabelledPairs, device: torch.device) -> Iterator[list[Group]]:
    """Face space cut into a few regions, and then into up to a dozen."""
    most = data.n_people // PEOPLE_PER_REGION if data.sampled else 0
    for count in sorted({min(count, most) for count in REGIONS} - {0, 1}):
        means = _means(data)
        centroids = clustering.kmeans(means, count, data.seed, device)
        cluster = clustering.nearest_centroid(means, centroids, device)
        yield list(_groups(Labels(cluster[data.people], ["look-alikes"] * count), data))


def list_partitions(data: LabelledPairs) -> list[Tensor]:
    """`[N]` group codes for each given attribute and for the latent groups; -1 where unknown."""
    return [data.groups_of_faces(attribute) for attribute in sorted(data.groups)]


def list_groups_to_equalize(data: LabelledPairs, strata: Tensor | None) -> list[EqualizedGroup]:
    """The given groups, their pairwise intersections and the latent groups, if large enough.

    `strata` `[N]` are the groups within which a pair list was drawn, if it was.
    """
    attributes = _list_attributes(data)
    candidates = [(labels, FEWEST_IN_KIND) for labels in attributes]
    candidates += [(labels, MIN_INTERSECTION_SIZE) for labels in _intersect_pairwise(attributes)]
    if strata is not None:
        candidates.append((Labels(strata, [""] * (int(strata.max()) + 1)), FEWEST_IN_KIND))
    partitions = [
        [group.faces for group in _groups(labels, data) if group.size >= min_size]
        for labels, min_size in candidates
    ]
    latent_groups = [group for group in found_kinds(data) if group.size >= FEWEST_IN_KIND]
    large = [group.faces for group in latent_groups if group.size >= LARGE_SHARE * data.n_people]
    small = [group.faces for group in latent_groups if group.size < LARGE_SHARE * data.n_people]
    if len(large) > 1:  # a single large one is a mixture of everyone else, and no reference
        large[0] = reduce(torch.logical_or, small, large[0])  # they were split off the largest
        partitions.append(large + small)
    groups: list[EqualizedGroup] = []
    for index, members in enumerate(partitions):
        if 1 < len(members) <= MAX_EQUALIZED_COUNT - len(groups):
            groups += [EqualizedGroup(faces, index) for faces in members]
    return groups


def _list_attributes(data: LabelledPairs) -> list[Labels]:
    return [_named(data, attribute) for attribute in data.groups if attribute != KINDS]


def _intersect_pairwise(attributes: list[Labels]) -> list[Labels]:
    return [_intersect(first, second) for first, second in combinations(attributes, 2)]


def _groups(labels: Labels, data: LabelledPairs) -> Iterator[Group]:
    sizes = _people_in(labels.codes, data, len(labels.names)).tolist()
    for code, (name, size) in enumerate(zip(labels.names, sizes, strict=True)):
        if size:
            yield Group(name, labels.codes == code, size)


def _named(data: LabelledPairs, attribute: str) -> Labels:
    prefix = "" if attribute == "group" else f"{attribute} "
    names = [prefix + name for name in data.groups[attribute].names]
    return Labels(data.groups_of_faces(attribute), names)


def _intersect(first: Labels, second: Labels) -> Labels:
    known, width = (first.codes >= 0) & (second.codes >= 0), len(second.names)
    keys, codes = (first.codes * width + second.codes)[known].unique(return_inverse=True)
    names = [f"{first.names[k // width]} and {second.names[k % width]}" for k in keys.tolist()]
    return Labels(torch.full_like(first.codes, -1).masked_scatter_(known, codes), names)


def _people_in(codes: Tensor, data: LabelledPairs, n_codes: int) -> Tensor:
    """The number of people with each code."""
    distinct = (codes * data.n_people + data.people)[codes >= 0].unique()
    return (distinct // data.n_people).bincount(minlength=n_codes)


def _means(data: LabelledPairs) -> Tensor:
    """Each person's mean face. The difference between the two conditions is no kind of face."""
    faces = data.embeddings
    if data.reference is not None:
        side = data.reference.long()
        faces = faces - (person_means(faces, side) - faces.mean(0))[side]
    return normalize(person_means(faces, data.people))
