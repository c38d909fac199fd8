"""Convolutions of float32 images `[B, H, W, C]`, whose products are taken in int16.

AVX2 multiplies int16 at up to twice the rate of float32. Each vector that enters a product is
scaled to one length and rounded, so by Cauchy-Schwarz no sum overflows int32. Sums of integers are
exact, so a pixel's result does not depend on the batch. Counts of channels are multiples of LINE.

The kernels allocate nothing, since numba takes seconds to compile that.
"""

from typing import NamedTuple

import numpy as np
import torch

from .jit import inline, kernel
from .lines import Line, leaky, load, spread, store, total
from .simd import COLUMNS, LINE, ROWS, f32, tile
from .vectors import Array

LENGTH = 32700  # of a rounded vector; its entries fit int16
BLOCK = 8 * ROWS  # pixels that share one reading of the filters
TAPS = 9  # of a depthwise filter, which is 3 x 3

Sides = tuple[int, int]  # down and across

_NO_LAYER = np.empty((0, 0, 0), f32)


class Job(NamedTuple):
    """One layer on one batch.

    Attributes:
        x: `[B, H, W, C]` the input, which is padded with zeros.
        window, stride, padding: Of the convolution.
        sides: Of the output.
        other: `[pixels, K]` to add to the convolution, or `[0, K]`.
        bias: `[K]`.
        slopes: `[K]` the factor of each sum that is below 0.
        out: `[pixels, K]`.
    """

    x: Array
    window: Sides
    stride: Sides
    padding: Sides
    sides: Sides
    other: Array
    bias: Array
    slopes: Array
    out: Array


class Filters(NamedTuple):
    """P matrices of K filters each, rounded.

    Attributes:
        panels: `[P, ceil(K / COLUMNS), D / 2, COLUMNS]` words of two levels, as `tile` reads them.
        steps: `[P, K]` the size of each filter's level.
    """

    panels: Array
    steps: Array


class Scratch(NamedTuple):
    """Room for a block of vectors for each matrix of some `Filters`.

    Attributes:
        vectors: `[P, D]` the vectors that are rounded next.
        levels: `[P * block, D]` the rounded ones; `words` is the same memory.
        steps: `[P * block]` the size of each one's level.
        sums: `[P * block, K or more]` their products with the filters.
    """

    vectors: Array
    levels: Array
    words: Array
    steps: Array
    sums: Array


