"""The columns of a schema that a batch is checked on."""

from collections.abc import Callable, Sequence

import numpy as np

from dshift.arrays import Array
from dshift.io.columns.derivation import FromColumns
from dshift.io.columns.schema import Feature, Schema
from dshift.selection.split import content_hashes

WATCHED = {"text": "length", "embedding": "distance from the source's mean"}  # the number that stands for each


def checked_columns(schema: Schema) -> tuple[tuple[str, ...], Array]:
    """Of a compact schema: the names of the features that are checked, and their counts of codes."""
    features = [f for f in schema.features if f.kind != "embedding" or isinstance(f.derived, FromColumns | None)]
    counts = np.array([len(feature.categories) + 2 if feature.kind == "code" else 0 for feature in features], int)
    return tuple(feature.name for feature in features), counts


def checked_cells(schema: Schema, names: Sequence[str], rows_for: Callable[[Sequence[str]], Array], rows: int) -> Array:
    """One column for each name, NaN or code 0 where blank."""
    cells = np.empty((rows, len(names)), order="F")
    for i, name in enumerate(names):
        cells[:, i] = _as_number(schema.by_name[name], rows_for([name]))
    return cells


def _as_number(feature: Feature, values: Array) -> Array:
    if feature.kind == "text":
        return np.array([len(text) or np.nan for text in values[:, 0]])
    return np.linalg.norm(values - feature.mean, axis=1) if feature.kind == "embedding" else values[:, 0]


def row_hashes(schema: Schema, numbers: Array, texts: dict[str, Array]) -> Array:
    """Equal for rows whose plain columns and texts are. None at all, if the schema reads no such column."""
    plain = [feature.name for feature in schema.features if feature.width and not feature.derived]
    parts = [*([schema.take(numbers, {}, plain)] if plain else []), *(text[:, None] for text in texts.values())]
    return np.bitwise_xor.reduce([content_hashes(part) for part in parts]) if parts else np.zeros(0, np.uint64)
