"""The log on stderr: progress bars on a terminal, plain lines off one, or JSON lines."""

import datetime
import json
import logging
import sys
import time

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from dshift.data.files.redaction import redact_message
from dshift.errors import InputError

log = logging.getLogger("dshift")

SECONDS_BETWEEN_PROGRESS_LINES = 5.0
STAGE_NAME_WIDTH = 44
# What a log record may have in its `extra`, and a JSON line then has too.
EXTRA_FIELDS = ("stage", "done", "total", "status", "batch_status", "target_error", "labels")
SILENCED_LOGGERS = ("distributed", "distributed.client", "dask_jobqueue", "tornado", "asyncio")


def printable(text: str) -> str:
    """Return the text with its control characters escaped.

    Names from users' files must not steer the terminal, or start a line of their own.
    """
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


class LineHandler(logging.Handler):
    """A handler that writes lines of text or JSON. A stage gets one at its start and end, and now and then between."""

    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json
        self._last_line_time = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        """Write the record, unless it is mere progress and the last line is recent."""
        fields = {name: vars(record)[name] for name in EXTRA_FIELDS if name in vars(record)}
        is_mid_stage = 0 < fields.get("done", 0) < fields.get("total", 0)
        if is_mid_stage and time.monotonic() - self._last_line_time < SECONDS_BETWEEN_PROGRESS_LINES:
            return
        self._last_line_time = time.monotonic()
        now = datetime.datetime.now(datetime.UTC)
        # An unexpected error, or a URL that was given in place of a name, has been through no parsing.
        message = printable(redact_message(record.getMessage()))
        level = record.levelname.lower()
        if record.exc_info:  # indented, since it may quote a name
            traceback = redact_message(logging.Formatter().formatException(record.exc_info)).splitlines()
            message = "\n  ".join([message, *map(printable, traceback)])
        if self.as_json:
            timestamp = now.isoformat(timespec="milliseconds")
            line = json.dumps({"time": timestamp, "level": level, "message": message, **fields})
        elif level == "info":
            line = f"{now.astimezone():%H:%M:%S} {message}"
        else:
            line = f"{level}: {message}"
        print(line, file=sys.stderr, flush=True)


class ProgressBarHandler(LineHandler):
    """A handler that draws a bar for each stage, of which several may be under way. Other records become lines."""

    def __init__(self) -> None:
        super().__init__(as_json=False)
        self._progress: Progress | None = None
        self._bars: dict[tuple[str, int], TaskID] = {}  # by the stage's name and its number of tasks

    def emit(self, record: logging.LogRecord) -> None:
        """Advance the bar of the record's stage; or if it has none, end the bars and write it as a line."""
        fields = vars(record)
        if "stage" not in fields:
            self.close()
            super().emit(record)
            return
        if self._progress is None:
            self._progress = _start_progress()
            self._bars = {}
        key = (fields["stage"], fields["total"])
        if key not in self._bars:
            name = printable(fields["stage"])[:STAGE_NAME_WIDTH].ljust(STAGE_NAME_WIDTH)
            self._bars[key] = self._progress.add_task(name, total=fields["total"])
        self._progress.update(self._bars[key], completed=fields["done"])
        if self._progress.finished:
            self.close()

    def close(self) -> None:
        """Stop drawing the current bars, and leave them on the screen."""
        if self._progress:
            self._progress.stop()
        self._progress = None


def _start_progress() -> Progress:
    """Start an empty display of progress bars on stderr."""
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
        redirect_stderr=False,
    )
    progress.start()
    return progress


def start_log(log_format: str) -> None:
    """Send dshift's log to stderr as "text" or "json", and silence the cluster's libraries."""
    if log_format not in ("text", "json"):
        raise InputError(f"--log-format must be text or json, not {log_format!r}.")
    if log_format == "text" and sys.stderr.isatty():
        log.handlers = [ProgressBarHandler()]
    else:
        log.handlers = [LineHandler(as_json=log_format == "json")]
    log.setLevel(logging.INFO)
    log.propagate = False
    # What goes wrong on a cluster reaches the user as one message of dshift's own.
    for library in SILENCED_LOGGERS:
        logging.getLogger(library).handlers = [logging.NullHandler()]
        logging.getLogger(library).propagate = False
