"""From the choices to a saved model: committees, an adapter for each of the target's domains, and rows to ask about."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dshift.adapting.classifier import Classifier, Prediction
from dshift.adapting.committee import Committee
from dshift.adapting.fitting import adapt
from dshift.adapting.lessons import Lesson
from dshift.adapting.validation import Validation
from dshift.arrays import Array
from dshift.io import records
from dshift.io.columns.classes import Classes
from dshift.io.columns.schema import Schema
from dshift.io.rows import Block
from dshift.io.storage import model_file
from dshift.io.storage.model_file import POOL, FittedModel
from dshift.maps.candidate import Candidate
from dshift.maps.encoders import mean_and_variance
from dshift.monitoring.faults import LOSSES
from dshift.monitoring.reference import Reference
from dshift.pipeline.column_checks import column_findings, error_if_broken
from dshift.pipeline.execution.held import held
from dshift.pipeline.search import neighbor_index
from dshift.pipeline.search.deciding import Aims, basis_of, decision_of
from dshift.pipeline.search.evaluating import source_index
from dshift.pipeline.search.fitting import final_maps, fit_on
from dshift.pipeline.search.indexing import Indexed, voting_map
from dshift.pipeline.search.locating import Located, TargetPart
from dshift.pipeline.search.pooling import Pool, Pooling
from dshift.pipeline.search.reference import reference_of
from dshift.pipeline.search.workspace import MapKey, Workspace
from dshift.pipeline.usual import numbers_under
from dshift.selection import description
from dshift.selection.asking import pool_of
from dshift.selection.pooling import quirks_of
from dshift.selection.target_error import TargetError
from dshift.stored import stored

MOST_SCORED_ROWS = 40_000  # of the target, by which cuts are set and rows are asked about
OPINIONS = 3  # members, and as many rivals, whose disagreement says which rows are worth labelling


def assemble(
    space: Workspace,
    members: Mapping[MapKey, Candidate],
    indexed: Mapping[MapKey, Indexed],
    validation: Validation,
    pooling: Pooling,
    skills: tuple[float, float],
) -> None:
    """Store the classifier, as yet with no adapter.

    `skills` are of the best linear candidate, and of the best of all.
    """
    pools: list[Pool] = records.load(space.work / "pools.npz")
    located = Located.load(space)
    maps = final_maps(space, members)
    maps |= {key: replace(voting_map(space, key, members[key]), head=index.vote) for key, index in indexed.items()}
    committees = []
    for aligned in sorted({key.aligned for key in members}):
        pool, of_variant = pools[aligned], tuple(maps[key] for key in members if key.aligned == aligned)
        committees.append(Committee(of_variant, pool.weights, space.log_prior(), thin_classes=pool.thin_classes))
    refitter = located.refitter and located.refitter.with_share(*skills, quirks_of(space.budget.rows))
    classifier = Classifier(
        committee=committees[0],
        aligned_committee=committees[1] if len(committees) > 1 else None,
        geometry=located.geometry,
        space=located.space,
        validation=validation,
        baseline=pooling.baseline,
        domains=located.routes,
        strategies=located.strategies,
        refitter=refitter if refitter and refitter.share > 0.05 else None,
        index=source_index(space, pooling.members[0]),
        sample=located.sample,
        adapting=space.settings.adapt,
        calibration=pooling.calibration,
    )
    records.save(space.work / "classifier.npz", classifier)


def _classifier(space: Workspace) -> Classifier:
    def load() -> Classifier:
        classifier = records.load(space.work / "classifier.npz")
        return model_file.opened(classifier, model_file.reader_of(space.model), lambda: space.index_memory)

    return held("bulk", (space.token, "classifier"), load)


@stored("outcome")
@dataclass(frozen=True)
class Outcome:
    """Of adapting to one of the target's domains."""

    number: int  # of its best strategy
    steps: list[str]
    shift: str
    undecidable: bool
    by_domains: bool
    error: TargetError
    predicted: Array  # the share of its sample in each class
    truth: Array  # of its labelled rows
    mistakes: Array


def adapt_domains(space: Workspace, parts: Sequence[TargetPart], first: int) -> list[Outcome]:
    model, adapters, outcomes = _classifier(space), [], []
    total_rows = space.tables["target"].count if "target" in space.tables else 0
    for part in parts:
        labeled, rows_for = space.sample("labeled").take(part.labeled), space.rows_for(space.target().take(part.rows))
        adapted = adapt(
            model, rows_for, total_rows, (space.rows_for(labeled), labeled.labels) if len(labeled) else None
        )
        predicted = np.bincount(adapted.proba.argmax(axis=1), minlength=space.classes) / len(part.rows)
        adapter = adapted.adapter
        adapters.append(adapter)
        outcomes.append(
            Outcome(
                number=adapter.number,
                steps=adapter.in_words(),
                shift=adapted.shift.kind,
                undecidable=adapted.shift.undecidable,
                by_domains=adapted.by_domains,
                error=adapted.error,
                predicted=predicted,
                truth=labeled.labels,
                mistakes=adapted.label_mistakes,
            )
        )
    records.save(space.work / "adapters" / f"{first}.npz", adapters)
    return outcomes


