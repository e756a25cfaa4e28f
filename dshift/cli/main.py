"""The entry point: commands, signals and exit statuses."""

import logging
import os
import signal
import sys
from types import FrameType

import typer

from dshift import __version__
from dshift.cli import bounds, commands, demo
from dshift.cli.logs import start_log
from dshift.errors import DshiftError

app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode="markdown"
)
for command in (
    demo.demo,
    commands.ingest,
    commands.select,
    commands.predict,
    commands.ask,
    commands.reweight,
    bounds.bounds,
    commands.run,
    commands.status,
):
    app.command()(command)


def _version(asked: bool) -> None:
    if asked:
        print(f"dshift {__version__}")
        raise typer.Exit


@app.callback()
def _about(
    version: bool = typer.Option(False, "--version", callback=_version, is_eager=True, help="Print the version."),
) -> None:
    """Classification under distribution shift."""


class Signalled(BaseException):
    """Unwinds the stack, so that clusters are closed and worker jobs cancelled."""


def _stop(number: int, _: FrameType | None) -> None:
    for repeated in (signal.SIGINT, signal.SIGTERM):  # a second signal must not cut the closing short
        signal.signal(repeated, lambda *_: None)
    raise Signalled(number)


def main() -> None:
    log = logging.getLogger("dshift")
    start_log("text")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        app(prog_name="dshift")
    except DshiftError as error:
        log.error("%s", error, extra={"status": error.exit_status})
        sys.exit(error.exit_status)
    except Signalled as stop:
        status = 128 + stop.args[0]
        log.error("Stopped by %s. Rerun to resume.", signal.Signals(stop.args[0]).name, extra={"status": status})
        os._exit(status)  # without waiting for a thread to finish its task
    except Exception:
        log.exception("An unexpected failure:", extra={"status": 1})
        sys.exit(1)
