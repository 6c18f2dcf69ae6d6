"""A vector of floats for numba's kernels, which LLVM keeps in SIMD registers on any processor.

numba's own loop vectoriser keeps no block of sums in registers, as a matrix product needs.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import config, extending, types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import lower_builtin, models, register_model, type_callable

intrinsic: Callable[..., Any] = extending.intrinsic  # whose callers leave out the first argument

# Those by which numba files its cache, which unlike machines may share. NUMBA_CPU_NAME=generic makes them empty.
_FEATURES = get_host_cpu_features() if (_SET := vars(config)["CPU_FEATURES"]) is None else _SET
LANES = 32 if "+avx512f" in _FEATURES else 16  # two registers, so that six vectors hide the latency of an FMA
_FLOATS = ir.VectorType(ir.FloatType(), LANES)


class Vector(types.Type):
    """Takes +, - and *, also with a number on the left."""


_VECTOR = Vector("float32 lanes")
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, _FLOATS))


def _address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    data = context.make_array(signature.args[0])(context, builder, values[0]).data
    return builder.gep(data, [values[1]])


def _spread(builder: Any, number: Any) -> Any:
    first = builder.insert_element(_FLOATS(None), number, cgutils.int32_t(0))
    return builder.shuffle_vector(first, first, ir.VectorType(cgutils.int32_t, LANES)(None))


@intrinsic
def load(_: Any, array: Any, at: Any) -> Any:
    """The floats from a flat index of a contiguous array. Like the others, this checks no bounds."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return builder.load(builder.bitcast(_address(context, builder, *call), _FLOATS.as_pointer()), align=4)

    return _VECTOR(array, types.intp), emit


@intrinsic
def broadcast(_: Any, array: Any, at: Any) -> Any:
    """One float in every lane."""

    def emit(context: Any, builder: Any, *call: Any) -> Any:
        return _spread(builder, builder.load(_address(context, builder, *call)))

    return _VECTOR(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(_address(context, builder, signature, values), _FLOATS.as_pointer())
        builder.store(values[2], address, align=4)

    return types.none(array, types.intp, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, at: Any) -> Any:
    """Begin to bring a float into the second-level cache."""

    def emit(context: Any, builder: Any, *call: Any) -> None:
        address = builder.bitcast(_address(context, builder, *call), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, *map(cgutils.int32_t, (0, 2, 1))])

    return types.none(array, types.intp), emit


@intrinsic
def at_least(_: Any, vector: Any, floor: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        least = _spread(builder, values[1])
        return builder.select(builder.fcmp_ordered(">", values[0], least), values[0], least)

    return _VECTOR(vector, types.float32), emit


def _define(operation: Callable[..., Any], instruction: str) -> None:
    type_callable(operation)(lambda _: lambda left, right: _VECTOR if right == _VECTOR else None)

    @lower_builtin(operation, types.Any, Vector)
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        left, right = values
        if signature.args[0] != _VECTOR:
            left = _spread(builder, context.cast(builder, left, signature.args[0], types.float32))
        return getattr(builder, instruction)(left, right, flags=["contract"])


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
