"""The fused CUDA path: launches the Triton kernels. Nothing here waits for the device."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.language import constexpr

from ..formula import PIECEWISE, Described, Formula, Output
from . import loops
from .model import model_of

NAME = "triton"

# Two of these share a multiprocessor of an H100, so one splits rows while the other multiplies.
DENSE = {"ROWS": 64, "DEPTH": 32, "num_warps": 4, "num_stages": 3}
GATHER = {"ROWS": 32, "DEPTH": 128, "num_warps": 4}
MATRIX = {"ROWS": 128, "COLUMNS": 64, "DEPTH": 32, "num_warps": 8}
PIECEWISE_MATRIX = {"ROWS": 16, "COLUMNS": 32, "num_warps": 4}  # its search needs the registers


class Finishing(NamedTuple):
    """What `formulas.finish` reads. The numbers are floats, on which Triton does not specialise."""

    constants: Tensor | None
    shift: float
    as_log_odds: float
    KIND: constexpr
    STATE_WIDTH: constexpr
    MAPS: constexpr
    KNOTS: constexpr


def chunk_size(width: int, device: torch.device) -> int:
    """Rows per launch, which bounds the working memory."""
    return max(1, (1 << 28) // width)


def pair_chunk_size(table: Tensor) -> int:
    """Pairs per launch."""
    return 1 << 25


def score_rows(formula: Formula, z1: Tensor, z2: Tensor, output: Output) -> Tensor:
    """`[B]` scores of the rows of `z1` with the rows of `z2`."""
    out = z1.new_empty(len(z1), dtype=torch.float32)
    states = out.new_empty(2 * len(out), formula.state_width)
    model, last = model_of(formula), finishing(formula, output)
    blocks = triton.cdiv(len(out), DENSE["ROWS"])
    launch(loops.score_rows, blocks, z1, z2, states, out, len(out), model, last, **DENSE)
    return out


def describe(formula: Formula, table: Tensor) -> Described:
    """The lengths and states of an embedding table."""
    scales = table.new_empty(len(table), dtype=torch.float32)
    faces = Described(table.contiguous(), scales, scales.new_empty(len(table), formula.state_width))
    blocks, model = triton.cdiv(len(table), 2 * DENSE["ROWS"]), model_of(formula)
    launch(loops.describe, blocks, *faces, len(table), model, **DENSE)
    return faces


def score_pairs(formula: Formula, faces: Described, pairs: Tensor, output: Output) -> Tensor:
    """`[P]` scores of pairs of rows."""
    out = faces.scales.new_empty(len(pairs))
    blocks, last = triton.cdiv(len(out), GATHER["ROWS"]), finishing(formula, output)
    launch(loops.score_pairs, blocks, *faces, pairs, out, len(out), last, **GATHER)
    return out


def score_matrix(formula: Formula, a: Described, b: Described, output: Output) -> Tensor:
    """`[M, N]` scores of every face of `a` with every face of `b`."""
    out, last = a.scales.new_empty(len(a.scales), len(b.scales)), finishing(formula, output)
    tiles = MATRIX | PIECEWISE_MATRIX if last.KIND.value == PIECEWISE else MATRIX
    down, across = map(triton.cdiv, out.shape, (tiles["ROWS"], tiles["COLUMNS"]))
    launch(loops.score_matrix, down * across, *a, *b, out, *out.shape, last, **tiles)
    return out


def finishing(formula: Formula, output: Output) -> Finishing:
    """The last argument of `formulas.finish`."""
    kind, constants = formula.for_kernels()
    sizes = constants.shape[1:] if kind == PIECEWISE else (0, 0)
    return Finishing(
        constants.contiguous() if constants.numel() else None,
        *map(float, (output.shift, output.log_odds)),
        *map(constexpr, (kind, formula.state_width, *sizes)),
    )


def launch(kernel: Any, blocks: int, table: Tensor, /, *arguments: Any, **settings: Any) -> None:
    """Run `blocks` programs of a kernel whose first argument is an embedding table."""
    dense = (x.contiguous() if isinstance(x, Tensor) else x for x in (table, *arguments))
    with torch.cuda.device_of(table):
        kernel[(blocks,)](*dense, WIDTH=table.shape[1], enable_fp_fusion=True, **settings)
