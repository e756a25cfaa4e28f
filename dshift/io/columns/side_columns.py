"""The columns that describe a row and are no features: its domain, its time and its weight."""

import hashlib
import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.errors import InputError
from dshift.io.formats.joined import ORIGIN
from dshift.io.table import Batch, Table
from dshift.io.types import Meaning, meaning_of
from dshift.io.values import as_floats, as_times, canonical, identity_of, loosely, lowered, seconds_of

BLANK_DOMAIN = "(blank)"


def domain_column(table: Table, given: str | None) -> str | None:
    """The table's column of domains: the one that was named, or else the mark of which file a row came from."""
    return (table.find(given) if given else None) or table.find(ORIGIN)


def domain_key(name: str, known: Collection[int] = ()) -> int:
    """The same for equal values, in any table and on any worker. Earlier releases told more spellings apart."""
    dated = re.sub(r"^(\d{4}-\d\d-\d\d)[ T]00:00:00(\.0+)?(Z|\+00:00)?$", r"\1", name)
    key, *earlier = (
        int.from_bytes(hashlib.blake2b(spelling.encode(), digest_size=7).digest())
        for spelling in (canonical(name), identity_of(dated, lowered), identity_of(dated, loosely))
    )
    return next((spelled for spelled in earlier if spelled in known), key)


def domains_of(table: Table, batch: Batch, column: str, known: Collection[int] = ()) -> tuple[Array, dict[int, str]]:
    """Each row's domain as a key, and the keys' names."""
    cells = table.exact_values(batch.others[column]).dictionary_encode(null_encoding="encode")
    names = [BLANK_DOMAIN if value is None else str(value) for value in cells.dictionary.to_pylist()]
    keys = [domain_key(name, known) for name in names]
    return np.array(keys, np.int64)[cells.indices.to_numpy()], dict(zip(keys, names, strict=True))


def times_of(table: Table, batch: Batch, column: str) -> tuple[Array, bool]:
    """Each row's time as a number, NaN where blank; and whether those are a date's seconds."""
    cells = table.notation.cleaned(batch.others[column])
    if meaning_of(batch.others[column].type) == Meaning.DURATION:
        return seconds_of(batch.others[column]), False
    numbers, words = table.notation.numbers(cells)
    if not words.any():
        return numbers.astype(np.float64), False
    times = as_times(cells)
    if (row := pc.index(pc.and_(times.is_null(), cells.is_valid()), True).as_py()) >= 0:
        raise InputError(
            f"{table.name}: --time {column!r} has {cells[row].as_py()!r} in row {batch.start + row + 1:,}. "
            "Write times as numbers or as dates like 2024-01-31, or pass the column to --domain."
        )
    return as_floats(times.cast(pa.int64())) / 1e6, True


def weights_of(table: Table, batch: Batch, column: str, rows: Array) -> Array:
    """The weights of some rows of the batch."""
    weights = table.notation.numbers(batch.others[column])[0][rows]
    if not (sound := (weights >= 0) & (weights < 1e30)).all():
        row = int(rows[sound.argmin()])
        raise InputError(
            f"{table.name}: the weight {column!r} is {batch.others[column][row].as_py()!r} in row "
            f"{batch.start + row + 1:,}. Give every labelled row a weight of zero or more."
        )
    return weights
