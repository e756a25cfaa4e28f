"""One encoder's vectors, by the keys of the contents that they came from.

Each shard is a zarr array, and a file of its keys that is written last. Shards are named by their keys and never
changed, so any number of jobs may share a cache, and a killed one leaves it whole.
"""

import hashlib
import threading
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.errors import DamagedError, InputError
from dshift.io import records
from dshift.io.location import Location
from dshift.io.storage import embeddings

FORMAT = 1
KEYS = ".keys"
_lock = threading.Lock()
_known: dict[str, dict[str, Array]] = {}  # by folder and shard. It spares a process from reading keys again


def key_of(content: bytes | None) -> int:
    """Zero for a blank."""
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), signed=True) if content else 0


@dataclass(frozen=True)
class Cache:
    folder: Location

    def _shards(self) -> dict[str, Array]:
        names = [file.name.removesuffix(KEYS) for file in self.folder.children() if file.name.endswith(KEYS)]
        with _lock:
            earlier = _known.pop(self.folder.url, {})
            shards = {name: earlier[name] if name in earlier else self._keys(name) for name in names}
            _known[self.folder.url] = shards
            for url in list(_known)[:-8]:
                del _known[url]
        return shards

    def _keys(self, name: str) -> Array:
        try:
            content = records.load(self.folder / (name + KEYS))
        except DamagedError:  # its rows will be encoded again
            return np.zeros(0, np.int64)
        if content["format"] > FORMAT:
            raise InputError(f"{self.folder} has cache format {content['format']}. Upgrade dshift.")
        return content["keys"]

    def holds(self, keys: Array) -> Array:
        return np.isin(keys, np.concatenate([np.zeros(0, np.int64), *self._shards().values()]))

    def look_up(self, keys: Array) -> tuple[Array, list[Array]]:
        """The places of the keys that it holds, and their vectors in pieces."""
        rows, pieces = np.arange(0), []
        for name, held in self._shards().items():
            places = np.minimum(np.searchsorted(held, keys), len(held) - 1)
            hits = np.flatnonzero(held[places] == keys) if len(held) else rows[:0]
            try:
                if len(hits := np.setdiff1d(hits, rows)):
                    pieces.append(embeddings.read(self.folder / f"{name}.zarr")[places[hits]])
                    rows = np.concatenate([rows, hits])
            except DamagedError:  # its rows will be encoded again
                (self.folder / (name + KEYS)).remove()
        return rows, pieces

    def add(self, keys: Array, vectors: Array) -> None:
        """The keys are distinct, and ascend."""
        name = hashlib.sha256(keys.tobytes()).hexdigest()[:20]
        embeddings.write(self.folder / f"{name}.zarr", vectors)
        records.save(self.folder / (name + KEYS), {"format": FORMAT, "keys": keys})
