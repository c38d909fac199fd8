"""Scoring in plain torch: what the fused paths are tested against.

It also serves small calls, float64, gradients, `torch.compile` and export.
"""

import torch
from torch import Tensor

from ..core.checks import LONGEST, SHORTEST
from .formula import Described, Formula, Output, exact_product

NAME = "torch"


def chunk_size(width: int, device: torch.device) -> int:
    """Rows per call: within the cache on a CPU, enough to fill the device elsewhere."""
    return max(1, (1 << 19 if device.type == "cpu" else 1 << 25) // width)


def pair_chunk_size(table: Tensor) -> int:
    """Pairs of rows of this table per call."""
    return chunk_size(table.shape[1], table.device)


def score_rows(formula: Formula, z1: Tensor, z2: Tensor, output: Output) -> Tensor:
    """`[B]` scores of the rows of `z1` with the rows of `z2`."""
    both = torch.cat([z1, z2])
    unit = both / _lengths(both)
    halves = [z1.shape[0]] * 2
    cosine = torch.linalg.vecdot(*unit.split_with_sizes(halves))
    return output.of(formula.log_odds(cosine, *formula.states(unit).split_with_sizes(halves)))


def describe(formula: Formula, table: Tensor) -> Described:
    """The lengths and states of an embedding table."""
    lengths = _lengths(table)
    table = table.to(lengths.dtype)
    if torch.compiler.is_compiling():
        states = formula.states(table / lengths)
    else:
        size = 4 * chunk_size(table.shape[1], table.device)
        parts = zip(table.split(size), lengths.split(size), strict=True)
        states = torch.cat([formula.states(part / length) for part, length in parts])
    return Described(table, 1 / lengths[:, 0], states)


def score_pairs(formula: Formula, faces: Described, pairs: Tensor, output: Output) -> Tensor:
    """`[P]` scores of pairs of rows."""
    a, b = (Described(*(x.index_select(0, rows) for x in faces)) for rows in pairs.unbind(1))
    cosine = torch.linalg.vecdot(a.vectors, b.vectors) * a.scales * b.scales
    return output.of(formula.log_odds(cosine, a.states, b.states))


def score_matrix(formula: Formula, a: Described, b: Described, output: Output) -> Tensor:
    """`[M, N]` scores of every face of `a` with every face of `b`."""

    def band(vectors: Tensor, scales: Tensor, states: Tensor) -> Tensor:
        cosine = exact_product(vectors * scales[:, None], b.vectors) * b.scales
        return output.of(formula.log_odds(cosine, states[:, None], b.states[None]))

    if torch.compiler.is_compiling() or a.scales.requires_grad or b.scales.requires_grad:
        return band(*a)
    scores = a.scales.new_empty(len(a.scales), len(b.scales))
    size = chunk_size(max(1, len(b.scales)), scores.device)
    for start in range(0, len(scores), size):
        scores[start : start + size] = band(*(part[start : start + size] for part in a))
    return scores


def stateless(table: Tensor) -> Described:
    """A table described for plain cosines."""
    scales = inverse_lengths(table)
    return Described(table, scales, scales.new_zeros(len(table), 0))


def inverse_lengths(table: Tensor) -> Tensor:
    """`[N]` one over each row's length; NaN for a row with no direction."""
    return 1 / _lengths(table)[:, 0]


def _lengths(vectors: Tensor) -> Tensor:
    """`[N, 1]`. float64 stays; every other type is worked in float32."""
    dtype = None if vectors.dtype in (torch.float32, torch.float64) else torch.float32
    lengths = torch.linalg.vector_norm(vectors, dim=-1, keepdim=True, dtype=dtype)
    return lengths.masked_fill(lengths != lengths.clamp(SHORTEST, LONGEST), torch.nan)
