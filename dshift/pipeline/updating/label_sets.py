"""The labelled tables that a run has been given, each copied into it, in the order in which they came."""

import re
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import pyarrow as pa

from dshift.errors import InputError
from dshift.io.formats.matrices import MatrixTable
from dshift.io.formats.parquet import ParquetTable
from dshift.io.location import Location
from dshift.io.storage import outputs
from dshift.io.table import Table, batch_rows
from dshift.io.values import Notation
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.settings import fingerprint_of

FORMAT = 1
FOLDER = re.compile(r"\d{6}-[0-9a-f]{20}")
RECORD, PARQUET, DATASET = "labels.json", "rows.parquet", "rows.zarr"


def mark_of(table: Table) -> str:
    return fingerprint_of("labels", table.fingerprint(), table.reading)


@dataclass(frozen=True)
class LabelSet:
    folder: Location
    record: dict[str, Any]  # written last, so a set is there whole or not at all

    @property
    def identity(self) -> str:
        return self.folder.name.partition("-")[2]

    def table(self) -> Table:
        if self.record["file"] == DATASET:
            from dshift.io.storage.dataset import open_zarr  # zarr is slow to import

            table = open_zarr(self.folder / DATASET, self.record["name"])
        else:
            table = ParquetTable(self.folder / PARQUET, self.record["name"])
        spelling = self.record["notation"]
        table.notation = Notation(spelling["decimal"], spelling["thousands"], tuple(spelling["missing"]))
        table.typed, table.annotations = self.record["typed"], frozenset(self.record["annotations"])
        table.copied_from = [Location.of(url) for url in self.record["origins"]]  # where pictures' paths start
        return table

    def judged(self, outcome: str) -> "LabelSet":
        (self.folder / RECORD).write_json(record := self.record | {"outcome": outcome})
        return replace(self, record=record)

    def remove(self) -> None:
        (self.folder / RECORD).remove()
        self.folder.remove()


def stored_sets(folder: Location) -> list[LabelSet]:
    whole = [child for child in folder.children() if FOLDER.fullmatch(child.name) and (child / RECORD).exists()]
    sets = [LabelSet(child, (child / RECORD).read_json()) for child in whole]
    if newer := [each for each in sets if each.record["format"] > FORMAT]:
        raise InputError(f"{newer[0].folder} has labels format {newer[0].record['format']}. Upgrade dshift.")
    return sets


def store(executor: Executor, table: Table, identity: str, label: str, folder: Location, scratch: Location) -> LabelSet:
    """Add a seekable table as the newest set."""
    number = max((int(each.folder.name[:6]) for each in stored_sets(folder)), default=0) + 1
    place = folder / f"{number:06}-{identity}"
    if isinstance(table, MatrixTable):
        from dshift.io.storage import dataset
        from dshift.pipeline.reading.copying import copy_table

        dataset.commit(place / DATASET, copy_table(executor, table, place / DATASET, label, {}, identity, scratch))
    else:
        executor.one(f"Keeping {table.name}", partial(_copy, table, place / PARQUET))
    record: dict[str, Any] = {
        "format": FORMAT,
        "name": table.name,
        "file": DATASET if isinstance(table, MatrixTable) else PARQUET,
    }
    record |= {"typed": table.typed, "notation": asdict(table.notation), "annotations": sorted(table.annotations)}
    record |= {"origins": list(map(str, table.origins)), "outcome": None}
    (place / RECORD).write_json(record)
    return LabelSet(place, record)


def _copy(table: Table, file: Location) -> None:
    schema = pa.schema((name, table.stored_type(name)) for name in (*table.types, *table.lists))
    names = list(map(table.as_stored, schema.names))
    batches = table.batches(0, table.rows, min(batch_rows(table.width(schema.names)), 8192), [], names)
    pieces = (pa.table([batch.others[name] for name in names], schema=schema) for batch in batches)
    outputs.write_tables(file, schema, pieces, table.rows)
