"""What a model keeps of its source, so that later batches can be checked."""

from functools import partial

import numpy as np

from dshift.adapting.classifier import AdaptingClassifier
from dshift.arrays import Array, groups_of
from dshift.io import records
from dshift.io.checked_columns import checked_columns
from dshift.io.schema import Schema
from dshift.monitoring.reference import PERMUTED_COLUMNS, Reference, Summary, reliance_of, strays_of
from dshift.pipeline.learning.workspace import StandIns, Workspace


def reference_of(space: Workspace, schema: Schema, model: AdaptingClassifier) -> Reference:
    """With one domain, its classes in other shares and parts of its population show how far batches may stray."""
    blocks, dealt = space.samples().blocks, space.dealt()
    names, _, code_counts = checked_columns(schema)
    places = np.array([space.schema.places[name][0] for name in names], int)
    source, size = blocks["source"], max(500, min(10_000, 2**20 // max(len(names), 1)))
    if dealt.split.kind == "rows":
        own: StandIns = records.load(space.stand_ins_file(0))
        groups = [own.block.numbers[each.rows][:, places] for each in own.each if each.kind in ("shares", "part")]
    else:
        large = [rows for rows in groups_of(dealt.domains) if len(rows) >= 30][:100]
        groups = [source.numbers[np.ix_(rows[: size // 4], places)] for rows in large]
    usual = Summary.of(source.numbers[:size, places], code_counts)
    seen = blocks.get("target", blocks.get("labeled"))
    target = Summary.of(seen.numbers[:size, places], code_counts) if seen and len(seen) >= 30 else None

    def scores(numbers: Array) -> Array:
        texts = {
            name: np.resize(text[: len(numbers) // (min(len(places), PERMUTED_COLUMNS) + 1)], len(numbers))
            for name, text in source.texts.items()
        }
        return model.committee.scores(partial(space.schema.take, numbers, texts))

    strays, reliance = strays_of(groups, usual, code_counts), reliance_of(scores, source.numbers, places, source.labels)
    return Reference(
        names, code_counts, usual, target, strays, reliance, "stand-ins" if dealt.split.kind == "rows" else "domains"
    )
