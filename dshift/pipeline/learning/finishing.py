"""From the choices to a saved model: committees, a side for each of the target's domains, and the rows to ask about."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dshift.adapting.classifier import AdaptingClassifier
from dshift.adapting.fitting import adapt
from dshift.adapting.pooling import Committee
from dshift.adapting.reducer import Validation
from dshift.arrays import Array
from dshift.io import model_file, records
from dshift.io.classes import Classes
from dshift.io.location import Location
from dshift.io.model_file import POOL, LearnedModel
from dshift.maps.scored import Candidate
from dshift.neighbors.audit import Audit
from dshift.pipeline.learning.evaluating import Pools
from dshift.pipeline.learning.fitting import final_maps
from dshift.pipeline.learning.referencing import reference_of
from dshift.pipeline.learning.splitting import TargetPart
from dshift.pipeline.learning.workspace import WHOLE_SOURCE, MapKey, Workspace
from dshift.pipeline.rows import Block
from dshift.selection import description
from dshift.selection.asking import pool_of
from dshift.selection.classifier import Prediction
from dshift.selection.target_error import TargetError
from dshift.stored import stored


def seated_keys(
    candidates: Sequence[Candidate], seats: Sequence[int], variants: Sequence[bool]
) -> dict[MapKey, Candidate]:
    return {MapKey(i, WHOLE_SOURCE, aligned): candidates[i] for aligned in variants for i in seats}


def assemble(space: Workspace, seated: dict[MapKey, Candidate], validation: Validation) -> tuple[int, Audit | None]:
    """Store the classifier, as yet with no side. Returns its vote's k and audit."""
    pools: Pools = records.load(space.pools_file)
    maps, committees = final_maps(space, seated), []
    for aligned in sorted({key.aligned for key in seated}):
        voters = pools.held.voters(space, pools.shares[aligned], None, space.settings.engine)
        assert voters
        members = tuple(maps[MapKey(i, WHOLE_SOURCE, aligned)] for i in pools.seats)
        committees.append(Committee(members, pools.weights[aligned], pools.log_prior, voters))
    geometry, domains = records.load(space.geometry_file)
    aligned_committee = committees[1] if len(committees) > 1 else None
    records.save(
        space.classifier_file, AdaptingClassifier(committees[0], aligned_committee, geometry, validation, domains)
    )
    return committees[0].voters.k, committees[0].voters.audit


@stored("outcome")
@dataclass(frozen=True)
class Outcome:
    """Of adapting to one of the target's domains."""

    way: int
    gains: Array
    error: TargetError
    predicted: Array  # the share of its sample in each class
    truth: Array  # of its labelled rows
    mistakes: Array


def adapt_domains(space: Workspace, parts: Sequence[TargetPart], first: int, target_rows: int) -> list[Outcome]:
    model: AdaptingClassifier = records.load(space.classifier_file)
    blocks, sides, outcomes = space.samples().blocks, [], []
    for part in parts:
        labeled = blocks["labeled"].take(part.labeled) if len(part.labeled) else None
        rows_for = space.rows_for(blocks[part.role].take(part.rows))
        adapted = adapt(model, rows_for, target_rows, (space.rows_for(labeled), labeled.labels) if labeled else None)
        truth = labeled.labels if labeled else np.zeros(0, int)
        predicted = np.bincount(adapted.shares.argmax(axis=1), minlength=space.classes) / len(part.rows)
        mistakes = adapted.labeled_shares.argmax(axis=1) != truth
        sides.append(adapted.side)
        outcomes.append(
            Outcome(adapted.side.adaptations[0].way, adapted.gains, adapted.error, predicted, truth, mistakes)
        )
    records.save(space.sides_file(first), sides)
    return outcomes


def save(space: Workspace, firsts: Sequence[int], classes: Classes, label: str, folder: Location) -> dict[str, Any]:
    """Save the model and the rows to ask about. Returns what the report shows of the data."""
    sides = tuple(side for first in firsts for side in records.load(space.sides_file(first)))
    model = replace(records.load(space.classifier_file), sides=sides)
    read = set(model.geometry.inputs).union(*(own.inputs for own in model.committee.maps))
    schema = space.schema.only([feature.name for feature in space.schema.features if feature.name in read])
    model_file.save_model(
        folder, LearnedModel(schema, classes, label, space.settings.domain, model, reference_of(space, schema, model))
    )

    blocks = space.samples().blocks
    shown = blocks["source"].take(slice(description.SHOWN_ROWS))
    target = blocks.get("target", blocks.get("labeled", shown.take(slice(0)))).take(
        slice(max(500, 2**20 // space.classes // 2))
    )
    found = model.predict(space.rows_for(target), target.domains) if len(target) else None
    if "target" in blocks and found:
        shares = found.shares
        rows, labeled = (
            np.nan_to_num(space.rows_for(own)(model.geometry.inputs))
            for own in (target, blocks.get("labeled", shown.take(slice(0))))
        )
        if rows.dtype == object:
            rows, labeled = shares, shares[:0]
        opinions = [np.exp(own.log_shares(space.rows_for(target)(own.inputs))) for own in model.committee.maps[:3]]
        records.save(folder / POOL, pool_of(target.positions, rows, labeled, [shares, *opinions]))
    return _views(space, model, shown, target.take(slice(description.SHOWN_ROWS)), found)


def _views(
    space: Workspace, model: AdaptingClassifier, source: Block, target: Block, found: Prediction | None
) -> dict[str, Any]:
    after = model.embed(space.rows_for(source), "source")
    moved = model.embed(space.rows_for(target), "target", target.domains) if found else after[:0]
    views: dict[str, Any] = {"after": description.scatter(after, moved, source.labels)}
    views["dimensions"] = after.shape[1]
    if model.geometry.classes:
        before = (np.nan_to_num(model.geometry.encoded(space.rows_for(block))) for block in (source, target))
        views["before"] = description.scatter(next(before), next(before), source.labels)
    if found:
        views["after"]["predicted"] = np.where(found.supported, found.codes, -1)[: len(target)].tolist()
        views["unsupported_share"] = float(1 - found.supported.mean())
    return views
