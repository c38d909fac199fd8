"""The bootstrap by person: counting pairs in all samples at once, and the samples' intervals."""

import numpy as np
from numpy.typing import NDArray

from ..kernels.cpu.jit import kernel
from .counts import Array, Indices

LEVELS = (0.025, 0.975)
MOST_UNITS = 2**15  # more people than this are resampled in sets
Draws = NDArray[np.uint8]


def resample_people(n_people: int, n_resamples: int, seed: int) -> Draws:
    """`[people, 1 + n_resamples]`, how often each person is drawn. Sample 0 is the data itself.

    Person p has row `p % len(draws)`: very many people share rows, and are drawn together.
    """
    generator, n_people = np.random.default_rng(seed), min(n_people, MOST_UNITS)
    draws = np.ones((1 + n_resamples, n_people), dtype=np.uint8)
    for sample in draws[1:]:
        sample[:] = np.bincount(generator.integers(n_people, size=n_people), minlength=n_people)
    return np.ascontiguousarray(draws.T)


def count_in_samples(
    slots: Indices, n_slots: int, people: Indices, weights: Array, draws: Draws
) -> Array:
    """`[n_slots, S]`: the pairs in each slot, in each sample.

    A pair occurs once for each draw of its person, or for each pairing of its two people's draws.

    Args:
        slots: `[P]`.
        people: `[P, 2]`.
        weights: `[P]`, the number of pairs that each stands for.
    """
    totals = np.zeros((n_slots, draws.shape[1]), np.float32)  # twice as fast as float64
    _add_pairs(totals, slots, people.astype(np.int32, copy=False) % len(draws), weights, draws)
    counts = totals.astype(float)
    counts[:, 0] = np.bincount(slots, weights, n_slots)
    return counts


@kernel
def _add_pairs(
    totals: NDArray, slots: Indices, people: Indices, weights: Array, draws: Draws
) -> None:
    for pair in range(len(slots)):
        total, weight = totals[slots[pair]], np.float32(weights[pair])
        first, second = draws[people[pair, 0]], draws[people[pair, 1]]
        if people[pair, 0] == people[pair, 1]:
            for sample in range(len(total)):
                total[sample] += weight * np.float32(first[sample])
        else:
            for sample in range(len(total)):
                total[sample] += weight * np.float32(first[sample]) * np.float32(second[sample])


def intervals(values: Array) -> Array:
    """`[M, S]` to `[M, 3]`: each figure, and the two ends of its interval.

    The bootstrap percentiles are centred on the figure. Resampling adds noise to each group's
    rate, which inflates any measure of spread, so uncentred ones can miss the figure itself.
    """
    ordered, usable = np.sort(values[:, 1:]), np.isfinite(values[:, 1:]).sum(1, keepdims=True)
    ranks = np.rint(np.array([0.5, *LEVELS]) * (usable - 1)).astype(int)
    points = np.take_along_axis(np.pad(ordered, ((0, 0), (0, 1)), constant_values=np.nan), ranks, 1)
    # A figure that is undefined in many samples has no trustworthy interval.
    offsets = np.where(usable >= 0.9 * ordered.shape[1], points - points[:, :1], np.nan)
    offsets[:, 0] = 0
    return values[:, :1] + offsets
