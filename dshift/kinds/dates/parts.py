"""Numbers that are computed from columns of dates."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.errors import InputError
from dshift.io.columns.derivation import Deriver, FromColumns
from dshift.io.table import Batch, Table
from dshift.io.types import Meaning, as_text, is_text, meaning_of
from dshift.io.values import seconds_of
from dshift.stored import stored

ISO = "ISO8601"
ZONE = r"(\d\d:\d\d(?::\d\d(?:\.\d+)?)?) ?(Z|UTC|[-+]\d\d(:?\d\d)?)$"
DAY = np.timedelta64(1, "D")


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
