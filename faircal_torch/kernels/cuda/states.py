"""The faces' states in Triton. `model` is a `model.Model`; `states` points at one row a face."""

import triton
import triton.language as tl

from ...core import checks
from .blocks import halves, halves_of, multiply, slab
from .formulas import OFFSET, OFFSET_INDEX, clamp

LEAST_SQUARE, GREATEST_SQUARE = tl.constexpr(checks.SHORTEST**2), tl.constexpr(checks.LONGEST**2)
GAIN = tl.constexpr(64.0)  # fits lengths from 1/128 to 900 to the range of `blocks.halves`


@triton.jit
def describe_two(
    z1: tl.tensor, rows1: tl.tensor, z2: tl.tensor, rows2: tl.tensor,
    states1: tl.tensor, states2: tl.tensor, model: tl.tuple,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple:  # fmt: skip
    """Store the states of two blocks of rows, and return their products and inverse lengths.

    Lengths are known only once the rows are read. Where one proves unusual, the work is repeated.
    """
    first, second = (z1, rows1, states1), (z2, rows2, states2)
    gain1 = tl.full(rows1.shape, GAIN, tl.float32)
    gain2, product, scale1, scale2 = gain1, gain1, gain1, gain1
    tries = tl.full([], 2, tl.int32)
    while tries > 0:
        product, scale1, scale2 = _describe(first, gain1, second, gain2, model, WIDTH, DEPTH)
        gain1 = tl.where(_is_unusual(scale1), scale1 * GAIN, GAIN)
        gain2 = tl.where(_is_unusual(scale2), scale2 * GAIN, GAIN)
        tries -= 2 - tl.max((_is_unusual(scale1) | _is_unusual(scale2)).to(tl.int32))
        tl.debug_barrier()  # a state may be read, or stored again, by another thread
    return product, scale1, scale2


@triton.jit
def _is_unusual(scale: tl.tensor) -> tl.tensor:
    return (scale > 2 * GAIN) | (scale < GAIN / 60_000)


@triton.jit
def _describe(
    first: tl.tuple, gain1: tl.tensor, second: tl.tuple, gain2: tl.tensor, model: tl.tuple,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple:  # fmt: skip
    """The rows are read once for each `model.COLUMNS` planes; after the first, from the cache."""
    product = tl.zeros(gain1.shape, tl.float32)
    scale1, scale2 = product, product
    best1, nearest1 = product - 1e30, product.to(tl.int32)
    best2, nearest2 = best1, nearest1
    for base in range(0, model.PLANES, model.COLUMNS):
        numbers = base + tl.arange(0, model.COLUMNS)
        product, scale1, scale2, sums1, sums2 = _project(
            first, gain1, second, gain2, numbers, model, WIDTH, DEPTH
        )
        if model.KIND == OFFSET:  # whose planes fit one pass
            tl.store(first[2] + OFFSET_INDEX, _compute_offsets(sums1, model.rest))
            tl.store(second[2] + OFFSET_INDEX, _compute_offsets(sums2, model.rest))
        else:
            best1, nearest1 = _keep_nearer(sums1, numbers, best1, nearest1, model.COUNT)
            best2, nearest2 = _keep_nearer(sums2, numbers, best2, nearest2, model.COUNT)
    if model.KIND != OFFSET:
        _copy_states(model.rest, nearest1, first[2], model.STATE_WIDTH)
        _copy_states(model.rest, nearest2, second[2], model.STATE_WIDTH)
    return product, scale1, scale2


@triton.jit
def _project(
    first: tl.tuple, gain1: tl.tensor, second: tl.tuple, gain2: tl.tensor, numbers: tl.tensor,
    model: tl.tuple, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> tuple:  # fmt: skip
    """The rows' products and inverse lengths, and their heights over the planes `numbers`."""
    products = tl.zeros([gain1.shape[0], DEPTH // 4], tl.float32)
    squares1, squares2 = products, products
    sums1 = tl.zeros([gain1.shape[0], model.COLUMNS], tl.float32)
    sums2 = sums1
    for start in range(0, WIDTH, DEPTH):
        a = slab(first[0], first[1], start, WIDTH, DEPTH)
        b = slab(second[0], second[1], start, WIDTH, DEPTH)
        products += _fold(a * b)
        squares1 += _fold(a * a)
        squares2 += _fold(b * b)
        split1, split2 = halves(a * gain1[:, None]), halves(b * gain2[:, None])
        normals = halves_of(model.normals, numbers, start, DEPTH)
        sums1, sums2 = multiply(split1, normals, sums1), multiply(split2, normals, sums2)
    scale1, scale2 = _inverse_length(tl.sum(squares1, 1)), _inverse_length(tl.sum(squares2, 1))
    sums1 = _compute_heights(sums1, scale1 / gain1, numbers, model)
    sums2 = _compute_heights(sums2, scale2 / gain2, numbers, model)
    return tl.sum(products, 1), scale1, scale2, sums1, sums2


@triton.jit
def _fold(x: tl.tensor) -> tl.tensor:
    """The sums of each four columns, which one thread holds. That saves registers."""
    return tl.sum(tl.reshape(x, [x.shape[0], x.shape[1] // 4, 4]), 2)


@triton.jit
def _inverse_length(square: tl.tensor) -> tl.tensor:
    usable = (square > LEAST_SQUARE) & (square < GREATEST_SQUARE)
    return tl.where(usable, tl.div_rn(1.0, tl.sqrt_rn(square)), float("nan"))


@triton.jit
def _compute_heights(
    sums: tl.tensor, scale: tl.tensor, numbers: tl.tensor, model: tl.tuple
) -> tl.tensor:
    """`normal . unit + offset`, for each row and each of the planes `numbers`."""
    heights = sums * (scale * tl.load(model.normals.scale))[:, None]
    return heights + tl.load(model.offsets + numbers)[None, :]


@triton.jit
def _keep_nearer(
    closeness: tl.tensor, numbers: tl.tensor, best: tl.tensor, nearest: tl.tensor,
    COUNT: tl.constexpr,
) -> tuple:  # fmt: skip
    closeness = tl.where((numbers < COUNT)[None, :], closeness, -1e30)
    top = tl.max(closeness, 1)
    first = tl.min(tl.where(closeness == top[:, None], numbers[None, :], COUNT), 1)
    return tl.maximum(top, best), tl.where(top > best, first, nearest)


@triton.jit
def _copy_states(
    source: tl.tensor, rows: tl.tensor, targets: tl.tensor, STATE_WIDTH: tl.constexpr
) -> None:
    """Store these `rows` of `source` at `targets`, which has one pointer for each."""
    columns = tl.arange(0, STATE_WIDTH)[None, :]
    tl.store(targets[:, None] + columns, tl.load(source + rows[:, None] * STATE_WIDTH + columns))


@triton.jit
def _compute_offsets(products: tl.tensor, layer: tl.tuple) -> tl.tensor:
    """`offset_formula.compute_offsets`, from the biased products and a `model.OutputLayer`."""
    columns = tl.arange(0, products.shape[1])
    hidden = tl.sqrt(products * products + 1.0) * tl.load(layer.weights + columns)[None, :]
    offsets = tl.sum(tl.where(columns[None, :] == 0, products, hidden), 1)
    clamped = clamp(offsets, tl.load(layer.limits), tl.load(layer.limits + 1))
    return tl.where(offsets == offsets, clamped, offsets)  # a clamp loses NaN
