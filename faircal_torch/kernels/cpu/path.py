"""The fused CPU path: hands tensors to the numba loops, on as many threads as torch uses."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..formula import AS_IS, COSINES, OFFSET, Described, Formula, Output
from . import loops as cpu_loops
from . import pairs as cpu_pairs
from .formulas import tabulate_curve
from .nearest import build_screen
from .offsets import pack_offset_model
from .threads import count_shares, share_out
from .vectors import pack

NAME = "numba"

COPIED_AT_ONCE = 1 << 20  # values of rows that are not yet contiguous float32
PAIRS_TO_ALIGN = 40  # per face: enough to repay a copy of the table that starts on a cache line
LARGEST_COPY = 1 << 27  # bytes of such a table
STATE_COST = 24  # for each value of a face, in bytes that could be read in that time
FEW_ROWS = 128  # of a matrix: too few to repay the packing of its columns

_models = WeakIdKeyDictionary()  # by a formula's first tensor: its sources' bytes, and the model


def chunk_size(width: int, device: torch.device) -> int:
    """Rows per call: the loop needs no memory that grows with them."""
    return 1 << 24


def pair_chunk_size(table: Tensor) -> int:
    """Pairs per call. Each takes 16 bytes: 32 MiB in all, or half as much as a large table.

    The more pairs are sorted together, the more often a row is used while it is in cache.
    """
    return min(max(1 << 21, table.numel() // 8), 1 << 26)


def score_rows(formula: Formula, z1: Tensor, z2: Tensor, output: Output) -> Tensor:
    """`[B]` scores of the rows of `z1` with the rows of `z2`."""
    out = np.empty(len(z1), np.float32)
    loop = partial(
        cpu_loops.score_rows, finishing(formula, output), _model(formula), formula.state_width
    )
    size = len(out) if _is_ready(z1) and _is_ready(z2) else max(1, COPIED_AT_ONCE // z1.shape[1])
    for start in range(0, len(out), size):
        a, b = (_array(z if size >= len(out) else z[start : start + size]) for z in (z1, z2))
        share_out(
            count_shares(len(a), 2 * STATE_COST * z1.shape[1]),
            loop,
            a,
            b,
            out[start : start + size],
        )
    return torch.from_numpy(out)


def describe(formula: Formula, table: Tensor) -> Described:
    """The lengths and states of an embedding table."""
    vectors = _array(table)
    scales = np.empty(len(table), np.float32)
    states = np.empty((len(table), formula.state_width), np.float32)
    loop = partial(cpu_loops.describe, _model(formula))
    share_out(count_shares(len(table), STATE_COST * table.shape[1]), loop, vectors, scales, states)
    return Described(*map(torch.from_numpy, (vectors, scales, states)))


def score_pairs(formula: Formula, faces: Described, pairs: Tensor, output: Output) -> Tensor:
    """`[P]` scores of pairs of rows."""
    vectors, scales, states = map(_array, faces)
    is_worth_a_copy = len(pairs) > PAIRS_TO_ALIGN * len(scales) and vectors.nbytes <= LARGEST_COPY
    if is_worth_a_copy and vectors.ctypes.data % 64:  # as with most of numpy's arrays
        vectors = _aligned_copy(faces.vectors)
    last = None if formula is COSINES and output == AS_IS else finishing(formula, output)
    rows = pairs.long().contiguous().numpy()
    return torch.from_numpy(cpu_pairs.score_pairs(last, vectors, scales, states, rows))


def score_matrix(formula: Formula, a: Described, b: Described, output: Output) -> Tensor:
    """`[M, N]` scores of every face of `a` with every face of `b`."""
    # numpy asks for huge pages, which make a large result much cheaper to touch the first time.
    out = np.empty((len(a.scales), len(b.scales)), np.float32)
    down, across = out.shape[1], 1
    if len(out) < min(FEW_ROWS, out.shape[1]):
        a, b, down, across = b, a, across, down
    vectors, *rest = map(_array, b)
    last, panels = finishing(formula, output), pack(vectors)
    loop = partial(cpu_loops.score_matrix, last, panels, *rest, out.ravel(), across)
    starts = down * np.arange(len(a.scales))
    threads = count_shares(len(starts), max(vectors.nbytes // 8, 4 * vectors.shape[1]))
    share_out(threads, loop, *map(_array, a), starts)
    return torch.from_numpy(out)


def _array(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True) if _is_ready(tensor) else _aligned_copy(tensor)


def _is_ready(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32 and tensor.is_contiguous()


def _aligned_copy(tensor: Tensor) -> np.ndarray:
    """In float32, and in numpy's memory for the sake of its huge pages."""
    raw = np.empty(tensor.numel() + 16, np.float32)
    copy = raw[-raw.ctypes.data % 64 // 4 :][: tensor.numel()].reshape(tensor.shape)
    if _is_ready(tensor):  # not by torch, whose threads are lost in a forked process
        share_out(count_shares(len(copy), copy[:1].nbytes), np.copyto, copy, _array(tensor))
    else:
        torch.from_numpy(copy).copy_(tensor.detach())
    return copy


def _model(formula: Formula) -> cpu_loops.Model:
    """The formula's tensors as the loops read them, built again only when they change."""
    assert formula.fused is not None
    *tensors, _ = formula.fused
    sources = [*map(_array, tensors)]
    built_from, model = _models.get(tensors[0], (None, None))
    if model is None or not all(map(bytearray.__eq__, built_from, sources)):
        sources = [source.copy() for source in sources]
        build: Any = pack_offset_model if formula.fused.kind == OFFSET else build_screen
        model = build(*sources)
        _models[tensors[0]] = [*map(bytearray, sources)], model  # bytes are the quickest to compare
    return model


def finishing(formula: Formula, output: Output) -> tuple:
    """The first argument of `formulas.finish`."""
    kind, constants = formula.for_kernels()
    table = tabulate_curve(_array(constants))[None] if kind == OFFSET else _array(constants)
    # In three dimensions it has one type, so there is one compiled loop.
    return kind, np.atleast_3d(table), np.float32(output.shift), bool(output.log_odds)
