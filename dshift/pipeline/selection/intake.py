"""The first pass of a `select`: profiling the tables, to find the classes and the features."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dshift.data.features.feature import Feature
from dshift.data.features.labels import Classes, domain_column, read_review_weights
from dshift.data.features.modality import Modality
from dshift.data.features.rows import ShuffledTable
from dshift.data.features.schema import Schema
from dshift.data.files.location import Location
from dshift.data.tables.notation import TOTALS_LABEL
from dshift.data.tables.parquet import ParquetTable
from dshift.data.tables.table import ASKED_ROW_COLUMN, BATCH_ROWS, Table
from dshift.data.tables.views import SubsetTable
from dshift.decisions.rules import DecisionRule
from dshift.errors import InputError, quoted_list
from dshift.methods.horvitz_thompson import resample_by_weight, usable_queue_weights
from dshift.options import REVIEW_WEIGHT
from dshift.pipeline.prediction.columns import resolve_decision_rule
from dshift.pipeline.ratio_estimation import RatioSpace
from dshift.pipeline.reweight import weigh_source
from dshift.pipeline.scan import survey
from dshift.pipeline.scan.features import ChosenFeatures, choose_features
from dshift.pipeline.selection.request import Request
from dshift.results.weighting import Weighting
from dshift.runtime.executor import Executor


@dataclass(frozen=True)
class Intake:
    """What the first pass found.

    Attributes:
        features: The features, and which of them the automatic candidates draw on.
        tables: Each table in its seeded random order, by role.
        classes: The classes of the source and of the target's labels.
        class_sizes: The source's rows of each.
        notices: What the user should be warned of.
        modalities: The handlers of any dates, text, pictures or genes.
        modality_results: Their keys of the result.
        rule: The rule that turns probabilities into predictions.
        weighting: The diagnostics of importance weighting, if the source was reweighted.
    """

    features: ChosenFeatures
    tables: dict[str, ShuffledTable]
    classes: Classes
    class_sizes: list[int]
    notices: list[str]
    modalities: list[Modality]
    modality_results: dict[str, Any]
    rule: DecisionRule
    weighting: Weighting | None = None


def profile_tables(executor: Executor, request: Request, width: int, work: Location) -> Intake:
    """Profile the source and the target's labels on the workers, and choose the features.

    Args:
        executor: Runs the tasks.
        request: The tables and the options.
        width: About how many numbers a row has, by which the tables are cut into tasks.
        work: The folder for the tasks' outputs.
    """
    wanted = request.wanted
    source = request.source
    seed = request.settings.seed
    label = wanted.label or ""
    profile, parts = survey.profile_table(executor, source, wanted, width, work / "profile")
    counts = survey.label_counts(source, label, profile)
    classes, notices = _source_classes(request, counts)

    tables = {}
    if "labeled" in request.tables:
        tables["labeled"], classes, label_notices = _profile_labels(executor, request, classes, width, work)
        notices += label_notices
    if target := request.tables.get("target"):
        survey.refuse_empty(target)
        domain = domain_column(target, request.settings.domain)
        tables["target"] = replace(ShuffledTable.unlabeled(target, width, seed), domain_column=domain)
    tables["source"] = ShuffledTable(
        source, parts, profile.rows, seed, label, classes, None, wanted.weight, wanted.domain, wanted.time
    )
    class_sizes = np.bincount(classes.codes_for(list(counts)), list(counts.values()), len(classes)).astype(int).tolist()
    rule = request.rule or resolve_decision_rule(request.settings.decide, classes)

    derived = list[Feature]()
    modality_results = dict[str, Any]()
    for modality in wanted.modalities:
        own_features, own_results = modality.fit(executor, tables, class_sizes, work)
        derived += own_features
        modality_results |= own_results

    def screen_columns(numbers: Schema) -> dict[str, float]:
        return survey.screen_columns(executor, tables["source"], numbers, len(classes), work / "telling")

    features = choose_features(source, wanted, profile, request.settings, derived=derived, score_columns=screen_columns)
    return Intake(
        features=features,
        tables={role: replace(rows, id_columns=features.id_columns) for role, rows in tables.items()},
        classes=classes,
        class_sizes=class_sizes,
        notices=[*features.notices, *notices, *request.settings.unused_option_warnings()],
        modalities=wanted.modalities,
        modality_results=modality_results,
        rule=rule,
    )


def with_importance_weights(executor: Executor, intake: Intake, folder: Location) -> Intake:
    """Weight each source row by the density ratio p_target / p_source, which corrects covariate shift."""
    source = intake.tables["source"]
    target = intake.tables["target"].table
    weighting, weights = weigh_source(executor, source, target, RatioSpace(intake.features.schema), folder)
    warnings = weighting.pop("warnings")
    tables = intake.tables | {"source": replace(source, importance_weights=ParquetTable(weights))}
    return replace(intake, tables=tables, weighting=weighting, notices=intake.notices + warnings)


def _source_classes(request: Request, counts: dict[Any, int]) -> tuple[Classes, list[str]]:
    """Return the classes that the source's labels show, and warnings of those labels."""
    source = request.source
    label = request.wanted.label or ""
    classes = Classes.from_labels(counts, source.is_csv_text)
    notices = survey.label_notices(source, label, counts)
    if request.classes:
        classes, _ = survey.with_target_classes(request.classes, source, counts)
        notices = []
    if len(classes) < 2:
        raise InputError(
            f"The label {label!r} of {source.name} has only one class, {next(iter(counts))!r}. Two or more are needed."
        )
    singletons = [value for value, count in counts.items() if count == 1]
    if totals := [value for value in singletons if TOTALS_LABEL.fullmatch(str(value).strip())]:
        raise InputError(f"One row of {source.name} has the label {totals[0]!r}. Remove that row of totals.")
    if singletons:
        notices.append(f"The classes {quoted_list(singletons)} have one source row each. Remove any that is a slip.")
    return classes, notices


