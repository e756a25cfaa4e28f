"""Opening the tables of a `select` and validating its options, for the functions, the estimator and a job alike."""

import numbers
from collections.abc import Mapping
from typing import Any

from dshift import registry
from dshift.data.tables.csv_options import parse_csv_options
from dshift.data.tables.inputs import GIVEN_LABELS_COLUMN, open_tables
from dshift.data.tables.table import Table
from dshift.data.tables.views import ExtendedTable
from dshift.errors import InputError, quoted_list
from dshift.pipeline.selection.request import Request
from dshift.settings import Settings


def open_request(
    source: Any,
    label: Any,
    target: Any,
    target_labeled: Any,
    csv: Mapping[str, Any] | None,
    beside: dict[str, Any] | None = None,
    **options: Any,
) -> Request:
    """Validate the arguments of `select`, and open its tables. No rows are read beyond what opening takes.

    Args:
        source: As in `select`.
        label: As in `select`.
        target: As in `select`.
        target_labeled: As in `select`.
        csv: As in `select`.
        beside: More columns for the source's rows, by name. They are never features.
        **options: The fields of `Options`.
    """
    source, label = attach_labels(source, label)
    if label is None:
        raise InputError("Name the source's label column with `label`, or pass the labels themselves.")
    settings = Settings(label, **options)
    reading = parse_csv_options(csv)

    tables = {}
    for role, data in {"source": source, "target": target, "labeled": target_labeled}.items():
        if data is not None:
            name = "labelled target" if role == "labeled" else role
            tables[role] = open_tables(data, name, reading, label, settings.ignore, settings.layer)
    _refuse_missing_layer(tables["source"], settings.layer)
    if beside:
        tables["source"] = ExtendedTable(tables["source"], beside)
    labeled = tables.get("labeled")
    # Labelled cells may come without their genes.
    if labeled and tables["source"].partial_overlap and registry.label_sheets.is_label_sheet(labeled):
        tables["labeled"] = registry.label_sheets.join_sheet_to_target(labeled, tables.get("target"), label)
    return Request(tables, settings)


def attach_labels(source: Any, label: Any) -> tuple[Any, str | None]:
    """Return the source, paired with its labels if they were given as values, and the name of their column."""
    if isinstance(label, numbers.Integral):
        label = f"column{label}"
    if label is not None and not isinstance(label, str):
        return (source, label), GIVEN_LABELS_COLUMN
    return source, GIVEN_LABELS_COLUMN if isinstance(source, tuple) else label


def _refuse_missing_layer(source: Table, layer: str | None) -> None:
    """Raise an InputError if a layer was named that the source lacks."""
    if layer is not None and source.layer is None:
        raise InputError(
            f"--layer {layer!r} is not in {source.name}, whose layers are {quoted_list(source.layers)}. Name one, or "
            "leave it out."
        )
