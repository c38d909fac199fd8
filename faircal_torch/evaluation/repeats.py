"""Finding the rows of a list that repeat a pair, and so add no evidence."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import polars as pl
import torch
from torch import Tensor

from ..core.errors import InputError
from ..core.pairs import LabelledPairs
from ..core.people import rank_within

SCORE_TOLERANCE = 1e-5  # relative; a matcher's rounding can depend on the order of the two images
MIN_DISTINCT_ROWS = 100  # the counts of this many rows share a divisor with a chance of 2**-100
MAX_CHANCE_FRACTION = 0.05  # of the rows that are dropped, those expected to be equal by chance


def find_first_occurrences(
    image_ids: Tensor, data: LabelledPairs, scores: Mapping[str, Tensor]
) -> Tensor:
    """`[P]`, false for a row whose two images `[P, 2]`, in either order, are in an earlier row.

    Raises:
        InputError: If two such rows differ in `same`, in a group or in one of the `[P]` scores.
    """
    lower, upper = _sort_sides(image_ids)
    keys = lower * (upper.max(initial=0) + 1) + upper
    if not _count_equal_pairs(keys):
        return torch.ones(len(keys), dtype=torch.bool)
    _, first_indices, inverse = np.unique(keys, return_index=True, return_inverse=True)
    first = torch.from_numpy(first_indices[inverse])
    conflicts = {"`same`": data.same != data.same[first]}
    for attribute in data.groups:
        codes = data.groups_of_pairs(attribute).sort(1).values
        conflicts[attribute] = (codes != codes[first]).any(1)
    for name, values in scores.items():
        conflicts[name] = ~values.isclose(values[first], SCORE_TOLERANCE, 0, equal_nan=True)
    for name, is_conflict in conflicts.items():
        if is_conflict.any():
            index = int(is_conflict.nonzero()[0])
            raise InputError(
                f"the pairs at indices {int(first[index])} and {index} (from 0) name the same two "
                f"images but differ in {name}. Rows with such a conflict: "
                f"{int(is_conflict.sum()):,}. Keep one row for each pair."
            )
    return first == torch.arange(len(first))


def find_original_rows(
    data: LabelledPairs, scores: Mapping[str, Tensor]
) -> tuple[Tensor, list[str]]:
    """`[P]`, false for a copied row of a score table that names no images; and notes.

    Equal rows can be different pairs with tied scores, and dropping those would bias the rates. So
    rows count as copies only where chance cannot explain them.
    """
    score_keys = _hash_rows([values.numpy() for values in scores.values()])
    identity_keys = _hash_rows(_sort_sides(data.pairs) if data.named else [data.same.numpy()])
    group_keys = (_hash_rows(_sort_sides(data.groups_of_pairs(name))) for name in data.groups)
    keys = _hash_rows([data.same.numpy(), score_keys, identity_keys, *group_keys])
    distinct_keys, counts = np.unique(keys, return_counts=True)
    copy_count = int(np.gcd.reduce(counts)) if len(counts) >= MIN_DISTINCT_ROWS else 1
    if len(counts) == len(keys) or (copy_count == 1 and not data.named):
        return torch.ones(len(keys), dtype=torch.bool), []
    occurrence = _count_earlier_occurrences(keys, distinct_keys[counts > 1])
    # If the whole table is there `copy_count` times, keeping one copy changes no rate.
    is_original = occurrence % copy_count == 0
    is_scored = is_original & ~np.any([values.isnan().numpy() for values in scores.values()], 0)
    is_repeat, notes = is_scored & (occurrence > 0), []
    if data.named and (repeat_count := int(is_repeat.sum())):
        chance_count = sum(
            _estimate_chance_ties(identity_keys[rows], score_keys[rows], ~is_repeat[rows])
            for rows in (is_scored & (data.same.numpy() == label) for label in (False, True))
            if is_repeat[rows].any()
        )
        if chance_count <= MAX_CHANCE_FRACTION * repeat_count:
            is_original &= ~is_repeat
        else:
            notes.append(
                f"{repeat_count:,} rows have the identities and the score of an earlier row. "
                "Different pairs can tie that often by chance, so these count as different pairs."
            )
    return torch.from_numpy(is_original), notes


def describe_repeats(row_count: int, pair_count: int) -> list[str]:
    """A note on the rows that were dropped, if any were."""
    note = (
        f"{row_count - pair_count:,} of {row_count:,} rows repeat an earlier pair. Each pair "
        "counts once."
    )
    return [note] if pair_count < row_count else []


def _hash_rows(columns: Sequence[np.ndarray]) -> np.ndarray:
    return pl.DataFrame(list(columns), orient="col").hash_rows().to_numpy()


def _count_earlier_occurrences(keys: np.ndarray, repeated_keys: np.ndarray) -> np.ndarray:
    """`[P]`: the number of earlier rows with the same key."""
    indices = pl.Series(keys).is_in(pl.Series(repeated_keys).implode()).arg_true().to_numpy()
    owners = torch.from_numpy(keys[indices].view(np.int64))
    occurrence = np.zeros(len(keys), np.int32)
    occurrence[indices] = rank_within(owners, torch.arange(len(owners)))
    return occurrence


def _estimate_chance_ties(
    identity_keys: np.ndarray, score_keys: np.ndarray, is_distinct: np.ndarray
) -> float:
    """The expected number of ties between different pairs of images of the same two identities.

    The probability of a tie is measured between the distinct rows of different identities.
    """
    comparison_count = math.comb(int(is_distinct.sum()), 2)
    comparison_count -= _count_equal_pairs(identity_keys[is_distinct])
    probability = (_count_equal_pairs(score_keys[is_distinct]) + 1) / (comparison_count + 1)
    return probability * _count_equal_pairs(identity_keys)


def _count_equal_pairs(keys: np.ndarray) -> int:
    counts = np.unique(keys, return_counts=True)[1]
    return int(counts @ (counts - 1)) // 2


def _sort_sides(codes: Tensor) -> tuple[np.ndarray, np.ndarray]:
    first, second = codes.numpy().T
    return np.minimum(first, second), np.maximum(first, second)
