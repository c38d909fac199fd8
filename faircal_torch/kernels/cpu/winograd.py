"""3 x 3 convolutions with a quarter of the multiplications: F(4 x 4, 3 x 3) of Lavin and Gray 2016.

Each 6 x 6 patch of the image is mapped to 36 points. At each point the convolution is one matrix
product over the channels. The 36 products are then mapped to 4 x 4 outputs.
"""

import numpy as np

from .convolution import (
    Filters,
    Job,
    Scratch,
    Sides,
    corner,
    empty,
    finish,
    make_scratch,
    multiply,
    quantise,
    read_window,
    round_filters,
)
from .jit import inline, kernel
from .lines import load, spread, store
from .simd import LINE, ROWS, f32
from .vectors import Array

PATCH, STEP = 6, 4
POINTS = PATCH * PATCH
CHANNELS = 64  # are mapped at a time, so a layer's must be a multiple of this

# The polynomials of filter and patch are evaluated at 0, 1, -1, 2, -2 and infinity.
_FROM_FILTER = (
    np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]], f32) / 24
)
_FROM_PATCH = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ],
    f32,
)
_TO_OUTPUT = np.array(
    [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]], f32
)


def map_filters(weights: Array) -> Filters:
    """`[K, 3, 3, C]` as one matrix for each point."""
    made, _, _, given = weights.shape
    mapped = np.kron(_FROM_FILTER, _FROM_FILTER) @ weights.reshape(made, 9, given)
    return round_filters(mapped.transpose(1, 0, 2))


def convolve_3x3(filters: Filters, job: Job) -> None:
    """A convolution with a stride of 1, and filters from `map_filters`."""
    patches = -(-job.sides[0] // STEP), -(-job.sides[1] // STEP)
    # A block of patches shares one reading of the filters, so larger filters get larger blocks.
    block = min(len(job.x) * patches[0] * patches[1], len(job.bias) // 2)
    scratch = make_scratch(filters, block + -block % ROWS)
    _convolve_3x3(filters, job, patches, scratch, empty(1, POINTS * CHANNELS))


@kernel
def _convolve_3x3(
    filters: Filters, job: Job, patches: Sides, scratch: Scratch, square: Array
) -> None:
    (height, width), work, (given, made) = job.sides, square[0], (job.x.shape[3], len(job.bias))
    total, block = len(job.x) * patches[0] * patches[1], len(scratch.steps) // POINTS
    for start in range(0, total, block):
        size = min(block, total - start)
        for row in range(size):
            image, top, left = corner(start + row, patches, (STEP, STEP), job.padding)
            for first in range(0, given, CHANNELS):
                read_window(job.x, image, top, left, (PATCH, PATCH), (first, CHANNELS), square)
                _map_square(work, _FROM_PATCH, PATCH)
                for point in range(POINTS):
                    for c in range(0, CHANNELS, LINE):
                        values = load(work, point * CHANNELS + c)
                        store(scratch.vectors, point * given + first + c, values)
            for point in range(POINTS):
                at = point * block + row
                scratch.steps[at] = quantise(scratch.vectors, point, scratch.levels, at)
        multiply(scratch.words, size, filters.panels, scratch.sums)
        for row in range(size):
            image, top, left = corner(start + row, patches, (STEP, STEP), (0, 0))
            for first in range(0, made, CHANNELS):
                for point in range(POINTS):
                    source = point * block + row
                    step = spread(scratch.steps[source])
                    for c in range(0, CHANNELS, LINE):
                        sums = load(scratch.sums, source * made + first + c)
                        steps = step * load(filters.steps, point * made + first + c)
                        store(work, point * CHANNELS + c, sums * steps)
                _map_square(work, _TO_OUTPUT, STEP)
                for line in range(min(STEP, height - top)):
                    for column in range(min(STEP, width - left)):
                        pixel = (image * height + top + line) * width + left + column
                        for c in range(0, CHANNELS, LINE):
                            sums = load(work, (line * PATCH + column) * CHANNELS + c)
                            finish(job, pixel, first + c, sums)


@inline
def _map_square(work: Array, matrix: Array, size: int) -> None:
    """Each channel's 6 x 6 square becomes `matrix @ square @ matrix.T`, in its top left corner."""
    for column in range(PATCH):
        _map_line(work[column * CHANNELS :], PATCH * CHANNELS, matrix, size)
    for line in range(size):
        _map_line(work[line * PATCH * CHANNELS :], CHANNELS, matrix, size)


@inline
def _map_line(v: Array, step: int, matrix: Array, size: int) -> None:
    for c in range(CHANNELS):
        old = v[c], v[c + step], v[c + 2 * step], v[c + 3 * step], v[c + 4 * step], v[c + 5 * step]
        for i in range(size):
            total = f32(0)
            for k in range(PATCH):
                if matrix[i, k]:  # known when this compiles
                    total += matrix[i, k] * old[k]
            v[c + i * step] = total
