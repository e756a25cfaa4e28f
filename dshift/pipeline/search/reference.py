"""What a model keeps of its source, so that later batches can be checked."""

from functools import partial
from typing import Any

import numpy as np

from dshift.adapting.classifier import Classifier
from dshift.arrays import Array, groups_of
from dshift.io.columns.checked import checked_columns
from dshift.io.columns.schema import Schema
from dshift.monitoring.reference import PERMUTED_ROWS, Reference, Summary, reliance_of, strays_of
from dshift.pipeline.search.workspace import Workspace


def reference_of(space: Workspace, schema: Schema, model: Classifier) -> Reference:
    """With one domain, its classes in other shares and parts of its population show how far batches may stray."""
    source, target, folds = space.sample("source"), space.target(), space.folds()
    names, _, code_counts = checked_columns(schema)
    places = np.array([space.schema.places[name][0] for name in names], int)
    size = max(500, min(10_000, 2**20 // max(len(names), 1)))
    if folds.split.kind == "rows":
        made_up = space.pseudo_targets(int(folds.held.folds.min()))
        groups = [made_up.block.numbers[t.rows][:, places] for t in made_up.each if t.kind in ("shares", "part")]
    else:
        large = [rows for rows in groups_of(folds.domains) if len(rows) >= 30][:100]
        groups = [source.numbers[np.ix_(rows[: size // 4], places)] for rows in large]
    usual = Summary.of(source.numbers[:size, places], code_counts)
    of_target = Summary.of(target.numbers[:size, places], code_counts) if len(target) >= 30 else None

    def log_proba(numbers: Array, rows: Array) -> Array:
        texts = {name: text[rows] for name, text in source.texts.items()}
        return model.committee.log_proba(partial(space.schema.take, numbers, texts), side="source")

    strays, reliance = (
        strays_of(groups, usual, code_counts),
        reliance_of(log_proba, source.numbers, places, source.labels),
    )
    basis = "stand-ins" if folds.split.kind == "rows" else "domains"
    return Reference(names, code_counts, usual, of_target, strays, reliance, basis)


def importances_of(space: Workspace, schema: Schema, model: Classifier, reference: Reference) -> list[dict[str, Any]]:
    """Each feature's share of how far the probabilities move when it is shuffled, largest first."""
    source = space.sample("source").take(slice(PERMUTED_ROWS))
    moves = {name: float(move) for name, move in zip(reference.names, reference.reliance, strict=True)}

    def proba(shuffled: str | None) -> Array:
        numbers = source.numbers.copy()
        if shuffled:
            numbers[:, space.schema.places[shuffled]] = np.roll(numbers[:, space.schema.places[shuffled]], 1, axis=0)
        texts = {name: np.roll(text, name == shuffled) for name, text in source.texts.items()}
        return np.exp(model.committee.log_proba(partial(space.schema.take, numbers, texts), side="source"))

    if whole := [feature.name for feature in schema.features if feature.kind in ("text", "embedding")]:
        usual, strongest = (
            proba(None),
            max((name for name in moves if name not in whole), key=moves.__getitem__, default=None),
        )
        unit = float(np.abs(proba(strongest) - usual).mean()) if strongest else 0.0
        moves = {name: move * unit for name, move in moves.items()}
        moves |= {name: float(np.abs(proba(name) - usual).mean()) for name in whole}
    total = sum(moves.values()) or 1.0
    return [{"name": name, "importance": moves[name] / total} for name in sorted(moves, key=lambda name: -moves[name])]
