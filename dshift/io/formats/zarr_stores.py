"""Opening zarr stores, and arrays in which damage cannot pass unseen."""

import math
import re
from collections import Counter
from typing import Any

from zarr.storage import FsspecStore, LocalStore, WrapperStore

from dshift.errors import DamagedError
from dshift.io.location import Location
from dshift.io.records import checksum

CHUNK = re.compile(r"(?P<array>.*?)/(c[./])?\d+([./]\d+)*")


def store_at(location: Location, read_only: bool = True) -> Any:
    if location.local:
        return LocalStore(location.url, read_only=read_only)
    return FsspecStore.from_url(location.url, storage_options=location.options, read_only=read_only)


class StrictStore(WrapperStore[Any]):
    """zarr reads a missing chunk as zeros, and does not say which chunk failed its checksum."""

    def __init__(self, store: Any, name: str = "") -> None:
        super().__init__(store)
        self._name = name

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        chunk = await super().get(key, prototype, byte_range)
        if "/c/" in key:
            content = b"" if chunk is None else chunk.to_bytes()
            if len(content) <= 4 or checksum(content[:-4]) != content[-4:]:
                fault = "missing" if chunk is None else "corrupt"
                raise DamagedError(
                    f"The chunk {self._name}/{key} is {fault}. Restore it, or ingest again with --overwrite."
                )
        return chunk


def _files_of(array: Any) -> int:
    """zarr's own count takes time in the square of the chunks, and takes a shard at the edge for a full one."""
    return math.prod(-(-size // step) for size, step in zip(array.shape, array.shards or array.chunks, strict=True))


def absent_chunk_notices(location: Location, arrays: dict[str, Any]) -> tuple[str, ...]:
    """Most writers skip a chunk that holds only the fill value, so a lost chunk cannot be told from such a one."""
    stored = Counter[str]()
    for file in location.files() if arrays else ():
        if chunk := CHUNK.fullmatch(file.url[len(location.url) :]):
            stored[chunk["array"].strip("/")] += 1
    absent = {name: _files_of(array) - stored[array.path] for name, array in arrays.items() if array.size}
    return tuple(
        f"{count:,} chunks of {name!r} are absent from {location}, and were read as "
        f"{arrays[name].fill_value or 'zeros'}. "
        "If they should hold other values, copy the store again."
        for name, count in sorted(absent.items())
        if count > 0
    )
