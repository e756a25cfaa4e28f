"""The task that summarises the source for drift monitoring, and checks the target against it as a batch."""

from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from dshift import registry
from dshift.adaptation.classifier import Classifier
from dshift.arrays import Array, indices_by_key
from dshift.data.features.checked import checked_features, checked_values, row_hashes
from dshift.data.features.feature import Feature
from dshift.data.features.rows import RowBlock
from dshift.data.features.schema import Schema
from dshift.methods.permutation_importance import permutation_importance, permute_columns, permute_rows
from dshift.monitor.batches import repeated_share
from dshift.monitor.findings import LOSSES
from dshift.monitor.reference import Profiler, Reference, follows_the_calendar, worth_shuffling
from dshift.monitor.repairs import Repairs
from dshift.pipeline.prediction.batch import MIN_CHECKED_ROWS, domain_shares, in_schema
from dshift.pipeline.prediction.inspection import Inspection
from dshift.pipeline.selection.assembly import Assembled, schema_read_by
from dshift.pipeline.selection.evaluation import Evaluator
from dshift.pipeline.selection.request import Request
from dshift.pipeline.selection.sample import SampledRows, SplitSample
from dshift.runtime.tasks import TaskOutput
from dshift.stored import stored

PERMUTED_ROWS = 300
CALENDAR_ROWS = 100_000
MAX_DOMAINS = 50
VOCABULARY_TEXTS = 10_000
NOISE_FLOOR = 0.05  # of the most important column's effect. Trees move so much for a column that says nothing


@stored("source-description")
@dataclass(frozen=True)
class SourceDescription:
    """What is kept of the source, and what a check against that finds in the target.

    Attributes:
        reference: What later batches are checked against.
        importances: Each column's share of the permutation importance, largest first.
        repairs: Those of the target's bad columns.
        faults: The kind of each fault of the target that would break a batch, by its description.
        has_unrepaired_loss: Whether an important column is blank, stuck or recoded there, and is used all the same.
        extrapolates: Whether an important column lies outside the source's range, even after any repair.
    """

    reference: Reference
    importances: dict[str, float]
    repairs: Repairs = field(default_factory=Repairs)
    faults: dict[str, str] = field(default_factory=dict)
    has_unrepaired_loss: bool = False
    extrapolates: bool = False


def submit_description(evaluator: Evaluator, request: Request, assembled: Assembled) -> TaskOutput[SourceDescription]:
    """Submit `describe_source`."""
    settings = request.settings
    describing = partial(
        describe_source, evaluator.trainer.sample, assembled, bool(settings.domain), bool(settings.time)
    )
    return evaluator.executor.submit_one("Describing the source", describing, evaluator.work / "reference")