def save(
    space: Workspace,
    firsts: Sequence[int],
    taught: Sequence[TargetPart],
    classes: Classes,
    rivals: Sequence[Candidate],
    aims: Aims,
) -> dict[str, Any]:
    """Save the model and the rows to ask about. `taught` are the target's domains that have labels.

    Returns what the report shows of the data.
    """
    adapters = tuple(adapter for first in firsts for adapter in records.load(space.work / "adapters" / f"{first}.npz"))
    model = replace(_classifier(space), adapters=adapters)
    read = set(model.geometry.inputs).union(*(member.inputs for member in model.committee.maps))
    schema = space.schema.only([feature.name for feature in space.schema.features if feature.name in read])
    unlabeled = space.sample("target")
    most = max(500, min(MOST_SCORED_ROWS, 2**19 // space.classes))
    target = (unlabeled if len(unlabeled) else space.sample("labeled")).take(slice(most))
    prediction = model.predict(space.rows_for(target), target.domains) if len(target) else None
    reference, importances = reference_of(space, schema, model)
    losses = _losses(space, schema, reference, target) if prediction and not aims.vouched else []
    if prediction and losses:
        shares = np.bincount(prediction.codes, minlength=space.classes) / len(target)
        highest = max(aims.error.high, error_if_broken(aims.error.estimate, shares, model.prior))
        aims = aims._replace(error=replace(aims.error, high=highest))
    basis = basis_of(space, model, prediction, aims)
    label, index = space.source.label or "", neighbor_index.write(space, model)
    lessons = {part.key: _lesson(space, schema, part) for part in taught if model.can_adapt}
    fitted = FittedModel(schema, classes, label, space.settings.domain, model, reference, index, basis, lessons)
    model_file.save_model(space.model, fitted)
    if fitted.files:  # what an earlier attempt wrote may have been damaged since
        model_file.verify(space.model)

    if len(unlabeled) and prediction:
        _save_rows_to_ask(space, model, target, prediction, rivals)
    views = _views(space, model, target.take(slice(description.SHOWN_ROWS)), prediction)
    views |= {"decision": decision_of(basis, classes, aims.error), "importances": importances}
    views |= {"losses": losses, "highest_error": aims.error.high}
    shown = neighbor_index.examples(space, index, classes) if index and space.settings.examples else []
    return views | {"neighbors": shown}


def _losses(space: Workspace, schema: Schema, reference: Reference, target: Block) -> list[str]:
    """In words, what would break the target if it came as a batch, and cannot be adapted away."""
    block = replace(target, numbers=numbers_under(schema, space.schema, target))
    findings = column_findings(schema, replace(reference, target=None), block, {}, vouched=False)
    return [finding.what for finding in findings if finding.status == "broken" and finding.fault in LOSSES]


def _lesson(space: Workspace, schema: Schema, part: TargetPart) -> Lesson:
    labeled, domain = space.sample("labeled").take(part.labeled), space.target().take(part.rows)
    moments = mean_and_variance(numbers_under(schema, space.schema, domain))
    return Lesson(numbers_under(schema, space.schema, labeled), labeled.texts, labeled.labels, *moments)


def _save_rows_to_ask(
    space: Workspace, model: Classifier, target: Block, prediction: Prediction, rivals: Sequence[Candidate]
) -> None:
    blocks = target, space.sample("labeled")
    rows, labeled = (np.nan_to_num(space.rows_for(block)(model.geometry.inputs)) for block in blocks)
    if rows.dtype == object:
        rows, labeled = prediction.proba, prediction.proba[:0]
    everyone = np.arange(len(space.sample("source")))
    maps = [*model.committee.maps[:OPINIONS], *(fit_on(space, c, everyone, 4000, False) for c in rivals[:OPINIONS])]
    opinions = [np.exp(fitted.log_proba(space.rows_for(target)(fitted.inputs))) for fitted in maps]
    records.save(space.model / POOL, pool_of(target.positions, rows, labeled, [prediction.proba, *opinions]))


def _views(space: Workspace, model: Classifier, target: Block, prediction: Prediction | None) -> dict[str, Any]:
    source = space.sample("source").take(slice(description.SHOWN_ROWS))
    after = model.embed(space.rows_for(source), "source")
    moved = model.embed(space.rows_for(target), "target", target.domains) if prediction else after[:0]
    views: dict[str, Any] = {"after": description.scatter(after, moved, source.labels), "dimensions": after.shape[1]}
    if space.schema.by_name[model.geometry.inputs[0]].kind == "embedding":
        before = [
            np.nan_to_num(model.geometry.encoded(space.rows_for(block))) for block in (source, target) if len(block)
        ]
        views["before"] = description.scatter(before[0], before[1] if prediction else before[0][:0], source.labels)
    if prediction:
        views["after"]["predicted"] = np.where(prediction.supported, prediction.codes, -1)[: len(target)].tolist()
        views["unsupported_share"] = float(1 - prediction.supported.mean())
    return views
