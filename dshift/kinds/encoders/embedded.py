"""A column under an encoder, as a feature. Only what its cache lacks is encoded."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa

from dshift.arrays import Array, spans
from dshift.errors import InputError, UserCodeError
from dshift.io.columns.derivation import Deriver, FromColumns
from dshift.io.location import Location
from dshift.io.table import Batch, Table
from dshift.io.values import texts_of
from dshift.kinds.encoders import loading
from dshift.kinds.encoders.cache import Cache, key_of
from dshift.kinds.images.pictures import content_of
from dshift.maps.user import Call
from dshift.stored import stored

USERS = "python:"
SHARD_ROWS = {loading.TEXT: 1024, loading.IMAGE: 128}


@stored("pretrained")
@dataclass(frozen=True)
class Pretrained:
    name: str  # a hub's, a folder's, or python:module:attribute
    medium: str
    revision: str
    probes: Array  # texts of the source, for a user's map, which may know no others
    expected: Array  # its output on the probes
    step_seconds: float = 0.0
    most_steps: int = 1

    @property
    def width(self) -> int:
        return self.expected.shape[1]

    @property
    def identity(self) -> str:
        """The name of its folder in a cache."""
        return identity_of(self.name, self.revision)

    def encode(self, contents: Sequence[bytes]) -> Array:
        if self.name.startswith(USERS):
            return user_vectors(self.name, [content.decode() for content in contents])
        with loading.running:
            return loading.load(self.name, self.revision).encode(contents)

    def verify(self) -> None:
        output = self.encode([text.encode() for text in self.probes] or loading.probes_for(self.medium))
        if not gives(output, self.expected, 0.02):  # a GPU rounds otherwise than a CPU
            raise InputError(
                f"{self.name} no longer gives the output that it gave when it was fitted, at revision {self.revision}. "
                "Restore it, or run select again."
            )


def gives(output: Array, expected: Array, slack: float) -> bool:
    return output.shape == expected.shape and np.allclose(output, expected, rtol=0, atol=slack * np.abs(expected).max())


def identity_of(name: str, revision: str) -> str:
    readable = re.sub(r"\W+", "-", name.rpartition("/")[2])[:60]
    return readable + "-" + hashlib.sha256(f"{name}\n{revision}".encode()).hexdigest()[:16]


def user_vectors(name: str, texts: Sequence[str]) -> Array:
    rows = np.array(texts, object)[:, None]
    return Call(name.removeprefix(USERS), 0, None, rows[:0], None)(rows).astype(np.float32)


def contents_of(table: Table, medium: str, cells: pa.Array) -> list[bytes | None]:
    if medium == loading.TEXT:
        return [text.encode() or None for text in texts_of(cells, table.name)]
    return [content_of(table, cell) for cell in cells.to_pylist()]


def keys_of(table: Table, medium: str, cells: pa.Array) -> Array:
    """A few at a time, since a cell may name a large file."""
    pieces = (contents_of(table, medium, cells[low:high]) for low, high in spans(len(cells), SHARD_ROWS[medium]))
    return np.array([key_of(content) for piece in pieces for content in piece], np.int64)


@stored("embedded")
@dataclass(frozen=True)
class Embedded(FromColumns):
    encoder: Pretrained
    steps: float = 1.0  # tokens in a row of the source, on average
    cache: str | None = None  # these two are never saved with a model
    verified: bool = False

    @property
    def title(self) -> str:
        name = self.encoder.name
        return name if name.startswith(USERS) else f"{name.rpartition('/')[2]} of {self.inputs[0]}"

    @property
    def seconds(self) -> float:
        return self.encoder.step_seconds * self.steps

    @property
    def store(self) -> Cache | None:
        return Cache(Location(self.cache) / self.encoder.identity) if self.cache else None

    def caching(self, folder: Location | None) -> Self:
        return replace(self, cache=folder.url if folder else None, verified=False)

    @cached_property
    def _checked(self) -> Pretrained:
        if not self.verified:
            self.encoder.verify()
        return self.encoder

    def deriver(self, table: Table, span: tuple[int, int], size: int) -> Deriver:
        names = self.columns(table)

        def derive(batch: Batch, rows: Array) -> Array:
            if not names:
                return np.full((len(rows), self.encoder.width), np.nan)
            return self.vectors(table, batch.others[names[0]].take(rows))

        return derive

    def vectors(self, table: Table, cells: pa.Array) -> Array:
        """NaN for a cell that is blank, or cannot be read."""
        medium, store = self.encoder.medium, self.store
        keys, firsts, groups = np.unique(keys_of(table, medium, cells), return_index=True, return_inverse=True)
        vectors = np.full((len(keys), self.encoder.width), np.nan, np.float32)
        held, pieces = store.look_up(keys) if store else (np.arange(0), [])
        vectors[held] = np.concatenate([vectors[:0], *pieces])
        missing = np.setdiff1d(np.flatnonzero(keys), held)
        for low, high in spans(len(missing), SHARD_ROWS[medium]):
            rows = missing[low:high]
            contents = contents_of(table, medium, cells.take(firsts[rows]))
            vectors[rows] = self._encoded(table, [content or b"" for content in contents])
            if store:
                store.add(keys[rows], vectors[rows])
        return vectors[groups]

    def _encoded(self, table: Table, contents: list[bytes]) -> Array:
        encoder = self._checked
        try:
            return encoder.encode(contents)
        except UserCodeError:
            raise
        except InputError as error:
            raise InputError(f"{table.name}, column {self.inputs[0]!r}: {error}") from error
