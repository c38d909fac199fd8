"""Exact products of int8 levels, four to a 32-bit word, a register tile at a time.

The instructions want one side unsigned, so faces have 128 added, and each sum starts from minus
what that adds. With AVX-512 VNNI the sums are 32-bit. Otherwise they are `NARROW`: each half of a
word is a 16-bit sum, which is twice as fast as widening every product. It may wrap on the way,
since the levels of a narrow sketch make it end within range.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from ..bounds import RUN
from .jit import inline
from .simd import FEATURES, emit_call, loop, unpack, variable
from .vectors import Array

NARROW = "+avx512vnni" not in FEATURES
LANES, VECTORS = (8 if "+avx2" in FEATURES else 4, 2) if NARROW else (16, 4)
ROWS, COLUMNS = 6, LANES * VECTORS
STEPS = RUN // 4 if NARROW else 1 << 20  # words that go into one sum

_INT, _INDEX = ir.IntType(32), ir.IntType(64)
_WORDS = ir.VectorType(_INT, LANES)
_HALVES = ir.VectorType(ir.IntType(16), 2 * LANES)
_BYTES = ir.VectorType(ir.IntType(8), 4 * LANES)


def as_words(levels: Array) -> Array:
    """`[N, D]` int8 as `[N, ceil(D / 4)]` int32."""
    if spare := -levels.shape[1] % 4:
        levels = np.pad(levels, ((0, 0), (0, spare)))
    return levels.view(np.int32)


def as_tiles(words: Array) -> Array:
    """Probes for `multiply`: `[tiles, runs, 1 + steps, ROWS]`, each run after its sums' starts."""
    steps = min(STEPS, words.shape[1])
    n_tiles, n_runs = -(-len(words) // ROWS), -(-words.shape[1] // steps)
    whole = np.zeros((n_tiles * ROWS, n_runs * steps), np.int32)
    whole[: len(words), : words.shape[1]] = words
    totals = whole.view(np.int8).reshape(len(whole), n_runs, steps, 1 + NARROW, -1).sum(2).sum(3)
    starts = (-128 * totals).astype(np.int16 if NARROW else np.int32).view(np.int32)
    runs = np.concatenate([starts, whole.reshape(len(whole), n_runs, steps)], axis=2)
    return np.moveaxis(runs.reshape(n_tiles, ROWS, n_runs, -1), 1, 3).copy()


@inline
def pack(words: Array, left: int, size: int, panels: Array) -> None:
    """Faces for `multiply`: `size` rows from `left` on, as `[panels, runs * steps, COLUMNS]`."""
    for r in range(size):
        row, panel, column = np.uint64(left + r), np.uint64(r // COLUMNS), np.uint64(r % COLUMNS)
        for d in range(words.shape[1]):
            panels[panel, d, column] = words[row, d] ^ 0x80808080


@intrinsic
def multiply(typing_context: Any, tile: Any, panel: Any, out: Any, at: Any) -> Any:
    """The products of a tile of probes with a panel of faces, into `out` from `.flat[at]` on."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        tile, panel, out, at = unpack(context, builder, signature, args)
        n_runs, length = (builder.extract_value(tile.shape, axis) for axis in (0, 1))
        steps, stride = builder.sub(length, _INDEX(1)), builder.extract_value(out.shape, 1)

        def line(start: Any, number: Any, size: Any) -> Any:
            return builder.gep(start, [builder.mul(number, size)])

        def vectors(start: Any) -> list[Any]:
            first = builder.bitcast(start, _WORDS.as_pointer())
            return [builder.gep(first, [_INDEX(v)]) for v in range(VECTORS)]

        def spread(start: Any, row: int) -> Any:
            word = builder.load(builder.gep(start, [_INDEX(row)]))
            single = builder.insert_element(_WORDS(None), word, _INT(0))
            return builder.shuffle_vector(single, single, _WORDS(None))

        corner = builder.gep(out.data, [at])
        targets = [p for row in range(ROWS) for p in vectors(line(corner, _INDEX(row), stride))]
        for target in targets:
            builder.store(_WORDS(None), target, align=4)
        with loop(builder, n_runs) as run:
            starts = line(tile.data, builder.mul(run, length), _INDEX(ROWS))
            faces = line(panel.data, builder.mul(run, steps), _INDEX(COLUMNS))
            firsts = [_as_sum(builder, spread(starts, row)) for row in range(ROWS)]
            sums = [variable(builder, first) for first in firsts for _ in range(VECTORS)]
            with loop(builder, steps) as step:
                words = line(starts, builder.add(step, _INDEX(1)), _INDEX(ROWS))
                places, totals = vectors(line(faces, step, _INDEX(COLUMNS))), iter(sums)
                columns = [builder.load(place, align=4) for place in places]
                for row in range(ROWS):
                    probe = spread(words, row)
                    for column, total in zip(columns, totals, strict=False):
                        builder.store(_add(builder, builder.load(total), column, probe), total)
            for total, target in zip(sums, targets, strict=True):
                wide = _widen(builder, builder.load(total))
                builder.store(builder.add(builder.load(target, align=4), wide), target, align=4)

    return types.void(tile, panel, out, types.int64), generate


def _as_sum(builder: Any, words: Any) -> Any:
    return builder.bitcast(words, _HALVES) if NARROW else words


def _add(builder: Any, total: Any, unsigned: Any, signed: Any) -> Any:
    """`total` plus the products of bytes: four to each word or, if narrow, two to each half."""
    if not NARROW:  # LLVM upgrades this older signature, in words, when it reads the module
        return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", _WORDS, total, unsigned, signed)
    if "+avx2" in FEATURES:
        both = (builder.bitcast(side, _BYTES) for side in (unsigned, signed))
        return builder.add(total, emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", _HALVES, *both))
    a, b, byte = _as_sum(builder, unsigned), _as_sum(builder, signed), _HALVES([8] * 2 * LANES)
    for x, y in ((a, b), (builder.shl(a, byte), builder.shl(b, byte))):
        total = builder.add(total, builder.mul(builder.lshr(x, byte), builder.ashr(y, byte)))
    return total


def _widen(builder: Any, total: Any) -> Any:
    if not NARROW:
        return total
    words, half = builder.bitcast(total, _WORDS), _WORDS([16] * LANES)
    return builder.add(builder.ashr(words, half), builder.ashr(builder.shl(words, half), half))
