"""Dates: the numbers that are computed from them, of which `select` keeps those that hold on later rows."""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array, log_softmax
from dshift.candidates.encoders import fit_encoder
from dshift.errors import InputError, listing
from dshift.features.derivation import Deriver, FromColumns
from dshift.features.rows import Block
from dshift.features.schema import Feature, Schema
from dshift.kinds.claim import Claim
from dshift.learners import boosting
from dshift.learners.examples import Examples
from dshift.stored import stored
from dshift.tables.table import Batch, Table
from dshift.tables.values import Meaning, as_text, is_text, meaning_of, seconds_of

ISO = "ISO8601"
ZONE = r"(\d\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|UTC|[-+]\d\d(:?\d\d)?)$"
DAY = np.timedelta64(1, "D")
VALIDATED_ROWS, EARLIER = 20_000, 0.7
MOST_PAIRED = 5  # columns, between each two of which the gap is taken


def wall_times(cells: pa.Array, form: str) -> Array:
    """As the clock on the wall read, since that is what people's habits follow. NaT where a cell is no date."""
    import pandas as pd

    if meaning_of(cells.type) == Meaning.TIME:
        cells = pc.local_timestamp(cells) if getattr(cells.type, "tz", None) else cells
        return cells.to_numpy(zero_copy_only=False).astype("datetime64[s]")
    texts = pc.replace_substring_regex(pc.utf8_trim_whitespace(as_text(cells)), ZONE, r"\1")
    return pd.to_datetime(texts.to_pandas(), format=form, errors="coerce").to_numpy().astype("datetime64[s]")


def form_of(cells: pa.Array) -> str | None:
    """How these filled cells write their dates. None if they are no dates, or if day and month could be swapped."""
    from pandas.tseries.api import guess_datetime_format

    if meaning_of(cells.type) == Meaning.TIME:
        return ISO
    if not is_text(cells.type) or not len(cells):
        return None
    if _share(pc.match_substring_regex(cells, r"^\d{4}-\d\d-\d\d")) > 0.95:
        return ISO
    first = pc.replace_substring_regex(cells[:20], ZONE, r"\1").to_pylist()
    with warnings.catch_warnings(action="ignore"):
        guesses = {guess_datetime_format(text, dayfirst) for text in first for dayfirst in (False, True)}
    whole = [form for form in guesses if form and all(field in form.lower() for field in ("%y", "%d"))]
    whole = [form for form in whole if not form.startswith("%Y") or form.find("%d") > form.find("%m")]
    fitting = [form for form in whole if not form.startswith("%Y%m") and not np.isnat(wall_times(cells, form)).any()]
    return fitting[0] if len(fitting) == 1 else None


def _share(flags: Any) -> float:
    return pc.mean(flags).as_py()


def part_of(part: str, times: list[Array]) -> Array:
    """NaN where a date is blank."""
    first = times[0]
    days = (first - np.datetime64(0, "s")) / DAY
    if part == "hour":
        return days % 1 * 24
    if part == "weekday":
        return (np.floor(days) + 3) % 7  # Monday is 0
    if part == "season":
        return (first - first.astype("datetime64[Y]")) / DAY
    return (times[1] - first) / DAY if part == "gap" else days


@stored("date-part")
@dataclass(frozen=True)
class DatePart(FromColumns):
    part: str  # "hour", "weekday", "season", "day"; or "gap", in days from one column to the other
    forms: tuple[str, ...]

    @property
    def title(self) -> str:
        return f"{' to '.join(self.inputs)} ({'days' if self.part == 'gap' else self.part})"

    @property
    def follows_the_calendar(self) -> bool:
        return self.part in ("weekday", "season", "day")

    def of(self, columns: list[pa.Array]) -> Array:
        return part_of(self.part, [_times(cells, form) for cells, form in zip(columns, self.forms, strict=True)])

    def deriver(self, table: Table, span: tuple[int, int], size: int) -> Deriver:
        names = self.columns(table)

        def derive(batch: Batch, rows: Array) -> Array:
            if not names:
                return np.full((len(rows), 1), np.nan)
            columns = [table.notation.cleaned(batch.others[name].take(rows)) for name in names]
            for name, cells, form in zip(names, columns, self.forms, strict=True):
                _refuse_other_kind(table, name, cells, ~np.isnat(_times(cells[:100], form)), Meaning.TIME)
            return self.of(columns)[:, None]

        return derive


def _times(cells: pa.Array, form: str) -> Array:
    """A later table may write in ISO 8601 what the source wrote otherwise."""
    times = wall_times(cells, form)
    return times if form == ISO else np.where(np.isnat(times), wall_times(cells, ISO), times)


def _refuse_other_kind(table: Table, name: str, cells: pa.Array, read: Array, wanted: Meaning) -> None:
    """`read` says which of the first cells could be read. A stray one is only a blank."""
    if not read.any() and len(filled := cells[: len(read)].drop_null()) > min(2, len(read) / 2):
        raise InputError(
            f"{table.name}: {name!r} was {wanted} in the source, and has {filled[0].as_py()!r} here. Write it as the "
            "source did, or leave the column out."
        )


@stored("seconds")
@dataclass(frozen=True)
class Seconds(FromColumns):
    """Of a duration, or of a time of day."""

    @property
    def title(self) -> str:
        return f"{self.inputs[0]} (seconds)"

    def deriver(self, table: Table, span: tuple[int, int], size: int) -> Deriver:
        names = self.columns(table)

        def derive(batch: Batch, rows: Array) -> Array:
            if not names:
                return np.full((len(rows), 1), np.nan)
            seconds = seconds_of(cells := batch.others[names[0]].take(rows))
            _refuse_other_kind(
                table, names[0], table.notation.cleaned(cells[:100]), ~np.isnan(seconds[:100]), Meaning.DURATION
            )
            return seconds[:, None]

        return derive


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
