"""The calibrators' pair formulas in numba, over a block of pairs.

`first` and `second` are `[S, BLOCK]`: one row per part of the state, so that every loop vectorises.
"""

import numpy as np

from ..formula import (
    BETA,
    KNOT_COUNT,
    MAX_COSINE,
    MIN_PROBABILITY,
    OFFSET,
    PIECEWISE,
    RAW,
    SATURATED,
)
from ..state_layout import (
    BETA_A_INDEX,
    BETA_B_INDEX,
    BETA_C_INDEX,
    CLUSTER_SIZE_INDEX,
    CLUSTER_STATE_WIDTH,
    MAP_ROW_INDEX,
    OFFSET_INDEX,
    OFFSET_STATE_WIDTH,
)
from .jit import inline, kernel
from .simd import clamp, exp, f32, log
from .vectors import Array

BLOCK = 256  # pairs that go through a formula together


@inline
def copy_row(rows: Array, row: int, block: Array, column: int, count: int) -> None:
    """Copy `rows[row, :count]` to `block[:count, column]`."""
    # A constant `count` and unsigned indices make this a few plain moves.
    source, target = np.uint64(row), np.uint64(column)
    for index in range(count):
        block[index, target] = rows[source, index]


@inline
def copy_state(states: Array, row: int, block: Array, column: int) -> None:
    """Copy one face's state, if it has one, into a column of a block."""
    if states.shape[1] == OFFSET_STATE_WIDTH:
        copy_row(states, row, block, column, OFFSET_STATE_WIDTH)
    elif states.shape[1] == CLUSTER_STATE_WIDTH:
        copy_row(states, row, block, column, CLUSTER_STATE_WIDTH)


@inline
def broadcast_state(states: Array, row: int, block: Array) -> None:
    """Copy one face's state into every column of a block."""
    for index in range(states.shape[1]):
        value = states[row, index]
        for i in range(BLOCK):
            block[index, i] = value


def tabulate_curve(curve: Array) -> Array:
    """The `[2, KNOT_COUNT]` knots of a calibration curve, with a third row of slopes."""
    table = np.zeros((3, KNOT_COUNT), f32)
    table[:2], differences = curve, curve[:, 1:] - curve[:, :-1]
    table[2, :-1] = differences[1] / differences[0]
    return table


@kernel
def finish(finishing: tuple, cosines: Array, first: Array, second: Array, out: Array) -> None:
    """Turn `len(out)` cosines into scores."""
    kind, constants, shift, as_log_odds = finishing
    if kind == BETA and not as_log_odds and shift == 0:
        _beta_probabilities(cosines, first, second, out)
        return
    if kind == OFFSET:
        for i in range(len(out)):
            out[i] = _interpolate(constants, _compute_raw_score(cosines, first, second, i)) + shift
    elif kind == RAW:
        for i in range(len(out)):
            out[i] = _compute_raw_score(cosines, first, second, i) + shift
    elif kind in (BETA, PIECEWISE):
        if kind == BETA:
            _beta(cosines, first, second, out)
        else:
            _piecewise(constants, cosines, first, second, out)
        # `log` reads bits and loses a NaN; the cosine puts it back.
        for i in range(len(out)):
            out[i] = out[i] + shift if cosines[i] == cosines[i] else f32(np.nan)
    else:
        for i in range(len(out)):
            out[i] = cosines[i] + shift
    if not as_log_odds:
        for i in range(len(out)):
            out[i] = _sigmoid(out[i])


@inline
def beta_features(cosine: float) -> tuple[float, float]:
    rest = f32(0.5) - f32(0.5) * clamp(cosine, -MAX_COSINE, MAX_COSINE)
    x = f32(1) - rest
    # The last term restores what rounding x lost, which matters where cosines are all near 1.
    return log(x) + ((f32(1) - x) - rest), log(rest)


@inline
def compute_beta_log_odds(states: Array, i: int, log_x: float, log_rest: float) -> float:
    """The log-odds by the beta map in column `i` of `states`."""
    a, b, c = states[BETA_A_INDEX, i], states[BETA_B_INDEX, i], states[BETA_C_INDEX, i]
    return a * log_x - b * log_rest + c


@inline
def _beta_maps(cosines: Array, first: Array, second: Array, i: int) -> tuple[float, float]:
    """The log-odds of a pair by each of its faces' maps."""
    log_x, log_rest = beta_features(cosines[i])
    l1 = compute_beta_log_odds(first, i, log_x, log_rest)
    return l1, compute_beta_log_odds(second, i, log_x, log_rest)


