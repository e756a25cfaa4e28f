"""How a table's columns become the matrix that maps read: imputed from the source, with categories one-hot."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.errors import InputError, listing
from dshift.io.cells import identity_of, loosely
from dshift.io.profile import LARGEST, refuse_huge
from dshift.io.table import Batch, Table, batch_rows


@dataclass(frozen=True)
class Feature:
    name: str
    kind: Literal["number", "category", "embedding", "text"]
    mean: tuple[float, ...]  # one for each encoded column; it fills missing cells
    deviation: float = 1.0  # a category's columns are not scaled: a rare one would swamp the rest
    categories: tuple[str, ...] = ()

    @property
    def width(self) -> int:
        return len(self.mean)


def unreadable_number(table: str, name: str, cell: str, row: int, more: str = "") -> InputError:
    return InputError(
        f"{table}: column {name!r} holds numbers, but row {row + 1:,} has {cell!r}. Say how numbers are written with "
        f"--decimal or --thousands, pass --missing {cell!r} if that marks a missing cell, or --ignore the column.{more}"
    )


@dataclass(frozen=True)
class Encoded:
    batch: Batch
    numbers: Array
    texts: dict[str, Array]
    imputed: Counter[str]
    unseen: Counter[str]  # cells of a category that the source's encoding lacks


@dataclass(frozen=True)
class Schema:
    features: tuple[Feature, ...]
    unnamed_widths: tuple[int, ...] = ()  # that a table may have, if the source's columns were known by position

    @cached_property
    def by_name(self) -> dict[str, Feature]:
        return {feature.name: feature for feature in self.features}

    @cached_property
    def places(self) -> dict[str, Array]:
        ends = np.cumsum([feature.width for feature in self.features])
        return {f.name: np.arange(end - f.width, end) for f, end in zip(self.features, ends, strict=True)}

    @cached_property
    def mean(self) -> Array:
        return np.array([value for feature in self.features for value in feature.mean])

    @property
    def deviation(self) -> Array:
        return np.array([feature.deviation for feature in self.features for _ in feature.mean])

    @property
    def indicators(self) -> Array:
        return np.array([feature.kind == "category" for feature in self.features for _ in feature.mean], bool)

    @property
    def width(self) -> int:
        return len(self.mean)

    @property
    def load(self) -> int:
        """The width by which batches are sized: a text column is likely to become a wide embedding."""
        return self.width + 256 * sum(feature.kind == "text" for feature in self.features)

    def only(self, names: Sequence[str]) -> "Schema":
        return Schema(tuple(self.by_name[name] for name in dict.fromkeys(names)), self.unnamed_widths)

    def take(self, numbers: Array, texts: dict[str, Array], inputs: Sequence[str]) -> Array:
        """What a map with these inputs reads, out of rows encoded by this schema."""
        if inputs[0] in texts:
            return texts[inputs[0]][:, None]
        places = np.concatenate([self.places[name] for name in inputs])
        return numbers if np.array_equal(places, np.arange(numbers.shape[1])) else numbers[:, places]

    def spellings(self, table: Table) -> list[str]:
        """The table's own name for each feature."""
        if self.unnamed_widths and table.unnamed_width not in (0, *self.unnamed_widths):
            raise InputError(
                f"{table.name} has {table.unnamed_width} unnamed columns, but the source has {self.unnamed_widths[0]}. "
                "They are matched by position: give both tables the same columns, or name them."
            )
        if table.partial_overlap and (absent := [f.name for f in self.features if not table.find(f.name)]):
            raise InputError(
                f"{table.name} lacks {listing(absent, 5)}, which the model reads. "
                "Run select with it as --target, so that only what both tables have is used."
            )
        names = [table.require(f.name, "the source has it: add it, or select with --ignore") for f in self.features]
        for feature, name in zip(self.features, names, strict=True):
            width = table.embeddings.get(name)
            if width != (feature.width if feature.kind == "embedding" else None):
                raise InputError(f"{table.name}: {name!r} is {width or 1} wide, but the source's is {feature.width}.")
        return names

    def read(self, table: Table, span: tuple[int, int], others: Sequence[str] = ()) -> Iterator[Encoded]:
        pairs = list(zip(self.features, self.spellings(table), strict=True))
        direct = {name: f for f, name in pairs if f.kind == "number" and table.holds_numbers(name)}
        rest = {name: feature for feature, name in pairs if name not in direct}
        places = [int(self.places[feature.name][0]) for feature in direct.values()]
        names = [feature.name for feature in self.features for _ in feature.mean]
        for batch in table.batches(*span, batch_rows(self.load), list(direct), list(dict.fromkeys([*rest, *others]))):
            encoded = Encoded(
                batch, np.empty((len(batch), self.width)) if rest else batch.numbers, {}, Counter(), Counter()
            )
            if rest:
                encoded.numbers[:, places] = batch.numbers
            for name, feature in rest.items():
                self._encode(table, name, feature, encoded)
            if not (np.abs(encoded.numbers) <= LARGEST).all():
                refuse_huge(encoded.numbers, names, table.name, batch.start)
                missing = np.isnan(encoded.numbers)
                np.copyto(encoded.numbers, self.mean, where=missing)
                counts = missing.sum(axis=0)
                encoded.imputed.update({names[i]: int(counts[i]) for i in np.flatnonzero(counts)})
            yield encoded

    def _encode(self, table: Table, name: str, feature: Feature, into: Encoded) -> None:
        column, places = into.batch.others[name], self.places[feature.name]
        if feature.kind == "text":
            into.texts[feature.name] = column.cast(pa.string()).fill_null("").to_numpy(zero_copy_only=False)
        elif feature.kind == "embedding":
            into.numbers[:, places[0] : places[-1] + 1] = column
        elif feature.kind == "number":
            into.numbers[:, places[0]], words = table.notation.numbers(column)
            if words.any():
                row = int(words.argmax())
                raise unreadable_number(table.name, name, str(column[row].as_py()), into.batch.start + row)
        else:
            cells = table.notation.cleaned(column).dictionary_encode()
            known = {category: i for i, category in enumerate(feature.categories)}
            unseen, missing = feature.width, feature.width + 1
            values = cells.dictionary.to_pylist()
            found = [known.get(loosely(str(value)), known.get(identity_of(value), unseen)) for value in values]
            codes = np.array([*found, missing])[cells.indices.fill_null(-1).to_numpy()]
            rows = np.vstack([np.eye(feature.width + 1, feature.width), np.full(feature.width, np.nan)])
            into.numbers[:, places] = rows[codes]
            if count := int(np.sum(codes == unseen)):
                into.unseen[feature.name] = count
