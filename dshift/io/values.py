"""What a cell holds: a number, text, or nothing."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.errors import InputError

MISSING = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?")
NUMBER = r"^[-+]?((\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|(?i:inf|infinity))$"
# Amounts with separators, units or currency: neither a clean number nor, surely, a category.
NUMBER_LIKE = (
    r"^[-+−(]?\p{Sc}?\s?[-+−]?[\d.,][\d.,'’\s\p{Zs}]*([eE][-+]?\d+)?(\p{Zs}?[%\p{Sc}]|\p{Zs}[\pL°/]{1,5})?[-)]?$"
)
MOST_TEXT_BYTES = 2**22
FORMULA = r"^[=@\t\r]|^[-+]."  # what a spreadsheet would run, numbers apart


def is_number(kind: pa.DataType) -> bool:
    return any(
        test(kind) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_boolean, pa.types.is_decimal)
    )


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def as_floats(column: pa.Array) -> Array:
    """A column of numbers, with NaN where it has none."""
    wide = column if pa.types.is_float32(column.type) else column.cast(pa.float64(), safe=False)
    return wide.to_numpy(zero_copy_only=False)


def composed(text: str) -> str:
    """An accent can be stored as part of its letter, or after it. They are the same text."""
    return unicodedata.normalize("NFC", text)


def lowered(name: str) -> str:
    return " ".join(name.split()).casefold()


def loosely(name: str) -> str:
    """The form in which names and categories are compared. Full-width letters are letters."""
    return (
        lowered(name) if name.isascii() else unicodedata.normalize("NFKC", lowered(unicodedata.normalize("NFKC", name)))
    )


def identity_of(value: object, form: Callable[[str], str] = loosely) -> str:
    """One spelling for a value however it was stored: 1, 1.0 and "1" agree, and so do True and "true"."""
    text = form(str(value))
    try:
        return str(int(text))
    except ValueError:
        try:
            return str(int(float(text))) if float(text).is_integer() else repr(float(text))
        except ValueError:
            return text


def guard_formulas(column: pa.Array) -> pa.Array:
    """An apostrophe before any text that a spreadsheet would run."""
    risky = pc.and_not(pc.match_substring_regex(column, FORMULA), pc.match_substring_regex(column, NUMBER))
    return pc.if_else(risky, pc.binary_join_element_wise("'", column, ""), column)


@dataclass(frozen=True)
class Notation:
    """How a table spells numbers and missing cells."""

    decimal: str = "."
    thousands: str | None = None
    missing: tuple[str, ...] = MISSING

    def cleaned(self, column: pa.Array) -> pa.Array:
        """The column with every missing cell null, and its text trimmed."""
        if pa.types.is_floating(column.type):
            column = column.cast(pa.float64()) if pa.types.is_float16(column.type) else column
            return pc.if_else(pc.is_nan(column), None, column)
        if not is_text(column.type):
            return column
        column = pc.utf8_trim_whitespace(column.cast(pa.string()))
        return pc.if_else(pc.is_in(column, pa.array(self.missing)), None, column)

    def numbers(self, column: pa.Array) -> tuple[Array, Array]:
        """The column as floats, NaN where there is no number, and which cells held something else."""
        if is_number(column.type) or pa.types.is_null(column.type):
            return as_floats(column), np.zeros(len(column), bool)
        numbers, words = self._parse(self.cleaned(column.cast(pa.string())))
        if extra := [mark for mark in self.missing if mark not in MISSING]:  # -999 also marks -999.0
            numbers = np.where(np.isin(numbers, self._parse(pa.array(extra))[0]), np.nan, numbers)
        return numbers, words

    def _parse(self, text: pa.Array) -> tuple[Array, Array]:
        if self.thousands:
            text = pc.replace_substring(text, self.thousands, "")
        if self.decimal != ".":  # a point is then no part of a number
            text = pc.replace_substring(pc.replace_substring(text, ".", "!"), self.decimal, ".")
        try:
            return as_floats(text), np.zeros(len(text), bool)
        except pa.ArrowInvalid:
            for word, digit in (("true", "1"), ("false", "0")):
                text = pc.if_else(pc.equal(pc.utf8_lower(text), word), digit, text)
            readable = pc.match_substring_regex(text, NUMBER).fill_null(True)
            return as_floats(pc.if_else(readable, text, None)), ~readable.to_numpy(zero_copy_only=False)


def texts_of(column: pa.Array, table: str) -> list[str]:
    """Free text, with "" for a blank."""
    texts = column.cast(pa.large_string()).fill_null("")
    if (pc.max(pc.binary_length(texts)).as_py() or 0) > MOST_TEXT_BYTES:
        raise InputError(f"{table} has a text of over {MOST_TEXT_BYTES:,} bytes. Shorten it, or --ignore its column.")
    return [text if text.strip() else "" for text in texts.to_pylist()]
