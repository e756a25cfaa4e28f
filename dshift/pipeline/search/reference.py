"""What a model keeps of its source, so that later batches can be checked."""

from dataclasses import replace
from typing import Any

import numpy as np

from dshift.adapting.classifier import Classifier
from dshift.arrays import Array, groups_of
from dshift.io.columns.checked import checked_cells, checked_columns
from dshift.io.columns.schema import Schema
from dshift.io.rows import Block
from dshift.monitoring.reference import Reference, Summary, strays_of, worth_shuffling
from dshift.pipeline.search.workspace import Workspace

SHUFFLED_ROWS = 300


def reference_of(space: Workspace, schema: Schema, model: Classifier) -> tuple[Reference, list[dict[str, Any]]]:
    """Also the columns' importances.

    With one domain, its classes in other shares and parts of its population show how far batches may stray.
    """
    source, target, folds = space.sample("source"), space.target(), space.folds()
    names, code_counts = checked_columns(schema)
    size = max(500, min(10_000, 2**20 // max(schema.width, 1)))

    def cells(block: Block) -> Array:
        return checked_cells(schema, names, space.rows_for(block), len(block))

    if folds.split.kind == "rows":
        made_up = space.pseudo_targets(int(folds.held.folds.min()))
        groups = [cells(made_up.block.take(t.rows)) for t in made_up.each if t.kind in ("shares", "part")]
    else:
        large = [rows for rows in groups_of(folds.domains) if len(rows) >= 30][:100]
        groups = [cells(source.take(rows[: size // 4])) for rows in large]
    of_source = cells(source.take(slice(size)))
    usual = Summary.of(of_source, code_counts)
    of_target = Summary.of(cells(target.take(slice(size))), code_counts) if len(target) >= 30 else None
    tried = [names[i] for i in worth_shuffling(of_source, source.labels[:size])]
    moves = _moves(space, model, [*tried, *(f.name for f in schema.features if f.name not in names)])
    reliance = np.array([moves.get(name, 0.0) for name in names]) / (max(moves.values(), default=0) or 1)
    basis = "stand-ins" if folds.split.kind == "rows" else "domains"
    reference = Reference(names, code_counts, usual, of_target, strays_of(groups, usual, code_counts), reliance, basis)
    return reference, _importances(schema, moves)


def _moves(space: Workspace, model: Classifier, names: list[str]) -> dict[str, float]:
    """How far the committee's probabilities move when each of these features is shuffled."""
    most = min(SHUFFLED_ROWS, max(20, 2**18 // ((len(names) + 1) * space.schema.batch_width)))
    rows = space.sample("source").take(slice(most))
    copies = [rows]
    for name in names:
        numbers, places = rows.numbers.copy(), space.schema.places[name]
        numbers[:, places] = np.roll(numbers[:, places], 1, axis=0)
        texts = {column: np.roll(text, int(column == name)) for column, text in rows.texts.items()}
        copies.append(replace(rows, numbers=numbers, texts=texts))
    log_proba = model.committee.log_proba(space.rows_for(Block.joined(copies)), side="source")
    usual, *shuffled = np.exp(log_proba).reshape(len(copies), len(rows), -1)
    return {name: float(np.abs(proba - usual).sum(axis=1).mean()) for name, proba in zip(names, shuffled, strict=True)}


def _importances(schema: Schema, moves: dict[str, float]) -> list[dict[str, Any]]:
    """Each column's share, largest first. A text's encoders and a date's parts count towards their column."""
    shares, total = dict.fromkeys((feature.column for feature in schema.features), 0.0), sum(moves.values()) or 1.0
    for name, move in moves.items():
        shares[schema.by_name[name].column] += move / total
    return [{"name": name, "importance": shares[name]} for name in sorted(shares, key=lambda name: -shares[name])]