def describe_source(sample: SplitSample, assembled: Assembled, has_domain: bool, has_time: bool) -> SourceDescription:
    """Summarise each column in the source and in the target, and measure its permutation importance. This is a task.

    The source's domains show how far a sound batch may stray. `has_domain` and `has_time` say whether the user named
    such columns.
    """
    model = assembled.open()
    schema = schema_read_by(model, sample)
    source = sample.source()
    target = sample.target()
    folds = sample.folds()
    names, code_counts = checked_features(schema)
    size = max(500, min(10_000, 2**20 // max(schema.width, 1)))

    def values(block: RowBlock) -> Array:
        return checked_values(schema, names, sample.rows_for(block), len(block))

    domains = _largest_domains(folds.domains)
    batches = [values(source.take(rows[: size // 4])) for rows in domains if folds.has_domains]
    source_values = values(source.take(slice(size)))

    permuted = [names[index] for index in worth_shuffling(source_values, source.labels[:size])]
    unchecked = [feature.name for feature in schema.features if feature.name not in names]
    effects = _permutation_effects(sample, model, permuted + unchecked)
    usual_effect = float(np.median([effects[name] for name in permuted] or [0]))  # for a column that was not permuted
    largest_effect = max(effects.values(), default=0) or 1

    expected_domains = {}
    if has_domain:  # the target's; or without a target, the source's if they go on through time
        block = source if has_time and not len(target) else target
        expected_domains = domain_shares(block, sample.load().domain_names)
    reliance = np.array([effects.get(name, usual_effect) for name in names]) / largest_effect
    if sample.monitored:
        read = [names.index(name) for name in permuted if name not in sample.monitored.columns]
        rows_for = sample.rows_for(source.take(slice(size)))
        of_monitored = registry.score_importance.surrogate_importance(
            sample.monitored, rows_for, source_values, code_counts, read, NOISE_FLOOR
        )
        reliance = np.maximum(reliance, of_monitored / 2)  # a fault there may harm only one of the two models
    profiler = Profiler.for_columns(code_counts, reliance).with_sample(source_values, source.labels)
    reference = Reference(
        names=names,
        profiler=profiler,
        source=profiler.profile_table(source_values, batches),
        target=None,
        reliance=reliance,
        calendar=_seasonal_features(sample, schema, permuted),
        repeats=_duplicate_rates(sample, schema, domains),
        domains=expected_domains,
        words={
            name: registry.ngrams.fit_word_familiarity(source.texts[name][:VOCABULARY_TEXTS])
            for name in _unencoded_texts(schema)
        },
    )
    description = SourceDescription(reference, _column_importances(schema, effects))
    if not len(target):
        return description

    # The target is inspected as a batch would be, before it becomes part of the reference.
    inspection = Inspection(schema, reference, in_schema(schema, sample.schema, target.take(slice(size))))
    if len(target) >= MIN_CHECKED_ROWS:
        description = replace(description, reference=replace(reference, target=inspection.profile()))
    may_repair = model.can_adapt and model.adapting != "never" and not len(sample.labeled())
    repairs = inspection.repairs(Repairs()) if may_repair else Repairs()
    findings = inspection.findings_under(repairs, are_its_own=True)
    return replace(
        description,
        repairs=repairs,
        faults={each.what: each.fault for each in findings if each.status == "broken"},
        has_unrepaired_loss=any(each.needs_repair and each.fault in LOSSES for each in findings),
        extrapolates=any(each.extrapolates for each in findings),
    )


def _largest_domains(domains: Array) -> list[Array]:
    """Return the rows of each of the largest domains that are large enough to check; or else all rows as one."""
    groups = sorted(indices_by_key(domains), key=len, reverse=True)
    return [rows for rows in groups[:MAX_DOMAINS] if len(rows) >= MIN_CHECKED_ROWS] or [np.arange(len(domains))]


def _unencoded_texts(schema: Schema) -> list[str]:
    """Return the texts that no pretrained encoder reads. An encoder knows more words than the source has."""
    encoded = {feature.column for feature in schema.features if feature.derived}
    return [feature.name for feature in schema.features if feature.kind == "text" and feature.name not in encoded]


def _seasonal_features(sample: SampledRows, schema: Schema, tested: list[str]) -> tuple[str, ...]:
    """Return the features that move with the calendar. Without a column of times, the rows' order stands for time."""
    source = sample.source().take(slice(CALENDAR_ROWS))
    order = np.argsort(source.positions if source.times is None else source.times, kind="stable")

    def is_seasonal(feature: Feature) -> bool:
        if feature.derived:
            return feature.derived.is_calendar_feature
        if feature.kind == "embedding":  # only its length is checked, which says little
            return True
        if feature.kind not in ("number", "code") or feature.name not in tested:
            return False
        return follows_the_calendar(sample.rows_for(source)([feature.name])[order, 0], feature.categories)

    return tuple(feature.name for feature in schema.features if is_seasonal(feature))


def _duplicate_rates(sample: SampledRows, schema: Schema, domains: list[Array]) -> tuple[float, int, int] | None:
    """Return the largest share of duplicate rows in a domain, the domains' median size, and the sample's size."""
    source = sample.source()
    hashes = row_hashes(schema, in_schema(schema, sample.schema, source).numbers, source.texts)
    if not len(hashes):
        return None
    largest_share = max(repeated_share(hashes[rows]) for rows in domains)
    return largest_share, int(np.median([len(rows) for rows in domains])), len(hashes)


def _permutation_effects(sample: SampledRows, model: Classifier, names: list[str]) -> dict[str, float]:
    """Return the permutation importance of these features: how far the probabilities move when each is permuted."""
    max_rows = min(PERMUTED_ROWS, max(20, 2**18 // ((len(names) + 1) * sample.schema.batch_width)))
    rows = sample.source().take(slice(max_rows))
    copies = [rows]
    for name in names:
        numbers = permute_columns(rows.numbers, sample.schema.column_indices[name])
        texts = {column: permute_rows(text) if column == name else text for column, text in rows.texts.items()}
        copies.append(replace(rows, numbers=numbers, texts=texts))
    member_log_proba = model.ensemble.member_log_proba(sample.rows_for(RowBlock.concat(copies)), side="source")
    usual, *permuted = model.ensemble.combine(member_log_proba).reshape(len(copies), len(rows), -1)
    importances = permutation_importance(usual, np.array(permuted), noise_share=NOISE_FLOOR)
    return dict(zip(names, importances.tolist(), strict=True))


def _column_importances(schema: Schema, effects: dict[str, float]) -> dict[str, float]:
    """Return each column's share of the effects, largest first. A derived feature counts for its column."""
    shares = dict.fromkeys((feature.column for feature in schema.features), 0.0)
    total = sum(effects.values()) or 1.0
    for name, effect in effects.items():
        shares[schema.by_name[name].column] += effect / total
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
