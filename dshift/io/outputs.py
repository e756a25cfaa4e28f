"""Writing a stream of Arrow tables as Parquet, CSV or zarr. The output appears whole, or not at all."""

import shutil
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq

from dshift.errors import DamagedError, InputError
from dshift.io.cells import guard_formulas, is_number, is_text
from dshift.io.location import Location

FORMAT = 1
MARK = "dshift_output"
ZARR_CHUNK = 2**18


def check_output(out: Location, suffixes: tuple[str, ...] = (".parquet", ".csv", ".zarr")) -> None:
    if not out.name.lower().endswith(suffixes):
        raise InputError(f"--out {out} must end in {' or '.join(suffixes)}.")
    root = out / "zarr.json"
    ours = out.name.lower().endswith(".zarr") and (not root.exists() or MARK in root.read_json().get("attributes", {}))
    if out.exists() and out.is_folder() and not (ours and (not out.children() or (out / "prediction").exists())):
        raise InputError(f"{out} is a folder that holds something other than predictions. Choose another --out.")


def write_tables(out: Location, schema: pa.Schema, tables: Iterable[pa.Table], rows: int) -> None:
    if out.name.lower().endswith(".zarr"):
        _write_zarr(out, schema, tables, rows)
    elif out.name.lower().endswith(".csv"):
        header = _for_spreadsheets(schema.empty_table()).schema
        with out.writing() as path, pyarrow.csv.CSVWriter(path, header) as writer:
            for table in tables:
                writer.write_table(_for_spreadsheets(table))
    else:
        schema = schema.with_metadata({MARK: str(FORMAT)})
        with out.writing() as path, pq.ParquetWriter(path, schema, write_page_checksum=True) as writer:
            for table in tables:
                writer.write_table(table)


def join_files(out: Location, schema: pa.Schema, files: Iterable[Location], rows: int) -> None:
    write_tables(out, schema, map(read_back, files), rows)


def read_back(file: Location) -> pa.Table:
    with file.failing_to("read"), file.open() as content:
        return pq.ParquetFile(content, page_checksum_verification=True).read(use_threads=False)


def _as_text(column: Any) -> pa.Array:
    return (
        column
        if is_text(column.type)
        else pa.array([None if v is None else str(v) for v in column.to_pylist()], pa.string())
    )


def _for_spreadsheets(table: pa.Table) -> pa.Table:
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name == "prediction" and pa.types.is_floating(column.type):  # Arrow would write 1.0 as 1
            column = _as_text(column)
        plain = is_number(column.type) or pa.types.is_temporal(column.type)
        columns.append(column if plain else guard_formulas(_as_text(column).cast(pa.string())))
    return pa.table(columns, guard_formulas(pa.array(table.column_names)).to_pylist())


def _write_zarr(out: Location, schema: pa.Schema, tables: Iterable[pa.Table], rows: int) -> None:
    import zarr
    import zarr.codecs

    if odd := [name for name in schema.names if "/" in name or name.startswith((".", "__"))]:
        raise InputError(f"zarr cannot name an array {odd[0]!r}. Write Parquet or CSV instead.")
    folder = Path(out.url).parent if out.local else Path(tempfile.gettempdir())
    draft = folder / f".{out.name}.{uuid.uuid4().hex}.tmp"
    try:
        with out.failing_to("write"):
            group, start = zarr.create_group(draft, attributes={MARK: FORMAT}), 0
            arrays = {
                field.name: group.create_array(
                    field.name,
                    shape=(rows,),
                    chunks=(max(1, min(rows, ZARR_CHUNK)),),
                    dtype=field.type.to_pandas_dtype()
                    if is_number(field.type) and not pa.types.is_decimal(field.type)
                    else str,
                    compressors=[zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()],
                )
                for field in schema
            }
            for table in tables:
                for name, array in arrays.items():
                    array[start : start + len(table)] = _for_zarr(table[name], name, array.dtype)
                start += len(table)
            _publish(draft, out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _for_zarr(column: pa.ChunkedArray, name: str, dtype: np.dtype[Any]) -> Any:
    if dtype.kind not in "biuf":
        return _as_text(column).fill_null("").to_numpy(zero_copy_only=False)
    if column.null_count and dtype.kind != "f":
        raise InputError(f"zarr cannot hold the blank cells of {name!r}. Write Parquet or CSV instead.")
    return column.to_numpy()


def _publish(draft: Path, out: Location) -> None:
    """A folder cannot be swapped in one step. Between the steps there is no store to open, never half of one."""
    if out.local:
        old = draft.with_suffix(".old")
        if Path(out.url).exists():
            Path(out.url).rename(old)
        draft.rename(out.url)
        shutil.rmtree(old, ignore_errors=True)
        return
    (out / "zarr.json").remove()
    out.remove()
    files = [path for path in draft.rglob("*") if path.is_file()]
    for path in sorted(
        files, key=lambda path: (path.name == "zarr.json", path.parent == draft, "prediction" not in path.parts)
    ):
        (out / path.relative_to(draft).as_posix()).write(path.read_bytes())


def damaged(file: Location) -> bool:
    """Of a Parquet file that dshift wrote."""
    try:
        with file.failing_to("read"), file.open() as content:
            pq.ParquetFile(content, page_checksum_verification=True).scan_contents()
    except DamagedError:
        return True
    return False
