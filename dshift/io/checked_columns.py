"""The columns of a schema that a batch is checked on."""

import numpy as np

from dshift.arrays import Array
from dshift.io.schema import Schema
from dshift.monitoring.reference import Gaps, Reference, Summary


def checked_columns(schema: Schema) -> tuple[tuple[str, ...], Array, Array]:
    """Of a compact schema: the names of its numbers and categories, their places, and their counts of codes."""
    features = [feature for feature in schema.features if feature.kind in ("number", "code")]
    places = np.array([schema.places[feature.name][0] for feature in features], int)
    counts = np.array([len(feature.categories) + 2 if feature.kind == "code" else 0 for feature in features], int)
    return tuple(feature.name for feature in features), places, counts


def from_moments(schema: Schema) -> Reference:
    """For a model that kept only its schema."""
    names, _, code_counts = checked_columns(schema.compacted())
    features, unknown = [schema.by_name[name] for name in names], np.full(len(names), np.nan)
    mean, spread = (
        np.array([(f.mean[0], f.deviation) if f.kind == "number" else (np.nan,) * 2 for f in features]).reshape(-1, 2).T
    )
    varied = np.array([1 - max(f.mean) if f.kind == "category" else 0.5 for f in features])
    shares = {
        i: np.array([0, max(0, 1 - sum(f.mean)), *f.mean, *(0 for _ in f.rare)])
        for i, f in enumerate(features)
        if f.kind == "category"
    }
    source = Summary(10_000, unknown, varied, unknown, mean, spread, shares)
    return Reference(
        names, code_counts, source, None, np.zeros((len(Gaps._fields), len(names))), np.ones(len(names)), "moments"
    )
