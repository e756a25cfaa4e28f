"""A history's own copy of recent predictions, with their keys hashed. The user's may be archived or replaced."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dshift.arrays import Array
from dshift.inputs import open_table
from dshift.io.formats.parquet import ParquetTable
from dshift.io.location import Location
from dshift.io.storage import outputs, overwriting
from dshift.io.storage.history import History
from dshift.io.types import Meaning, meaning_of
from dshift.options import PROBABILITY, USUAL_OUTPUTS
from dshift.pipeline.matching import columns_of, key_hashes
from dshift.pipeline.scoring import Predicted, added_columns
from dshift.pipeline.settings import fingerprint_of

BESIDE_TEXT, BESIDE_NUMBERS = "key_beside_text", "key_beside_numbers"  # "007" is 7 only beside numbers
MEANINGS = {meaning.name.lower(): meaning for meaning in Meaning}


@dataclass(frozen=True)
class KeptPredictions:
    file: Location
    record: dict[str, Any]  # of the history
    key: str

    @property
    def meaning(self) -> Meaning:
        """Of the key."""
        return MEANINGS[self.file.url.removesuffix(".parquet").rpartition("-")[2]]

    def hashes(self, beside: Meaning) -> Iterator[Array]:
        column = BESIDE_NUMBERS if beside == Meaning.NUMBER else BESIDE_TEXT
        with self.file.failing_to("read"), self.file.open(read_ahead=False) as content:
            reader = pq.ParquetFile(content, page_checksum_verification=True)
            yield from (piece[column].to_numpy() for piece in reader.iter_batches(columns=[column], use_threads=False))

    def predicted(self) -> Predicted:
        origin = self.record["predictions"] | {"key": self.key}
        return Predicted(ParquetTable(self.file, origin["url"]), BESIDE_NUMBERS, origin, is_hashed=True)


def kept_since(history: History, records: list[dict[str, Any]], key: str, first: str) -> list[KeptPredictions]:
    """Copy the predictions of any of these records that lack a copy, if they are as they were written. Copies of the
    dates before `first` are removed."""
    folder, files, kept = history.location / "predictions", dict[str, Location](), []
    for name in filter(lambda name: name.endswith(".parquet"), folder.names()):
        if name < first:
            (folder / name).remove()
        files[name.rpartition("-")[0]] = folder / name
    for record in records:
        stem = f"{record['date']}-{fingerprint_of(record['batch'], record['predictions']['output'], key)}"
        if file := files.get(stem) or _copied(record["predictions"], key, folder, stem):
            kept.append(KeptPredictions(file, record, key))
    return kept


def _copied(noted: dict[str, Any], key: str, folder: Location, stem: str) -> Location | None:
    if not ((place := Location.of(noted["url"])).exists() and overwriting.has_mark(place, noted["output"])):
        return None
    if not (own_key := (table := open_table(place, "predictions")).find(key)):
        return None
    answers = [*USUAL_OUTPUTS[:2], *(name for name in added_columns(table) if name.startswith(PROBABILITY))]
    meaning = meaning_of(table.types[own_key])

    def hashed(columns: dict[str, pa.Array]) -> pa.Table:
        loose = key_hashes(columns[own_key], Meaning.NUMBER)
        exact = loose if meaning == Meaning.NUMBER else key_hashes(columns[own_key], Meaning.TEXT)
        return pa.table({BESIDE_TEXT: exact, BESIDE_NUMBERS: loose} | {name: columns[name] for name in answers})

    schema = hashed(next(columns_of(table, [own_key, *answers]))).schema
    file = folder / f"{stem}-{meaning.name.lower()}.parquet"
    outputs.write_tables(file, schema, map(hashed, columns_of(table, [own_key, *answers])), table.rows)
    return file
