"""A layer of a small network in float32: a convolution, a PReLU and a max-pooling, in one pass.

torch's three steps each go through memory, and are slow on few channels. A result does not depend
on the batch here either.
"""

from typing import NamedTuple

import numpy as np

from .convolution import empty, pack_lines
from .jit import inline, kernel
from .lines import greater, leaky, load, spread, store
from .simd import LINE
from .vectors import Array

PIXELS = 6  # that share one reading of a line of filters


class Layer(NamedTuple):
    """K filters of `window` x `window` pixels, with no padding and a stride of 1.

    Attributes:
        filters: From `pack_lines`.
        made: K.
        window: Its side.
        pool: The side of the pooling, whose stride is 2 and which may overhang; 0 for none.
    """

    filters: Array
    made: int
    window: int
    pool: int


def make_layer(weights: Array, bias: Array, slopes: Array, pool: int) -> Layer:
    """From `weights` `[K, window, window, C]`, and `[K]` of the other two."""
    return Layer(pack_lines(weights, bias, slopes), len(weights), weights.shape[1], pool)


def apply_layer(layer: Layer, x: Array) -> Array:
    """`[B, h, w, K]` from contiguous float32 `[B, H, W, C]`."""
    filters, count, window, pool = layer
    height, width = (side - window + 1 for side in x.shape[1:3])
    if min(height, width) < 1 or window * window * x.shape[3] + 2 != filters.shape[1]:
        raise ValueError(f"the layer cannot take {list(x.shape)}")  # the kernel checks no bounds
    sides = [-((pool - side) // 2) + 1 if pool else side for side in (height, width)]
    # Whole lines are stored, so the last pixel's run over the end.
    out = np.empty(len(x) * sides[0] * sides[1] * count + LINE, np.float32)
    out = out[:-LINE].reshape(len(x), *sides, count)
    images = PIXELS if height * width < 8 * PIXELS else 1  # that are convolved together
    starts = np.empty(images * height * width + PIXELS, np.uint64)
    sums = empty(len(starts), len(filters) * LINE)
    _apply(filters, window, pool, x, x.ravel(), images, starts, sums, out)
    return out


@kernel
def _apply(
    filters: Array, window: int, pool: int, x: Array, values: Array, images: int, starts: Array,
    sums: Array, out: Array,
) -> None:  # fmt: skip
    n_images, lines, columns, depth = x.shape
    height, width = lines - window + 1, columns - window + 1
    for first in range(0, n_images, images):
        last, size = min(first + images, n_images), 0
        for image in range(first, last):
            for line in range(height):
                for column in range(width):
                    starts[size] = ((image * lines + line) * columns + column) * depth
                    size += 1
        for spare in range(size, size + PIXELS):
            starts[spare] = 0
        for panel in range(len(filters)):
            for pixel in range(0, size, PIXELS):
                _convolve(values, starts, pixel, window, columns, depth, filters, panel, sums)
        for image in range(first, last):
            _pool(sums, (image - first) * height, height, width, pool, out, image)


@inline
def _convolve(
    x: Array, starts: Array, p: int, window: int, columns: int, depth: int, filters: Array,
    panel: int, sums: Array,
) -> None:  # fmt: skip
    """One line of `sums` for each of the PIXELS whose windows begin at `starts[p:]`."""
    at = panel * filters.shape[1] * LINE
    a = b = c = d = e = f = load(filters, at)
    i = starts[p], starts[p + 1], starts[p + 2], starts[p + 3], starts[p + 4], starts[p + 5]
    for down in range(window):
        for across in range(window * depth):
            at += LINE
            weights, k = load(filters, at), np.uint64(down * columns * depth + across)
            a += spread(x[i[0] + k]) * weights
            b += spread(x[i[1] + k]) * weights
            c += spread(x[i[2] + k]) * weights
            d += spread(x[i[3] + k]) * weights
            e += spread(x[i[4] + k]) * weights
            f += spread(x[i[5] + k]) * weights
    slopes, found = load(filters, at + LINE), (a, b, c, d, e, f)
    for r in range(PIXELS):
        store(sums, (p + r) * sums.shape[1] + panel * LINE, leaky(found[r], slopes))


@inline
def _pool(
    sums: Array, top: int, height: int, width: int, pool: int, out: Array, image: int
) -> None:
    """`out[image]` from `height` lines of `sums`, from `top` on."""
    (_, lines, columns, count), stride, depth = out.shape, 2 if pool else 1, sums.shape[1]
    last = max(pool - 1, 0)
    for line in range(lines):
        y = line * stride
        ys = top + y, top + min(y + min(last, 1), height - 1), top + min(y + last, height - 1)
        for column in range(columns):
            x = column * stride
            xs = x, min(x + min(last, 1), width - 1), min(x + last, width - 1)
            for k in range(0, count, LINE):
                best = load(sums, (ys[0] * width + x) * depth + k)
                for tap in range(1, 9):  # a smaller pooling repeats some pixels
                    best = greater(
                        best, load(sums, (ys[tap // 3] * width + xs[tap % 3]) * depth + k)
                    )
                store(out, ((image * lines + line) * columns + column) * count + k, best)
