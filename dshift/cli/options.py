"""The options that several commands share, and the changes that dshift makes to how Typer parses them."""

import contextlib
import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import Field
from typing import Annotated, Any

from typer import Option
from typer.core import TyperCommand, TyperGroup

from dshift import advice
from dshift.cli.logs import start_log
from dshift.data.files.redaction import redact_address
from dshift.errors import InputError
from dshift.options import FLAGS, OPTIONS, OUTPUT_OPTIONS

Group = dict[str, Any]  # the options of a group that have a value, by keyword

Source = Annotated[str, Option(metavar="PATH", help="Labelled rows: Parquet, CSV, NumPy, zarr or AnnData.")]
Label = Annotated[str, Option(metavar="COL", help="The source's label column.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished result.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON document, and nothing else.")]


def _parameter(
    panel: str, name: str, value_type: Any, help_text: str, *flags: str, default: Any = None, **settings: Any
) -> inspect.Parameter:
    """Declare an option as a parameter for Typer.

    Args:
        panel: The heading under which `--help` lists it.
        name: Its keyword.
        value_type: The type of its value.
        help_text: What `--help` says of it.
        *flags: Its flags, if they do not follow from its name.
        default: Its value if it is not given.
        **settings: More arguments of `typer.Option`.
    """
    annotation = Annotated[value_type, Option(*flags, help=help_text, rich_help_panel=panel, **settings)]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _parameter_from_field(panel: str, option: Field[Any]) -> inspect.Parameter:
    """Declare a field of `Options` or `OutputOptions` as a parameter for Typer."""
    is_repeatable = option.type == Sequence[str] or option.name == "scores"
    flag = FLAGS.get(option.name, option.name.replace("_", "-"))
    return _parameter(
        panel,
        option.name,
        list[str] | None if is_repeatable else option.type,
        option.metadata["help"],
        f"--{flag}",
        default=None if is_repeatable else option.default,
        metavar=option.metadata["metavar"],
    )


def _search_parameters(*names: str) -> list[inspect.Parameter]:
    """Declare these options of `select` as parameters for Typer."""
    return [_parameter_from_field("Search", OPTIONS[name]) for name in names]


_csv_parameter = functools.partial(_parameter, "Reading CSV files")
_cluster_parameter = functools.partial(_parameter, "Cluster")
GROUPS = {
    "search": _search_parameters(*OPTIONS),
    "columns": _search_parameters("ignore", "categorical"),
    "randomness": _search_parameters("seed"),
    "output": [_parameter_from_field("Output", option) for option in OUTPUT_OPTIONS.values()],
    "csv": [
        _csv_parameter("separator", str, "The character between cells, or `tab`."),
        _csv_parameter("decimal", str, "The decimal mark."),
        _csv_parameter("thousands", str, "The mark that groups digits."),
        _csv_parameter("encoding", str, "Such as cp1252 or utf-16.", default="utf-8"),
        _csv_parameter("header", bool, "Whether the first row names the columns.", "--header/--no-header"),
        _csv_parameter("skip_rows", int, "Lines above the table.", min=0),
        _csv_parameter("missing", list[str], "One more spelling of a missing cell.", metavar="TEXT"),
        _csv_parameter("date_order", str, "How to read a date such as 01/02/03, in any table.", metavar="dmy|mdy|ymd"),
    ],
    "cluster": [
        _cluster_parameter(
            "workers",
            int,
            "Worker processes to start, or to wait for. Default: one per core. select can use about one for each "
            "250,000 rows, or eight if that is more; predict, one for each 65,000.",
        ),
        _cluster_parameter("memory_limit", str, "Memory of each worker, such as 4GiB.", metavar="SIZE"),
        _cluster_parameter(
            "scheduler", str, "Join this Dask cluster. Default: DASK_SCHEDULER_ADDRESS.", metavar="ADDRESS"
        ),
    ],
}
LOG_FORMAT = _cluster_parameter(
    "log_format",
    str,
    "json writes one object a line to stderr.",
    default="text",
    envvar="DSHIFT_LOG_FORMAT",
    metavar="text|json",
)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command so that it takes groups of options, which Typer lacks, and `--log-format`.

    Typer sees each option of a group in place of the parameter that is named like that group. The command gets them
    back as one dict. Its errors speak of flags, or of a job's keys if it runs a job.
    """
    declared = inspect.signature(command).parameters
    groups = {name: options for name, options in GROUPS.items() if name in declared}
    wording = advice.for_job if "job" in declared else advice.for_command

    @functools.wraps(command)
    def run(log_format: str, **given: Any) -> None:
        start_log(log_format)
        for name, options in groups.items():
            values = {option.name: given.pop(option.name) for option in options}
            given[name] = {keyword: value for keyword, value in values.items() if value not in (None, [])}
        with advice.rewording(wording):
            command(**given)

    parameters = [parameter for name, parameter in declared.items() if name not in groups]
    for options in groups.values():
        parameters += options
    parameters.append(LOG_FORMAT)
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _without_types_of_switches(parameters: list[Any]) -> list[Any]:
    """Hide the type that Typer would show beside a switch, as if it took a value."""
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters


@contextlib.contextmanager
def _redacting_usage_errors(arguments: Sequence[str]) -> Iterator[None]:
    """Put the public form of each argument into Click's errors, which quote one that is stray or of the wrong type."""
    values = [argument.split("=", 1)[-1] if argument.startswith("--") else argument for argument in arguments]
    try:
        yield
    except Exception as error:
        if hasattr(error, "message"):
            for value in sorted(values, key=len, reverse=True):
                public = redact_address(value)
                error.message = error.message.replace(repr(value), repr(public)).replace(value, public)
        raise


class CommandGroup(TyperGroup):
    """The top level of the command."""

    def get_params(self, ctx: Any) -> Any:
        """Return the options, with no type shown beside a switch."""
        return _without_types_of_switches(super().get_params(ctx))

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        """Find the command that the first argument names."""
        with _redacting_usage_errors(args):
            return super().resolve_command(ctx, args)


class StrictCommand(TyperCommand):
    """A command that refuses an option which is given twice. Click would keep the last value without a word."""

    def get_params(self, ctx: Any) -> Any:
        """Return the options, with no type shown beside a switch."""
        return _without_types_of_switches(super().get_params(ctx))

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Parse the arguments, and refuse repeats."""
        _, _, given_options = self.make_parser(ctx).parse_args(list(args))
        for option, times in Counter(given_options).items():
            if times > 1 and not option.multiple:
                raise InputError(f"{option.opts[0]} was given {times} times, and takes one value. Give it once.")
        with _redacting_usage_errors(args):
            return super().parse_args(ctx, list(args))
