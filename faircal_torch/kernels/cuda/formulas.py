"""The calibrators' pair formulas in Triton. `first` and `second` point at states, and broadcast."""

import triton
import triton.language as tl

from .. import formula, state_layout

BETA, PIECEWISE = tl.constexpr(formula.BETA), tl.constexpr(formula.PIECEWISE)
RAW, OFFSET = tl.constexpr(formula.RAW), tl.constexpr(formula.OFFSET)
MAX_COSINE = tl.constexpr(formula.MAX_COSINE)
MIN_PROBABILITY = tl.constexpr(formula.MIN_PROBABILITY)
SATURATED = tl.constexpr(formula.SATURATED)
KNOT_COUNT = tl.constexpr(formula.KNOT_COUNT)
CLUSTER_SIZE_INDEX = tl.constexpr(state_layout.CLUSTER_SIZE_INDEX)
BETA_A_INDEX = tl.constexpr(state_layout.BETA_A_INDEX)
BETA_B_INDEX = tl.constexpr(state_layout.BETA_B_INDEX)
BETA_C_INDEX = tl.constexpr(state_layout.BETA_C_INDEX)
MAP_ROW_INDEX = tl.constexpr(state_layout.MAP_ROW_INDEX)
OFFSET_INDEX = tl.constexpr(state_layout.OFFSET_INDEX)


@triton.jit
def finish(
    cosine: tl.tensor, first: tl.tensor, second: tl.tensor, finishing: tl.tuple
) -> tl.tensor:
    """Scores from cosines. `finishing` is a `path.Finishing`."""
    if finishing.KIND == BETA:
        log_odds = _beta(cosine, first, second)
    elif finishing.KIND == PIECEWISE:
        row1, row2 = tl.load(first + MAP_ROW_INDEX), tl.load(second + MAP_ROW_INDEX)
        p1 = _look_up(cosine, row1, finishing.constants, finishing.MAPS, finishing.KNOTS)
        p2 = _look_up(cosine, row2, finishing.constants, finishing.MAPS, finishing.KNOTS)
        n1, n2 = tl.load(first + CLUSTER_SIZE_INDEX), tl.load(second + CLUSTER_SIZE_INDEX)
        log_odds = tl.log((n1 * p1 + n2 * p2) / (n1 * (1 - p1) + n2 * (1 - p2)))
    elif finishing.KIND == OFFSET:
        log_odds = _interpolate(finishing.constants, _compute_raw_scores(cosine, first, second))
    elif finishing.KIND == RAW:
        log_odds = _compute_raw_scores(cosine, first, second)
    else:
        log_odds = cosine
    scores = log_odds + finishing.shift
    if finishing.as_log_odds == 0:
        scores = tl.sigmoid(clamp(scores, -87.0, 87.0))
    return tl.where(cosine == cosine, scores, cosine)  # a clamp loses NaN


@triton.jit
def clamp(x: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def _beta(cosine: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """The steps are those of `cpu.formulas._beta`, which explains them."""
    rest = 0.5 - 0.5 * clamp(cosine, -MAX_COSINE, MAX_COSINE)
    x = 1 - rest
    log_x, log_rest = tl.log(x) + ((1 - x) - rest), tl.log(rest)
    l1 = _compute_beta_log_odds(first, log_x, log_rest)
    l2 = _compute_beta_log_odds(second, log_x, log_rest)
    excess = tl.maximum(tl.minimum(l1, l2), SATURATED) + tl.minimum(tl.maximum(l1, l2), -SATURATED)
    odds1 = tl.exp(clamp(l1 - excess, -2 * SATURATED, 2 * SATURATED))
    odds2 = tl.exp(clamp(l2 - excess, -2 * SATURATED, 2 * SATURATED))
    weight1 = tl.load(first + CLUSTER_SIZE_INDEX) / (odds1 + 1)
    weight2 = tl.load(second + CLUSTER_SIZE_INDEX) / (odds2 + 1)
    return tl.log((weight1 * odds1 + weight2 * odds2) / (weight1 + weight2)) + excess


@triton.jit
def _compute_beta_log_odds(state: tl.tensor, log_x: tl.tensor, log_rest: tl.tensor) -> tl.tensor:
    a, b = tl.load(state + BETA_A_INDEX), tl.load(state + BETA_B_INDEX)
    return a * log_x - b * log_rest + tl.load(state + BETA_C_INDEX)


@triton.jit
def _look_up(
    cosine: tl.tensor, row: tl.tensor, knots: tl.tensor, MAPS: tl.constexpr, KNOTS: tl.constexpr
) -> tl.tensor:
    values = knots + MAPS * KNOTS
    left = clamp(row, 0, MAPS - 1).to(tl.int32) * KNOTS + tl.zeros(cosine.shape, tl.int32)
    step = tl.full([], KNOTS // 2, tl.int32)
    while step > 0:
        left = tl.where(tl.load(knots + left + step) < cosine, left + step, left)
        step = step // 2
    right = tl.where(left % KNOTS < KNOTS - 1, left + 1, left)
    start, low = tl.load(knots + left), tl.load(values + left)
    part = clamp((cosine - start) / tl.maximum(tl.load(knots + right) - start, 1e-30), 0.0, 1.0)
    value = low + (tl.load(values + right) - low) * part
    return clamp(value, MIN_PROBABILITY, 1 - MIN_PROBABILITY)


@triton.jit
def _compute_raw_scores(cosine: tl.tensor, first: tl.tensor, second: tl.tensor) -> tl.tensor:
    return cosine - (tl.load(first + OFFSET_INDEX) + tl.load(second + OFFSET_INDEX))


@triton.jit
def _interpolate(curve: tl.tensor, values: tl.tensor) -> tl.tensor:
    """`offset_formula.interpolate`. `curve` points at contiguous `[2, KNOT_COUNT]` knots."""
    below = tl.minimum(values - tl.load(curve + 1), 0.0)
    result = tl.load(curve + KNOT_COUNT + 1) + _compute_slope(curve) * below
    for knot in tl.static_range(1, KNOT_COUNT - 2):
        start, stop = tl.load(curve + knot), tl.load(curve + knot + 1)
        result += _compute_slope(curve + knot) * (clamp(values, start, stop) - start)
    last = curve + (KNOT_COUNT - 2)
    return result + _compute_slope(last) * tl.maximum(values - tl.load(last), 0.0)


@triton.jit
def _compute_slope(knot: tl.tensor) -> tl.tensor:
    """The slope of the segment that starts at `knot`, a pointer into a curve's first row."""
    rise = tl.load(knot + KNOT_COUNT + 1) - tl.load(knot + KNOT_COUNT)
    return rise / (tl.load(knot + 1) - tl.load(knot))
