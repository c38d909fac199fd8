"""Loading and multiplying blocks of rows in Triton.

Lanes past the end work on the last row again and are masked only when stored, so no load is ever
out of bounds. Row numbers are int64: tables can hold more than 2^31 values.

Tensor cores multiply no float32. So each factor is split into two float16 halves, which hold 22 of
its 24 bits, and three products of halves are summed. Float16 has a narrow range: a row must first
be scaled to a length from 1/2 to 60,000.
"""

import triton
import triton.language as tl


@triton.jit
def lanes(block: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> tuple:
    """This block's row numbers, and which of them exist."""
    rows = block.to(tl.int64) * SIZE + tl.arange(0, SIZE)
    return tl.minimum(rows, count - 1), rows < count


@triton.jit
def slab(
    table: tl.tensor, rows: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """`table[rows, start : start + DEPTH]` in float32, with zeros past the width."""
    columns = start + tl.arange(0, DEPTH)[None, :]
    inside = (columns < WIDTH) | (WIDTH % DEPTH == 0)
    places = table + rows[:, None] * WIDTH + columns
    return tl.load(places, inside, 0.0).to(tl.float32)


@triton.jit
def cosines(
    a: tl.tensor, a_scales: tl.tensor, i: tl.tensor,
    b: tl.tensor, b_scales: tl.tensor, j: tl.tensor,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The cosines of rows `i` of `a` with rows `j` of `b`, in plain float32."""
    products = tl.zeros([j.shape[0], DEPTH], tl.float32)
    for start in range(0, WIDTH, DEPTH):
        products += slab(a, i, start, WIDTH, DEPTH) * slab(b, j, start, WIDTH, DEPTH)
    return tl.sum(products, 1) * tl.load(a_scales + i) * tl.load(b_scales + j)


@triton.jit
def halves(x: tl.tensor) -> tuple:
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def multiply(a: tl.tuple, b: tl.tuple, sums: tl.tensor) -> tl.tensor:
    """`sums + a @ b`, from the `halves` of each."""
    return tl.dot(a[0], b[0], tl.dot(a[0], b[1], tl.dot(a[1], b[0], sums)))


@triton.jit
def halves_of(matrix: tl.tuple, rows: tl.tensor, start: tl.tensor, COUNT: tl.constexpr) -> tuple:
    """The halves of `matrix[rows, start : start + COUNT].T`, for a `model.Split`."""
    places = rows[None, :] * matrix.STRIDE + start + tl.arange(0, COUNT)[:, None]
    return tl.load(matrix.high + places), tl.load(matrix.low + places)
