"""Proven limits on a pair's score that cost less than the score, for screening a scan."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .formula import BETA, COSINES, PIECEWISE, RAW_SCORES, Described, Formula, exact_product
from .state_layout import BETA_A_INDEX, BETA_B_INDEX

SLACK = 1e-3  # of a score: ten times what rounding can cost a formula
WIDEST = 1 << 15  # embeddings whose int8 products still fit an int32
TERM_COUNT = 4
STEP, OFFSET, ERROR, LENGTH = range(TERM_COUNT)
RUN = 128  # values of a narrow sketch whose products go into two 16-bit sums


class Sketch(NamedTuple):
    """Unit embeddings, less a common centre, rounded to int8.

    By Cauchy-Schwarz, the cosine of two faces is at most the product of their levels and steps,
    plus both offsets, plus each one's error times the other's length.

    Attributes:
        levels: `[N, D]` int8.
        terms: `[N, TERM_COUNT]` step, offset, error and length; NaN for a face with no direction.
        centre: `[D]`. Any centre is right, and the faces' mean makes the limit tightest.
    """

    levels: Tensor
    terms: Tensor
    centre: Tensor


def sketch(faces: Described, centre: Tensor | None = None, *, narrow: bool = False) -> Sketch:
    """The sketch of these faces. Two sketches can be compared if they have one `centre`.

    A `narrow` one is coarser, for CPUs that sum products in 16 bits.
    """
    vectors, scales = faces.vectors, faces.scales[:, None]
    count, width = vectors.shape
    if centre is None:
        some = slice(None, None, count // 1024 + 1)
        centre = (vectors[some] * scales[some]).nanmean(0).nan_to_num()
    levels, terms = torch.empty_like(vectors, dtype=torch.int8), scales.new_empty(count, TERM_COUNT)
    size = max(1, (1 << 18 if vectors.is_cpu else 1 << 25) // width)
    for start in range(0, count, size):
        rows = slice(start, start + size)
        rest = torch.addcmul(-centre, vectors[rows], scales[rows])
        largest = rest.abs().amax(1, keepdim=True).clamp_(min=1e-20)
        step = _narrow_step(rest, largest) if narrow else largest / 127
        levels[rows] = rounded = (rest / step).round_().nan_to_num_()
        error = torch.addcmul(rest, rounded, step, value=-1).norm(dim=1)
        offset = torch.linalg.vecdot(rest + centre / 2, centre) + rounding(width)
        terms[rows] = torch.stack([step[:, 0], offset, error, rest.norm(dim=1) + error], dim=1)
    return Sketch(levels, terms, centre)


def rounding(width: int) -> float:
    """The most that float32 sums can lose: in a sketch, in its limit, and in a cosine."""
    return (width + 8) * 2.0**-22


def _narrow_step(rest: Tensor, largest: Tensor) -> Tensor:
    """A step with which 16 bits hold two products with 128 added, and the products of half a run.

    The first takes levels up to 79. The second takes a length up to 181, the root of 32,767, of
    which rounding may take 4. A half is every other two values.
    """
    squares = pad(rest.square(), (0, -rest.shape[1] % RUN)).view(len(rest), -1, RUN)
    halves = (torch.arange(RUN)[:, None] // 2 % 2 == torch.arange(2)).to(rest)
    longest = exact_product(squares, halves.T).flatten(1).amax(1, keepdim=True).sqrt()
    return torch.maximum(largest / 79, longest / 176.9)


def rises(formula: Formula, faces: Described) -> bool:
    """Whether the log-odds of these faces are known never to fall as a cosine rises."""
    if formula.fused is None:
        return formula is COSINES or formula is RAW_SCORES
    kind, constants = formula.for_kernels()
    if kind == BETA:
        return not (faces.states[:, [BETA_A_INDEX, BETA_B_INDEX]] < 0).any()
    return kind != PIECEWISE or bool((constants[1].diff() >= 0).all())


def find_min_cosines(formula: Formula, faces: Described, min_score: float) -> Tensor:
    """`[N]` cosines below which a FairCal scores each face under `min_score` with its own state.

    A blend of two maps is at most the higher one. So a pair reaches `min_score` only above the
    lower of its faces' two cosines, which are found by bisection.
    """
    low, step = torch.full_like(faces.scales, -2), 2.0
    for _ in range(13):
        is_below = formula.log_odds(low + step, faces.states, faces.states) < min_score - SLACK
        low, step = low + step * is_below, step / 2
    return (low - 1e-5).masked_fill(low == -2, -torch.inf)
