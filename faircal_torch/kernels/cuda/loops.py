"""The fused Triton kernels. `model` is a `model.Model`, and `finishing` a `path.Finishing`."""

import triton
import triton.language as tl

from .blocks import cosines, halves, lanes, multiply, slab
from .formulas import finish
from .states import GAIN, describe_two

# Triton would otherwise compile again when one of these is 1 or a multiple of 16.
kernel = triton.jit(do_not_specialize=["n_rows", "n_columns"])


@kernel
def score_rows(
    z1: tl.tensor, z2: tl.tensor, states: tl.tensor, out: tl.tensor, n_rows: tl.tensor,
    model: tl.tuple, finishing: tl.tuple,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Norms, cosine, both states and the pair's formula, in one pass over the rows."""
    rows, exists = lanes(tl.program_id(0), n_rows, ROWS)
    first = states + 2 * rows * model.STATE_WIDTH
    second = first + model.STATE_WIDTH
    product, scale1, scale2 = describe_two(z1, rows, z2, rows, first, second, model, WIDTH, DEPTH)
    tl.store(out + rows, finish(product * scale1 * scale2, first, second, finishing), exists)


@kernel
def describe(
    table: tl.tensor, scales: tl.tensor, states: tl.tensor, n_rows: tl.tensor, model: tl.tuple,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each row's inverse length and state. A program takes two blocks of rows."""
    even, even_exists = lanes(2 * tl.program_id(0), n_rows, ROWS)
    odd, odd_exists = lanes(2 * tl.program_id(0) + 1, n_rows, ROWS)
    first, second = states + even * model.STATE_WIDTH, states + odd * model.STATE_WIDTH
    _, scale1, scale2 = describe_two(table, even, table, odd, first, second, model, WIDTH, DEPTH)
    tl.store(scales + even, scale1, even_exists)
    tl.store(scales + odd, scale2, odd_exists)


@kernel
def score_pairs(
    table: tl.tensor, scales: tl.tensor, states: tl.tensor,
    pairs: tl.tensor, out: tl.tensor, n_rows: tl.tensor, finishing: tl.tuple,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Gather, cosine and the pair's formula."""
    rows, exists = lanes(tl.program_id(0), n_rows, ROWS)
    i, j = tl.load(pairs + 2 * rows).to(tl.int64), tl.load(pairs + 2 * rows + 1).to(tl.int64)
    cosine = cosines(table, scales, i, table, scales, j, WIDTH, DEPTH)
    first, second = states + i * finishing.STATE_WIDTH, states + j * finishing.STATE_WIDTH
    tl.store(out + rows, finish(cosine, first, second, finishing), exists)


@kernel
def score_matrix(
    a: tl.tensor, a_scales: tl.tensor, a_states: tl.tensor,
    b: tl.tensor, b_scales: tl.tensor, b_states: tl.tensor,
    out: tl.tensor, n_rows: tl.tensor, n_columns: tl.tensor, finishing: tl.tuple,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """A tile of the matrix product, turned into scores before it leaves the registers."""
    across = tl.cdiv(n_columns, COLUMNS)
    rows, row_exists = lanes(tl.program_id(0) // across, n_rows, ROWS)
    columns, column_exists = lanes(tl.program_id(0) % across, n_columns, COLUMNS)
    left_gains, right_gains = tl.load(a_scales + rows) * GAIN, tl.load(b_scales + columns) * GAIN
    sums = tl.zeros([ROWS, COLUMNS], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        left = slab(a, rows, start, WIDTH, DEPTH) * left_gains[:, None]
        right = slab(b, columns, start, WIDTH, DEPTH) * right_gains[:, None]
        sums = multiply(halves(left), halves(tl.trans(right)), sums)
    rows, columns = rows[:, None], columns[None, :]
    cosine = sums * (1 / (GAIN * GAIN))
    first, second = (
        a_states + rows * finishing.STATE_WIDTH,
        b_states + columns * finishing.STATE_WIDTH,
    )
    scores = finish(cosine, first, second, finishing)
    tl.store(out + rows * n_columns + columns, scores, row_exists[:, None] & column_exists[None, :])
