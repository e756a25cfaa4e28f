"""Dates: the numbers that are computed from them, of which `select` keeps those that hold on later rows."""

import itertools
import zoneinfo
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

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
from dshift.tables.date_order import order_for
from dshift.tables.table import Batch, Table
from dshift.tables.times import CLOCK, NO_TIME, SECOND, USUAL_YEAR, Times, offsets_in, read_times, seconds_of, year_near
from dshift.tables.values import Meaning, as_text, is_text, meaning_of

DAY = np.timedelta64(1, "D")
VALIDATED_ROWS, EARLIER = 20_000, 0.7
MOST_PAIRED = 5  # columns, between each two of which the gap is taken
JUDGED_VALUES, LEAST_DATES = 200, 0.8  # of a column's distinct cells, and the share of them that must be dates
NO_DATE = r"^\d+$|^\d{4}-\d\d$|^(\d\.\d+|\d+\.\d)\.\d\d$"  # a number, a month, a version
REAL_DATES = np.array(["1677-09-22", "2262-04-11"], "datetime64[s]")  # any other, such as 9999-12-31, stands for none


@stored("calendar")
@dataclass(frozen=True)
class Calendar:
    """How the source kept one column of dates. It settles whatever a later table leaves open."""

    order: str = ""
    near_year: int = USUAL_YEAR
    zone: str = ""  # blank if it named none, or kept each row's own
    form: str = ""  # of `strftime`. Release 0.4 kept one, by which a cell is read if it can be in no other way

    @classmethod
    def of(cls, table: Table, name: str, cells: pa.Array) -> "Calendar":
        order = order_for(table, name, cells)
        zone = getattr(cells.type, "tz", None) or _zone_of(times := read_times(cells, order))
        if zone == "UTC" and is_text(cells.type) and pc.any(pc.match_substring_regex(cells, r"\+00:?00")).as_py():
            zone = "+00:00" if _shows("Europe/London", times.instants, np.zeros(len(cells))) else zone  # in winter
        return cls(order, year_near(cells, order), zone)

    def local(self, times: Times) -> Times:
        """On the source's clock, since that is what people's habits follow."""
        if not self.zone:
            return times
        offsets, are_naive = offsets_in(self.zone, times.instants), np.isnan(times.offsets)
        if self.zone[0] in "+-":  # a source of one season shows one offset, and the next season's is an hour off
            offsets = np.where((times.offsets != 0) & (np.abs(times.offsets - offsets) == 3600), times.offsets, offsets)
        wall = np.where(are_naive, times.wall, times.instants + offsets.astype(np.int64) * SECOND)
        return Times(
            wall, np.where(are_naive, offsets_in(self.zone, wall - offsets.astype(np.int64) * SECOND), offsets)
        )


