"""The columns of a schema that a batch is checked on."""

import numpy as np

from dshift.arrays import Array
from dshift.io.columns.schema import Schema


def checked_columns(schema: Schema) -> tuple[tuple[str, ...], Array, Array]:
    """Of a compact schema: the names of its numbers and categories, their places, and their counts of codes."""
    features = [feature for feature in schema.features if feature.kind in ("number", "code")]
    places = np.array([schema.places[feature.name][0] for feature in features], int)
    counts = np.array([len(feature.categories) + 2 if feature.kind == "code" else 0 for feature in features], int)
    return tuple(feature.name for feature in features), places, counts
