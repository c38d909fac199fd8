"""The state of the nearest centroid, in numba.

Where the CPU has int8 products, they screen the centroids at two to four times the float32 rate.
Every centroid within the screen's proven error of the best is then rechecked in float32, so the
answer is that of float32.
"""

from typing import NamedTuple

import numpy as np

from .jit import inline, inline_sum, summing_kernel
from .simd import COLUMNS, GROUP, HAS_INT8, TOP_LEVEL, f32
from .vectors import Array, aligned, dot, largest, pack, project

WORD = np.int32 if HAS_INT8 else np.float32


class Screen(NamedTuple):
    """Centroids, measured from their mean, which makes the most of int8.

    Attributes:
        own_states: `[K, S]` their states.
        mean: `[D]`.
        centred: `[K, D]`.
        half_squares: Of `centred`; infinite for the padding that fills the last panel.
        panels: `centred`, packed; in int8 levels where the CPU has them.
        steps: The size of each centroid's level.
        offsets: What storing a face as level + 128 adds to its product with each centroid.
        rounding: The longest error of rounding a centroid to levels.
        longest: The greatest length of a rounded centroid.
    """

    own_states: Array
    mean: Array
    centred: Array
    half_squares: Array
    panels: Array
    steps: Array
    offsets: Array
    rounding: np.float32
    longest: np.float32


def build_screen(centroids: Array, own_states: Array) -> Screen:
    count, width = centroids.shape
    mean = centroids.mean(0)
    words = centred = aligned(count + -count % COLUMNS, width)
    centred[:count] = centroids - mean
    steps, offsets, rounding = np.ones(len(words), f32), np.zeros(len(words), np.int32), f32(0)
    if HAS_INT8:
        steps = np.abs(centred).max(1).clip(min=1e-30) / TOP_LEVEL
        levels = np.rint(centred / steps[:, None])
        rounding = np.linalg.norm(centred - levels * steps[:, None], axis=1).max()
        offsets = 128 * levels.sum(1).astype(np.int32)
        words = np.pad(levels.astype(np.int8), [(0, 0), (0, -width % 4)]).view(np.int32)
    halves = np.square(centred).sum(1) / 2
    longest = np.sqrt(2 * halves.max()) + rounding
    halves[count:] = np.inf
    return Screen(
        own_states, mean, centred[:count], halves, pack(words), steps, offsets, rounding, longest
    )


@summing_kernel
def nearest_states(screen: Screen, vectors: Array, scales: Array, states: Array) -> None:
    """The state of the centroid nearest to each `vectors[i] * scales[i]`."""
    own_states, mean, centred, half_squares, panels, steps, offsets, rounding, longest = screen
    padded, width = len(half_squares), len(mean)
    faces, closeness = aligned(GROUP, width), aligned(1, padded)[0]
    words = aligned(GROUP, panels.shape[1]).view(WORD) if HAS_INT8 else faces.view(WORD)
    levels, sums = words.view(np.uint8), aligned(GROUP, padded).view(WORD)
    face_steps, margins = np.ones(GROUP, f32), np.zeros(GROUP, f32)

    for start in range(0, len(vectors), GROUP):
        size = min(GROUP, len(vectors) - start)
        for r in range(size):
            scale, square, top = scales[start + r], f32(0), np.int32(0)
            for d in range(width):
                faces[r, d] = value = vectors[start + r, d] * scale - mean[d]
                square += value * value
                top = max(top, np.int32(f32(value).view(np.int32) & 0x7FFFFFFF))  # of |value|
            if HAS_INT8:
                reach = max(np.int32(top).view(f32), f32(1e-30))
                # Divided in float64, or LLVM would move the division into the loop.
                step, inverse, error = reach * f32(1 / 126.9), f32(126.9 / reach), f32(0)
                for d in range(width):
                    level = np.rint(faces[r, d] * inverse)
                    levels[r, d] = np.int32(level) + 128
                    error += (faces[r, d] - level * step) ** 2
                # By Cauchy-Schwarz, for the rounding of both sides, and of two rivals.
                face_steps[r] = step
                margins[r] = f32(2.001) * (np.sqrt(error) * longest + np.sqrt(square) * rounding)
        project(words, size, panels, len(centred), sums, vectors, start)
        for r in range(size):
            for k in range(padded):
                product = f32(WORD(sums[r, k] - offsets[k])) * steps[k] * face_steps[r]
                closeness[k] = product - half_squares[k]
            nearest = _choose(closeness, margins[r], faces, r, centred, half_squares)
            for part in range(own_states.shape[1]):
                states[start + r, part] = own_states[nearest, part]


@inline_sum
def _choose(
    closeness: Array, margin: np.float32, faces: Array, r: int, centred: Array, half_squares: Array
) -> int:
    """The nearest of the centroids that are within `margin` of the closest. Spoils `closeness`."""
    floor = largest(closeness) - margin
    rivals, nearest = _reaching(closeness, floor)
    if rivals > 1:
        top = f32(-np.inf)
        for _ in range(rivals):
            k = min(_reaching(closeness, floor)[1], len(centred) - 1)
            closeness[k] = -np.inf
            exact = dot(faces, r, centred, k) - half_squares[k]
            if exact >= top:
                top, nearest = exact, k
    return min(nearest, len(centred) - 1)  # in range even for a row of NaN


@inline
def _reaching(values: Array, floor: np.float32) -> tuple[int, int]:
    """How many values reach `floor`, and the place of the last that does, with no branch."""
    count, last = np.int32(0), np.int32(0)
    for k in range(len(values)):
        reaches = values[k] >= floor
        count = np.int32(count + reaches)
        last = max(last, np.int32(k if reaches else 0))
    return int(count), int(last)