def _zone_of(times: Times) -> str:
    """One whose clocks show all these offsets."""
    known = ~(np.isnan(times.offsets) | np.isnat(times.wall))
    instants, offsets = times.instants[known], times.offsets[known]
    if len(distinct := np.unique(offsets)) == 1:
        hours, minutes = divmod(int(abs(distinct[0])) // 60, 60)
        return f"{'-' if distinct[0] < 0 else '+'}{hours:02}:{minutes:02}" if distinct[0] and hours < 24 else "UTC"
    if len(distinct) != 2:
        return ""
    # A zone that has since given up summer time would fit an old source too, and then misread its summers.
    later = np.concatenate([instants[offsets == offset][:1] + np.arange(30) * 1461 * DAY for offset in distinct])
    fitting = [z for z in sorted(zoneinfo.available_timezones()) if "/" in z and _shows(z, instants, offsets)]
    return max(fitting, key=lambda zone: np.sum(offsets_in(zone, later) == np.repeat(distinct, 30)), default="")


def _shows(zone: str, instants: Array, offsets: Array) -> bool:
    try:
        return all(np.array_equal(offsets_in(zone, instants[:count]), offsets[:count]) for count in (1, None))
    except KeyError:  # only the system knows it
        return False


def holds_dates(cells: pa.Array) -> bool:
    """Of filled cells. A few marks such as "unknown" may stand among them. Digits alone are a number."""
    if not is_text(cells.type):
        return meaning_of(cells.type) == Meaning.TIME
    distinct = pc.unique(cells)
    distinct = distinct[:: 1 + len(distinct) // JUDGED_VALUES]
    distinct = pc.utf8_slice_codeunits(distinct, 0, 100)
    are_others = pc.match_substring_regex(distinct, NO_DATE).to_numpy(zero_copy_only=False)
    return bool(len(distinct)) and np.mean(~np.isnat(read_times(distinct).wall) & ~are_others) >= LEAST_DATES


def part_of(part: str, times: Sequence[Times]) -> Array:
    """NaN where a date is blank."""
    first = times[0].wall
    days = (first - np.datetime64(0, "s")) / DAY
    if part == "hour":
        return days % 1 * 24
    if part == "weekday":
        return (np.floor(days) + 3) % 7  # Monday is 0
    if part == "season":
        return (first - first.astype("datetime64[Y]")) / DAY
    if part == "gap":
        return (times[1].wall - first) / DAY - np.nan_to_num(times[1].offsets - times[0].offsets) / 86400
    return days


@stored("dates-part")
@dataclass(frozen=True)
class DatePart(FromColumns):
    part: str  # "hour", "weekday", "season", "day"; or "gap", in days from one column to the other
    calendars: tuple[Calendar, ...]
    limits: tuple[float, float] | None = None  # to which it is clipped, so that nothing extrapolates along time
    by_the_wall: bool = False  # as release 0.4 read dates: with no regard to zones, and a typed 9999-12-31 as one

    @property
    def title(self) -> str:
        unit = "days" if self.part == "gap" else "date" if self.limits else self.part
        return f"{' to '.join(self.inputs)} ({unit})"

    @property
    def follows_the_calendar(self) -> bool:
        return self.part in ("weekday", "season", "day")

    def of(self, times: Sequence[Times]) -> Array:
        values = part_of(self.part, [calendar.local(t) for calendar, t in zip(self.calendars, times, strict=True)])
        return np.clip(values, *self.limits) if self.limits else values

    def deriver(self, table: Table, span: tuple[int, int], size: int) -> Deriver:
        names = self.columns(table)

        def derive(batch: Batch, rows: Array) -> Array:
            if not names:
                return np.full((len(rows), 1), np.nan)
            pairs = zip(names, self.calendars, strict=True)
            return self.of([self._read(table, n, batch.others[n].take(rows), calendar) for n, calendar in pairs])[
                :, None
            ]

        return derive

    def _read(self, table: Table, name: str, cells: pa.Array, calendar: Calendar) -> Times:
        times = _times(table, name, cells := table.notation.cleaned(cells), calendar)
        _refuse_other_kind(table, name, cells, ~np.isnat(times.wall), Meaning.TIME)
        if not self.by_the_wall:
            return _real(times)
        return Times((_real(times) if is_text(cells.type) else times).wall, np.full(len(cells), np.nan))


def _times(table: Table, name: str, cells: pa.Array, calendar: Calendar) -> Times:
    times = read_times(cells, order_for(table, name, cells, calendar.order), calendar.near_year)
    if not (calendar.form and is_text(cells.type) and np.isnat(times.wall).sum() > cells.null_count):
        return times
    import pandas as pd

    by_form = pd.to_datetime(cells.to_pandas(), format=calendar.form, errors="coerce", utc=True).dt.tz_localize(None)
    return times._replace(wall=np.where(np.isnat(times.wall), by_form.to_numpy().astype("datetime64[s]"), times.wall))


def _real(times: Times) -> Times:
    return times._replace(
        wall=np.where((REAL_DATES[0] <= times.wall) & (times.wall <= REAL_DATES[1]), times.wall, NO_TIME)
    )


def _refuse_other_kind(table: Table, name: str, cells: pa.Array, read: Array, wanted: Meaning) -> None:
    """`read` says which cells could be read. A stray one, or a mark such as "unknown", is only a blank."""
    unread = as_text(cells.filter(~read).drop_null())
    unread = unread.filter(pc.match_substring_regex(unread, "[1-9]"))
    if len(unread) > max(read.sum() / 3, min(2, len(read) / 2)):
        raise InputError(
            f"{table.name}: {name!r} was {wanted} in the source, and has {unread[0].as_py()!r} here. Write it as the "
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
            _refuse_other_kind(table, names[0], table.notation.cleaned(cells), ~np.isnan(seconds), Meaning.DURATION)
            return seconds[:, None]

        return derive


class DatesClaim(Claim):
    def __init__(self, source: Table, cells: Mapping[str, pa.Array], time: str | None) -> None:
        """`cells` are a sample of each column that could hold dates. `time` is the one that the user named as such."""
        dated = {name: column for name, column in cells.items() if holds_dates(column.drop_null())}
        calendars = {name: Calendar.of(source, name, column) for name, column in dated.items()}
        times = {name: _real(_times(source, name, column, calendars[name])) for name, column in dated.items()}

        def feature(part: str, *names: str, limits: tuple[float, float] | None = None) -> Feature:
            derived = DatePart(names, True, part, tuple(calendars[name] for name in names), limits)
            values = _known(derived.of([times[name] for name in names]))
            return Feature(derived.title, "number", (float(values.mean()),), float(values.std()), derived=derived)

        self.columns = list(dated)
        # A sample may lack a day or a season, so only an hour that never varies is known to be useless.
        parts = [feature(part, name) for name in dated for part in ("hour", "weekday", "season")]
        self._parts = [part for part in parts if part.deviation or not part.name.endswith("(hour)")]
        self._parts += [feature("gap", *pair) for pair in itertools.combinations(self.columns[:MOST_PAIRED], 2)]
        days = {name: part_of("day", [times[name]]) for name in dated}
        clocks = [time] if time and time in dated else _latest(days)
        self._clock = [feature("day", name) for name in clocks]
        # A date such as of birth is a quantity too. One in step with the rows' own adds nothing to their gap.
        traits = [
            name for name in dated if name != time and (len(dated) == 1 or not _in_step(days[name], days[clocks[0]]))
        ]
        limits = {name: np.quantile(_known(days[name]), [0.01, 0.99]).tolist() for name in traits}
        self._quantities = [feature("day", name, limits=(low, high)) for name, (low, high) in limits.items()]

    def drafts(self) -> list[Feature]:
        features = (*self._parts, *self._quantities, *self._clock)
        return [replace(feature, deviation=feature.deviation or 1.0) for feature in features]

    def pooled(self) -> list[str]:
        return [feature.name for feature in (*self._parts, *self._quantities)]

    def misfits(
        self, schema: Schema, pool: tuple[str, ...], source: Block, target: Block
    ) -> tuple[list[str], list[str]]:
        parts, quantities = ([f.name for f in of_kind if f.name in pool] for of_kind in (self._parts, self._quantities))
        first, clock = source.take(slice(VALIDATED_ROWS)), self._clock[0].name

        def days(block: Block, name: str) -> Array:
            return schema.compacted().take(block.numbers, {}, [name])[:, 0]

        def is_left_behind(name: str) -> bool:
            """By the target. It is then the date of the rows themselves, and no trait of theirs."""
            return bool(
                len(target) and np.median(_known(days(target, name))) >= np.quantile(_known(days(first, name)), 0.95)
            )

        order, usual = _in_time(days(first, clock)), tuple(name for name in pool if name not in quantities)
        kept = _holding_forwards(schema, usual, parts, first, order, False) if parts else []
        if traits := [name for name in quantities if not is_left_behind(name)]:
            beside = (*(name for name in usual if name in kept or name not in parts), *traits)
            kept += _holding_forwards(schema, beside, traits, first, order, True)
        is_needed = not kept and set(usual) <= set(parts)
        dropped = [] if is_needed else [name for name in parts if name not in kept]
        notice = f"Set aside, since they did not help to label later rows: {listing(dropped)}."
        return [clock, *dropped, *(name for name in quantities if name not in kept)], [notice] if dropped else []


def _known(values: Array) -> Array:
    return values[~np.isnan(values)] if not np.isnan(values).all() else np.zeros(1)


def _in_step(days: Array, other_days: Array) -> bool:
    return bool(np.std(_known(days - other_days)) <= np.std(_known(days)) / 2)


def _latest(days: Mapping[str, Array]) -> list[str]:
    """Of the columns that are about as full as any, the one that is most likely the date of the row itself."""
    filled = {name: np.sum(~np.isnan(values)) for name, values in days.items()}
    full = [name for name in days if filled[name] >= 0.9 * max(filled.values())]
    return sorted(full, key=lambda name: -np.median(_known(days[name])))[:1]


def _in_time(days: Array) -> Array:
    """The order of the rows. They come shuffled, so each that has no date can take another's."""
    return np.argsort(np.where(np.isnan(days), np.resize(_known(days), len(days)), days), kind="stable")


def _holding_forwards(
    schema: Schema, pool: tuple[str, ...], parts: list[str], source: Block, order: Array, with_any_row: bool
) -> list[str]:
    """Trees learn from the earlier rows. A part holds if their loss on the later ones clearly rises once it is
    shuffled among those, or `with_any_row`."""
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
        shuffled, place = rows[later], pool.index(name)  # the rows are in a random order
        shuffled[:, place] = rows[later - 1, place] if with_any_row else np.roll(shuffled[:, place], 1)
        rises = losses(shuffled) - usual
        return bool(rises.mean() > 2 * rises.std() / np.sqrt(len(rises)))

    usual = losses(rows[later])
    return list(filter(holds, parts))


class DurationsClaim(Claim):
    def __init__(self, cells: Mapping[str, pa.Array]) -> None:
        """`cells` are a sample of each column that could hold durations."""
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
        clocks = pc.match_substring_regex(pc.unique(cells), rf"^(-?\d+ days?,? \+?)?{CLOCK}$")
        return (pc.mean(clocks).as_py() or 0) >= LEAST_DATES
    return meaning_of(cells.type) == Meaning.DURATION
