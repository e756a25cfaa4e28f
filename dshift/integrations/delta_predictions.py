"""Writing predictions to a Delta table, and reading them back.

The table is partitioned by date and by job, where a job is one run applied to one input. A write replaces its whole
partition in one commit. So it is atomic and idempotent, and many jobs can share a table. What Delta has no place for,
such as the origin of the predictions, is kept in sidecar files within the table's folder.

A user may restore the table, or delete or update its rows, and the log's record of dshift's last write stays as it was.
So each write's sidecar holds a hash of its rows, and the partition is known by the rows that it has now.
"""

import functools
import hashlib
import itertools
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.data.files.location import Location
from dshift.data.tables.addresses import DELTA_LOG, find_delta_root, split_partition
from dshift.data.tables.arrow_types import LogicalType, as_text, logical_type, plain_type, to_plain
from dshift.data.tables.frames import FrameTable
from dshift.data.tables.sampling import read_rows_at
from dshift.data.tables.table import BATCH_ROWS, Table
from dshift.errors import InputError, StorageError, quoted_list, require_extra
from dshift.integrations.delta import delta_errors, read_log, storage_options, table_from_log
from dshift.integrations.delta_row_hashes import hash_rows

FORMAT = 1  # of the sidecar files
DATE = "dshift_date"
JOB = "dshift_job"
MODEL = "dshift_model"
POSITION = "dshift_position"  # of a row in its batch, since Delta keeps no order
ADDED_COLUMNS = {DATE: pa.date32(), JOB: pa.string(), MODEL: pa.string(), POSITION: pa.int64()}
PARTITION_COLUMNS = [DATE, JOB]
SIDECAR_FOLDER = "_dshift"  # Delta's readers, and its vacuum, pass over a folder whose name starts so
COMMIT_TRIES = 6


def job_id(run: Location, batch_address: str) -> str:
    """Return the hash that names the job which applies this run to the input at this address."""
    return hashlib.sha256(f"{run}\n{batch_address}".encode()).hexdigest()[:20]


