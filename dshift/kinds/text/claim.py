"""What `select` makes of free text: its n-grams, alone and beside the table's other columns."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.io.columns.schema import Feature, Schema
from dshift.io.table import MOST_VALUES
from dshift.io.types import is_text
from dshift.kinds.claim import Claim, is_usually_filled
from dshift.kinds.text.ngrams import UNSPACED, Ngrams
from dshift.maps.candidate import Candidate
from dshift.maps.heads import ScoresHead

UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")


def is_free_text(cells: pa.Array) -> bool:
    """Sentences; or a few words, if they seldom repeat. An id or a code has no words."""
    if not is_text(cells.type):
        return False
    filled = cells.drop_null()
    distinct = pc.unique(filled).to_pylist()
    if len(distinct) < 2:
        return False
    words = np.mean([_words_in(text) for text in distinct[:500]])
    return bool(words >= 5 or (words >= 2.5 and len(distinct) > max(5, min(len(filled) / 2, MOST_VALUES))))


def _words_in(text: str) -> float:
    spaced = sum(any(map(str.isalpha, word)) for word in text[:500].split())
    return spaced + len(UNSPACED_LETTER.findall(text[:500])) / 2


class TextClaim(Claim):
    def __init__(self, cells: Mapping[str, pa.Array]) -> None:
        """`cells` are the first of each column of text."""
        self.columns = list(cells)
        self._features = [Feature(name, "text", (), needed=is_usually_filled(column)) for name, column in cells.items()]

    def drafts(self) -> list[Feature]:
        return self._features

    def candidates(self, schema: Schema, pool: tuple[str, ...]) -> list[Candidate]:
        candidates = []
        for column in self.columns:
            for inputs in dict.fromkeys([(column,), (column, *pool)]):
                layout, joint = schema.layout(inputs), len(inputs) > 1
                name = f"n-grams ({column}{', with the other columns' * joint})"
                candidates.append(Candidate(name, layout, Ngrams(name, inputs, layout.fill), ScoresHead(), joint))
        return candidates
