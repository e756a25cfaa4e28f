"""From the choices to a saved model: committees, an adapter for each of the target's domains, and rows to ask about."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dshift.adapting.adapter import Adapter
from dshift.adapting.classifier import Classifier, Prediction
from dshift.adapting.committee import Committee
from dshift.adapting.fitting import adapt
from dshift.adapting.lessons import Lesson
from dshift.adapting.trials import Trial
from dshift.adapting.validation import Validation
from dshift.arrays import Array
from dshift.io import records
from dshift.io.columns.classes import Classes
from dshift.io.columns.schema import Schema
from dshift.io.location import Location
from dshift.io.rows import Block
from dshift.io.storage import model_file
from dshift.io.storage.model_file import POOL, FittedModel, NeighborIndex
from dshift.maps.candidate import Candidate
from dshift.maps.encoders import mean_and_variance
from dshift.monitoring.faults import LOSSES
from dshift.monitoring.reference import Reference
from dshift.pipeline.column_checks import column_findings, error_if_broken
from dshift.pipeline.execution.held import held
from dshift.pipeline.execution.tasks import Output, load_each
from dshift.pipeline.search import neighbor_index
from dshift.pipeline.search.deciding import Aims, basis_of, decision_of
from dshift.pipeline.search.embedding import Embedding
from dshift.pipeline.search.evaluating import Evaluation, source_index
from dshift.pipeline.search.fitting import Fit, MapKey, Refined, final_maps, fit_on
from dshift.pipeline.search.folds import Folds
from dshift.pipeline.search.indexing import Indexed
from dshift.pipeline.search.locating import Located, TargetPart
from dshift.pipeline.search.pooling import Pooling
from dshift.pipeline.search.problem import Problem
from dshift.pipeline.search.reference import reference_of
from dshift.pipeline.usual import numbers_under
from dshift.selection import description
from dshift.selection.asking import Pool, pool_of
from dshift.selection.pooling import quirks_of
from dshift.selection.target_error import TargetError
from dshift.stored import stored

MOST_SCORED_ROWS = 40_000  # of the target, by which cuts are set and rows are asked about
OPINIONS = 3  # members, and as many rivals, whose disagreement says which rows are worth labelling


@dataclass(frozen=True)
class Ingredients:
    """The outputs from which the classifier is put together."""

    members: Mapping[MapKey, Fit]
    refined: Sequence[Output[Refined]]
    indexed: Mapping[MapKey, Output[Indexed]]
    trials: Sequence[Output[list[Trial]]]
    pooled: Output[Pooling]
    located: Output[Located]
    embedding: Embedding  # these two are φ̂'s
    evaluation: Output[Evaluation]
    skills: tuple[float, float]  # of the best linear candidate, and of the best of all


def validation_of(trials: Iterable[list[Trial]], folds: Folds) -> Validation:
    return Validation(tuple(trial for of_task in trials for trial in of_task), folds.split.kind != "rows")


def assemble(problem: Problem, given: Ingredients) -> Classifier:
    """The classifier, as yet with no adapter."""
    pooling, located, members = given.pooled.load(), given.located.load(), given.members
    maps = final_maps(problem, members, given.refined)
    maps |= {key: replace(maps[key], head=index.load().vote) for key, index in given.indexed.items()}
    committees = []
    for aligned in sorted({key.aligned for key in members}):
        pool, of_variant = pooling.pools[aligned], tuple(maps[key] for key in members if key.aligned == aligned)
        committees.append(Committee(of_variant, pool.weights, problem.log_prior(), thin_classes=pool.thin_classes))
    refitter = located.refitter and located.refitter.with_share(*given.skills, quirks_of(problem.budget.rows))
    return Classifier(
        committee=committees[0],
        aligned_committee=committees[1] if len(committees) > 1 else None,
        geometry=located.geometry,
        space=located.space,
        validation=validation_of(load_each(given.trials), problem.folds()),
        baseline=pooling.baseline,
        domains=located.routes,
        strategies=located.strategies,
        refitter=refitter if refitter and refitter.share > 0.05 else None,
        index=source_index(problem, given.embedding, given.evaluation),
        sample=located.sample,
        adapting=problem.settings.adapt,
        calibration=pooling.calibration,
    )


@dataclass(frozen=True)
class Assembled:
    """The output of `assemble`, and the model's folder, which has any source rows that it votes with."""

    classifier: Output[Classifier]
    folder: Location

    def open(self, problem: Problem) -> Classifier:
        def load() -> Classifier:
            reader = model_file.reader_of(self.folder)
            return model_file.opened(self.classifier.load(), reader, lambda: problem.index_memory)

        return held("bulk", self.classifier.key, load)


def _schema_of(problem: Problem, model: Classifier) -> Schema:
    """The features that the model reads."""
    read = set(model.geometry.inputs).union(*(member.inputs for member in model.committee.maps))
    return problem.schema.only([feature.name for feature in problem.schema.features if feature.name in read])


def describe_source(problem: Problem, assembled: Assembled) -> tuple[Reference, list[dict[str, Any]]]:
    """What later batches are checked against, and the columns' importances."""
    model = assembled.open(problem)
    return reference_of(problem, _schema_of(problem, model), model)


def index_neighbors(problem: Problem, assembled: Assembled) -> NeighborIndex | None:
    return neighbor_index.write_neighbors(problem, assembled.open(problem), assembled.folder)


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


Adapted = tuple[list[Adapter], list[Outcome]]  # of some of the target's domains


