"""A zarr array or group that dshift did not write, read in place."""

import base64
import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import zarr

from dshift.arrays import Array
from dshift.errors import InputError
from dshift.io.formats.matrices import Arrays, MatrixTable, grouped
from dshift.io.formats.zarr_stores import absent_chunk_notices, store_at
from dshift.io.location import Location
from dshift.io.table import ARRAYS, Table


@dataclass(frozen=True)
class _Packed:
    """Numbers that are stored by the CF conventions, as xarray writes them."""

    stored: Any
    blanks: list[float]
    scale: float
    offset: float
    dtype = np.dtype(np.float64)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    def __getitem__(self, rows: slice) -> Array:
        cells = self.stored[rows]
        blank = np.isin(cells, np.array(self.blanks).astype(cells.dtype))
        if unsigned := self.stored.attrs.get("_Unsigned"):
            cells = cells.view(f"{'u' if unsigned == 'true' else 'i'}{cells.itemsize}")
        return np.where(blank, np.nan, cells.astype(np.float64) * self.scale + self.offset)


def _decoded(array: Any) -> Any:
    notes = dict(array.attrs)
    if notes.get("dtype") == "bool" or np.dtype(array.dtype).kind not in "iuf":
        return array
    # In format 2, xarray keeps its mark for a blank as the array's own fill value.
    is_xarrays = "_ARRAY_DIMENSIONS" in notes and array.metadata.zarr_format == 2
    fill = notes.get("_FillValue", array.metadata.fill_value if is_xarrays else None)
    if isinstance(fill, str):  # JSON has no NaN, so xarray stores a float's bytes
        fill = np.frombuffer(base64.b64decode(fill), "<f8")[0]
    marks = [*np.ravel(notes.get("missing_value", [])), fill]
    blanks = [float(mark) for mark in marks if mark is not None and not np.isnan(float(mark))]
    if not blanks and not notes.keys() & {"scale_factor", "add_offset", "_Unsigned"}:
        return array
    return _Packed(array, blanks, notes.get("scale_factor", 1.0), notes.get("add_offset", 0.0))


def _members(location: Location) -> tuple[dict[str, Any], bool]:
    """Its arrays, and whether it is a group."""
    with location.failing_to("read"):
        try:
            node = zarr.open(store_at(location), mode="r")
        except (ValueError, FileNotFoundError) as error:
            raise InputError(
                f"{location} is no complete zarr store. If an ingest was cut short, run it again."
            ) from error
        if isinstance(node, zarr.Array):
            return {"X": node}, False
        arrays, order = dict(node.arrays()), cast(list[str], node.attrs.get(ARRAYS, []))
        return {name: arrays[name] for name in order if name in arrays} | arrays, True


@contextlib.contextmanager
def _opened(location: Location) -> Iterator[Arrays]:
    members, is_group = _members(location)
    decoded = {name: _decoded(array) for name, array in members.items()}
    yield grouped(decoded, str(location)) if is_group else Arrays(decoded["X"])


def plain_zarr_table(location: Location) -> Table:
    table = MatrixTable(functools.partial(_opened, location), str(location), location)
    members = _members(location)[0]
    if "X" in members:  # else it holds predictions
        blanks = [name for name, array in members.items() if array.fill_value in getattr(_decoded(array), "blanks", ())]
        table.notices = absent_chunk_notices(location, members, blanks)
    return table
