"""Adding four floats in one instruction. Numba's own vectoriser leaves so short a loop scalar."""

from typing import Any

from llvmlite import ir
from numba import types

from dshift.neighbors.simd import intrinsic

QUAD = 4


def whole_quads(count: int) -> int:
    """`count`, rounded up to a multiple of QUAD."""
    return -(-count // QUAD) * QUAD


@intrinsic
def add_quad(_: Any, sums: Any, place: Any, values: Any, start: Any) -> Any:
    """sums.flat[place : place + QUAD] += values.flat[start : start + QUAD], for contiguous arrays of float32."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def quad_at(array: int) -> Any:
            data = context.make_array(signature.args[array])(context, builder, arguments[array]).data
            first = builder.gep(data, [arguments[array + 1]])
            return builder.bitcast(first, ir.VectorType(ir.FloatType(), QUAD).as_pointer())

        target, source = quad_at(0), quad_at(2)
        builder.store(builder.fadd(builder.load(target, align=4), builder.load(source, align=4)), target, align=4)
        return context.get_dummy_value()

    return types.void(sums, types.intp, values, types.intp), emit
