"""The source that an update learns from: the user's own, or else the run's copy of it, or else none at all."""

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dshift.data.files.location import Location
from dshift.data.store.models import FittedModel
from dshift.data.tables.inputs import reopen_input
from dshift.data.tables.table import Table
from dshift.data.tables.views import SubsetTable
from dshift.errors import InputError, StorageError
from dshift.pipeline.prediction.missing_values import pad_missing_columns
from dshift.pipeline.scan.row_copies import columns_to_copy
from dshift.pipeline.scan.source_copy import open_source_copy, source_table_names, with_named_columns
from dshift.settings import Settings, fingerprint_of


class Source(NamedTuple):
    """The source's tables.

    Attributes:
        tables: Each table, under the name by which a ledger knows its rows. There are none if all trace is lost.
        is_original: Whether they are the user's own, and not the run's copy.
        warning: What the user should know, if some of the source's rows are lost.
    """

    tables: dict[str, Table]
    is_original: bool
    warning: str | None = None

    @classmethod
    def of(cls, tables: list[Table]) -> "Source":
        """Wrap the user's own tables."""
        names = source_table_names([table.fingerprint() for table in tables])
        return cls(dict(zip(names, tables, strict=True)), is_original=True)


def open_source(record: Mapping[str, Any], copy_folder: Location, settings: Settings) -> Source:
    """Open the source that a run's result records, or the run's copy if that is gone, has changed or was in memory."""
    try:
        return Source.of(reopen_input(dict(record), "", settings.label, settings.layer))
    except (InputError, StorageError) as error:
        cause = str(error).strip()
    copy = open_source_copy(copy_folder, settings)
    advice = "To learn from all of the source, pass it as --source."
    if copy is None:
        loss = "The run has no copy of it, so an update learns from late labels alone."
        return Source({}, is_original=False, warning=f"{cause} {loss} {advice}")
    kept_rows = sum(table.rows for table in copy.tables.values())
    if kept_rows < copy.rows:
        loss = f"An update learns from the run's sample of {kept_rows:,} of its rows."
        return Source(copy.tables, is_original=False, warning=f"{cause} {loss} {advice}")
    if record["url"]:
        logging.getLogger("dshift").info("%s An update learns from the run's copy of it.", cause)
    return Source(copy.tables, is_original=False)


def stand_in_source(table: Table, model: FittedModel, settings: Settings) -> dict[str, Table]:
    """Return a source of one unlabelled row of a seekable table, which gives an update its columns and no more."""
    table = pad_missing_columns(model, table)
    columns = columns_to_copy(table, model.schema.columns, settings)
    unlabeled = SubsetTable(table, columns, np.arange(1), {model.label: pa.nulls(1, model.classes.arrow_type)})
    return {fingerprint_of("no source"): with_named_columns(unlabeled, settings)}