def _profile_labels(
    executor: Executor, request: Request, classes: Classes, width: int, work: Location
) -> tuple[ShuffledTable, Classes, list[str]]:
    """Profile the target's labelled table. Return its rows, the classes with any that it adds, and warnings."""
    table = request.tables["labeled"]
    notices = []
    if table.find(REVIEW_WEIGHT) and not request.source.find(REVIEW_WEIGHT):
        table = _random_sample_of_queue(table)
        notices.append(f"The target's labels are of a queue. {table.rows:,} were drawn from it by its weights.")

    label = table.require(request.wanted.label or "", "the label")
    only_label = replace(request.wanted, label=label, to_profile=[], categorical=[])
    profile, parts = survey.profile_table(executor, table, only_label, width, work / "labeled-profile")
    counts = survey.label_counts(table, label, profile)
    classes, new_classes = survey.with_target_classes(classes, table, counts)
    notices += new_classes + survey.label_notices(table, label, counts)
    if table.find(ASKED_ROW_COLUMN):
        notices.append(
            "The target's labels were chosen by `ask`. They are no random sample, so target_error is biased, "
            "most likely upward."
        )
    domain = domain_column(table, request.settings.domain)
    return (
        ShuffledTable(table, parts, profile.rows, request.settings.seed, label, classes, domain_column=domain),
        classes,
        notices,
    )


def _random_sample_of_queue(queue: Table) -> Table:
    """Undo a review queue's selection bias, by drawing its rows in proportion to their Horvitz–Thompson weights."""
    batches = queue.batches(0, queue.rows, BATCH_ROWS, [], [queue.require(REVIEW_WEIGHT, "")])
    weights = usable_queue_weights(np.concatenate([read_review_weights(queue, batch) for batch in batches]))
    drawn = np.flatnonzero(resample_by_weight(weights, np.arange(queue.rows)))
    return SubsetTable(queue, [*queue.types, *queue.embeddings], drawn)
