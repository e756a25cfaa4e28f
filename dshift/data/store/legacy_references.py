"""The migrations of what earlier releases kept to check batches against.

- Format 1 kept each column's mean and deviation.
- Format 2 kept a summary of each column, and how far the source's domains strayed from that.
- Formats 3 to 5 kept the summary and an envelope: the extremes that a few quantiles reached in any domain.

Each is rebuilt as one approximate distribution, as wide as all the domains together, whose `tolerance` says how rough
it is. So today's tests run on any model, and find its larger faults.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.data.features.checked import checked_features
from dshift.data.features.schema import Schema
from dshift.monitor.distributions import RARE_SHARE, BatchProfile, Distribution
from dshift.monitor.precedents import BatchRecord
from dshift.monitor.reference import Profiler, Reference, Summary, TableProfile
from dshift.stored import UPGRADES

Fields = dict[str, Any]
ENVELOPE_LEVELS = np.array([0.002, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99, 0.998])
SIMULATED_ROWS = 2000
NUMBER_TOLERANCE = 0.25
CATEGORY_TOLERANCE = 0.1  # its shares are exact, but not how they varied between domains
NOTHING = np.zeros(0)


class _Envelope(NamedTuple):
    """The extremes that one column reached in any domain, under the fields' stored names.

    Attributes:
        blank: The largest share of missing values.
        lone: The largest share of a value that only one domain had.
        values: The values that were common in some domain.
        shares: The largest share of each.
        low: The least quantile at each of `ENVELOPE_LEVELS`. A category has none.
        high: The greatest.
        least_spread: The least standard deviation, which is no longer used.
    """

    blank: float
    lone: float
    values: Array = NOTHING
    shares: Array = NOTHING
    low: Array = NOTHING
    high: Array = NOTHING
    least_spread: float = 0.0


def reference_of_moments(schema: Schema) -> Reference:
    """Build the reference of a format 1 model from its schema."""
    names, code_counts = checked_features(
        schema.subset([f.name for f in schema.features if f.kind != "text"]).compacted()
    )
    features = [schema.by_name[name] for name in names]
    unknown = np.full(len(names), np.nan)
    moments = [(f.mean[0], f.deviation) if f.kind == "number" else (np.nan, np.nan) for f in features]
    mean, spread = np.array(moments).reshape(-1, 2).T
    varied = np.array([1 - max(f.mean) if f.kind == "category" else 0.5 for f in features])
    shares = {
        i: np.array([0, max(0, 1 - sum(f.mean)), *f.mean, *(0 for _ in f.rare_categories)])
        for i, f in enumerate(features)
        if f.kind == "category"
    }
    source = _from_strays(Summary(10_000, unknown, varied, unknown, mean, spread, shares), np.zeros((7, len(names))))
    importances = np.ones(len(names))
    return Reference(names, Profiler.for_columns(code_counts, importances), source, None, importances)


def _from_strays(summary: Summary, strays: Array) -> TableProfile:
    """Rebuild a table's profile from its summary. Each quantile is bounded from the mean and the deviation.

    Args:
        summary: The statistics of each column.
        strays: For each of seven statistics and each column, how far the source's domains lay from the summary.
    """
    blank, stuck, _, grown, shifted, unseen, _ = strays
    bounds = np.clip((ENVELOPE_LEVELS - 0.5) / np.sqrt(ENVELOPE_LEVELS * (1 - ENVELOPE_LEVELS)), -4, 4)
    envelopes = []
    for i, (mean, spread) in enumerate(zip(summary.mean, summary.spread, strict=True)):
        most_blank = min(1.0, np.nan_to_num(summary.blank[i], nan=0.25) + blank[i])
        envelope = _Envelope(most_blank, lone=unseen[i])
        if np.isfinite(mean):
            deviations = bounds * np.exp(grown[i] / 2)
            low, high = (mean + spread * (deviations + side * shifted[i]) for side in (-1, 1))
            envelope = envelope._replace(low=low, high=high, lone=0.9)
        if np.isfinite(mean) and np.isfinite(summary.typical[i]):
            envelope = envelope._replace(
                lone=1 - summary.varied[i] / np.exp(stuck[i]),
                values=summary.typical[i : i + 1],
                shares=1 - summary.varied[i : i + 1],
            )
        envelopes.append(envelope)
    return _from_envelopes({"summary": summary, "envelopes": envelopes})


def _from_envelopes(fields: Fields) -> TableProfile:
    """Rebuild a table's profile from its summary and its columns' envelopes."""
    summary: Summary = fields["summary"]
    distributions = {
        column: _distribution(envelope, summary.shares.get(column))
        for column, envelope in enumerate(fields["envelopes"])
    }
    return TableProfile(summary, BatchProfile.pack(summary.rows, distributions, {}))


def _distribution(envelope: _Envelope, code_shares: Array | None) -> Distribution:
    """Return a column's approximate distribution. `code_shares` are given if it is a category."""
    if code_shares is not None:
        codes = np.flatnonzero(code_shares)
        at_most = np.cumsum(code_shares[codes])
        below = at_most - code_shares[codes]
        return Distribution(
            True, SIMULATED_ROWS, envelope.blank, codes, below, at_most, envelope.lone, CATEGORY_TOLERANCE
        )
    if not len(envelope.low):
        return Distribution(False, SIMULATED_ROWS, envelope.blank, NOTHING, NOTHING, NOTHING)

    counts = np.floor(SIMULATED_ROWS * envelope.shares / max(1.0, envelope.shares.sum())).astype(int)
    towards_high = (1 + np.sign(ENVELOPE_LEVELS - 0.5)) / 2
    quantiles = envelope.low + towards_high * (envelope.high - envelope.low)
    others = np.interp(np.linspace(0, 1, SIMULATED_ROWS - counts.sum()), ENVELOPE_LEVELS, quantiles)
    simulated = Distribution.of(np.concatenate([np.repeat(envelope.values, counts), others]), is_category=False)
    rare_share = max(RARE_SHARE, envelope.lone)
    return replace(simulated, missing=envelope.blank, rare_share=rare_share, tolerance=NUMBER_TOLERANCE)


def _reference_of_envelopes(fields: Fields) -> Reference:
    """Migrate a reference of formats 3 to 5, whose profiles have been rebuilt already."""
    del fields["basis"]
    return Reference(profiler=Profiler.for_columns(fields.pop("code_counts"), fields["reliance"]), **fields)


def _reference_of_strays(fields: Fields) -> Reference:
    """Migrate a reference of format 2."""
    strays = fields.pop("strays")
    profiles = {role: fields[role] and _from_strays(fields[role], strays) for role in ("source", "target")}
    return _reference_of_envelopes(fields | profiles)


UPGRADES |= {
    "reference": _reference_of_strays,
    "batch-reference": _reference_of_envelopes,
    "usual": _from_envelopes,
    "envelope": lambda fields: _Envelope(**fields),
    "precedent": lambda fields: BatchRecord(tuple(fields["places"]), fields["usual"].whole),
}