@dataclass(frozen=True)
class Partition:
    """The predictions of one job on one date, in a Delta table that need not exist yet."""

    root: Location  # the table's folder
    date: str
    job: str

    @classmethod
    def from_location(cls, location: Location) -> "Partition | None":
        """Return the partition whose folder this is, going by its path alone, or None if it is no such folder."""
        _, where = split_partition(location.url)
        if list(where)[-2:] != PARTITION_COLUMNS:
            return None
        return cls(location.parent.parent, where[DATE], where[JOB])

    @classmethod
    def all_in(cls, location: Location) -> list["Partition"]:
        """Return the partitions in a table, or in a part of one, oldest first. Another kind of table has none."""
        found = find_delta_root(location)
        if not found:
            return []
        root, where = found
        log = read_log(root)
        if log.metadata().partition_columns != PARTITION_COLUMNS:
            return []
        matching = [values for values in log.partitions() if where.items() <= values.items()]
        partitions = [cls(root, values[DATE], values[JOB]) for values in matching]
        return sorted(partitions, key=lambda partition: (partition.date, partition.job))

    @property
    def location(self) -> Location:
        """The partition's folder, which is also its address."""
        return self.root / f"{DATE}={self.date}" / f"{JOB}={self.job}"

    def sidecar(self, ending: str) -> Location:
        """Return the partition's sidecar file or folder that has this ending."""
        return self.root / SIDECAR_FOLDER / f"{self.date}-{self.job}{ending}"

    def _origin_sidecar(self, write_id: int) -> Location:
        """Return the sidecar file that holds the origin, the column names and the hash of the rows of one write."""
        return self.sidecar(f"-{write_id:x}.json")

    @property
    def _app_id(self) -> str:
        """The application id under which Delta's log keeps the id of the partition's last write."""
        return f"dshift-{self.date}-{self.job}"

    def _log(self) -> Any:
        """Read the table's transaction log, or return None if nothing has been committed to it."""
        has_commits = any(name.endswith((".json", ".parquet")) for name in (self.root / DELTA_LOG).names())
        return read_log(self.root) if has_commits else None

    def _rows(self, log: Any) -> Table:
        """Return the partition's rows as they are stored, in any order."""
        return table_from_log(log, self.root, {DATE: self.date, JOB: self.job}, str(self.location))

    def fingerprint(self) -> str | None:
        """Return a hash of the partition's rows, or None if it was never written.

        Compacting the table changes its files, and leaves this as it is.
        """
        log = self._log()
        write_id = log.transaction_version(self._app_id) if log else None
        if write_id is None:
            return None
        table = self._rows(log)
        # Release 0.5 kept no hash of the rows. Its receipts hold the write's id and their count.
        return self._describe_rows(table, write_id).get("rows", f"{write_id:x}-{table.rows}")

    def _describe_rows(self, table: Table, last_write_id: int) -> dict[str, Any]:
        """Return the record of the write whose rows these are. If there is none, it has only their columns and hash.

        The rows are read only if the partition's files have changed since the last write.
        """
        last = _read_sidecar(self._origin_sidecar(last_write_id))
        if "rows" not in last or last["files"] == table.fingerprint():
            return last
        hash_of_columns = functools.cache(functools.partial(_hash_rows, table))
        for record in itertools.chain([last], self._records_of_writes()):
            if record.get("rows") == hash_of_columns(tuple(record["columns"])):
                return record
        return {"columns": last["columns"], "rows": hash_of_columns(tuple(last["columns"]))}

    def _records_of_writes(self) -> Iterator[dict[str, Any]]:
        """Yield the record of each write that the partition has had, since a restore can bring any of them back."""
        prefix = self.sidecar("-").name
        for sidecar in (self.root / SIDECAR_FOLDER).children():
            if sidecar.name.startswith(prefix) and sidecar.name.endswith(".json"):
                yield _read_sidecar(sidecar)

    def refuse_foreign_table(self) -> None:
        """Raise an `InputError` unless the table's folder is new, is empty, or holds dshift's predictions."""
        require_extra("delta", "deltalake", f"The Delta table {self.root}")
        log = self._log()
        if log:
            is_ours = log.metadata().partition_columns == PARTITION_COLUMNS
        else:  # a first write that was cut short may have left files
            has_only_ours = all(
                name in (SIDECAR_FOLDER, DELTA_LOG) or name.startswith(DATE) for name in self.root.names()
            )
            is_ours = has_only_ours and (self.root.is_folder() or not self.root.exists())
        if not is_ours:
            raise InputError(f"{self.root} holds something other than dshift's predictions. Choose another --out.")

    def refuse_columns(self, schema: pa.Schema) -> None:
        """Raise an `InputError` if a column has a reserved name, or another kind of type than the table has for it.

        Delta would convert it without a word, and so turn "007" into 7.
        """
        reserved = [name for name in schema.names if name in ADDED_COLUMNS]
        if reserved:
            raise InputError(
                f"A Delta table of predictions has its own {quoted_list(reserved)}. Leave it out of --keep."
            )
        log = self._log()
        if not log:
            return
        table_schema = pa.schema(log.schema().to_arrow())
        for column in schema:
            if column.name not in table_schema.names:
                continue
            new_type = _delta_type(column.type)
            table_type = table_schema.field(column.name).type
            differs_in_kind = logical_type(new_type) != logical_type(plain_type(table_type))
            would_be_truncated = pa.types.is_integer(table_type) and not pa.types.is_integer(new_type)
            if differs_in_kind or would_be_truncated:
                raise InputError(
                    f"{column.name!r} is {new_type} here, and {table_type} in {self.root}. Store it alike in every "
                    "batch, or choose another --out."
                )

    def write(
        self, schema: pa.Schema, read_parts: Callable[[], Iterable[pa.Table]], origin: dict[str, Any], fingerprint: str
    ) -> None:
        """Replace the partition's rows in one commit, which is tried again if another job commits first.

        Args:
            schema: The predictions' columns.
            read_parts: Gives the predictions in parts, in order. It is called for each try.
            origin: What is recorded of the model and the input that they came from.
            fingerprint: The job's, in hexadecimal.
        """
        write_id = int(fingerprint[:15], 16)  # which fits the 64-bit version of a Delta transaction
        sidecar = self._origin_sidecar(write_id)
        record = {"format": FORMAT, "origin": origin, "columns": schema.names}
        if not sidecar.exists():  # so that the rows have an origin, should the job be killed just after its commit
            sidecar.write_json(record)
        own_columns = [(column.name, _delta_type(column.type)) for column in schema]
        delta_schema = pa.schema([*own_columns, *ADDED_COLUMNS.items()])
        for tries_left in reversed(range(COMMIT_TRIES)):
            try:
                batches = self._with_added_columns(read_parts(), delta_schema, origin["model"])
                self._commit(pa.RecordBatchReader.from_batches(delta_schema, batches), write_id)
                break
            except StorageError:
                if self._has_rows_of(write_id):  # a copy of this job has won, and may have cleared the parts away
                    return
                if not tries_left:
                    raise
                time.sleep(random.random())

        # The rows are hashed as they are read back, since Delta converts them to the table's types.
        log = self._log()
        if log.transaction_version(self._app_id) == write_id:
            table = self._rows(log)
            sidecar.write_json(record | {"rows": _hash_rows(table, schema.names), "files": table.fingerprint()})

    def _has_rows_of(self, write_id: int) -> bool:
        """Return whether this write was completed, and the partition has its rows."""
        rows_hash = _read_sidecar(self._origin_sidecar(write_id)).get("rows")
        return rows_hash is not None and rows_hash == self.fingerprint()

    def _with_added_columns(self, parts: Iterable[pa.Table], schema: pa.Schema, model: str) -> Iterator[pa.RecordBatch]:
        """Yield each part with its date, job, model and positions added, in the types of the Delta table's schema."""
        start = 0
        for part in parts:
            constants = [pa.repeat(value, len(part)) for value in (self.date, self.job, model)]
            positions = pa.array(np.arange(start, start + len(part)))
            columns = [*map(to_plain, part.columns), *constants, positions]
            yield pa.record_batch(list(map(_cast, columns, schema.types)), schema)
            start += len(part)

    def _commit(self, rows: pa.RecordBatchReader, write_id: int) -> None:
        """Overwrite the partition with these rows, and add any new columns to the table."""
        with delta_errors(self.root, "write"):
            from deltalake import CommitProperties, Transaction, write_deltalake

            # Of two copies of a job that commit at once, the shared application id makes one fail. The library checks
            # no conflicts of a write that began before the table existed, so it must not retry that one itself.
            properties = CommitProperties(
                app_transactions=[Transaction(self._app_id, write_id)],
                max_commit_retries=None if self._log() else 0,
            )
            write_deltalake(
                self.root.url,
                rows,
                partition_by=PARTITION_COLUMNS,
                mode="overwrite",
                predicate=f"{DATE} = '{self.date}' AND {JOB} = '{self.job}'",
                schema_mode="merge",
                storage_options=storage_options(),
                commit_properties=properties,
            )

    def read(self) -> tuple[Table, dict[str, Any]]:
        """Return the predictions in the order and the columns that they were written in, and their origin.

        The origin is empty if rows were since added, removed or edited, and so are not what any job wrote.
        """
        log = self._log()
        table = self._rows(log)
        record = self._describe_rows(table, log.transaction_version(self._app_id) or 0)
        names = record.get("columns") or [name for name in table.types if name not in ADDED_COLUMNS]

        batches = table.batches(0, table.rows, BATCH_ROWS, [], [POSITION])
        positions = np.concatenate([np.arange(0), *(batch.others[POSITION].to_numpy() for batch in batches)])
        is_out_of_order = np.any(np.diff(positions) < 0)
        if is_out_of_order:
            rows = read_rows_at(table, names, np.arange(table.rows))
            table = FrameTable(rows.take(np.argsort(positions)), table.name)
        table.types = {name: table.types[name] for name in names if name in table.types}
        is_intact = np.array_equal(np.sort(positions), np.arange(len(positions)))
        origin = record.get("origin", {}) if is_intact else {}
        return table, origin


