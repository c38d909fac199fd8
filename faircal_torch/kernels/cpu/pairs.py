"""Scores of listed pairs in numba, multiplied in an order that suits the cache.

Read in the list's order, both rows of each pair would come from memory, at several times the cost
of their product. So the pairs are sorted into the cells of a grid. A cell's earlier faces lie in a
long block of rows, which stays in cache while the short blocks of the later faces pass in order.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from ..state_layout import CLUSTER_STATE_WIDTH
from .formulas import BLOCK, copy_state, finish
from .gathers import AHEAD, STATES, gather_states, pair_products
from .jit import kernel
from .simd import LANES, LINE, prefetch
from .threads import count_shares, share_out
from .vectors import Array, aligned

SHORT, LONG = 1 << 11, 1 << 15  # float32 values in each block, unless that makes too many cells
LONGEST = 1 << 22  # values of a long block that stays in the last cache, at least
MAX_CELLS, PAIRS_PER_CELL = 1 << 18, 32  # beyond these, sorting costs more than it saves


class Grid(NamedTuple):
    """Long blocks have `2**long` rows, short ones `2**short`."""

    long: int
    short: int
    n_long: int
    n_short: int


def score_pairs(
    finishing: tuple | None, vectors: Array, scales: Array, states: Array, pairs: Array
) -> Array:
    """`[P]` scores of int64 `pairs`. With no `finishing` they are cosines, which compile sooner."""
    count, width = len(pairs), vectors.shape[1]
    threads = count_shares(count, 64)
    # In one piece, which the C library keeps for the next chunk. Two would be mapped afresh.
    room = np.empty((3, count + BLOCK + AHEAD), np.uint32)
    ordered, scores = room[:2].reshape(-1, 2), room[2].view(np.float32)
    places = _sort(_grid(len(vectors), width, count), pairs, ordered, threads)
    multiply = partial(_multiply, vectors, scales, ordered, scores)
    share_out(count_shares(count, 4 * width), multiply, np.arange(0, count, BLOCK))
    if finishing is not None:
        share_out(threads, partial(_finish, finishing, states), ordered[:count], scores[:count])
    share_out(threads, partial(_look_up, scores.view(np.uint32)), places)
    return places.view(np.float32)


def _grid(n_faces: int, width: int, n_pairs: int) -> Grid:
    n_cells = max(1, min(MAX_CELLS, n_pairs // PAIRS_PER_CELL))
    short, long, longest = (max(1, n // width).bit_length() - 1 for n in (SHORT, LONG, LONGEST))
    # A large table gets the longest blocks only if each would meet most later faces.
    is_dense = 2 * n_pairs << longest >= n_faces**2
    n_long = (n_faces >> longest) + 1 if is_dense else 1
    short = max(short, (n_faces // max(1, n_cells // n_long)).bit_length())
    n_short = (n_faces >> short) + 1
    long = max(long, (n_faces // (n_cells // n_short)).bit_length())
    return Grid(long, short, (n_faces >> long) + 1, n_short)


def _sort(grid: Grid, pairs: Array, ordered: Array, threads: int) -> Array:
    """Fill `ordered` by cell, earlier row first, then with zeros. Returns where each pair went."""
    places = np.empty(len(pairs), np.uint32)
    counts = np.zeros((threads, grid.n_long * grid.n_short), np.uint32)
    share_out(threads, partial(_find_cells, grid), pairs, places, counts)
    # Each thread writes its own stretch of each cell.
    starts = counts.T.cumsum(dtype=np.uint32).reshape(-1, threads).T.copy() - counts
    ordered[len(pairs) :] = 0
    share_out(threads, partial(_move_to_cells, ordered), pairs, places, starts)
    return places


@kernel
def _find_cells(grid: Grid, pairs: Array, cells: Array, counts: Array) -> None:
    """Each pair's cell. `counts[0]` counts them."""
    for p in range(len(pairs)):
        earlier, later = min(pairs[p, 0], pairs[p, 1]), max(pairs[p, 0], pairs[p, 1])
        cell = np.uint32((earlier >> grid.long) * grid.n_short + (later >> grid.short))
        cells[p] = cell
        counts[0, cell] += 1


@kernel
def _move_to_cells(ordered: Array, pairs: Array, cells: Array, starts: Array) -> None:
    """Write the pairs to `ordered`, from `starts[0]` on. Their `cells` become their places."""
    for p in range(len(pairs)):
        prefetch(ordered, 2 * starts[0, cells[np.uint64(min(p + 32, len(pairs) - 1))]])
        i, j, cell = pairs[p, 0], pairs[p, 1], cells[p]
        cells[p] = place = starts[0, cell]
        starts[0, cell] = place + 1
        ordered[place, 0], ordered[place, 1] = min(i, j), max(i, j)


@kernel
def _multiply(vectors: Array, scales: Array, pairs: Array, cosines: Array, firsts: Array) -> None:
    """The cosines of a whole block of pairs from each of `firsts`."""
    width = vectors.shape[1]
    for first in firsts:
        for at in range(first, first + BLOCK, LANES):
            pair_products(vectors, pairs, at, cosines)
        some, found = pairs[first:], cosines[first:]
        for d in range(width - width % LINE, width):
            for p in range(BLOCK):
                found[p] += vectors[some[p, 0], d] * vectors[some[p, 1], d]
        for p in range(BLOCK):
            found[p] = found[p] * scales[some[p, 0]] * scales[some[p, 1]]


@kernel
def _finish(finishing: tuple, states: Array, pairs: Array, scores: Array) -> None:
    """Turn the cosines in `scores` into scores. Valid rows must follow the last of `pairs`."""
    parts, cosines = states.shape[1], aligned(1, BLOCK)[0]
    first, second = aligned(parts, BLOCK), aligned(parts, BLOCK)
    for start in range(0, len(pairs), BLOCK):
        some, out = pairs[start : start + BLOCK], scores[start : start + BLOCK]
        for p in range(len(out)):
            cosines[p] = out[p]
        if parts == CLUSTER_STATE_WIDTH:
            for at in range(0, len(out), STATES):
                gather_states(states, some, at, 0, first)
                gather_states(states, some, at, 1, second)
        else:
            for p in range(len(out)):
                copy_state(states, some[p, 0], first, p)
                copy_state(states, some[p, 1], second, p)
        finish(finishing, cosines, first, second, out)


@kernel
def _look_up(values: Array, places: Array) -> None:
    """Replace each place by the value there."""
    for p in range(len(places)):
        places[p] = values[places[p]]
