"""The two innermost loops, written as portable LLVM vectors.

Each tests LANES rows against a bound and returns a bit per row, so that the caller touches only
the few that pass. Numba's own vectoriser cannot produce such a mask.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Any = extending.intrinsic  # callers leave out the first argument, which numba supplies
LANES = 32
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


def _lanes_at(builder: Any, data: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(data, [offset]), _VECTOR.as_pointer())


def _broadcast(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.Constant(_VECTOR, None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.Constant(ir.VectorType(ir.IntType(32), LANES), None))


def _mask_at_most(builder: Any, values: Any, bound: Any) -> Any:
    passed = builder.fcmp_ordered("<=", values, _broadcast(builder, bound))
    return builder.zext(builder.bitcast(passed, ir.IntType(LANES)), ir.IntType(64))


def _arrays(context: Any, builder: Any, signature: Any, values: Any) -> list[Any]:
    pairs = zip(signature.args, values, strict=True)
    return [context.make_array(kind)(context, builder, value) for kind, value in pairs if isinstance(kind, types.Array)]


@intrinsic
def distances_within(_: Any, columns: Any, queries: Any, out: Any, start: Any, query: Any, bound: Any) -> Any:
    """Put squared distances from queries[query] to columns[:, start:start + LANES] in `out`; mask those ≤ bound."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        columns, queries, out = _arrays(context, builder, signature, values)
        start, query, bound = values[3:]
        width, stride = cgutils.unpack_tuple(builder, columns.shape)
        coordinates = builder.gep(queries.data, [builder.mul(query, width)])
        total = cgutils.alloca_once(builder, _VECTOR)
        builder.store(ir.Constant(_VECTOR, None), total)
        with cgutils.for_range(builder, width) as loop:
            offset = builder.add(builder.mul(loop.index, stride), start)
            rows = builder.load(_lanes_at(builder, columns.data, offset), align=4)
            gap = builder.fsub(rows, _broadcast(builder, builder.load(builder.gep(coordinates, [loop.index]))))
            builder.store(builder.fadd(builder.load(total), builder.fmul(gap, gap)), total)
        squared = builder.load(total)
        builder.store(squared, builder.bitcast(out.data, _VECTOR.as_pointer()), align=4)
        return _mask_at_most(builder, squared, bound)

    return types.int64(columns, queries, out, types.intp, types.intp, types.float32), emit


@intrinsic
def differences_within(_: Any, left: Any, right: Any, start: Any, bound: Any) -> Any:
    """Mask the lanes from `start` where left - right ≤ bound."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start, bound = values[2:]
        arrays = _arrays(context, builder, signature, values)
        left, right = (builder.load(_lanes_at(builder, array.data, start), align=4) for array in arrays)
        return _mask_at_most(builder, builder.fsub(left, right), bound)

    return types.int64(left, right, types.intp, types.float32), emit


@intrinsic
def lowest_lane(_: Any, mask: Any) -> Any:
    """The position of the lowest set bit of a mask that is not zero."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], ir.IntType(1)(1))

    return types.int64(types.int64), emit
