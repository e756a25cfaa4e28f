"""The tasks that adapt the classifier to each domain of the target, once any bad columns are repaired."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dshift.adaptation.adapter import Adapter
from dshift.adaptation.classifier import Classifier, Prediction
from dshift.adaptation.error_estimate import ErrorEstimate, allow_for_avoided_columns
from dshift.adaptation.fitting import AdaptedDomain, adapt
from dshift.adaptation.supervised import LabeledRows
from dshift.arrays import Array, spans
from dshift.data.features.rows import RowBlock
from dshift.data.features.schema import Schema
from dshift.monitor.repairs import Repairs
from dshift.pipeline.prediction.batch import in_schema
from dshift.pipeline.selection.assembly import Assembled, schema_read_by
from dshift.pipeline.selection.evaluation import Evaluator
from dshift.pipeline.selection.geometry import TargetDomain
from dshift.pipeline.selection.reference import SourceDescription
from dshift.pipeline.selection.sample import SampledRows
from dshift.policy import Policy
from dshift.runtime.tasks import TaskOutput
from dshift.stored import stored

MAX_DOMAINS_PER_TASK = 16


@stored("domain-outcome")
@dataclass(frozen=True)
class DomainOutcome:
    """What the result says of adapting to one domain of the target.

    Attributes:
        strategy_index: Its best strategy.
        steps: A description of each step that was taken.
        shift: The kind of its shift.
        undecidable: Whether another kind fits as well, and would change the predictions.
        by_domains: Whether the source's held-out domains chose the strategy.
        error: The estimate of its error.
        predicted_shares: The share of its sample that is predicted as each class.
        labels: The class indices of its labelled rows.
        mistakes: Whether each of those is predicted wrongly under cross-validation.
    """

    strategy_index: int
    steps: list[str]
    shift: str
    undecidable: bool
    by_domains: bool
    error: ErrorEstimate
    predicted_shares: Array
    labels: Array
    mistakes: Array


@stored("adapted-domains")
@dataclass(frozen=True)
class AdaptedDomains:
    """The adapters of some of the target's domains, and their outcomes."""

    adapters: list[Adapter]
    outcomes: list[DomainOutcome]


def submit_adaptation(
    evaluator: Evaluator,
    assembled: Assembled,
    description: TaskOutput[SourceDescription],
    domains: Sequence[TargetDomain],
    target_rows: int,
) -> list[TaskOutput[AdaptedDomains]]:
    """Submit the tasks that adapt the classifier to these domains of a target that has so many rows."""
    sample = evaluator.trainer.sample
    per_task = max(1, min(MAX_DOMAINS_PER_TASK, len(domains) // 8))
    calls = {
        low: partial(adapt_domains, sample, assembled, description, domains[low:high], target_rows, evaluator.policy)
        for low, high in spans(len(domains), per_task)
    }
    return list(evaluator.executor.submit("Adapting", calls, evaluator.work / "adapters").values())


def adapt_domains(
    sample: SampledRows,
    assembled: Assembled,
    description: TaskOutput[SourceDescription],
    domains: Sequence[TargetDomain],
    target_rows: int,
    policy: Policy,
) -> AdaptedDomains:
    """Diagnose the shift of each of these domains, adapt to it, and estimate its error. This is a task."""
    model = assembled.open()
    schema = schema_read_by(model, sample)
    repairs = description.load().repairs
    adapters = []
    outcomes = []
    for domain in domains:
        labeled = sample.labeled().take(domain.labeled)
        labeled_rows = LabeledRows(sample.rows_for(labeled), labeled.labels, labeled.groups) if len(labeled) else None
        block = sample.target().take(domain.rows)
        if repairs:
            adapted = _adapt_repaired(
                model, schema, repairs, in_schema(schema, sample.schema, block), target_rows, policy
            )
        else:
            adapted = adapt(model, sample.rows_for(block), target_rows, labeled_rows, policy)
        adapters.append(adapted.adapter)
        outcomes.append(
            DomainOutcome(
                strategy_index=adapted.adapter.strategy_index,
                steps=adapted.adapter.in_words(),
                shift=adapted.diagnosis.kind,
                undecidable=adapted.diagnosis.undecidable,
                by_domains=adapted.by_domains,
                error=adapted.error,
                predicted_shares=np.bincount(adapted.proba.argmax(axis=1), minlength=sample.classes) / len(domain.rows),
                labels=labeled.labels,
                mistakes=adapted.label_mistakes,
            )
        )
    return AdaptedDomains(adapters, outcomes)


def _adapt_repaired(
    model: Classifier, schema: Schema, repairs: Repairs, block: RowBlock, target_rows: int, policy: Policy
) -> AdaptedDomain:
    """Adapt to one unlabelled domain as it would be if it were sound, and estimate the error under the repairs."""
    sound_rows = partial(schema.take_inputs, repairs.as_if_sound(block.numbers), block.texts)
    adapted = adapt(model, sound_rows, target_rows, None, policy)

    def predict(numbers: Array, rows: Array | slice) -> Prediction:
        texts = {name: text[rows] for name, text in block.texts.items()}
        proba = model.domain_rows(partial(schema.take_inputs, numbers, texts), adapted.adapter).final_proba(
            adapted.adapter
        )
        return Prediction(proba.argmax(axis=1), proba, np.ones(len(proba), bool))

    proba = repairs.predict(repairs.undone(block.numbers), predict).proba
    return replace(adapted, error=allow_for_avoided_columns(adapted.error, adapted.proba, proba), proba=proba)
