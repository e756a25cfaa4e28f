"""Recovering the sample of source rows that checks and repairs need, for a model of format 4 or 5.

Those formats kept such a sample, but only as scaled. A scaling of single columns is monotone, so bisection inverts it.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.candidates.encoders import ScalingEncoder
from dshift.data.store.models import FittedModel
from dshift.monitor.distributions import RARE_SHARE, BatchProfile, Distribution
from dshift.monitor.repairs import Rescaling
from dshift.stored import from_stored_fields

MAX_COLUMNS = 64  # more would slow the opening of the model
BISECTIONS = 45
MAX_ASINH = 50.0  # of any value
RELATIVE_ERROR = 1e-4  # that single precision may have left in a value, as a share of its column's spread


def with_recovered_sample(fields: dict[str, Any]) -> FittedModel:
    """Build a model. If it has only a rough profile of its source, rebuild that from its scaled sample if it can."""
    model: FittedModel = from_stored_fields("learned-model", fields)
    reference = model.reference
    sample = model.classifier.sample
    cells = None if reference.profiler.sample is not None else _source_cells(model)
    if cells is None or sample is None:
        return model

    profiler = reference.profiler.with_sample(cells, sample.labels)
    distributions = {}
    for column, rough in reference.source.whole.distributions.items():
        exact = Distribution.of(cells[:, column], bool(profiler.code_counts[column]))
        # These two stand for the source's domains, of which nothing else is known.
        distributions[column] = replace(exact, missing=rough.missing, rare_share=rough.rare_share)
    source = replace(reference.source, whole=BatchProfile.pack(len(cells), distributions, {}))
    target = reference.target
    if target:  # its dependence was not kept, so none can be missed in a batch like it
        rough_target = target.whole.distributions
        target = replace(
            target, whole=BatchProfile.pack(target.whole.rows, rough_target, dict.fromkeys(rough_target, 0))
        )
    return replace(model, reference=replace(reference, profiler=profiler, source=source, target=target))


def _source_cells(model: FittedModel) -> Array | None:
    """Return the model's source sample as it was read, or None unless it is of plain, separately scaled columns."""
    sample = model.classifier.sample
    geometry = model.classifier.geometry
    encoder = geometry.encoders[0]
    names = model.reference.names
    is_plain = all(feature.kind in ("number", "code") for feature in model.schema.features)
    if not (sample and is_plain and isinstance(encoder, ScalingEncoder)):
        return None
    if sorted(geometry.inputs) != sorted(names) or len(names) > MAX_COLUMNS:
        return None

    rows = np.zeros((len(sample.labels), len(names)))
    rows[:, encoder.coded] = sample.codes
    low = np.full(sample.numbers.shape, -MAX_ASINH)
    high = -low
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        rows[:, encoder.numeric] = np.sinh(middle)
        is_below = encoder.numbers(rows) < sample.numbers
        low = np.where(is_below, middle, low)
        high = np.where(is_below, high, middle)
    rows[:, encoder.numeric] = np.where(np.isnan(sample.numbers), np.nan, np.sinh(high))
    if not np.allclose(encoder.numbers(rows), sample.numbers, atol=1e-3, equal_nan=True):
        return None

    # A frequent value must be recovered exactly, or a sound batch would seem to be stuck at another.
    cells = rows[:, [geometry.inputs.index(name) for name in names]]
    for column, rough in model.reference.source.whole.distributions.items():
        if not rough.is_category and rough.filled_rows:
            error = RELATIVE_ERROR * model.reference.source.summary.spread[column]
            whole = np.rint(cells[:, column])
            rounded = np.where(np.abs(whole - cells[:, column]) <= error, whole, cells[:, column])
            cells[:, column] = Rescaling(common_values=rough.values[rough.shares > RARE_SHARE], snap=error)(rounded)
    return cells
