"""What each Arrow type means. Every table passes through here once, and nothing else asks about a type's layout."""

import contextlib
from enum import StrEnum
from typing import Any

import pyarrow as pa


class Meaning(StrEnum):
    NUMBER = "a number"  # a flag is one too, of 0 or 1
    TEXT = "text"  # its values say whether it is a category
    TIME = "a date"
    DURATION = "a duration"  # a time of day is one too, since midnight
    VECTOR = "a list of numbers"
    BYTES = "bytes"
    NOTHING = "blank"
    OTHER = "a nested value"


def meaning_of(kind: pa.DataType) -> Meaning:
    """Of a type that `plain_type` gave."""
    types = pa.types
    if types.is_floating(kind) or types.is_integer(kind) or types.is_boolean(kind) or types.is_decimal(kind):
        return Meaning.NUMBER
    if types.is_string(kind) or types.is_large_string(kind):
        return Meaning.TEXT
    if types.is_timestamp(kind) or types.is_date(kind):
        return Meaning.TIME
    if types.is_duration(kind) or types.is_time(kind):
        return Meaning.DURATION
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return Meaning.BYTES
    if _is_list(kind) and is_number(plain_type(kind.value_type)):
        return Meaning.VECTOR
    return Meaning.NOTHING if types.is_null(kind) else Meaning.OTHER


def is_number(kind: pa.DataType) -> bool:
    return meaning_of(kind) == Meaning.NUMBER


def is_text(kind: pa.DataType) -> bool:
    return meaning_of(kind) == Meaning.TEXT


def _is_list(kind: pa.DataType) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)


def is_named(kind: pa.DataType) -> bool:
    """Whether its values are known by how they print, as "2024-02" and "(0, 3]" are."""
    return getattr(kind, "extension_name", "") in ("pandas.period", "pandas.interval", "arrow.uuid")


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The same values, in a layout that all of Arrow's functions take."""
    types = pa.types
    if types.is_dictionary(kind) or types.is_run_end_encoded(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        if kind.extension_name == "arrow.bool8":
            return pa.bool_()
        return pa.string() if is_named(kind) else plain_type(kind.storage_type)
    if types.is_union(kind):
        return pa.string()
    if types.is_list_view(kind) or types.is_large_list_view(kind):
        return pa.large_list(kind.value_type)
    if types.is_decimal(kind) and kind.bit_width < 128:
        return pa.decimal128(kind.precision, kind.scale)
    layouts = {"string_view": pa.large_string(), "binary_view": pa.large_binary(), "halffloat": pa.float32()}
    return layouts.get(str(kind), kind)


def plain(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """One array of `plain_type`."""
    kind = plain_type(column.type)
    if isinstance(column, pa.ChunkedArray):
        chunks = [plain(chunk) for chunk in column.chunks]
        return chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks or [pa.array([], kind)])
    if column.type == kind:
        return column
    if pa.types.is_dictionary(column.type):
        return plain(column.dictionary).take(column.indices)
    if pa.types.is_union(column.type):  # as with a frame's column of mixed types
        return printed(column.to_pylist())
    if is_named(column.type):
        named = column.type.extension_name.startswith("pandas")
        return printed(column.type.to_pandas_dtype().__from_arrow__(column) if named else column.to_pylist())
    if isinstance(column.type, pa.BaseExtensionType):
        return plain(column.storage).cast(kind)
    if pa.types.is_run_end_encoded(column.type) or _is_list(kind):  # Arrow cannot cast from these
        return pa.array(column.to_pylist(), kind)
    return column.cast(kind)


def printed(values: Any) -> pa.Array:
    """Python's own objects, as it prints them."""
    import pandas as pd

    return pa.array([None if pd.isna(value) is True else str(value) for value in values], pa.string())


def holds_text(cells: pa.Array) -> bool:
    """Of bytes: whether they spell text, as in a file whose writer did not say so."""
    with contextlib.suppress(pa.ArrowInvalid):
        return all(text.isprintable() or any(map(str.isspace, text)) for text in as_text(cells).drop_null().to_pylist())
    return False


def as_text(column: pa.Array) -> pa.Array:
    """Raises ArrowInvalid for bytes that are not UTF-8."""
    meaning = meaning_of(column.type)
    if meaning == Meaning.BYTES:
        return column.cast(pa.large_binary()).cast(pa.large_string())
    return column if meaning == Meaning.TEXT else printed(column.to_pylist())
