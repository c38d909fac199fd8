"""Small vector and matrix routines that the numba kernels share."""

import numpy as np

from .jit import inline, inline_sum, kernel
from .simd import COLUMNS, FACES, LINE, ROWS, f32, tile

Array = np.ndarray


@inline_sum
def dot(a: Array, i: int, b: Array, j: int) -> np.float32:
    total = f32(0)
    for d in range(a.shape[1]):
        total += a[i, d] * b[j, d]
    return total


@inline
def largest(values: Array) -> np.float32:
    """The maximum, taken over integers of the same order: that vectorises, NaN or not."""
    top = np.int32(-(2**31))
    for k in range(len(values)):
        top = max(top, _ordered(f32(values[k]).view(np.int32)))
    return np.int32(_ordered(top)).view(f32)


@inline
def _ordered(bits: np.int32) -> np.int32:
    return np.int32(bits ^ ((bits >> 31) & 0x7FFFFFFF))


@kernel
def aligned(rows: int, columns: int) -> Array:
    """Zeroed float32 `[rows, columns]` that starts on a cache line; a split load costs double."""
    raw = np.zeros(rows * columns + LINE, f32)
    start = (-np.int64(raw.ctypes.data) % 64) // 4
    return raw[start : start + rows * columns].reshape(rows, columns)


@kernel
def pack(words: Array) -> Array:
    """`[N, D]` as the `[ceil(N / COLUMNS), D, COLUMNS]` panels that `tile` reads."""
    n_panels, depth = -(-len(words) // COLUMNS), words.shape[1]
    panels = aligned(n_panels * depth, COLUMNS).view(words.dtype).reshape(n_panels, depth, COLUMNS)
    for row in range(len(words)):
        for d in range(depth):
            panels[row // COLUMNS, d, row % COLUMNS] = words[row, d]
    return panels


@kernel
def project(
    faces: Array, size: int, panels: Array, count: int, out: Array, source: Array, start: int
) -> None:
    """`out[:size, :count]` becomes the products of `faces` with the rows packed in `panels`.

    The faces came from `source[start:]`. The caller's next rows load behind the products.
    """
    upcoming, end = (start + FACES) * source.shape[1], (start + FACES + size) * source.shape[1]
    for first in range(0, count, COLUMNS):
        for row in range(0, size, ROWS):
            tile(faces, row, panels[first // COLUMNS], count - first, out, first, source, upcoming)
            upcoming = min(upcoming + faces.shape[1] * LINE, end - faces.shape[1] * LINE)
