"""A cache line of float32 as one numba value, with `+` and `*`.

A plain loop is vectorised too, but starts with checks for overlap and ends with a remainder. Over a
few dozen values, those take longer than the work. Places count values of a C-contiguous array.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import TypingError, types
from numba.extending import intrinsic, models, overload, register_model

from .simd import LINE, emit_call, unpack


class LineType(types.Type):
    """LINE float32 values."""


Line = Any  # what such a value is to Python's type checker

_LINE = LineType("Line")
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LINE), ir.VectorType(ir.IntType(32), LINE)
_FUSE = ["contract"]
register_model(LineType)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _operation(result: Any, *kinds: Any) -> Callable[[Callable[..., Any]], tuple]:
    """What an intrinsic returns, from a function of a builder and the unpacked arguments."""

    def typed(emit: Callable[..., Any]) -> tuple:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return emit(builder, *unpack(context, builder, signature, args))

        return result(*kinds), generate

    return typed


def _require(array: Any, *dtypes: Any) -> None:
    if array.layout != "C" or array.dtype not in dtypes:
        raise TypingError(f"a line cannot be part of {array}")


def _address(builder: Any, array: Any, place: Any) -> Any:
    line = ir.VectorType(array.data.type.pointee, LINE)
    return builder.bitcast(builder.gep(array.data, [place]), line.as_pointer())


@intrinsic
def load(typing_context: Any, array: Any, place: Any) -> Any:
    """`array.flat[place : place + LINE]`, of float32 or int32."""
    _require(array, types.float32, types.int32)

    @_operation(_LINE, array, types.int64)
    def emit(builder: Any, data: Any, at: Any) -> Any:
        values = builder.load(_address(builder, data, at), align=4)
        return builder.sitofp(values, _FLOATS) if array.dtype == types.int32 else values

    return emit


@intrinsic
def store(typing_context: Any, array: Any, place: Any, line: Any) -> Any:
    """Set `array.flat[place : place + LINE]`. For int16, values are rounded to the nearest."""
    _require(array, types.float32, types.int16)

    @_operation(types.void, array, types.int64, _LINE)
    def emit(builder: Any, data: Any, at: Any, values: Any) -> None:
        if array.dtype == types.int16:
            values = emit_call(builder, f"llvm.lrint.v{LINE}i32.v{LINE}f32", _INTS, values)
            for name, limit in (
                ("smin", 2**15 - 1),
                ("smax", -(2**15)),
            ):  # which x86 does as it packs
                name = f"llvm.{name}.v{LINE}i32"
                values = emit_call(builder, name, _INTS, values, _INTS([limit] * LINE))
            values = builder.trunc(values, ir.VectorType(ir.IntType(16), LINE))
        builder.store(values, _address(builder, data, at), align=2)

    return emit


@intrinsic
def spread(typing_context: Any, value: Any) -> Any:
    """A line with this value throughout."""

    @_operation(_LINE, types.float32)
    def emit(builder: Any, single: Any) -> Any:
        first = builder.insert_element(_FLOATS(None), single, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, _INTS(None))

    return emit


@intrinsic
def total(typing_context: Any, line: Any) -> Any:
    """The sum of a line's values."""

    @_operation(types.float32, _LINE)
    def emit(builder: Any, values: Any) -> Any:
        name, zero = f"llvm.vector.reduce.fadd.v{LINE}f32", ir.FloatType()(-0.0)
        call = emit_call(builder, name, zero.type, zero, values)
        call.fastmath.add("reassoc")
        return call

    return emit


@intrinsic
def leaky(typing_context: Any, line: Any, slopes: Any) -> Any:
    """A line, with the values that are below 0 multiplied by their slopes."""

    @_operation(_LINE, _LINE, _LINE)
    def emit(builder: Any, values: Any, factors: Any) -> Any:
        is_negative = builder.fcmp_ordered("<", values, _FLOATS(None))
        return builder.select(is_negative, builder.fmul(values, factors), values)

    return emit


@intrinsic
def greater(typing_context: Any, a: Any, b: Any) -> Any:
    """The greater of two lines, value by value."""

    @_operation(_LINE, _LINE, _LINE)
    def emit(builder: Any, x: Any, y: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", x, y), x, y)

    return emit


def _define(operators: list[Any], instruction: str) -> None:
    @intrinsic
    def apply(typing_context: Any, a: Any, b: Any) -> Any:
        return _operation(_LINE, _LINE, _LINE)(
            lambda builder, x, y: getattr(builder, instruction)(x, y, flags=_FUSE)
        )

    for each in operators:
        overload(each, jit_options={"forceinline": True})(
            lambda a, b: (lambda a, b: apply(a, b)) if a == b == _LINE else None
        )


_define([operator.add, operator.iadd], "fadd")
_define([operator.mul, operator.imul], "fmul")
