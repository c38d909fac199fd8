"""Upper bounds on the scores of one probe with a block of faces, cheaper than the scores.

The faces' `terms` and states are `[parts, BLOCK]`.
"""

import numpy as np

from ..bounds import ERROR, LENGTH, OFFSET, STEP
from ..formula import MAX_COSINE
from ..state_layout import BETA_A_INDEX, BETA_B_INDEX, BETA_C_INDEX, OFFSET_INDEX
from .formulas import BLOCK, beta_features, compute_beta_log_odds
from .jit import inline
from .simd import clamp, f32
from .vectors import Array


@inline
def limit_cosines(
    probe_terms: Array, probe: int, terms: Array, products: Array, out: Array
) -> None:
    """From the products of levels, as `Sketch` explains."""
    step, offset = probe_terms[STEP, probe], probe_terms[OFFSET, probe]
    error, length = probe_terms[ERROR, probe], probe_terms[LENGTH, probe]
    for i in range(BLOCK):
        margin = error * terms[LENGTH, i] + length * terms[ERROR, i] + (offset + terms[OFFSET, i])
        out[i] = f32(products[i]) * (step * terms[STEP, i]) + margin


@inline
def subtract_offsets(terms: Array, states: Array) -> None:
    """Change `terms` so that `limit_cosines` bounds raw scores instead of cosines."""
    for i in range(terms.shape[1]):
        terms[OFFSET, i] -= states[OFFSET_INDEX, i]


@inline
def limit_beta_scores(cosines: Array, probes: Array, probe: int, block: Array, out: Array) -> None:
    """Bound the log-odds of beta maps, from bounds on the cosines. NaN stays NaN.

    A blend of two maps is at most the higher. Each is a ln x - b ln(1 - x) + c. Up to the block's
    highest x, ln x lies under its tangent there, and -ln(1 - x) under its chord.
    """
    a, b, c = probes[BETA_A_INDEX, probe], probes[BETA_B_INDEX, probe], probes[BETA_C_INDEX, probe]
    bits = np.int32(0)  # those of positive numbers are in order, and their maximum vectorises
    for i in range(len(out)):
        raised = cosines[i] + f32(1) if cosines[i] > f32(-1) else f32(0)
        bits = max(bits, f32(raised).view(np.int32))
    highest = clamp(np.int32(bits).view(f32) - f32(1 - 1e-6), -0.5, MAX_COSINE)
    (log_x, log_rest), scale = beta_features(highest), f32(1) / (f32(1) + highest)
    for i in range(len(out)):
        short = (highest - clamp(cosines[i], -MAX_COSINE, MAX_COSINE)) * scale
        first, second = log_x - short, log_rest - log_rest * short
        own = a * first - b * second + c
        other = compute_beta_log_odds(block, i, first, second)
        out[i] = own if own > other else other
