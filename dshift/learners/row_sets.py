"""A set of rows as one bit each, and operations on a whole set in an instruction or two.

An array of sets is contiguous, of shape (sets, WORDS). Numba's own vectoriser leaves so short a loop scalar.
"""

from typing import Any

from llvmlite import ir
from numba import types

from dshift.neighbors.simd import intrinsic

WORDS = 8
SET_ROWS = 64 * WORDS
_SET = ir.VectorType(ir.IntType(64), WORDS)
_LANES = 32


def _item(context: Any, builder: Any, kind: Any, array: Any, item: ir.Type, place: Any) -> Any:
    """A pointer to one place of an array, when that is read as items of this type."""
    data = context.make_array(kind)(context, builder, array).data
    return builder.gep(builder.bitcast(data, item.as_pointer()), [place])


@intrinsic
def toggle(_: Any, sets: Any, place: Any, others: Any, other: Any) -> Any:
    """sets[place] ^= others[other]"""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        target, source = (_item(context, builder, signature.args[i], values[i], _SET, values[i + 1]) for i in (0, 2))
        builder.store(builder.xor(builder.load(target, align=8), builder.load(source, align=8)), target, align=8)
        return context.get_dummy_value()

    return types.void(sets, types.intp, others, types.intp), emit


@intrinsic
def choose(_: Any, sets: Any, place: Any, condition: Any, first: Any, second: Any) -> Any:
    """sets[place] takes each row's bit from sets[second] if the row is in sets[condition], or else from sets[first]."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        target, *sources = (_item(context, builder, signature.args[0], values[0], _SET, i) for i in values[1:])
        condition, first, second = (builder.load(source, align=8) for source in sources)
        builder.store(builder.xor(first, builder.and_(condition, builder.xor(first, second))), target, align=8)
        return context.get_dummy_value()

    return types.void(sets, types.intp, types.intp, types.intp, types.intp), emit


@intrinsic
def append_bits(_: Any, numbers: Any, sets: Any, place: Any) -> Any:
    """Double each row's number, of 16 bits, and add one if the row is in sets[place]."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lanes, pieces, index = ir.VectorType(ir.IntType(16), _LANES), SET_ROWS // _LANES, ir.IntType(64)
        first = builder.mul(values[2], index(pieces))
        for piece in map(index, range(pieces)):
            target = _item(context, builder, signature.args[0], values[0], lanes, piece)
            source = _item(
                context, builder, signature.args[1], values[1], ir.IntType(_LANES), builder.add(first, piece)
            )
            bits = builder.bitcast(builder.load(source), ir.VectorType(ir.IntType(1), _LANES))
            numbers = builder.load(target, align=2)
            builder.store(builder.add(builder.add(numbers, numbers), builder.zext(bits, lanes)), target, align=2)
        return context.get_dummy_value()

    return types.void(numbers, sets, types.intp), emit
