"""Cutting a column of times into the periods of a backtest."""

import datetime
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from dshift.arrays import Array
from dshift.errors import InputError

MAX_PERIODS = 1000
MAX_DEFAULT_PERIODS = 40
DEFAULT_SPANS = ("1H", "1D", "1W", "1M", "1Q", "1Y", "10Y")  # the shortest that makes few enough periods is taken
SOURCE_SHARE = 1 / 3  # of the periods, that come before the first prediction by default
FIRST_MADE_UP_DATE = datetime.date(2001, 1, 1)
SPAN = re.compile(r"(?P<count>[1-9]\d{0,3})? ?(?P<unit>[HDWMQY])", re.IGNORECASE)
# For each unit of a span: its length as a keyword of `pandas.DateOffset`, and pandas's name for its calendar period.
UNITS = {
    "H": ("hours", 1, "h"),
    "D": ("days", 1, "D"),
    "W": ("weeks", 1, "W"),
    "M": ("months", 1, "M"),
    "Q": ("months", 3, "Q"),
    "Y": ("years", 1, "Y"),
}


@dataclass(frozen=True)
class Periods:
    """Consecutive periods that cover some times. Each runs up to the next one's start, and some may have no rows.

    Attributes:
        starts: The time at which each starts, in order. A date is in seconds since 1970.
        names: Each one's start as results show it.
        dates: The date on which the job predicts each.
        first: The index of the first period to predict.
    """

    starts: Array
    names: list[str | float]
    dates: list[datetime.date]
    first: int

    def of(self, times: Array) -> Array:
        """Return the index of each time's period, or -1 if it is missing."""
        return np.where(np.isfinite(times), np.searchsorted(self.starts, times, side="right") - 1, -1)


def cut_periods(times: Array, are_dates: bool, start: Any, span: Any) -> Periods:
    """Return the periods of some sorted, distinct times. The user's `start` and `span` may be None."""
    if are_dates:
        first_time = None if start is None else _parse_date(start)
        earliest, latest = pd.to_datetime([times[0], times[-1]], unit="s")
        moments = _calendar_starts(earliest, latest, first_time, span)
        starts = np.array([moment.timestamp() for moment in moments])
        start_time = None if first_time is None else first_time.timestamp()
        names: list[str | float] = [f"{moment:%Y-%m-%d %H:%M}".removesuffix(" 00:00") for moment in moments]
        dates = [moment.date() for moment in moments]
    else:
        start_time = None if start is None else _parse_number("start", start)
        starts = _numeric_starts(times, start_time, span)
        names = [int(value) if value.is_integer() else value for value in starts.tolist()]
        dates = []
    if len(set(dates)) < len(starts):  # a job has one batch a day
        dates = [FIRST_MADE_UP_DATE + datetime.timedelta(index) for index in range(len(starts))]
    if len(starts) < 2:
        raise InputError("The times of --time make one period, and a backtest needs several. Give a shorter --period.")
    if start_time is None:
        return Periods(starts, names, dates, first=max(1, round(SOURCE_SHARE * len(starts))))
    if not times[0] < start_time <= times[-1]:
        raise InputError(
            f"--start {start!r} leaves no rows before it, or none from it on. The periods run from {names[0]} to "
            f"{names[-1]}."
        )
    return Periods(starts, names, dates, first=int(np.searchsorted(starts, start_time)))


def _parse_date(start: Any) -> pd.Timestamp:
    """Return `--start` as a time in UTC with no zone, as a table's times are read."""
    try:
        moment = pd.Timestamp(datetime.datetime.fromisoformat(str(start)))
    except ValueError:
        raise InputError(f"--start must be a date such as 2030-01-31, since --time has dates, not {start!r}.") from None
    return moment.tz_convert(None) if moment.tzinfo else moment


def _parse_number(option: str, value: Any) -> float:
    """Return an option's value as a finite number."""
    number = float(pd.to_numeric(str(value), errors="coerce"))
    if not np.isfinite(number):
        raise InputError(f"--{option} must be a number, since --time has numbers, not {value!r}.")
    return number


def _calendar_starts(
    earliest: pd.Timestamp, latest: pd.Timestamp, first: pd.Timestamp | None, span: Any
) -> list[pd.Timestamp]:
    """Return the starts of periods of dates. They count from `first`, or else from a calendar unit's start."""
    for text in DEFAULT_SPANS if span is None else [str(span).strip()]:
        match = SPAN.fullmatch(text)
        if not match:
            raise InputError(
                f"--period must be a number of hours, days, weeks, months, quarters or years, such as 12H, 1D, 2W, "
                f"1M, 1Q or 1Y, not {span!r}."
            )
        keyword, length, calendar_unit = UNITS[match["unit"].upper()]
        length *= int(match["count"] or 1)
        origin = earliest.to_period(calendar_unit).start_time
        step = (origin + pd.DateOffset(**{keyword: length})) - origin
        count = (latest - origin) / step + 1
        if count <= MAX_DEFAULT_PERIODS + 1:
            break
    _refuse_too_many(count)
    if first is not None and earliest < first <= latest:
        origin = first
    reach = range(-2 * int(count) - 1, 2 * int(count) + 1)  # months differ in length
    starts = [origin + pd.DateOffset(**{keyword: length * index}) for index in reach if index >= 0 or origin > earliest]
    covering = max(moment for moment in starts if moment <= earliest)
    return [moment for moment in starts if covering <= moment <= latest]


def _numeric_starts(times: Array, first: float | None, span: Any) -> Array:
    """Return the starts of periods of numbers: each distinct value if those are few, and else steps of one width."""
    if span is None and len(times) <= MAX_DEFAULT_PERIODS:
        return times
    if span is None:
        least_width = (times[-1] - times[0]) / MAX_DEFAULT_PERIODS
        round_widths = np.array([1, 2, 5, 10]) * 10.0 ** np.floor(np.log10(least_width))
        width = float(round_widths[round_widths >= least_width][0])
    else:
        width = _parse_number("period", span)
    if width <= 0:
        raise InputError(f"--period must be above zero, not {span!r}.")
    _refuse_too_many((times[-1] - times[0]) / width + 1)
    origin = 0.0 if first is None else first
    steps = np.arange(np.floor((times[0] - origin) / width) - 1, np.floor((times[-1] - origin) / width) + 2)
    starts = np.where(steps == 0, origin, (origin + width * steps).round(12))
    return starts[(starts >= starts[starts <= times[0]][-1]) & (starts <= times[-1])]


def _refuse_too_many(count: float) -> None:
    """Raise an InputError if there would be more periods than the limit."""
    if count > MAX_PERIODS + 1:
        raise InputError(
            f"That makes about {count:,.0f} periods, and the limit is {MAX_PERIODS:,}. Give a longer --period."
        )
