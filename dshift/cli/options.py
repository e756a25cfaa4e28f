"""The options that several commands share."""

from typing import Annotated, Any

from typer import Option

CLUSTER, CSV = "Cluster", "Reading CSV files"

Workers = Annotated[
    int | None,
    Option(help="Worker processes to start, or to wait for. Default: one per core.", rich_help_panel=CLUSTER),
]
MemoryLimit = Annotated[
    str | None, Option(metavar="SIZE", help="Memory of each worker, such as 4GiB.", rich_help_panel=CLUSTER)
]
Scheduler = Annotated[
    str | None,
    Option(metavar="ADDRESS", help="Join this Dask cluster. Default: DASK_SCHEDULER_ADDRESS.", rich_help_panel=CLUSTER),
]
LogFormat = Annotated[
    str,
    Option(
        envvar="DSHIFT_LOG_FORMAT",
        metavar="text|json",
        help="json writes one object a line to stderr.",
        rich_help_panel=CLUSTER,
    ),
]

Separator = Annotated[str | None, Option(help="The character between cells, or `tab`.", rich_help_panel=CSV)]
Decimal = Annotated[str | None, Option(help="The decimal mark.", rich_help_panel=CSV)]
Thousands = Annotated[str | None, Option(help="The mark that groups digits.", rich_help_panel=CSV)]
Encoding = Annotated[str, Option(help="Such as cp1252 or utf-16.", rich_help_panel=CSV)]
Header = Annotated[
    bool | None, Option("--header/--no-header", help="Whether the first row names the columns.", rich_help_panel=CSV)
]
SkipRows = Annotated[int | None, Option(min=0, help="Lines above the table.", rich_help_panel=CSV)]
Missing = Annotated[
    list[str] | None, Option(metavar="TEXT", help="One more spelling of a missing cell.", rich_help_panel=CSV)
]

Source = Annotated[str, Option(metavar="PATH", help="Labelled rows: Parquet, CSV, NumPy, zarr or AnnData.")]
Label = Annotated[str, Option(metavar="COL", help="The source's label column.")]
Ignore = Annotated[list[str] | None, Option(metavar="COL", help="Leave this column out.")]
Categorical = Annotated[list[str] | None, Option(metavar="COL", help="Treat this column's values as categories.")]
Seed = Annotated[int, Option(help="Fixes every random choice.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace a finished result.")]

_CSV_NAMES = ("separator", "decimal", "thousands", "encoding", "header", "skip_rows", "missing")


def csv_of(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in _CSV_NAMES if given[name] is not None}


def cluster_of(given: dict[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in ("workers", "memory_limit", "scheduler")}
