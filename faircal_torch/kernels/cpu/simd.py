"""What numba cannot express: register-tiled products, prefetch, vectorisable log and exp.

The products are in LLVM's portable vector types, so they need no C compiler and run on any CPU.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.extending import intrinsic

from .jit import inline

_HOST = binding.get_host_cpu_features().flatten()
FEATURES = (_HOST if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")

# A tile is ROWS x COLUMNS sums, sized to stay in the vector registers.
if "+avx512f" in FEATURES:
    LANES, VECTORS = 16, 4
elif "+avx" in FEATURES:
    LANES, VECTORS = 8, 2
else:
    LANES, VECTORS = 4, 4 if "+neon" in FEATURES else 2
ROWS, COLUMNS = 6, LANES * VECTORS
GROUP = 2 * ROWS  # faces that are projected together, while they are in the L1 cache
FACES = 4 * GROUP  # faces that are read, then described while they are still in the L2 cache
# Without VNNI, two products of bytes are summed in 16 bits, which leaves the signed side 7 bits.
TOP_LEVEL = 127 if "+avx512vnni" in FEATURES else 63
LINE = 16  # float32 values in a cache line
HAS_INT8 = ("+avx512vnni" if LANES == 16 else "+avx2") in FEATURES
HAS_INT16 = ("+avx512bw" if LANES == 16 else "+avx2") in FEATURES

f32 = np.float32

_INT, _INDEX, _BYTES = ir.IntType(32), ir.IntType(64), ir.IntType(8).as_pointer()
INTO_L1, INTO_L2 = 3, 2


@intrinsic
def tile(
    typing_context: Any, a: Any, row: Any, panel: Any, columns: Any, out: Any, first: Any,
    soon: Any, at: Any,
) -> Any:  # fmt: skip
    """`out[row : row + ROWS, first : first + columns] = a[row : row + ROWS] @ panel[:, :columns]`.

    `columns` is rounded up to whole vectors, and cut off at COLUMNS. `a` is `[R, D]` and `panel` is
    `[D, COLUMNS]`, and all arrays are C-contiguous. Either all are float32, or all are int32 and
    each word of `a` (unsigned) and of `panel` (signed) is four bytes to sum over. With
    HAS_INT16, `a` and `panel` may be uint32 words of two int16 each; `out` is then int32.

    Meanwhile D cache lines are prefetched, from `soon.flat[at]` on.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        a, row, panel, columns, out, first, soon, at = unpack(context, builder, signature, args)
        depth, out_stride = (builder.extract_value(array.shape, 1) for array in (a, out))
        vector = ir.VectorType(context.get_data_type(signature.args[0].dtype), LANES)
        lines = [builder.add(row, _INDEX(r)) for r in range(ROWS)]
        add = _add_int16_products if signature.args[0].dtype == types.uint32 else _add_product

        def address(array: Any, line: Any, stride: Any, column: Any) -> Any:
            return builder.gep(array.data, [builder.add(builder.mul(line, stride), column)])

        def vector_at(pointer: Any, number: int) -> Any:
            return builder.bitcast(
                builder.gep(pointer, [_INDEX(number * LANES)]), vector.as_pointer()
            )

        def multiply(count: int) -> None:
            sums = [[variable(builder, vector(None)) for _ in range(count)] for _ in lines]
            with loop(builder, depth) as d:
                emit_prefetch(builder, address(soon, d, _INDEX(LINE), at), INTO_L2)
                start = address(panel, d, _INDEX(COLUMNS), _INDEX(0))
                loaded = [builder.load(vector_at(start, v), align=4) for v in range(count)]
                for line, totals in zip(lines, sums, strict=True):
                    value = builder.load(address(a, line, depth, d))
                    single = builder.insert_element(vector(None), value, _INT(0))
                    spread = builder.shuffle_vector(
                        single, single, ir.VectorType(_INT, LANES)(None)
                    )
                    for column, total in zip(loaded, totals, strict=True):
                        builder.store(add(builder, builder.load(total), spread, column), total)
            for line, totals in zip(lines, sums, strict=True):
                start = address(out, line, out_stride, first)
                for v, total in enumerate(totals):
                    builder.store(builder.load(total), vector_at(start, v), align=4)

        for count in range(1, VECTORS + 1):
            needed = builder.icmp_signed(">", columns, _INDEX((count - 1) * LANES))
            if count < VECTORS:
                needed = builder.and_(
                    needed, builder.icmp_signed("<=", columns, _INDEX(count * LANES))
                )
            with builder.if_then(needed):
                multiply(count)

    index = types.int64
    return types.void(a, index, panel, index, out, index, soon, index), generate