def adapt_domains(problem: Problem, assembled: Assembled, parts: Sequence[TargetPart]) -> Adapted:
    model, adapters, outcomes = assembled.open(problem), [], []
    total_rows = problem.tables["target"].count if "target" in problem.tables else 0
    for part in parts:
        labeled, rows_for = (
            problem.sample("labeled").take(part.labeled),
            problem.rows_for(problem.target().take(part.rows)),
        )
        adapted = adapt(
            model, rows_for, total_rows, (problem.rows_for(labeled), labeled.labels) if len(labeled) else None
        )
        predicted = np.bincount(adapted.proba.argmax(axis=1), minlength=problem.classes) / len(part.rows)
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
    return adapters, outcomes


@dataclass(frozen=True)
class Pieces:
    """The outputs from which the saved model is put together."""

    assembled: Assembled
    adapted: Sequence[Output[Adapted]]
    described: Output[tuple[Reference, list[dict[str, Any]]]]
    neighbors: Output[NeighborIndex | None]
    pooled: Output[Pooling]


def save_model(
    problem: Problem,
    given: Pieces,
    taught: Sequence[TargetPart],
    classes: Classes,
    rivals: Sequence[Candidate],
    aims: Aims,
) -> dict[str, Any]:
    """Save the model and the rows to ask about. `taught` are the target's domains that have labels.

    Returns what the report shows of the data.
    """
    adapters = tuple(adapter for of_task, _ in load_each(given.adapted) for adapter in of_task)
    model, folder = replace(given.assembled.open(problem), adapters=adapters), given.assembled.folder
    schema = _schema_of(problem, model)
    unlabeled = problem.sample("target")
    most = max(500, min(MOST_SCORED_ROWS, 2**19 // problem.classes))
    target = (unlabeled if len(unlabeled) else problem.sample("labeled")).take(slice(most))
    prediction = model.predict(problem.rows_for(target), target.domains) if len(target) else None
    reference, importances = given.described.load()
    losses = _losses(problem, schema, reference, target) if prediction and not aims.vouched else []
    if prediction and losses:
        shares = np.bincount(prediction.codes, minlength=problem.classes) / len(target)
        highest = max(aims.error.high, error_if_broken(aims.error.estimate, shares, model.prior))
        aims = aims._replace(error=replace(aims.error, high=highest))
    basis = basis_of(problem, model, prediction, aims, given.pooled)
    label, index = problem.source.label or "", given.neighbors.load()
    lessons = {part.key: _lesson(problem, schema, part) for part in taught if model.can_adapt}
    fitted = FittedModel(schema, classes, label, problem.settings.domain, model, reference, index, basis, lessons)
    model_file.save_model(folder, fitted)
    if fitted.files:  # what an earlier attempt wrote may have been damaged since
        model_file.verify(folder)

    if len(unlabeled) and prediction:
        records.save(folder / POOL, _rows_to_ask(problem, model, target, prediction, rivals))
    views = _views(problem, model, target.take(slice(description.SHOWN_ROWS)), prediction)
    views |= {"decision": decision_of(basis, classes, aims.error), "importances": importances}
    views |= {"losses": losses, "highest_error": aims.error.high}
    shown = neighbor_index.neighbor_examples(problem, index, classes) if index and problem.settings.examples else []
    return views | {"neighbors": shown}


def _losses(problem: Problem, schema: Schema, reference: Reference, target: Block) -> list[str]:
    """In words, what would break the target if it came as a batch, and cannot be adapted away."""
    block = replace(target, numbers=numbers_under(schema, problem.schema, target))
    findings = column_findings(schema, replace(reference, target=None), block, {}, vouched=False)
    return [finding.what for finding in findings if finding.status == "broken" and finding.fault in LOSSES]


def _lesson(problem: Problem, schema: Schema, part: TargetPart) -> Lesson:
    labeled, domain = problem.sample("labeled").take(part.labeled), problem.target().take(part.rows)
    moments = mean_and_variance(numbers_under(schema, problem.schema, domain))
    return Lesson(numbers_under(schema, problem.schema, labeled), labeled.texts, labeled.labels, *moments)


def _rows_to_ask(
    problem: Problem, model: Classifier, target: Block, prediction: Prediction, rivals: Sequence[Candidate]
) -> Pool:
    blocks = target, problem.sample("labeled")
    rows, labeled = (np.nan_to_num(problem.rows_for(block)(model.geometry.inputs)) for block in blocks)
    if rows.dtype == object:
        rows, labeled = prediction.proba, prediction.proba[:0]
    everyone = np.arange(len(problem.sample("source")))
    maps = [*model.committee.maps[:OPINIONS], *(fit_on(problem, c, everyone, 4000, False) for c in rivals[:OPINIONS])]
    opinions = [np.exp(fitted.log_proba(problem.rows_for(target)(fitted.inputs))) for fitted in maps]
    return pool_of(target.positions, rows, labeled, [prediction.proba, *opinions])


def _views(problem: Problem, model: Classifier, target: Block, prediction: Prediction | None) -> dict[str, Any]:
    source = problem.sample("source").take(slice(description.SHOWN_ROWS))
    after = model.embed(problem.rows_for(source), "source")
    moved = model.embed(problem.rows_for(target), "target", target.domains) if prediction else after[:0]
    views: dict[str, Any] = {"after": description.scatter(after, moved, source.labels), "dimensions": after.shape[1]}
    if problem.schema.by_name[model.geometry.inputs[0]].kind == "embedding":
        before = [
            np.nan_to_num(model.geometry.encoded(problem.rows_for(block))) for block in (source, target) if len(block)
        ]
        views["before"] = description.scatter(before[0], before[1] if prediction else before[0][:0], source.labels)
    if prediction:
        views["after"]["predicted"] = np.where(prediction.supported, prediction.codes, -1)[: len(target)].tolist()
        views["unsupported_share"] = float(1 - prediction.supported.mean())
    return views
