"""Vector reads of the rows that a list of pairs names. `pairs` is always uint32 `[P, 2]`."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from .simd import INTO_L1, LANES, LINE, emit_prefetch, loop, unpack, variable

PAIRS = 4  # that are multiplied together, so that their loads overlap
AHEAD = 8  # pairs
STATES = 8  # that are transposed together

_INDEX = ir.IntType(64)


@intrinsic
def pair_products(typing_context: Any, table: Any, pairs: Any, at: Any, out: Any) -> Any:
    """`out[at : at + LANES]` becomes the products of the two rows of each of `pairs[at:]`.

    Columns of `table` past the last whole LINE are left out. Meanwhile the first rows of the pairs
    that are AHEAD further on are prefetched.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        table, pairs, at, out = unpack(context, builder, signature, args)
        whole = builder.and_(builder.extract_value(table.shape, 1), _INDEX(-LINE))
        zeros, totals = ir.VectorType(ir.FloatType(), LANES)(None), []

        def row(pair: int, side: int) -> Any:
            return _row(builder, table, pairs, at, _INDEX(2 * pair + side))

        for first in range(0, LANES, PAIRS):
            together = [
                (variable(builder, zeros), row(p, 0), row(p, 1), row(p + AHEAD, 0))
                for p in range(first, first + PAIRS)
            ]
            with loop(builder, whole, LINE) as d:
                for total, *rows in together:
                    *both, upcoming = (builder.gep(start, [d]) for start in rows)
                    emit_prefetch(builder, upcoming, INTO_L1)
                    for lane in map(_INDEX, range(0, LINE, LANES)):
                        a, b = (_load(builder, builder.gep(x, [lane]), LANES) for x in both)
                        product = builder.fmul(a, b, flags=["contract"])
                        added = builder.fadd(builder.load(total), product, flags=["contract"])
                        builder.store(added, total)
            totals += [builder.load(total) for total, *_ in together]
        while len(totals) > 1:  # until lane p holds the sum of pair p
            twos = zip(totals[::2], totals[1::2], strict=True)
            totals = [builder.fadd(*_unzip(builder, *two, LANES)) for two in twos]
        _store(builder, totals[0], builder.gep(out.data, [at]))

    return types.void(table, pairs, types.int64, out), generate


@intrinsic
def gather_states(
    typing_context: Any, states: Any, pairs: Any, at: Any, side: Any, block: Any
) -> Any:
    """`block[:, at : at + STATES]` becomes the states of `pairs[at:, side]`, one to a column.

    Parts past the last whole four are left out.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        states, pairs, at, side, block = unpack(context, builder, signature, args)
        parts, stride = (builder.extract_value(array.shape, 1) for array in (states, block))
        places = (builder.add(side, _INDEX(2 * p)) for p in range(STATES))
        rows = [_row(builder, states, pairs, at, place) for place in places]
        with loop(builder, builder.and_(parts, _INDEX(-4)), 4) as first:
            fours = [_load(builder, builder.gep(row, [first]), 4) for row in rows]
            lines = [_shuffle(builder, fours[p], fours[p + 4], range(8)) for p in range(4)]
            for _ in range(2):  # which transposes each half of the four lines
                halves = [_unzip(builder, a, b, 4) for a, b in (lines[:2], lines[2:])]
                lines = [half[odd] for odd in (0, 1) for half in halves]
            for part, line in enumerate(lines):
                start = builder.mul(builder.add(first, _INDEX(part)), stride)
                _store(builder, line, builder.gep(block.data, [builder.add(start, at)]))

    return types.void(states, pairs, types.int64, types.int64, block), generate


def _row(builder: Any, table: Any, pairs: Any, at: Any, place: Any) -> Any:
    """The address of the row of `table` that `pairs[at:].flat[place]` names."""
    number = builder.load(builder.gep(pairs.data, [builder.add(builder.add(at, at), place)]))
    width = builder.extract_value(table.shape, 1)
    return builder.gep(table.data, [builder.mul(builder.zext(number, _INDEX), width)])


def _load(builder: Any, address: Any, count: int) -> Any:
    vector = ir.VectorType(ir.FloatType(), count)
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=4)


def _store(builder: Any, vector: Any, address: Any) -> None:
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)


def _shuffle(builder: Any, a: Any, b: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(lanes))([*lanes]))


def _unzip(builder: Any, a: Any, b: Any, run: int) -> list[Any]:
    """In each `run` lanes: the even lanes of `a` and then `b`, and the same of the odd lanes."""
    count = a.type.count
    starts = [first + side for first in range(0, count, run) for side in (0, count)]
    return [
        _shuffle(builder, a, b, [start + lane for start in starts for lane in range(odd, run, 2)])
        for odd in (0, 1)
    ]
