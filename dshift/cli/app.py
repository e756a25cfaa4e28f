"""The commands, as one Typer application."""

import typer

from dshift import __version__
from dshift.cli import bounds, commands, demo
from dshift.cli.options import CommandGroup, StrictCommand

app = typer.Typer(
    cls=CommandGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
)
for command in (
    demo.demo,
    commands.ingest,
    commands.select,
    commands.predict,
    commands.check,
    commands.score,
    commands.update,
    commands.compare,
    commands.diagnose,
    commands.backtest,
    commands.rollback,
    commands.ask,
    commands.reweight,
    bounds.bounds,
    commands.run,
    commands.status,
):
    app.command(cls=StrictCommand)(command)


def _print_version(is_given: bool) -> None:
    """Print the version and exit, if `--version` was given."""
    if is_given:
        print(f"dshift {__version__}")
        raise typer.Exit


@app.callback()
def _top_level(
    version: bool = typer.Option(False, "--version", callback=_print_version, is_eager=True, help="Print the version."),
) -> None:
    """Classification under distribution shift."""