def round_filters(weights: Array) -> Filters:
    """From float32 `[P, K, D]`, where D is even."""
    count, made, depth = weights.shape
    steps = np.sqrt(np.vecdot(weights, weights)).clip(min=1e-30) / f32(LENGTH)
    levels = np.zeros((count, made + -made % COLUMNS, depth), np.int16)
    np.rint(weights / steps[..., None], out=levels[:, :made], casting="unsafe")
    words = levels.view(np.uint32).reshape(count, -1, COLUMNS, depth // 2).transpose(0, 1, 3, 2)
    panels = empty(*words.shape).view(np.uint32)
    panels[:] = words
    return Filters(panels, np.ascontiguousarray(steps))


def empty(*shape: int) -> Array:
    """Float32 that starts on a cache line, as torch's does; a split load costs double."""
    return torch.empty(shape, dtype=torch.float32, device="cpu").numpy()


def make_scratch(filters: Filters, block: int) -> Scratch:
    count, n_panels, depth, _ = filters.panels.shape
    words, sums = empty(count * block, depth), empty(count * block, n_panels * COLUMNS)
    rounded = words.view(np.int16), words.view(np.uint32)
    return Scratch(empty(count, 2 * depth), *rounded, empty(count * block), sums.view(np.int32))


def pack_lines(weights: Array, bias: Array, slopes: Array) -> Array:
    """`[ceil(K / LINE), D + 2, LINE]`: each of K filters' bias, D weights and slope below 0."""
    parts = np.column_stack([bias, weights.reshape(len(bias), -1), slopes])
    lines = np.pad(parts, [(0, -len(bias) % LINE), (0, 0)]).reshape(-1, LINE, parts.shape[1]).mT
    packed = empty(*lines.shape)
    packed[:] = lines
    return packed


def convolve(filters: Filters, job: Job, depthwise: Array = _NO_LAYER) -> None:
    """Any convolution with one group. `filters` is one matrix, over lines, columns and channels.

    A `depthwise` layer from `pack_lines` comes first, in float32, and has the job's window. Its
    output goes pixel by pixel to `filters`, which are then 1 x 1, and is never stored.
    """
    _convolve(filters, depthwise, job, make_scratch(filters, BLOCK))


@kernel
def _convolve(filters: Filters, depthwise: Array, job: Job, scratch: Scratch) -> None:
    out, sums = job.out, scratch.sums
    for start in range(0, len(out), BLOCK):
        size = min(BLOCK, len(out) - start)
        for row in range(size):
            image, top, left = corner(start + row, job.sides, job.stride, job.padding)
            if len(depthwise):
                _filter_window(job.x, image, top, left, depthwise, scratch.vectors)
            else:
                channels = 0, job.x.shape[3]
                read_window(job.x, image, top, left, job.window, channels, scratch.vectors)
            scratch.steps[row] = quantise(scratch.vectors, 0, scratch.levels, row)
        multiply(scratch.words, size, filters.panels, sums)
        for row in range(size):
            step = spread(scratch.steps[row])
            for k in range(0, out.shape[1], LINE):
                products = load(sums, row * sums.shape[1] + k) * step * load(filters.steps, k)
                finish(job, start + row, k, products)


@inline
def _filter_window(x: Array, image: int, top: int, left: int, depthwise: Array, out: Array) -> None:
    """One pixel of a depthwise layer into `out[0]`."""
    _, height, width, count = x.shape
    start = ((image * height + top) * width + left) * count
    lines = 0 <= top < height, 0 <= top + 1 < height, 0 <= top + 2 < height
    columns = 0 <= left < width, 0 <= left + 1 < width, 0 <= left + 2 < width
    for c in range(0, count, LINE):
        taps = c * (TAPS + 2)
        sums = load(depthwise, taps)
        for down in range(3):
            for across in range(3):
                if lines[down] & columns[across]:
                    pixel = load(x, start + (down * width + across) * count + c)
                    sums += pixel * load(depthwise, taps + (1 + 3 * down + across) * LINE)
        store(out, c, leaky(sums, load(depthwise, taps + (TAPS + 1) * LINE)))


@inline
def corner(number: int, sides: Sides, stride: Sides, padding: Sides) -> tuple[int, int, int]:
    """The image, top line and left column of the window with this number."""
    lines, column = divmod(np.uint32(number), np.uint32(sides[1]))
    image, line = divmod(lines, np.uint32(sides[0]))
    return int(image), int(line) * stride[0] - padding[0], int(column) * stride[1] - padding[1]


@inline
def read_window(
    x: Array, image: int, top: int, left: int, window: Sides, channels: tuple[int, int], out: Array
) -> None:
    """A window into `out[0]`, pixel by pixel. `channels` are the first to read and their count."""
    (first, count), (_, height, width, depth), at = channels, x.shape, 0
    for line in range(top, top + window[0]):
        for column in range(left, left + window[1]):
            inside = 0 <= line < height and 0 <= column < width
            start = ((image * height + line) * width + column) * depth + first
            for c in range(0, count, LINE):
                store(out, at + c, load(x, start + c) if inside else spread(0))
            at += count


@inline
def quantise(vectors: Array, source: int, levels: Array, row: int) -> np.float32:
    """Round `vectors[source]` into `levels[row]`, and return the size of a level."""
    depth, squares = vectors.shape[1], spread(1e-30)
    for d in range(0, depth, LINE):
        values = load(vectors, source * depth + d)
        squares += values * values
    step = np.sqrt(total(squares)) * f32(1 / LENGTH)
    inverse = spread(f32(1) / step)
    for d in range(0, depth, LINE):
        store(levels, row * depth + d, load(vectors, source * depth + d) * inverse)
    return step


@inline
def multiply(words: Array, size: int, panels: Array, sums: Array) -> None:
    """The first `size` vectors of each matrix's block, times that matrix."""
    count, n_panels, depth, _ = panels.shape
    for matrix in range(count):
        start = matrix * (len(words) // count)
        for panel in range(n_panels):
            first, upcoming = panel * COLUMNS, (matrix * n_panels + panel + 1) * depth * COLUMNS
            for row in range(0, size, ROWS):
                soon = upcoming + min(row // ROWS, (COLUMNS - 1) // LINE) * depth * LINE
                tile(words, start + row, panels[matrix, panel], COLUMNS, sums, first, panels, soon)


@inline
def finish(job: Job, pixel: int, k: int, sums: Line) -> None:
    """Store a pixel's channels from `k` on, with what a `Job` has after its convolution."""
    place = pixel * len(job.bias) + k
    if len(job.other):
        sums += load(job.other, place)
    store(job.out, place, leaky(sums + load(job.bias, k), load(job.slopes, k)))
