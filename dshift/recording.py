"""Where a batch is recorded, if the user asks: a history, and a file of gauges for Prometheus.

Both are optional features, which are imported only when their argument is given.
"""

import contextlib
import datetime
from os import PathLike

from dshift import registry
from dshift.data.files.location import Location
from dshift.errors import InputError
from dshift.report.page import render_history

Path = str | PathLike[str]


def batch_date(date: datetime.date | str | None) -> datetime.date:
    """Return the day of a date, a time or their ISO text. None is today."""
    try:
        return datetime.date.fromisoformat(str(date or datetime.date.today())[: len("2030-01-31")])
    except ValueError:
        raise InputError(f"--date must be a date such as 2030-01-31, not {date!r}.") from None


def open_history(
    folder: Path | None, date: datetime.date | str | None = None, run: Location | None = None
) -> "registry.history.History | None":
    """Return the history in a folder, which records this run's batches under this date; or None if there is none."""
    if folder is not None:
        return registry.history.History(Location.of(folder), render_history, batch_date(date), date is not None, run)
    if date is not None:
        raise InputError("--date says when a batch is recorded in a history. Give --history too.")
    return None


def writing_gauges(
    command: str, file: Path | None, date: datetime.date | None = None, on_success: bool = True
) -> "contextlib.AbstractContextManager[registry.prometheus.Metrics | None]":
    """Return a context that collects a command's gauges, and writes them however it ends. With no file it gives None.

    Args:
        command: The name under which the exit status is written.
        file: The file of gauges.
        date: The batch's date.
        on_success: False around a mere part of the command, of which only a failure is written.
    """
    if file is None:
        return contextlib.nullcontext()
    return registry.prometheus.reporting(command, file, date=date, is_whole=on_success)
