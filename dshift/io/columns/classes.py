"""The user's label values, and their codes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.io.types import is_number, is_text
from dshift.io.values import canonical, composed, identity_of
from dshift.stored import stored

UNLABELED = -1


def can_label(kind: pa.DataType) -> bool:
    return is_text(kind) or (is_number(kind) and not pa.types.is_decimal(kind))


@stored("classes")
@dataclass(frozen=True)
class Classes:
    values: tuple[Any, ...]

    @classmethod
    def of(cls, labels: Iterable[Any], typed_in_a_file: bool) -> "Classes":
        """Text from a CSV file becomes numbers only if every one of them prints back as it was typed."""
        values = list(labels)
        if typed_in_a_file:
            for kind in (int, float):
                if all(_round_trips(kind, value) for value in values):
                    return cls(tuple(sorted(map(kind, values))))
        # Of two Unicode forms of one text, the composed one sorts last and is kept.
        return cls(tuple(sorted({composed(str(value)): value for value in sorted(values)}.values())))

    def __len__(self) -> int:
        return len(self.values)

    @property
    def arrow_type(self) -> pa.DataType:
        """Without building an array, for which Arrow would import pandas."""
        return {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}[type(self.values[0])]

    def code_of(self, labels: Sequence[Any]) -> list[int]:
        """By exact spelling where there is one, since "1.1" and "1.10" may be two classes."""
        exact = {composed(str(value)): code for code, value in enumerate(self.values)}
        loose = {canonical(value): code for code, value in enumerate(self.values)}
        return [exact.get(composed(str(value)), loose.get(canonical(value), UNLABELED)) for value in labels]

    def extended(self, labels: Sequence[Any]) -> "Classes":
        """With the values that are no class yet, if they are of the classes' own type."""
        kind = type(self.values[0])
        new = {value for value, code in zip(labels, self.code_of(labels), strict=True) if code == UNLABELED}
        fitting = {kind(value) for value in new if kind is str or type(value) is kind}
        fitting |= {kind(text) for text in map(identity_of, new) if kind in (int, float) and _round_trips(int, text)}
        return Classes(tuple(sorted({*self.values, *fitting})))

    def encode(self, column: pa.Array) -> Array:
        """Codes for a cleaned column."""
        encoded = column.dictionary_encode()
        codes = np.array([*self.code_of(encoded.dictionary.to_pylist()), UNLABELED], np.int32)
        return codes[encoded.indices.fill_null(-1).to_numpy()]

    def decode(self, codes: Array) -> pa.Array:
        return pa.array(self.values).take(codes)


def _round_trips(kind: type, text: str) -> bool:
    try:
        return str(kind(text)) == text and math.isfinite(kind(text)) and abs(kind(text)) < 2**63
    except (ValueError, OverflowError):
        return False
