"""The entry point: commands and exit statuses."""

import io
import logging
import sys

import typer

from dshift import __version__
from dshift.cli import bounds, commands, demo
from dshift.cli.logs import start_log
from dshift.cli.signals import stopping_on_signals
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


def main() -> None:
    log = logging.getLogger("dshift")
    start_log("text")
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name that the locale cannot spell is no reason to fail
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with stopping_on_signals():
            app(prog_name="dshift")
    except DshiftError as error:
        log.error("%s", error, extra={"status": error.exit_status})
        sys.exit(error.exit_status)
    except Exception:
        log.exception("An unexpected failure:", extra={"status": 1})
        sys.exit(1)
