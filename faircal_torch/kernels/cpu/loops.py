"""The fused CPU loops. Each works through its part of the output in blocks that stay in cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import overload

from ...core.checks import LONGEST, SHORTEST
from .formulas import BLOCK, broadcast_state, copy_state, finish
from .jit import inline, kernel, summing_kernel
from .nearest import Screen, nearest_states
from .offsets import PackedOffsetModel, compute_offset_states
from .simd import COLUMNS, FACES, LINE, ROWS, f32, tile
from .vectors import Array, aligned, dot

Model = Screen | PackedOffsetModel

BAND = 16 * ROWS  # matrix rows that share one pass over the panels


@inline
def _inverse_length(square: np.float32) -> np.float32:
    return f32(1) / np.sqrt(square) if SHORTEST**2 < square < LONGEST**2 else f32(np.nan)


def _find_states(model: Model, vectors: Array, scales: Array, states: Array) -> None:
    """Compiles to a call of the kernel for this kind of model."""


@overload(_find_states, strict=False)
def _kernel_for(model: Any, vectors: Any, scales: Any, states: Any) -> Callable[..., None]:
    own_states = nearest_states if model.instance_class is Screen else compute_offset_states

    def find(model: Model, vectors: Array, scales: Array, states: Array) -> None:
        own_states(model, vectors, scales, states)

    return find


@kernel
def describe(model: Model, vectors: Array, scales: Array, states: Array) -> None:
    """Each row's inverse length and state."""
    for start in range(0, len(vectors), FACES):
        stop = min(start + FACES, len(vectors))
        for i in range(start, stop):
            scales[i] = _inverse_length(dot(vectors, i, vectors, i))
        _find_states(model, vectors[start:stop], scales[start:stop], states[start:stop])


@summing_kernel
def score_rows(
    finishing: tuple, model: Model, parts: int, z1: Array, z2: Array, out: Array
) -> None:
    """Scores of the rows of `z1` with the rows of `z2`, each of which leaves memory once."""
    cosines, scales1, scales2 = np.empty(FACES, f32), np.empty(FACES, f32), np.empty(FACES, f32)
    states, first, second = aligned(FACES, parts), aligned(parts, FACES), aligned(parts, FACES)
    for start in range(0, len(out), FACES):
        a, b = z1[start : start + FACES], z2[start : start + FACES]
        for i in range(len(a)):
            square1, square2, product = f32(0), f32(0), f32(0)
            for d in range(a.shape[1]):
                square1 += a[i, d] * a[i, d]
                square2 += b[i, d] * b[i, d]
                product += a[i, d] * b[i, d]
            scales1[i], scales2[i] = _inverse_length(square1), _inverse_length(square2)
            cosines[i] = product * scales1[i] * scales2[i]
        for vectors, scales, block in ((a, scales1, first), (b, scales2, second)):
            _find_states(model, vectors, scales, states)
            for i in range(len(a)):
                copy_state(states, i, block, i)
        finish(finishing, cosines, first, second, out[start : start + FACES])


@inline
def _multiply(band: Array, height: int, panels: Array, left: int, size: int, out: Array) -> None:
    """`out[:height, :size]` becomes the products of `band` with the packed faces from `left` on."""
    for first in range(0, size, COLUMNS):
        panel = (left + first) // COLUMNS
        for row in range(0, height, ROWS):
            # The next panel loads behind the first few tiles of this one.
            upcoming = (panel + 1) * COLUMNS + min(row // ROWS * LINE, COLUMNS - LINE)
            upcoming *= band.shape[1]
            tile(band, row, panels[panel], size - first, out, first, panels, upcoming)


@kernel
def score_matrix(
    finishing: tuple, panels: Array, b_scales: Array, b_states: Array, out: Array, step: int,
    vectors: Array, scales: Array, states: Array, starts: Array,
) -> None:  # fmt: skip
    """Scores of every row of `vectors` with every face packed in `panels`.

    That of row r and face j goes to `out[starts[r] + j * step]`.
    """
    band, products = aligned(BAND, vectors.shape[1]), aligned(BAND, BLOCK)
    scores = aligned(1, BLOCK)[0]
    first, second = aligned(states.shape[1], BLOCK), aligned(states.shape[1], BLOCK)
    for top in range(0, len(vectors), BAND):
        height = min(BAND, len(vectors) - top)
        for r in range(height):
            for d in range(vectors.shape[1]):
                band[r, d] = vectors[top + r, d] * scales[top + r]
        for left in range(0, len(b_scales), BLOCK):
            size = min(BLOCK, len(b_scales) - left)
            _multiply(band, height, panels, left, size, products)
            for i in range(size):
                copy_state(b_states, left + i, second, i)
            lengths = b_scales[left:]
            for r in range(height):
                for i in range(size):
                    products[r, i] *= lengths[i]
                broadcast_state(states, top + r, first)
                line = out[starts[top + r] + left * step :]
                target = line if step == 1 else scores
                finish(finishing, products[r], first, second, target[:size])
                for i in range(0 if step == 1 else size):
                    line[np.uint64(i * step)] = scores[i]