@inline
def _beta(cosines: Array, first: Array, second: Array, out: Array) -> None:
    for i in range(len(out)):
        l1, l2 = _beta_maps(cosines, first, second, i)
        # Where both maps are saturated the same way, set the excess aside: nothing overflows.
        excess = max(min(l1, l2), f32(SATURATED)) + min(max(l1, l2), f32(-SATURATED))
        odds1 = exp(clamp(l1 - excess, -2 * SATURATED, 2 * SATURATED))
        odds2 = exp(clamp(l2 - excess, -2 * SATURATED, 2 * SATURATED))
        n1, n2 = first[CLUSTER_SIZE_INDEX, i], second[CLUSTER_SIZE_INDEX, i]
        # The blended odds are the two odds, weighted by each cluster's chance of "different".
        weight1, weight2 = n1 * (odds2 + f32(1)), n2 * (odds1 + f32(1))
        out[i] = log((weight1 * odds1 + weight2 * odds2) / (weight1 + weight2)) + excess


@inline
def _beta_probabilities(cosines: Array, first: Array, second: Array, out: Array) -> None:
    """The blend itself, which takes a third less work than by way of its log-odds."""
    for i in range(len(out)):
        l1, l2 = _beta_maps(cosines, first, second, i)
        p1, p2 = _sigmoid(l1), _sigmoid(l2)
        n1, n2 = first[CLUSTER_SIZE_INDEX, i], second[CLUSTER_SIZE_INDEX, i]
        blend = (n1 * p1 + n2 * p2) / (n1 + n2)
        out[i] = min(blend, f32(1)) if cosines[i] == cosines[i] else f32(np.nan)


@inline
def _sigmoid(log_odds: float) -> float:
    return f32(1) / (f32(1) + exp(clamp(-log_odds, -87, 87)))


@kernel
def _piecewise(maps: Array, cosines: Array, first: Array, second: Array, out: Array) -> None:
    map1 = _look_up(maps, cosines[: len(out)], first[MAP_ROW_INDEX])
    map2 = _look_up(maps, cosines[: len(out)], second[MAP_ROW_INDEX])
    for i in range(len(out)):
        n1, n2 = first[CLUSTER_SIZE_INDEX, i], second[CLUSTER_SIZE_INDEX, i]
        p1, p2 = map1[i], map2[i]
        out[i] = log((n1 * p1 + n2 * p2) / (n1 * (f32(1) - p1) + n2 * (f32(1) - p2)))


@kernel
def _look_up(maps: Array, cosines: Array, clusters: Array) -> Array:
    """The probability of each cosine in its cluster's map."""
    length = maps.shape[2]
    knots, values = maps[0].ravel(), maps[1].ravel()
    left, found = np.empty(len(cosines), np.uint32), np.empty(len(cosines), f32)
    for i in range(len(cosines)):
        left[i] = min(np.uint32(clusters[i]), maps.shape[1] - 1) * length
    step = length >> 1
    while step:  # all searches advance together, so their loads overlap
        for i in range(len(cosines)):
            left[i] += step * (knots[np.uint32(left[i] + step)] < cosines[i])
        step >>= 1
    for i in range(len(cosines)):
        low = left[i]
        high = np.uint32(low + ((low + 1) & (length - 1) != 0))
        part = clamp((cosines[i] - knots[low]) / max(knots[high] - knots[low], f32(1e-30)), 0, 1)
        value = values[low] + (values[high] - values[low]) * part
        found[i] = clamp(value, MIN_PROBABILITY, 1 - MIN_PROBABILITY)
    return found


@inline
def _compute_raw_score(cosines: Array, first: Array, second: Array, i: int) -> float:
    return cosines[i] - (first[OFFSET_INDEX, i] + second[OFFSET_INDEX, i])


@inline
def _interpolate(table: Array, value: float) -> float:
    """`offset_formula.interpolate`. `table[0]` is from `tabulate_curve`. NaN stays NaN."""
    last = KNOT_COUNT - 2
    result = table[0, 1, 1] + table[0, 2, 0] * clamp(value - table[0, 0, 1], -np.inf, 0)
    for knot in range(1, last):
        start, stop = table[0, 0, knot], table[0, 0, knot + 1]
        result += table[0, 2, knot] * (clamp(value, start, stop) - start)
    return result + table[0, 2, last] * clamp(value - table[0, 0, last], 0, np.inf)
