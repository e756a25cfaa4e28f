"""What `select` makes of dates: their parts, of which it keeps those that hold on later rows."""

import itertools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array, log_softmax
from dshift.errors import listing
from dshift.io.columns.schema import Feature, Schema
from dshift.io.rows import Block
from dshift.io.types import Meaning, is_text, meaning_of
from dshift.io.values import seconds_of
from dshift.kinds.claim import Claim
from dshift.kinds.dates.parts import DatePart, Seconds, form_of
from dshift.learners import boosting
from dshift.learners.examples import Examples
from dshift.maps.encoders import fit_encoder

VALIDATED_ROWS, EARLIER = 20_000, 0.7
MOST_PAIRED = 5  # columns, between each two of which the gap is taken


class DatesClaim(Claim):
    def __init__(self, cells: Mapping[str, pa.Array]) -> None:
        """`cells` are the first of each column that could hold dates."""
        forms = {name: form for name, column in cells.items() if (form := form_of(column.drop_null()))}
        parts = [
            DatePart((name,), True, part, (form,))
            for name, form in forms.items()
            for part in ("hour", "weekday", "season")
        ]
        for pair in itertools.combinations(list(forms)[:MOST_PAIRED], 2):
            parts.append(DatePart(pair, True, "gap", (forms[pair[0]], forms[pair[1]])))
        features = [_feature(part, cells) for part in parts]
        self.columns = list(forms)
        # The first rows of a sorted file may share one day, so only an hour that never varies is known to be useless.
        self._parts = [f for f, part in zip(features, parts, strict=True) if f.deviation or part.part != "hour"]
        fullest = sorted(forms, key=lambda name: cells[name].null_count)[:1]
        self._clock = [_feature(DatePart((name,), True, "day", (forms[name],)), cells) for name in fullest]

    def drafts(self) -> list[Feature]:
        return [replace(feature, deviation=feature.deviation or 1.0) for feature in (*self._parts, *self._clock)]

    def pooled(self) -> list[str]:
        return [feature.name for feature in self._parts]

    def misfits(
        self, schema: Schema, pool: tuple[str, ...], source: Block, target: Block
    ) -> tuple[list[str], list[str]]:
        parts, clock = [name for name in self.pooled() if name in pool], self._clock[0].name
        first = source.take(slice(VALIDATED_ROWS))
        days = schema.compacted().take(first.numbers, {}, [clock])[:, 0]
        holding = _holding_forwards(schema, pool, parts, first, np.argsort(days, kind="stable"))
        dropped = [name for name in parts if name not in holding] if holding or len(pool) > len(parts) else []
        notice = f"Set aside, since they did not help to label later rows: {listing(dropped)}."
        return [clock, *dropped], [notice] if dropped else []


def _feature(part: DatePart, cells: Mapping[str, pa.Array]) -> Feature:
    values = part.of([cells[name] for name in part.inputs])
    values = values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)
    return Feature(part.title, "number", (float(values.mean()),), float(values.std()), derived=part)


def _holding_forwards(
    schema: Schema, pool: tuple[str, ...], parts: list[str], source: Block, order: Array
) -> list[str]:
    """Trees learn from the earlier rows. A part holds if shuffling it clearly raises their loss on the later ones."""
    layout, classes = schema.layout(pool), int(source.labels.max()) + 1
    earlier, later = (np.sort(rows) for rows in np.split(order, [int(EARLIER * len(order))]))
    rows = schema.compacted().take(source.numbers, {}, pool)
    encoder = fit_encoder("standard", layout, rows)
    watched = (np.arange(len(earlier)) % 8 == 7) & (len(earlier) >= 400)
    weights, code_counts = np.ones(len(earlier), np.float32), layout.code_counts[encoder.coded]
    examples = Examples(encoder(rows[earlier]), source.labels[earlier], weights, watched, code_counts, classes)
    trees = boosting.fit_trees(examples, 60, 0)

    def losses(cells: Array) -> Array:
        return -log_softmax(trees(encoder(cells)))[np.arange(len(later)), source.labels[later]]

    def holds(name: str) -> bool:
        shuffled = rows[later]
        shuffled[:, pool.index(name)] = np.roll(shuffled[:, pool.index(name)], 1)  # the rows are in a random order
        rises = losses(shuffled) - usual
        return bool(rises.mean() > 2 * rises.std() / np.sqrt(len(rises)))

    usual = losses(rows[later])
    return list(filter(holds, parts))


class DurationsClaim(Claim):
    def __init__(self, cells: Mapping[str, pa.Array]) -> None:
        """`cells` are the first of each column that could hold durations."""
        seconds = {name: seconds_of(column) for name, column in cells.items() if _holds_durations(column.drop_null())}
        self.columns, self._features = list(seconds), []
        for name, values in seconds.items():
            part, known = Seconds((name,), True), np.append(values[~np.isnan(values)], 0)
            self._features.append(
                Feature(part.title, "number", (float(known.mean()),), float(known.std()) or 1.0, derived=part)
            )

    def drafts(self) -> list[Feature]:
        return self._features

    def pooled(self) -> list[str]:
        return [feature.name for feature in self._features]


def _holds_durations(cells: pa.Array) -> bool:
    if is_text(cells.type):
        return bool(pc.all(pc.match_substring_regex(cells, r"^(-?\d+ days? \+?)?\d\d:\d\d:\d\d(\.\d+)?$")).as_py())
    return meaning_of(cells.type) == Meaning.DURATION
