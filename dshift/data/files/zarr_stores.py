"""Opening zarr stores, and making sure that a lost chunk does not pass unseen.

zarr reads an absent chunk as its array's fill value, usually zero, so a store that was only partly copied gives wrong
numbers and no error. dshift writes every chunk of its own arrays, and `StrictStore` refuses any that is absent. Other
writers skip a chunk that holds only the fill value, so in their stores a statistical test tells skipped from lost.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from dshift.arrays import Array
from dshift.data.files.location import Location
from dshift.data.files.records import has_valid_checksum
from dshift.errors import DamagedError, InputError

ChunkIndex = tuple[int, ...]  # a chunk's position in its array's grid of chunks
CHUNK_PATH = re.compile(r"(?P<array>.*?)/(c[./])?(?P<index>\d+([./]\d+)*)")  # in zarr's format 2 or 3
MAX_TESTED_CHUNKS = 32
MAX_TESTED_ROWS = 4096
LOST_CHUNK_P_VALUE = 1e-6  # below this, an absent chunk is taken to be lost


def store_at(location: Location, read_only: bool = True) -> Any:
    """Return the zarr store for a local or a remote location."""
    if location.is_local:
        return LocalStore(location.url, read_only=read_only)
    return FsspecStore.from_url(location.secret_url, storage_options=location.storage_options, read_only=read_only)


class StrictStore(WrapperStore[Any]):
    """A store of dshift's own arrays, which raises a `DamagedError` that names any missing or corrupt chunk.

    zarr itself would read a missing chunk as zeros, and would not say which chunk failed its checksum.

    Args:
        store: The store to wrap. Each of its chunks must end in a CRC32C checksum.
        name: What messages call it.
    """

    def __init__(self, store: Any, name: str = "") -> None:
        super().__init__(store)
        self._name = name

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        """Fetch what is stored under a key, and verify it if it is a chunk."""
        chunk = await super().get(key, prototype, byte_range)
        is_chunk = "/c/" in key
        if is_chunk and (chunk is None or not has_valid_checksum(chunk.to_bytes())):
            fault = "missing" if chunk is None else "corrupt"
            raise DamagedError(
                f"The chunk {self._name}/{key} is {fault}. Restore it, or ingest again with --overwrite."
            )
        return chunk


def absent_chunk_notices(
    location: Location, arrays: dict[str, Any], filled_with_missing: Collection[str] = ()
) -> tuple[str, ...]:
    """Check another writer's store for absent chunks, and return a warning for each array that has some.

    Args:
        location: The store.
        arrays: Its arrays to check, by name.
        filled_with_missing: The names of those whose fill value stands for a missing value. They are never refused.

    Raises:
        InputError: If an absent chunk cannot well have held only the fill value, and so was lost.
    """
    if not arrays:
        return ()
    stored_by_array = _list_stored_chunks(location)
    notices = []
    for name, array in sorted(arrays.items()):
        stored = stored_by_array[array.path]
        chunk_shape = array.shards or array.chunks
        grid = [range(_divide_up(size, step)) for size, step in zip(array.shape, chunk_shape, strict=True)]
        if not (array.size and grid) or len(stored) >= math.prod(map(len, grid)):
            continue
        absent = [index for index in itertools.product(*grid) if index not in stored]
        is_filled_with_number = np.dtype(array.dtype).kind in "biuf" and not np.isnan(array.fill_value or 0)
        if is_filled_with_number and name not in filled_with_missing:
            lost = _find_lost_rows(array, chunk_shape, absent, stored)
            if lost:
                raise InputError(
                    f"{location} has lost the chunk of {name!r} that holds rows {lost.start + 1:,} to {lost.stop:,}. "
                    "Copy the store again. If those rows do hold only the fill value, write it with write_empty_chunks."
                )
        notices.append(
            f"{len(absent):,} chunks of {name!r} are absent from {location}, and were read as "
            f"{array.fill_value or 'zeros'}. If they should hold other values, copy the store again."
        )
    return tuple(notices)


def _list_stored_chunks(location: Location) -> defaultdict[str, set[ChunkIndex]]:
    """Return the chunks that a store has files for, by the path of their array."""
    stored = defaultdict[str, set[ChunkIndex]](set)
    for file in location.files():
        chunk = CHUNK_PATH.fullmatch(file.url[len(location.url) :])
        if chunk:
            index = tuple(map(int, re.split(r"[./]", chunk["index"])))
            stored[chunk["array"].strip("/")].add(index)
    return stored


def _divide_up(numerator: int, denominator: int) -> int:
    """Divide two integers, rounding up."""
    return -(-numerator // denominator)


def _find_lost_rows(
    array: Any, chunk_shape: Sequence[int], absent: Sequence[ChunkIndex], stored: Collection[ChunkIndex]
) -> range | None:
    """Return the rows of an absent chunk that must have been lost, or None if none is found among those tested.

    A chunk that was skipped holds one value throughout. That is implausible if the nearest stored chunk of the same
    columns changes often from row to row.
    """
    chunk_rows = chunk_shape[0]
    for index in absent[:: _divide_up(len(absent), MAX_TESTED_CHUNKS)]:
        same_columns = [other for other in stored if other[1:] == index[1:]]
        if not same_columns:
            continue  # these columns are empty throughout
        absent_rows = range(index[0] * chunk_rows, min((index[0] + 1) * chunk_rows, array.shape[0]))

        nearest = min(same_columns, key=lambda other: abs(other[0] - index[0]))
        first_row = nearest[0] * chunk_rows
        rows = slice(first_row, first_row + min(chunk_rows, MAX_TESTED_ROWS))
        columns = [slice(i * step, (i + 1) * step) for i, step in zip(index[1:], chunk_shape[1:], strict=True)]
        cells = np.nan_to_num(array[(rows, *columns)])

        # Were the two chunks alike, each change could as well have fallen in the absent one. This is the probability
        # that all of them fell in the stored one.
        p_value = (len(cells) / (len(cells) + len(absent_rows))) ** _count_row_changes(cells)
        if p_value < LOST_CHUNK_P_VALUE:
            return absent_rows
    return None


def _count_row_changes(cells: Array) -> int:
    """Count the rows that differ anywhere from the row before."""
    if len(cells) <= 1:
        return 0
    differs = (cells[1:] != cells[:-1]).reshape(len(cells) - 1, -1)
    return int(differs.any(axis=1).sum())