def unpack(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    """An intrinsic's arguments, with arrays as structures that have `.data` and `.shape`."""
    return [
        context.make_array(kind)(context, builder, value)
        if isinstance(kind, types.Array)
        else value
        for kind, value in zip(signature.args, args, strict=True)
    ]


def variable(builder: Any, value: Any) -> Any:
    """A place that holds `value`. Made at the function's start, it becomes a register."""
    with builder.goto_entry_block():
        place = builder.alloca(value.type)
    builder.store(value, place)
    return place


@contextmanager
def loop(builder: Any, stop: Any, step: int = 1) -> Iterator[Any]:
    """What is built within runs for each index of `range(0, stop, step)`."""
    counter = variable(builder, _INDEX(0))
    test = builder.append_basic_block()
    builder.branch(test)
    builder.position_at_end(test)
    index = builder.load(counter)
    with builder.if_then(builder.icmp_signed("<", index, stop)):
        yield index
        builder.store(builder.add(index, _INDEX(step), flags=["nsw"]), counter)
        builder.branch(test)


def _add_product(builder: Any, total: Any, a: Any, b: Any) -> Any:
    if isinstance(total.type.element, ir.FloatType):
        return builder.fadd(total, builder.fmul(a, b, flags=["contract"]), flags=["contract"])
    if LANES == 8:
        halves, quarters = (ir.VectorType(ir.IntType(bits), 256 // bits) for bits in (16, 8))
        both = (builder.bitcast(side, quarters) for side in (a, b))
        twos = emit_call(builder, "llvm.x86.avx2.pmadd.ub.sw", halves, *both)
        return _add_int16_products(builder, total, twos, halves([1] * 16))
    # LLVM 22 types the bytes as bytes; it upgrades this older signature when it reads the module.
    return emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", total.type, total, a, b)


def _add_int16_products(builder: Any, total: Any, a: Any, b: Any) -> Any:
    halves = ir.VectorType(ir.IntType(16), 2 * LANES)
    name = "llvm.x86.avx512.pmaddw.d.512" if LANES == 16 else "llvm.x86.avx2.pmadd.wd"
    both = (builder.bitcast(side, halves) for side in (a, b))
    return builder.add(total, emit_call(builder, name, total.type, *both))


@intrinsic
def prefetch(typing_context: Any, array: Any, index: Any) -> Any:
    """Start loading the cache line of `array.flat[index]`. Any index is safe."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        data = context.make_array(array)(context, builder, args[0]).data
        emit_prefetch(builder, builder.gep(data, [args[1]]), INTO_L1)

    return types.void(array, types.int64), generate


def emit_prefetch(builder: Any, address: Any, locality: int) -> None:
    how = _INT(0), _INT(locality), _INT(1)  # data, to be read
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(address, _BYTES), *how)


def emit_call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """A call of one of LLVM's own intrinsics, whose result has the type `result`."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.declare_intrinsic(name, fnty=signature), arguments)


@inline
def clamp(x: Any, low: Any, high: Any) -> Any:
    """NaN stays NaN."""
    x = f32(low) if x < f32(low) else x
    return f32(high) if x > f32(high) else x


@inline
def log(x: Any) -> Any:
    """ln x of a positive, normal float32, to about one rounding."""
    bits = f32(x).view(np.int32)
    exponent = np.int32(bits - 0x3F3504F3) >> 23  # leaves a mantissa between 1/sqrt 2 and sqrt 2
    mantissa = np.int32(bits - (exponent << 23)).view(f32)
    t = (mantissa - f32(1)) / (mantissa + f32(1))
    square = t * t  # ln m = 2 atanh t
    series = f32(2 / 3) + square * (f32(2 / 5) + square * (f32(2 / 7) + square * f32(2 / 9)))
    return f32(np.int32(exponent)) * f32(0.6931471805599453) + t * (f32(2) + square * series)


@inline
def exp(x: Any) -> Any:
    """e^x of a float32 between -87 and 87, to a few roundings."""
    power = np.floor(x * f32(1.4426950408889634) + f32(0.5))
    r = x - power * f32(0.693359375) + power * f32(2.1219444005469057e-4)  # ln 2, in two parts
    series = f32(1 / 6) + r * (f32(1 / 24) + r * (f32(1 / 120) + r * f32(1 / 720)))
    series = f32(1) + r * (f32(1) + r * (f32(0.5) + r * series))
    return series * np.int32((np.int32(power) + 127) << 23).view(f32)