def _read_sidecar(sidecar: Location) -> dict[str, Any]:
    """Return the record of one write, which is empty if its sidecar is gone."""
    record: dict[str, Any] = sidecar.read_json() if sidecar.exists() else {}
    if record.get("format", FORMAT) > FORMAT:
        raise InputError(f"{sidecar} has format {record['format']}; this dshift reads {FORMAT}. Upgrade dshift.")
    return record


def _hash_rows(table: Table, columns: Sequence[str]) -> str:
    """Hash the columns that a job wrote. Those that another job or the user adds to the table do not count."""
    return hash_rows(table, [*columns, MODEL], POSITION)


def _delta_type(arrow_type: pa.DataType) -> pa.DataType:
    """Return the type that a column is stored in. Integers are all of one width, so that a later batch's fit."""
    arrow_type = plain_type(arrow_type)
    if pa.types.is_timestamp(arrow_type):
        return pa.timestamp("us", "UTC" if arrow_type.tz else None)
    if pa.types.is_integer(arrow_type):
        return pa.decimal128(20, 0) if arrow_type == pa.uint64() else pa.int64()
    meaning = logical_type(arrow_type)
    if meaning == LogicalType.VECTOR:
        return pa.list_(arrow_type.value_type)
    if meaning in (LogicalType.DURATION, LogicalType.NULL, LogicalType.TEXT):
        return pa.string()
    return arrow_type


def _cast(column: pa.Array, delta_type: pa.DataType) -> pa.Array:
    """Convert a column to the type that it is stored in. Only a timestamp may lose anything: its nanoseconds."""
    if delta_type == pa.string():
        column = as_text(column)
    return column.cast(delta_type, safe=not pa.types.is_timestamp(delta_type))
